"""The benchmarks' plots, as SVG."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape

_PANEL_WIDTH, _HEIGHT = 440, 340
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 420, 40, 260  # of the axes, within a panel
_BARS_WIDTH, _BARS_LEFT, _BARS_RIGHT, _BAR_PITCH = 760, 250, 700, 24
_COLOURS = ("#0072b2", "#d55e00", "#666666")
_DASHES = ("none", "7 4", "2 4")  # so that lines which coincide stay visible


@dataclass(frozen=True)
class Chart:
    title: str
    x_title: str
    y_title: str
    xs: Sequence[float]
    lines: dict[str, list[float]]


@dataclass(frozen=True)
class Ratio:
    name: str
    median: float
    lowest: float
    highest: float

    def __str__(self) -> str:
        return f"{self.median:.2f} ({self.lowest:.2f} to {self.highest:.2f})"


def draw(charts: Sequence[Chart]) -> str:
    """Line charts, side by side."""
    parts = []
    for index, chart in enumerate(charts):
        parts += [f'<g transform="translate({index * _PANEL_WIDTH})">', *_panel(chart), "</g>"]
    return _svg(_PANEL_WIDTH * len(charts), _HEIGHT, parts)


def draw_ratios(title: str, ratios: Sequence[Ratio]) -> str:
    """A bar for each ratio, with a whisker for its range. The line at 1 is the rival."""
    most = math.ceil(max(ratio.highest for ratio in ratios))
    bottom = _TOP + _BAR_PITCH * len(ratios)

    def across(ratio: float) -> float:
        return round(_BARS_LEFT + ratio / most * (_BARS_RIGHT - _BARS_LEFT), 1)

    parts = [_text(_BARS_WIDTH / 2, 22, title, 'font-weight="bold"')]
    for tick in range(most + 1):
        parts.append(f'<path d="M{across(tick)} {_TOP}V{bottom}" stroke="#dddddd"/>')
        parts.append(_text(across(tick), bottom + 16, str(tick)))
    for index, ratio in enumerate(ratios):
        y = _TOP + _BAR_PITCH * (index + 0.5)
        parts += [
            _text(_BARS_LEFT - 8, y + 4, ratio.name, 'text-anchor="end"'),
            f'<path d="M{_BARS_LEFT} {y}H{across(ratio.median)}" stroke="#56b4e9" stroke-width="16"/>',
            f'<path d="M{across(ratio.lowest)} {y}H{across(ratio.highest)}" stroke="black"/>',
            _text(_BARS_RIGHT + 28, y + 4, f"{ratio.median:.2f}"),
        ]
    parts.append(f'<path d="M{across(1)} {_TOP}V{bottom}" stroke="{_COLOURS[1]}" stroke-width="2"/>')
    return _svg(_BARS_WIDTH, bottom + 28, parts)


def _svg(width: int, height: int, parts: list[str]) -> str:
    size = f'width="{width}" height="{height}"'
    font = 'font-family="sans-serif" font-size="12" text-anchor="middle"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>'
    return "\n".join([start, f'<rect {size} fill="white"/>', *parts, "</svg>", ""])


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
