"""Line charts side by side, as one SVG."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape

_PANEL_WIDTH, _HEIGHT = 440, 340
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 420, 40, 260  # of the axes, within a panel
_COLOURS = ("#0072b2", "#d55e00", "#666666")
_DASHES = ("none", "7 4", "2 4")  # so that lines which coincide stay visible


@dataclass(frozen=True)
class Chart:
    title: str
    x_title: str
    y_title: str
    xs: Sequence[float]
    lines: dict[str, list[float]]


def draw(charts: Sequence[Chart]) -> str:
    size = f'width="{_PANEL_WIDTH * len(charts)}" height="{_HEIGHT}"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" text-anchor="middle">',
        f'<rect {size} fill="white"/>',
    ]
    for index, chart in enumerate(charts):
        parts += [f'<g transform="translate({index * _PANEL_WIDTH})">', *_panel(chart), "</g>"]
    return "\n".join([*parts, "</svg>", ""])


def _panel(chart: Chart) -> Iterator[str]:
    highest = max(1, *(max(ys) for ys in chart.lines.values()))
    step = _round_step(highest / 5)
    steps = math.ceil(highest / step)

    def at(x: float, y: float) -> tuple[float, float]:
        across, up = x / max(chart.xs), y / (steps * step)
        return round(_LEFT + across * (_RIGHT - _LEFT), 1), round(_BOTTOM - up * (_BOTTOM - _TOP), 1)

    middle = (_LEFT + _RIGHT) / 2
    yield _text(_PANEL_WIDTH / 2, 22, chart.title, 'font-weight="bold"')
    yield _text(middle, _BOTTOM + 36, chart.x_title)
    yield _text(-(_TOP + _BOTTOM) / 2, 16, chart.y_title, 'transform="rotate(-90)"')
    for tick in range(steps + 1):
        _, y = at(0, tick * step)
        yield f'<path d="M{_LEFT} {y}H{_RIGHT}" stroke="#dddddd"/>'
        yield _text(_LEFT - 6, y + 4, f"{tick * step:,g}", 'text-anchor="end"')
    for x in chart.xs:
        yield _text(at(x, 0)[0], _BOTTOM + 16, f"{x:g}")
    for index, (name, ys) in enumerate(chart.lines.items()):
        stroke = f'fill="none" stroke="{_COLOURS[index]}" stroke-width="2.5" stroke-dasharray="{_DASHES[index]}"'
        points = " ".join("{},{}".format(*at(x, y)) for x, y in zip(chart.xs, ys, strict=True))
        yield f'<polyline points="{points}" {stroke}/>'
        left = 16 + 146 * index
        yield f'<path d="M{left} {_HEIGHT - 20}h18" {stroke}/>'
        yield _text(left + 22, _HEIGHT - 16, name, 'text-anchor="start" font-size="11"')


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {attributes}>{escape(text)}</text>'


def _round_step(at_least: float) -> float:
    power = 10.0 ** math.floor(math.log10(at_least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= at_least)
