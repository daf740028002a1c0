from time import monotonic_ns

from tests.support.metrics_page import MetricsPage
from trimaran.gateway.metrics import GatewayMetrics
from trimaran.model.errors import Code, internal
from trimaran.model.request import Response, failed
from trimaran.wire.messages import Answer


def with_calls(model, count):
    metrics = GatewayMetrics(0)
    metrics.follow([model])
    metrics.open.update(dict.fromkeys(range(1, count + 1), (model, monotonic_ns() - 60 * 10**9)))
    return metrics


def test_a_request_counts_once_however_it_ends():
    metrics = with_calls("m", 3)
    metrics.count_responses([Response(1, [], final=False), Answer(2), Response(3, [], final=False)])
    metrics.count_failure(3, Code.CANCELLED)
    metrics.count_responses([Response(1, []), failed(2, internal("it broke").failure), Response(3, [])])
    metrics.count_failure(1, Code.CANCELLED)

    page = MetricsPage(metrics.render())
    assert page.by("code", "trimaran_gateway_requests_total") == {
        "OK": 1,
        "INTERNAL": 1,
        "CANCELLED": 1,
        "UNAVAILABLE": 0,
    }
    buckets = page.by("le", "trimaran_gateway_duration_seconds_bucket")
    assert (buckets["50"], buckets["+Inf"]) == (0, 1)
    assert not metrics.open


def test_requests_that_outlive_their_model_leave_nothing():
    metrics = with_calls("gone", 2)
    metrics.follow([])
    metrics.count_responses([Response(1, [])])
    metrics.count_failure(2, Code.CANCELLED)
    assert "gone" not in metrics.render()
    assert not metrics.open


def test_a_models_name_stays_text():
    name = 'a",le="1"} 1\n# HELP b \\'
    page = MetricsPage(with_calls(name, 0).render())
    assert {sample.labels["model"] for sample in page.samples} == {name, ""}
    assert len(page.by("le", "trimaran_gateway_duration_seconds_bucket", model=name)) == 20
