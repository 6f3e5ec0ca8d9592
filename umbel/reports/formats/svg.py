"""Line, scatter and bar charts as inline SVG. Every text that comes in is escaped.

Every run ends by writing a report, and Matplotlib would take longer to load and to draw than a small run trains.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from typing import Literal

COLOURS = ("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#7f7f7f", "#bcbd22", "#17becf")
GREY = "#d3d3d3"
_DASHES = ("none", "6 3", "1.5 2.5")
_MARKED = 25  # a line with fewer points than this shows each of them
_INTERVALS = 6  # the most intervals between the ticks that fit within the values' range
# Lengths in pixels.
_LETTER = 7
_MARGIN = 18
_BOTTOM = 44
_ROW = 22

Point = tuple[float, float]


@dataclass(frozen=True)
class Style:
    """How a series is drawn, both in its chart and in the legend."""

    kind: Literal["line", "dots", "bar"]
    colour: str
    dashes: str = "none"

    @classmethod
    def of_line(cls, number: int) -> "Style":
        """Return the style of a chart's line `number`. When the colours run out, they repeat with other dashes."""
        repeat, place = divmod(number, len(COLOURS))
        return cls("line", COLOURS[place], _DASHES[repeat % len(_DASHES)])


class Axis:
    """Maps values to the pixels from `start` to `end`, and has ticks at round numbers that enclose all the values."""

    def __init__(self, values: Sequence[float]) -> None:
        low, high = min(values), max(values)
        if math.isclose(low, high, rel_tol=1e-4, abs_tol=1e-30):
            room = abs(low) / 20 if abs(low) > 1e-30 else 1
            low, high = low - room, high + room
        least = high / _INTERVALS - low / _INTERVALS
        if all(isinstance(each, int) for each in values):  # such as rounds, which have no ticks between them
            least = max(least, 1)
        power = 10.0 ** math.floor(math.log10(least))
        self._step = next(power * each for each in (1, 2, 5, 10) if power * each >= least)
        self._first, self._last = math.floor(low / self._step), math.ceil(high / self._step)
        self.ticks = [number * self._step for number in range(self._first, self._last + 1)]
        self.start = self.end = 0.0

    def pixel(self, value: float) -> float:
        share = (value / self._step - self._first) / (self._last - self._first)
        return round(self.start + share * (self.end - self.start), 1)


def plot(series: Sequence[tuple[Style, Sequence[Point]]], across: str, up: str, *, width: int, height: int) -> str:
    """Return a chart of lines and dots, or "" with no finite point. `across` and `up` name its axes."""
    series = [(style, [point for point in points if all(map(math.isfinite, point))]) for style, points in series]
    if not (everything := [point for _, points in series for point in points]):
        return ""
    x, y = (Axis(values) for values in zip(*everything, strict=True))
    x.start, x.end = 26 + _LETTER * max(len(f"{tick:g}") for tick in y.ticks), width - _MARGIN
    y.start, y.end = height - _BOTTOM, _MARGIN / 2
    parts = [_x_axis(x, across, y.end, y.start)]
    for tick in y.ticks:
        parts.append(f'<path stroke="#e3e7eb" d="M{x.start} {y.pixel(tick)}H{x.end}"/>')
        parts.append(_text(f"{tick:g}", x.start - 6, y.pixel(tick), "end"))
    parts.append(f'<g transform="rotate(-90)">{_text(up, -(y.start + y.end) / 2, 9)}</g>')
    parts += [_marks(style, [(x.pixel(a), y.pixel(b)) for a, b in points]) for style, points in series]
    return _svg(parts, width, height)


def stacked_bars(rows: Sequence[tuple[str, Sequence[tuple[Style, int]]]], across: str, *, width: int) -> str:
    """Return a chart with a horizontal bar for each (name, counts) row, which has the counts from left to right."""
    x = Axis([0, max(1, *(sum(count for _, count in row) for _, row in rows))])
    x.start, x.end = 12 + _LETTER * max(len(name) for name, _ in rows), width - _MARGIN
    bottom = _ROW * len(rows)
    parts = [_x_axis(x, across, 0, bottom)]
    for place, (name, row) in enumerate(rows):
        middle = _ROW * (place + 0.5)
        parts.append(_text(name, x.start - 6, middle, "end"))
        before = 0
        for style, count in row:
            parts.append(_marks(style, [(x.pixel(before), middle), (x.pixel(before + count), middle)]))
            before += count
    return _svg(parts, width, bottom + _BOTTOM)


def legend(styles: Iterable[tuple[str, Style]]) -> str:
    """Return a line of HTML that shows each name beside a sample of its style."""
    entries = (f"<span>{_svg([_sample(style)], 24, 16)} {escape(name)}</span>" for name, style in styles)
    return f'<div class="legend">{"".join(entries)}</div>'


def _x_axis(x: Axis, name: str, top: float, bottom: float) -> str:
    """Return a chart's two axis lines, with the vertical grid lines, the ticks' values and the name of the x axis."""
    parts = [f'<path stroke="#e3e7eb" d="M{x.pixel(tick)} {top}V{bottom}"/>' for tick in x.ticks]
    widest = _LETTER * (1 + max(len(f"{tick:g}") for tick in x.ticks))
    every = math.ceil(widest * (len(x.ticks) - 1) / (x.end - x.start))  # so that long numbers don't overlap
    parts += [_text(f"{tick:g}", x.pixel(tick), bottom + 12) for tick in x.ticks[::every]]
    frame = f'<path stroke="#1d2733" fill="none" d="M{x.start} {top}V{bottom}H{x.end}"/>'
    return "".join([*parts, frame, _text(name, (x.start + x.end) / 2, bottom + 31)])


def _marks(style: Style, pixels: Sequence[Point]) -> str:
    """Return the SVG of one series. A line with few points also gets a dot at each of them."""
    if style.kind == "dots":
        return _dots(style, pixels, radius=3.5)
    if style.kind == "line" and len(pixels) < _MARKED:
        return _line(style, pixels) + _dots(style, pixels, radius=2)
    return _line(style, pixels)


def _sample(style: Style) -> str:
    return _marks(style, [(12, 8)]) if style.kind == "dots" else _line(style, [(0, 8), (24, 8)])


def _line(style: Style, pixels: Sequence[Point]) -> str:
    points = " ".join(f"{x},{y}" for x, y in pixels)
    thickness = _ROW - 5 if style.kind == "bar" else 1.8
    stroke = f'stroke="{style.colour}" stroke-width="{thickness}" stroke-dasharray="{style.dashes}"'
    return f'<polyline points="{points}" {stroke} fill="none" stroke-linejoin="round"/>'


def _dots(style: Style, pixels: Sequence[Point], *, radius: float) -> str:
    circles = "".join(f'<circle cx="{x}" cy="{y}" r="{radius}"/>' for x, y in pixels)
    return f'<g fill="{style.colour}" fill-opacity="0.8">{circles}</g>'


def _text(text: str, x: float, y: float, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" dy="0.35em" text-anchor="{anchor}">{escape(text)}</text>'


def _svg(parts: Iterable[str], width: int, height: int) -> str:
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    return f'<svg {size} font-size="12">{"".join(parts)}</svg>'
