import re
from itertools import combinations

import pytest

from deploy.grafana.pages import FOLDER, files
from tests.monitoring.shipped import DASHBOARDS, ROOT
from trimaran.control.metrics import CONTROL_FAMILIES
from trimaran.gateway.metrics import GATEWAY_FAMILIES
from trimaran.telemetry.process import PROCESS_FAMILIES


@pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")
def test_the_chart_has_what_the_source_gives():
    assert {file.name: file.read_text() for file in FOLDER.iterdir()} == files(), "run `make dashboards`"


@pytest.mark.parametrize("name", DASHBOARDS)
def test_every_query_follows_the_variables(name):
    board = DASHBOARDS[name]
    declared = {variable["name"] for variable in board["templating"]["list"]}
    for panel in (each for each in board["panels"] if each["type"] != "row"):
        assert panel["datasource"]["uid"] == "${datasource}"
        for target in panel["targets"]:
            assert {"namespace", "release"} <= set(re.findall(r"\$([a-z]+)", target["expr"])) <= declared


@pytest.mark.parametrize("name", DASHBOARDS)
def test_no_panel_covers_another(name):
    def cells(x, y, w, h):
        return {(column, row) for column in range(x, x + w) for row in range(y, y + h)}

    for first, second in combinations(DASHBOARDS[name]["panels"], 2):
        assert first["id"] != second["id"]
        assert not cells(**first["gridPos"]) & cells(**second["gridPos"]), (first["title"], second["title"])


def test_every_family_is_documented():
    manual = (ROOT / "docs/reference/metrics.md").read_text()
    families = (*CONTROL_FAMILIES, *GATEWAY_FAMILIES, *PROCESS_FAMILIES)
    assert [family.name for family in families if f"`{family.name}`" not in manual] == []
