"""Plots as inline SVG. Every piece of text is escaped here, and the page's style sheet gives the colours."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from trimaran.analyzer.reports.text import number

_WIDTH = 920
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 24, 28, 46
_CURVES_HEIGHT = 380
_BAR_PITCH, _BAR_HEIGHT = 28, 18
_CHARACTER_WIDTH = 7


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    hint: str  # shown on hovering
    label: str = ""


@dataclass(frozen=True)
class Curve:
    name: str
    colour: str  # a class of the style sheet
    points: list[Point]


def curves(lines: Sequence[Curve], x_title: str, y_title: str, limit: float | None) -> str:
    """The y axis is logarithmic, since latency leaps at saturation. Later curves are drawn on top."""
    points = [point for line in lines for point in line.points]
    x_ticks = _linear_ticks(max(point.x for point in points))
    y_ticks = _log_ticks([point.y for point in points] + ([limit] if limit else []))
    right, bottom = _WIDTH - _RIGHT, _CURVES_HEIGHT - _BOTTOM

    def x_at(value: float) -> float:
        return _LEFT + (right - _LEFT) * value / x_ticks[-1]

    def y_at(value: float) -> float:
        return bottom - (bottom - _TOP) * math.log(value / y_ticks[0]) / math.log(y_ticks[-1] / y_ticks[0])

    parts = [_text(0, 12, y_title, "start"), _text((_LEFT + right) / 2, _CURVES_HEIGHT - 6, x_title)]
    for tick in x_ticks:
        parts += [_rule(x_at(tick), _TOP, x_at(tick), bottom), _text(x_at(tick), bottom + 18, _tick(tick))]
    for tick in y_ticks:
        parts += [_rule(_LEFT, y_at(tick), right, y_at(tick)), _text(_LEFT - 8, y_at(tick) + 4, _tick(tick), "end")]
    if limit:
        parts.append(_rule(_LEFT, y_at(limit), right, y_at(limit), "limit"))
        parts.append(_text(right - 6, y_at(limit) - 6, f"limit, {_tick(limit)} ms", "end"))
    labels: dict[tuple[float, float], str] = {}
    for line in lines:
        places = [(x_at(point.x), y_at(point.y)) for point in line.points]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
        parts.append(f'<g class="{line.colour}"><polyline points="{path}"/>')
        for point, (x, y) in zip(line.points, places, strict=True):
            parts.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4"><title>{escape(point.hint)}</title></circle>')
            if point.label and all(abs(x - a) > 28 or abs(y - b) > 14 for a, b in labels):
                labels[x, y] = point.label
        parts.append("</g>")
    parts += [_text(x - 4, y - 9, label, "end") for (x, y), label in labels.items()]
    legend = {line.name: line.colour for line in reversed(lines)}
    return _figure(parts, _CURVES_HEIGHT, f"{y_title} against {x_title}", legend)


def bars(rows: Sequence[tuple[str, Sequence[float]]], layers: dict[str, str], title: str) -> str:
    """Each row has a label, and a value for each layer. `layers` gives their names and colours."""
    left = max(len(label) for label, _ in rows) * _CHARACTER_WIDTH + 16
    right, bottom = _WIDTH - 64, len(rows) * _BAR_PITCH + 4
    ticks = _linear_ticks(max(sum(values) for _, values in rows))
    scale = (right - left) / ticks[-1]
    parts = [_text((left + right) / 2, bottom + _BOTTOM - 6, title)]
    for tick in ticks:
        x = left + tick * scale
        parts += [_rule(x, 0, x, bottom), _text(x, bottom + 18, _tick(tick))]
    for index, (label, values) in enumerate(rows):
        x, y = left, index * _BAR_PITCH + 6
        parts.append(_text(left - 8, y + 13, label, "end"))
        for (name, colour), value in zip(layers.items(), values, strict=True):
            box = f'x="{x:.1f}" y="{y}" width="{value * scale:.1f}" height="{_BAR_HEIGHT}"'
            parts.append(f'<rect class="{colour}" {box}><title>{escape(name)}: {number(value)}</title></rect>')
            x += value * scale
        parts.append(_text(x + 6, y + 13, number(sum(values)), "start"))
    return _figure(parts, bottom + _BOTTOM, title, layers)


def _figure(parts: list[str], height: int, title: str, legend: dict[str, str]) -> str:
    keys = "".join(f'<span><i class="{colour}"></i>{escape(name)}</span>' for name, colour in legend.items())
    picture = f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
    return f"<figure><figcaption>{keys}</figcaption>{picture}</figure>"


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _rule(x1: float, y1: float, x2: float, y2: float, kind: str = "grid") -> str:
    return f'<line class="{kind}" x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}"/>'


def _tick(value: float) -> str:
    return f"{value:,.10g}"


def _linear_ticks(most: float) -> list[float]:
    """Round values from 0 to `most` or just past it."""
    most = most or 1
    unit = 10.0 ** math.floor(math.log10(most / 6))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if most / (unit * factor) <= 6)
    return [index * step for index in range(math.ceil(most / step) + 1)]


def _log_ticks(values: list[float]) -> list[float]:
    """Round values that enclose these."""
    low, high = min(values) / 1.01, max(values) * 1.01
    factors = (1, 2, 5) if high / low < 2000 else (1,)
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    ticks = [factor * 10.0**power for power in powers for factor in factors]
    first, last = max(tick for tick in ticks if tick <= low), min(tick for tick in ticks if tick >= high)
    return [tick for tick in ticks if first <= tick <= last]
