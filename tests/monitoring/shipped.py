"""The queries that the chart ships."""

import json
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
FILES = ROOT / "deploy/helm/trimaran/files"
ALERTS_FILE = FILES / "alerts.yaml"
RULES = {rule["alert"]: rule for group in yaml.safe_load(ALERTS_FILE.read_text())["groups"] for rule in group["rules"]}
DASHBOARDS = {file.stem: json.loads(file.read_text()) for file in sorted(FILES.glob("dashboards/*.json"))}
(ADAPTER_RULE,) = yaml.safe_load((ROOT / "deploy/helm/prometheus-adapter.yaml").read_text())["rules"]["external"]


def panel_queries():
    """Each as (dashboard, panel, legend, PromQL)."""
    return [
        (name, panel["title"], target.get("legendFormat", ""), target["expr"])
        for name, board in DASHBOARDS.items()
        for panel in board["panels"]
        for target in panel.get("targets", ())
    ]
