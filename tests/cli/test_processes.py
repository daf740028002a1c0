import os

import pytest

from tests.cli.test_flags import parse
from trimaran.cli.server.processes import CPUS_VARIABLE, cpus_to_plan_for, gateways_for, plan_processes
from trimaran.model.errors import ServingError

GIB = 1024**3


def plan(line, cpus):
    return plan_processes(parse(line)[0], cpus, 64 * GIB)


@pytest.mark.parametrize(
    ("cpus", "memory_gib", "gateways"),
    [(1, 64, 1), (5, 64, 1), (6, 64, 2), (16, 64, 5), (24, 64, 8), (256, 1024, 8), (64, 1, 1), (64, 6, 3)],
)
def test_gateways_grow_with_the_cpus_as_far_as_the_memory_and_the_cap_allow(cpus, memory_gib, gateways):
    assert gateways_for(cpus, memory_gib * GIB) == gateways


@pytest.mark.parametrize(
    ("line", "cpus", "expected"),
    [
        ("", 1, (1, 1, True)),
        ("", 3, (1, 1, True)),
        ("", 4, (1, 1, False)),
        ("", 16, (5, 1, False)),
        ("--gateways=1", 2, (1, 1, False)),
        ("--schedulers=1", 2, (1, 1, False)),
        ("--gateways=1", 16, (1, 1, False)),
        ("--schedulers=2", 16, (5, 2, False)),
    ],
)
def test_only_a_small_machine_with_neither_flag_shares_a_process(line, cpus, expected):
    options, _ = plan(line, cpus)
    assert (options.gateways, options.schedulers, options.scheduler_in_gateway) == expected


@pytest.mark.parametrize(
    "line",
    [
        "--api-keys-file=k",
        "--jwt-key-file=k --jwt-issuer=i --jwt-audience=a",
        "--audit-log-file=a",
        "--trace-config=triton,file=trace.json",
        "--trace-config=mode=opentelemetry",
        "--request-memory-limit=1GiB",
        "--max-connections=100",
        "--model-control-mode=explicit --load-on-demand",
        "--allow-client-shm=true",
        "--model-control-mode=explicit --allow-sagemaker=true",
    ],
)
def test_state_that_a_gateway_keeps_to_itself_leaves_one_unless_the_flag_asks(line):
    options, remark = plan(line, 16)
    assert (options.gateways, options.limits) == (1, parse(line)[0].limits)
    assert "--gateways=5" in remark
    assert plan(f"{line} --gateways=3", 16)[0].gateways == 3


def test_limits_hold_for_all_the_gateways_that_were_chosen_and_for_each_that_was_asked_for():
    chosen, _ = plan("--max-connections=20000", 12)
    asked, _ = plan("--max-connections=20000 --gateways=4", 12)
    assert (chosen.gateways, chosen.limits.max_connections, chosen.gateways_share_receive_limit) == (4, 5000, True)
    assert (asked.gateways, asked.limits.max_connections, asked.gateways_share_receive_limit) == (4, 20000, False)


def test_the_cpus_are_those_that_the_process_may_use_unless_the_variable_says(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {5})
    assert (cpus_to_plan_for({}), cpus_to_plan_for({CPUS_VARIABLE: "12"})) == (1, 12)
    with pytest.raises(ServingError, match=f"{CPUS_VARIABLE}: expected a whole number from 1"):
        cpus_to_plan_for({CPUS_VARIABLE: "0"})
