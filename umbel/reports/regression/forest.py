"""The forest plot, as an SVG that stands alone, in black and white."""

import math
from collections.abc import Iterator, Sequence
from html import escape

from rich.cells import cell_len, set_cell_size

from umbel.common.wire.frames import printable
from umbel.reports.formats.svg import Axis
from umbel.reports.regression.lines import (
    Estimate,
    cells_of,
    estimate_heading,
    estimate_name,
    estimate_of,
    lines_of,
    with_minus,
)
from umbel.statistics.regression.fit import Fit

_LONGEST_LABEL = 44
_MANY_LINES = 40  # a longer plot has its axis at the top too
# A log axis's ticks below and above 1, from fine to coarse. An interval that goes further ends in an arrow.
_TICKS = (
    ((0.999, 0.998, 0.995), (1.001, 1.002, 1.005)),
    ((0.99, 0.98, 0.95), (1.01, 1.02, 1.05)),
    ((0.9, 0.8, 0.7), (1.1, 1.25, 1.5)),
    ((0.7, 0.5, 0.3), (1.5, 2, 3)),
    ((0.5, 0.2, 0.1, 0.05, 0.02), (2, 5, 10, 20, 50)),
    ((0.1, 0.01, 0.001), (10, 100, 1000)),
)
# Lengths in pixels.
_PLOT = 320
_ROW = 20
_LETTER = 7.2
_MARGIN = 12
_INDENT = 14
_GAP = 24


def forest_svg(fit: Fit) -> str:
    """Return the plot of a fit's ratios on a log axis, or of a linear regression's coefficients. It may have none."""
    lines = list(lines_of(fit))
    estimates = [estimate_of(line.term, fit, line.units) if line.term else None for line in lines]
    if not (fit.converged and any(estimates)):
        return ""
    labels = [_short(line.label) for line in lines]
    cells = [cells_of(line.term, fit, line.units) for line in lines]
    heading = estimate_heading(fit)
    left = _MARGIN + _INDENT + _width(["Variable", *labels]) + _GAP
    text_left = left + _PLOT + _GAP
    width = text_left + _width([heading, *(estimate for estimate, _ in cells)]) + _MARGIN
    if fit.estimates.errors:
        width += _width(["<0.001"]) + _MARGIN
    has_top_axis = len(lines) > _MANY_LINES
    top = 32
    bottom = top + _ROW * len(lines) + 4
    height = bottom + 50
    scale = _Scale([each for each in estimates if each], left)

    def row(y: float, label: str, indent: int, estimate: str, p_value: str) -> str:
        texts = [(label, _MARGIN + indent, "start"), (estimate, text_left, "start"), (p_value, width - _MARGIN, "end")]
        return "".join(_text(text, x, y, anchor) for text, x, anchor in texts if text)

    parts = [f'<rect width="{width}" height="{height}" fill="#fff"/>']
    parts.append(f'<g font-weight="bold">{row(18, "Variable", 0, heading, "p" if fit.estimates.errors else "")}</g>')
    for place, (line, label, estimate, cell) in enumerate(zip(lines, labels, estimates, cells, strict=True)):
        y = top + _ROW * (place + 0.5)
        if place % 2:
            parts.append(f'<rect y="{y - _ROW / 2}" width="{width}" height="{_ROW}" fill="#f4f4f4"/>')
        parts.append(row(y, label, _INDENT if line.is_level else 0, *cell))
        if estimate:
            parts += scale.marks(estimate, y)
        elif line.term and line.term.is_reference:
            parts.append(f'<circle cx="{scale.x(scale.null)}" cy="{y}" r="3.5" fill="#fff" stroke="#000"/>')
    parts.append(f'<path d="M0 {top - 2}H{width}M{left} {bottom}h{_PLOT}" stroke="#000"/>')
    parts.append(f'<path d="M{scale.x(scale.null)} {top - 2}V{bottom}" stroke="#000" stroke-dasharray="3 3"/>')
    for tick, label in scale.labelled_ticks():
        parts += [f'<path d="M{scale.x(tick)} {bottom}v5" stroke="#000"/>', _text(label, scale.x(tick), bottom + 15)]
        if has_top_axis:
            parts.append(_text(label, scale.x(tick), 18))
    name = f"{estimate_name(fit)} (log scale)" if fit.ratio else estimate_name(fit)
    parts.append(_text(name, left + _PLOT / 2, bottom + 36))
    frame = f'xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    font = 'font-family="Helvetica, Arial, sans-serif" font-size="12.5"'
    return f'<svg {frame} {font} role="img"><title>Forest plot</title>{"".join(parts)}</svg>\n'


class _Scale:
    """The horizontal axis, which begins at the pixel `left`, and has `null`, the value of no effect, within it."""

    def __init__(self, estimates: Sequence[Estimate], left: float) -> None:
        self._left = left
        self._is_log = estimates[0].is_ratio
        self.null = 1.0 if self._is_log else 0.0
        values = [
            each for one in estimates for each in (one.value, one.lower, one.upper) if each and math.isfinite(each)
        ]
        low, high = min([self.null, *values]), max([self.null, *values])
        self._ticks = _log_ticks(low, high) if self._is_log else Axis([low, high]).ticks

    def x(self, value: float) -> float:
        """Return a value's pixel. A value beyond the axis is at its end."""
        first, last = self._ticks[0], self._ticks[-1]
        value = min(max(value, first), last)
        share = math.log(value / first, last / first) if self._is_log else (value - first) / (last - first)
        return round(self._left + _PLOT * share, 1)

    def labelled_ticks(self) -> list[tuple[float, str]]:
        """Return the ticks with their labels, or every other one if the labels would touch."""
        labelled = [(tick, with_minus(f"{tick:g}")) for tick in self._ticks]
        if _width([label for _, label in labelled]) * (len(labelled) - 1) <= _PLOT:
            return labelled
        return labelled[self._ticks.index(self.null) % 2 :: 2]

    def marks(self, estimate: Estimate, y: float) -> Iterator[str]:
        """Yield the interval's line and the estimate's square, with an arrow at each end that the axis cuts off."""
        lower = estimate.value if estimate.lower is None else estimate.lower
        upper = estimate.value if estimate.upper is None else estimate.upper
        yield f'<path d="M{self.x(lower)} {y}H{self.x(upper)}" stroke="#000" stroke-width="1.3"/>'
        if lower < self._ticks[0]:
            yield f'<path class="arrow" d="M{self._left - 2} {y}l8 -4v8z"/>'
        if upper > self._ticks[-1]:
            yield f'<path class="arrow" d="M{self._left + _PLOT + 2} {y}l-8 -4v8z"/>'
        if self._ticks[0] <= estimate.value <= self._ticks[-1]:
            yield f'<rect class="estimate" x="{self.x(estimate.value) - 3:.1f}" y="{y - 3}" width="6" height="6"/>'


def _log_ticks(low: float, high: float) -> list[float]:
    """Return round ratios that enclose `low` and `high` as far as an axis can, with at least one on each side of 1."""
    below, above = next((each for each in _TICKS if each[0][-1] <= low and high <= each[1][-1]), _TICKS[-1])
    below_count = 1 + sum(tick > low for tick in below)
    above_count = 1 + sum(tick < high for tick in above)
    return [*reversed(below[:below_count]), 1.0, *above[:above_count]]


def _short(label: str) -> str:
    """Cut the middle out of a long label, whose end often tells it from its neighbours or names its units."""
    label = printable(label)  # XML has no way to write a control character
    if cell_len(label) <= _LONGEST_LABEL:
        return label
    half = _LONGEST_LABEL // 2
    return f"{set_cell_size(label, half)}…{set_cell_size(label[::-1], half - 1)[::-1]}"


def _width(texts: Sequence[str]) -> int:
    """Return about how wide the widest text is drawn. Capitals take a third more room."""
    return math.ceil(_LETTER * max(cell_len(text) + sum(map(str.isupper, text)) / 3 for text in texts))


def _text(text: str, x: float, y: float, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" dy="0.35em" text-anchor="{anchor}">{escape(text)}</text>'
