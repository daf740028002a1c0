"""The comparison with the rivals. They are installed only when asked for, so its whole run is tried with Triton."""

import json
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from load_tests.h2load import Measurement
from load_tests.rivals import race
from load_tests.rivals.apps import add_sub
from load_tests.rivals.contenders import CONTENDERS, Setup
from tests.support.server import peer


def test_the_rivals_model_adds_and_subtracts():
    inputs = [
        {"name": name, "datatype": "FP32", "shape": [1, 2], "data": data}
        for name, data in (("INPUT1", [1, 2]), ("INPUT0", [5.5, 7]))
    ]
    outputs = json.loads(add_sub(json.dumps({"inputs": inputs}).encode()))["outputs"]
    arrays = {each["name"]: np.reshape(each["data"], each["shape"]).tolist() for each in outputs}
    assert arrays == {"OUTPUT0": [[6.5, 9]], "OUTPUT1": [[4.5, 5]]}


def test_each_protocol_gets_its_best_setup_and_none_is_started_twice(monkeypatch):
    rates = {
        "json": {Setup(0, 1): 20, Setup(1, 1): 10, Setup(2, 32): 30, Setup(4, 32): 25, Setup(8, 32): 99},
        "grpc": {Setup(0, 1): 20, Setup(0, 32): 10, Setup(1, 1): 15},
    }
    started = []

    @contextmanager
    def start(setup, _):
        started.append(setup)
        yield

    monkeypatch.setattr(race, "usable_cpus", lambda: 8)
    monkeypatch.setattr(race, "_turn", lambda _, entry, setup, __: Measurement(rates[entry[1]].get(setup, 0), 0, 0, 0))
    contender = replace(CONTENDERS["mlserver"], start=start)
    assert race.best_setups(contender, 1) == {(contender, "json"): Setup(2, 32), (contender, "grpc"): Setup(0, 1)}
    assert len(started) == len(set(started))


@pytest.mark.parametrize(
    ("triton", "mosec", "line"),
    [
        (100, 250, "1.20 times mosec, the better of Triton and mosec. Goal 1.5: MISSED"),
        (200, 100, "1.50 times Triton, the better of Triton and mosec. Goal 1.5: met"),
    ],
)
def test_the_goal_is_judged_against_the_better_rival(triton, mosec, line, capsys):
    rates = {"trimaran": 300, "triton": triton, "mosec": mosec, "mlserver": 1000}
    results = {(CONTENDERS[name], "json"): [Measurement(rate, 1, 1, 1)] for name, rate in rates.items()}
    race.print_results(dict.fromkeys(results, Setup(1, 64)), results, 0, 1)
    assert line in capsys.readouterr().out


@pytest.mark.slow
def test_a_whole_run():
    peer("tritonserver"), peer("h2load")
    flags = ["--rivals=triton", "--workers=1", "--rounds=1", "--duration=0.05"]
    command = [sys.executable, "-m", "load_tests.rivals", *flags]
    table = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    rows = {tuple(cell.strip() for cell in line.split("|")[1:3]) for line in table.splitlines()}
    assert rows >= {(protocol, server) for protocol in ("json", "grpc") for server in ("Trimaran", "Triton")}
