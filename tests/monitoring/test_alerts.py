"""`promtool test rules` on made-up series, one sample a minute. test_prometheus.py checks them against real ones."""

import subprocess

import pytest
import yaml

from tests.monitoring.shipped import ALERTS_FILE, ROOT, RULES
from tests.support.server import peer

OK, BROKEN = (f'trimaran_gateway_requests_total{{model="m",code="{code}"}}' for code in ("OK", "INTERNAL"))
SUCCESSES, MISSED = 'nv_inference_request_success{model="m"}', 'trimaran_missed_targets_total{model="m"}'
CANCELLED, REFUSED = OK.replace("OK", "CANCELLED"), 'trimaran_gateway_refusals_total{model="m",code="UNAVAILABLE"}'
FAILURES, TURNED_AWAY = 'nv_inference_request_failure{model="m"}', 'trimaran_refusals_total{model="m"}'
QUEUED = 'nv_inference_pending_request_count{model="m"}'
USED, TOTAL = (f'nv_gpu_memory_{amount}_bytes{{gpu_uuid="g"}}' for amount in ("used", "total"))
LOOPING, RESTARTS = 'trimaran_model_crash_looping{model="m"}', 'trimaran_instance_restarts_total{model="m"}'
READY, INSTANCES = 'trimaran_model_ready{model="m"}', 'trimaran_instances{model="m"}'
CONTROL, GATEWAY = (f'trimaran_process_memory_bytes{{part="{part}"}}' for part in ("control", "gateway"))

HEALTHY = {
    OK: "0+1000x60",
    BROKEN: "0+1x60",
    SUCCESSES: "0+1000x60",
    MISSED: "0+5x60",
    **dict.fromkeys((CANCELLED, REFUSED, FAILURES, TURNED_AWAY), "0x60"),
    QUEUED: "3x60",
    USED: "900x60",
    TOTAL: "1000x60",
    LOOPING: "0x60",
    RESTARTS: "0x60",
    INSTANCES: "2x60",
    READY: "1x60",
    CONTROL: "1x60",
    GATEWAY: "1x60",
}
# The alert, what differs from HEALTHY, and what it says after 40 minutes.
TROUBLE = [
    ("RequestsFailing", {BROKEN: "0+250x60"}, "20% of the requests to m fail"),
    ("RequestsFailing", {OK: "0x60", BROKEN: "0x60", REFUSED: "0+9x60"}, "100% of the requests to m fail"),
    ("CallersGivingUp", {BROKEN: "0x60", CANCELLED: "0+3000x60"}, "75% of the requests to m are cancelled or time out"),
    ("LatencyTargetMissed", {MISSED: "0+100x60"}, "10% of the requests to m miss its latency target"),
    (
        "LatencyTargetMissed",
        {SUCCESSES: "0x60", FAILURES: "0+9x60", MISSED: "0+9x60"},
        "100% of the requests to m miss its latency target",
    ),
    ("QueueGrowing", {QUEUED: "0x28 0+50x7 400x20"}, "The queue of m keeps growing, and holds 400 requests"),
    ("GpuMemoryGrowing", {USED: "300+10x60"}, "At this rate g runs out of memory within two hours"),
    ("CrashLoop", {LOOPING: "0x30 1x30"}, "The instances of m keep dying"),
    ("CrashLoop", {RESTARTS: "0+1x60"}, "The instances of m keep dying"),
    ("ModelNotReady", {READY: "1x20 0x40"}, "No version of m is ready"),
    ("ControlAway", {CONTROL: "1x20"}, "Control does not report, so no model loads and no dead instance is replaced"),
]
HARMLESS = {
    "nothing happens": {},
    "nobody calls": dict.fromkeys((OK, BROKEN, SUCCESSES, MISSED), "7x60"),
    "some callers cancel": {CANCELLED: "0+500x60"},
    "callers send bad input": {REFUSED.replace("UNAVAILABLE", "INVALID_ARGUMENT"): "0+1000x60"},
    "a burst is queued and worked off": {QUEUED: "0x20 500 400 100 0x40"},
    "a deep queue is steady": {QUEUED: "200x60"},
    "a model is loaded on the GPU": {USED: "100x20 900x40"},
    "a node takes its instances with it": {RESTARTS: "0x20 20x40", INSTANCES: "20x60"},
    "a load takes five minutes": {READY: "0x5 1x55"},
    "control restarts": {CONTROL: "1x20 stale _ 1x40"},
}


def check(folder, changes, **expectations):
    series = [{"series": name, "values": values} for name, values in (HEALTHY | changes).items()]
    tests = {"rule_files": [str(ALERTS_FILE)], "tests": [{"interval": "1m", "input_series": series, **expectations}]}
    (file := folder / "tests.yaml").write_text(yaml.safe_dump(tests))
    done = subprocess.run([peer("promtool"), "test", "rules", file], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("alert", "changes", "summary"), TROUBLE)
def test_trouble_fires_its_alert_and_no_other(tmp_path, alert, changes, summary):
    rule = RULES[name := f"Trimaran{alert}"]
    subject = {"GpuMemoryGrowing": {"gpu_uuid": "g"}, "ControlAway": {}}.get(alert, {"model": "m"})
    fired = {"exp_labels": rule["labels"] | subject, "exp_annotations": rule["annotations"] | {"summary": summary}}
    expected = [{"alertname": each, "eval_time": "40m", "exp_alerts": [fired] * (each == name)} for each in RULES]
    check(tmp_path, changes, alert_rule_test=expected)


@pytest.mark.slow
@pytest.mark.parametrize("changes", HARMLESS.values(), ids=HARMLESS)
def test_no_alert_ever_fires_when(tmp_path, changes):
    ever = {"expr": 'max_over_time(ALERTS{alertstate="firing"}[1h])', "eval_time": "60m", "exp_samples": []}
    check(tmp_path, changes, promql_expr_test=[ever])


def test_every_alert_is_tried_and_has_a_runbook_entry():
    assert {f"Trimaran{alert}" for alert, *_ in TROUBLE} == set(RULES)
    manual = (ROOT / "docs/guides/operations.md").read_text()
    for name, rule in RULES.items():
        assert f"\n### {name}\n" in manual
        assert rule["annotations"]["runbook"] == f"docs/guides/operations.md#{name.lower()}"
