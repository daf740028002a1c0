"""What the dashboards share: their variables, and the look of a panel."""

from string import ascii_uppercase

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.common import (
    BigValueColorMode,
    DataSourceRef,
    LegendDisplayMode,
    LegendPlacement,
    SortOrder,
    StackingMode,
    TooltipDisplayMode,
)

from deploy.grafana.queries import EVERYTHING, NAMESPACE, Scope

_SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")
_TAG = "trimaran"
_ALWAYS_THERE = "trimaran_process_memory_bytes"

Panel = timeseries.Panel | stat.Panel


def page(name: str, title: str, rows: dict[str, list[Panel]], *own: dashboard.QueryVariable) -> models.Dashboard:
    others = dashboard.DashboardLink("Trimaran").type(models.DashboardLinkType.DASHBOARDS).tags([_TAG])
    board = (
        dashboard.Dashboard(f"Trimaran / {title}")
        .uid(f"trimaran-{name}")
        .tags([_TAG])
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .link(others.include_vars(True).keep_time(True))
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
    )
    for variable in (any_of("namespace", EVERYTHING, _ALWAYS_THERE), any_of("release", NAMESPACE, _ALWAYS_THERE), *own):
        board.with_variable(variable)
    number = 0
    for heading, panels in rows.items():
        board.with_row(dashboard.Row(heading).id(number := number + 1))
        for panel in panels:
            board.with_panel(panel.id(number := number + 1).span(24 // len(panels)))
    return board.build()


def one_of(label: str, scope: Scope, metric: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(label)
        .label(label.title())
        .datasource(_SOURCE)
        .query(f"label_values({scope.series(metric)}, {label})")
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(models.VariableSort.ALPHABETICAL_ASC)
    )


def any_of(label: str, scope: Scope, metric: str) -> dashboard.QueryVariable:
    everything = models.VariableOption(text="All", value="$__all")
    return one_of(label, scope, metric).multi(True).include_all(True).all_value(".*").current(everything)


def graph(title: str, unit: str, description: str, lines: dict[str, str], *, stacked: bool = False) -> Panel:
    """`lines` are queries by their legends."""
    legend = common.VizLegendOptions().show_legend(True).display_mode(LegendDisplayMode.LIST)
    panel = (
        timeseries.Panel()
        .title(title)
        .description(description)
        .datasource(_SOURCE)
        .unit(unit)
        .min(0)
        .height(8)
        .legend(legend.placement(LegendPlacement.BOTTOM))
        .tooltip(common.VizTooltipOptions().mode(TooltipDisplayMode.MULTI).sort(SortOrder.DESCENDING))
    )
    for letter, (name, query) in zip(ascii_uppercase, lines.items(), strict=False):
        panel.with_target(prometheus.Dataquery().ref_id(letter).expr(query).legend_format(name))
    if stacked:
        panel.stacking(common.StackingConfig().mode(StackingMode.NORMAL)).fill_opacity(60)
    return panel


def figure(title: str, unit: str, description: str, query: str, *, red_from: float | None = None) -> Panel:
    steps = [models.Threshold(color="green"), *([models.Threshold(value=red_from, color="red")] if red_from else [])]
    return (
        stat.Panel()
        .title(title)
        .description(description)
        .datasource(_SOURCE)
        .unit(unit)
        .height(4)
        .color_mode(BigValueColorMode.VALUE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .thresholds(dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps))
        .with_target(prometheus.Dataquery().ref_id("A").expr(query).instant())
    )
