from trimaran.scheduler.pool.life_cycle import RESUBMITTING, STOPPED, TRANSITIONS, Event, State


def reachable_from(state):
    found, fresh = set(), {state}
    while fresh:
        found |= fresh
        fresh = {after for each in fresh for after in TRANSITIONS[each].values()} - found
    return found


def test_every_state_is_reached_and_every_event_is_used():
    assert reachable_from(State.SERVING) == set(State) == set(TRANSITIONS)
    assert {event for row in TRANSITIONS.values() for event in row} == set(Event)


def test_a_pool_that_has_stopped_or_been_handed_over_never_serves_again():
    for states in (STOPPED, RESUBMITTING):
        assert all(reachable_from(state) <= set(states) for state in states)
