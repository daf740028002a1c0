"""The models that the gateway's tests serve, and ways to see what they are doing."""

import time
from pathlib import Path

from tests.support.metrics_page import MetricsPage
from tests.support.server import wait_until

MODELS = Path(__file__).with_name("models")


def wait_for_mark(gate, mark):
    wait_until(gate.with_suffix(f".{mark}").exists)


def wait_for_queue(server, length):
    name = "nv_inference_pending_request_count"
    wait_until(lambda: MetricsPage(server.metrics()).value(name, model="gated") == length)


def settled(read):
    """The value, once it is above zero and has stopped changing."""
    previous, current = None, wait_until(read)
    while current != previous:
        time.sleep(0.5)
        previous, current = current, read()
    return current


def settled_tally(tally):
    return settled(lambda: tally.exists() and tally.stat().st_size)
