from trimaran.control.activity import RecentActivity
from trimaran.wire.proto.control_pb2 import Activity, ActivityReport


class Listening:
    def __init__(self):
        self.now_s, self.existing = 100.0, {1, 2}
        self.activity = RecentActivity(self.existing.__contains__, lambda: self.now_s)

    def second(self, *revisions, scheduler="a"):
        self.now_s += 1
        self.activity.record(ActivityReport(scheduler_id=scheduler, duration_s=1, revisions=revisions))


def test_a_rate_is_over_the_time_that_the_reports_cover():
    control = Listening()
    for _ in range(100):
        control.second(Activity(revision=1, successes=9, failures=1, busy_s=0.5))
    control.now_s += 0.1
    stats = control.activity.stats([1], 2.5)
    assert (stats.duration_s, stats.ended, stats.busy_s, stats.failures) == (3, 30, 1.5, 3)
    assert control.activity.stats([1], 999).successes == 9 * 60
    assert control.activity.total(1).successes == 9 * 100


def test_idle_seconds_count_towards_a_rate():
    control = Listening()
    control.second(Activity(revision=1, successes=8, queued=3))
    assert control.activity.stats([1], 10).queued == 3
    for _ in range(3):
        control.second()
    stats = control.activity.stats([1], 10)
    assert (stats.ended / stats.duration_s, stats.queued, control.activity.last_active_s([1, 2])) == (2, 0, 101)


def test_revisions_add_up_across_schedulers():
    control = Listening()
    control.second(Activity(revision=1, successes=1, latency_counts=[1], open_requests=1))
    control.second(Activity(revision=2, successes=2, latency_counts=[0, 2], open_requests=4), scheduler="b")
    stats = control.activity.stats([1, 2], 10)
    assert (stats.successes, stats.latency_counts, stats.open_requests) == (3, [1, 2], 5)


def test_what_was_added_since_an_earlier_total():
    control = Listening()
    control.second(Activity(revision=1, successes=5, latency_counts=[5], last_error="first"))
    earlier = control.activity.total(1)
    control.second(Activity(revision=1, successes=2, failures=1, latency_counts=[1, 1]))
    added = control.activity.total(1).since(earlier)
    assert (added.successes, added.failures, added.latency_counts) == (2, 1, [1, 1])
    assert control.activity.last_error(1) == "first"


def test_silence_is_not_taken_for_idleness():
    control = Listening()
    assert not control.activity.is_current
    control.second(Activity(revision=1, queued=3))
    assert control.activity.is_current
    control.now_s += 5
    assert not control.activity.is_current
    assert control.activity.stats([1], 10).queued == 0


def test_a_revision_that_has_gone_is_forgotten():
    control = Listening()
    control.second(Activity(revision=1, successes=1))
    control.existing.remove(1)
    control.second()
    assert control.activity.last_active_s([1]) is None
