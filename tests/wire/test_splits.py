import subprocess
import sys
from collections import Counter

import pytest

from trimaran.wire.proto.control_pb2 import Split
from trimaran.wire.splits import WeightedChoice


def choice(*shares, model="m"):
    split = Split(model=model, shares=[Split.Share(revision=at, share=share) for at, share in enumerate(shares)])
    return WeightedChoice(split, dict(enumerate(range(len(shares)))))


@pytest.mark.parametrize("keys", [[None] * 20_000, range(1, 20_001), [b"user%d" % n for n in range(20_000)]])
def test_shares_are_met_and_a_share_of_nothing_gets_nothing(keys):
    counts = Counter(map(choice(0, 0.7, 0.2, 0.1, 0).pick, keys))
    assert {target: count / 20_000 for target, count in counts.items()} == pytest.approx(
        {1: 0.7, 2: 0.2, 3: 0.1}, abs=0.02
    )


def test_keys_on_a_canary_stay_there_as_it_grows_and_differ_by_model():
    def on_canary(chosen):
        return {key for key in range(1, 2000) if chosen.pick(key)}

    assert on_canary(choice(0.95, 0.05)) < on_canary(choice(0.75, 0.25)) != on_canary(choice(0.75, 0.25, model="n"))


@pytest.mark.slow
def test_another_process_picks_alike():
    program = (
        f"import runpy; pick = runpy.run_path({__file__!r})['choice'](.5, .5).pick;"
        "print([pick(f'u{n}') for n in range(64)])"
    )
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert printed.strip() == str([choice(0.5, 0.5).pick(b"u%d" % n) for n in range(64)])
