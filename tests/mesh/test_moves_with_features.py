"""What a scheduler does to a queued request is done once, though the request changes schedulers."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.end_to_end.probes import EXPLICIT, Probes, ask, stream
from tests.mesh.parts import Mesh
from tests.support.server import TIMEOUT_S, wait_until

pytestmark = pytest.mark.slow

MODELS = {
    "cached": "response_cache { enable: true }",
    "ordered": "dynamic_batching { preserve_ordering: true }",
    "reshaped": "",
    "limited": "",
}


def edit_config(probes, model, old, new):
    config = probes.repository / model / "config.pbtxt"
    assert old in config.read_text()
    config.write_text(config.read_text().replace(old, new))


def queued(scheduler):
    lines = scheduler.metrics().splitlines()
    return sum(int(line.split()[-1]) for line in lines if line.startswith("nv_inference_pending_request_count"))


def test_queued_requests_move_with_a_cache_an_order_a_reshape_and_a_rate_limit(tmp_path):
    probes = Probes(tmp_path)
    for model, config in MODELS.items():
        probes.add(model, config, instances=2 if model == "limited" else 1)
    edit_config(probes, "reshaped", "dims: 1 }\noutput", "dims: 1 reshape { shape: [1, 1] } }\noutput")
    edit_config(probes, "limited", "KIND_CPU", 'KIND_CPU rate_limiter { resources { name: "R" count: 1 } }')
    flags = (*EXPLICIT, "--cache-config=local,size=100000", "--rate-limit=execution_count", "--exit-timeout-secs=300")
    with Mesh(probes.repository, tmp_path, *flags, env=probes.env) as mesh, ThreadPoolExecutor(9) as threads:
        _, old, gateway = mesh.add("control", "scheduler", "gateway")
        texts = ["held", "second", "third"]
        unordered = MODELS.keys() - {"ordered"}
        with ExitStack() as streams:
            with probes.gate("held").closed() as gate:
                next_report = streams.enter_context(stream(gateway, "ordered", *texts))
                answers = [threads.submit(ask, gateway, model, "held") for model in unordered]
                wait_until(lambda: len(gate.visitors) == len(MODELS))
                answers += [threads.submit(ask, gateway, model, text) for text in texts[1:] for model in unordered]
                wait_until(lambda: queued(old) == 2 * len(MODELS))
                [new] = mesh.add("scheduler")
                old.terminate()
                wait_until(lambda: new.models == MODELS.keys() and queued(old) == 0)
            assert [next_report()["text"] for _ in texts] == texts
        assert [answer.result()["text"] for answer in answers] == [text for text in texts for _ in unordered]
        assert old.process.wait(TIMEOUT_S) == 0

        visits = len(probes.gate("second").visitors)
        assert visits == len(MODELS)
        assert ask(gateway, "cached", "second")["text"] == "second"
        assert len(probes.gate("second").visitors) == visits
        assert "Traceback" not in old.log + new.log
