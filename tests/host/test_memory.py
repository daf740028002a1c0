import gc
import weakref

from trimaran.host.memory import collect_regularly


class Cycle:
    def __init__(self):
        self.itself = self


def test_cycles_that_have_grown_old_are_freed_time_after_time():
    due = []
    collect_regularly(lambda _, callback: due.append(callback))
    for _ in range(2):
        cycle = Cycle()
        gc.collect()
        left, cycle = weakref.ref(cycle), None
        assert left()
        due.pop()()
        assert not left()
