"""Every parser of ours, on the same few thousand damaged inputs each time. `make fuzz` looks for new ones."""

from collections import Counter

import pytest

from tests.parsers.every_target import TARGETS
from tests.parsers.targets import mutations

pytestmark = pytest.mark.slow

CASES = 1500


@pytest.mark.parametrize("name", TARGETS)
def test_damaged_input_is_read_rightly_or_refused(name):
    target, verdicts = TARGETS[name], Counter()
    assert [seed for seed in target.seeds if not target.check(seed)] == []
    for data in mutations(target, CASES, seed=8):
        try:
            verdicts[target.check(data)] += 1
        except Exception as error:
            error.add_note(f"the input was {data!r}")
            raise
    assert min(verdicts[True], verdicts[False]) > CASES / 100, "the damage must leave both kinds of input"
