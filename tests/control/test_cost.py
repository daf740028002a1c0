"""Control's work, counted in lines run and rows written, on a simulated cluster."""

import asyncio
import sqlite3
import sys
from collections import Counter
from contextlib import contextmanager

import pytest

from load_tests.settling import INSTANCES, Simulation

pytestmark = pytest.mark.slow


def simulate(folder, models, nodes, *, unloads=False):
    work = Counter()
    stage, lines = None, 0

    def enter(frame, event, argument):
        return count_line if "/trimaran/control/" in frame.f_code.co_filename else None

    def count_line(frame, event, argument):
        nonlocal lines
        lines += 1
        return count_line

    def connect(*arguments, connect=sqlite3.connect, **options):
        database = connect(*arguments, **options)
        database.set_trace_callback(lambda statement: work.update([(stage, "statements")]))
        return database

    @contextmanager
    def meter(name):
        nonlocal stage, lines
        stage, lines, previous = name, 0, sys.gettrace()
        sys.settrace(enter)
        try:
            yield
        finally:
            sys.settrace(previous)
            stage, work[name, "lines"] = None, lines

    async def run():
        await simulation.run(meter)
        if unloads:
            with meter("unload all"):
                await simulation.unload_all()

    simulation = Simulation(folder, models, nodes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sqlite3, "connect", connect)
        asyncio.run(run())
    return simulation, work


def test_unloading_a_model_costs_the_same_among_many(tmp_path_factory):
    _, small = simulate(tmp_path_factory.mktemp("small"), 20, 10, unloads=True)
    simulation, large = simulate(tmp_path_factory.mktemp("large"), 200, 10, unloads=True)
    assert (simulation.controller.state.revisions, simulation.controller.state.owners) == ({}, {})
    assert 9 < large["unload all", "lines"] / small["unload all", "lines"] < 11


def test_a_thousand_models_settle_on_a_hundred_nodes_with_work_in_step_with_size(tmp_path_factory):
    _, small = simulate(tmp_path_factory.mktemp("small"), 100, 10)
    simulation, large = simulate(tmp_path_factory.mktemp("large"), 1000, 100)

    assert list(simulation.ready_by_model().values()) == [INSTANCES] * 1000
    revisions = simulation.controller.catalog.build().revisions
    assert [len({instance.node for instance in each.instances}) for each in revisions] == [INSTANCES] * 1000
    assert list(Counter(each.scheduler_id for each in revisions).values()) == [250] * 4
    assert set(Counter(simulation.workers.values()).values()) == {20, 21}

    for unit in ("lines", "statements"):
        assert 9 < large["load all", unit] / small["load all", unit] < 11
        for fault in ("a worker dies", "a node is lost"):
            assert large[fault, unit] / small[fault, unit] < 1.3
