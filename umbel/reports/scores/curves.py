"""The ROC curve and the calibration plot as standalone SVG files, in black and white and one journal column wide."""

import math
from collections.abc import Sequence
from html import escape

from umbel.metrics.performance import Metric, Performance

# Lengths in the drawing's own units, of which the whole width is printed at 89 mm.
_WIDTH = 360
_HEIGHT = 348
_LEFT = 56
_TOP = 14
_SIDE = 288
_LINE = 15
# Where an axis may end, and how many steps between round ticks lead there.
_TOPS = {0.01: 5, 0.02: 4, 0.05: 5, 0.1: 5, 0.2: 4, 0.3: 6, 0.4: 4, 0.5: 5, 0.6: 6, 0.8: 4, 1.0: 5}


class _Square:
    """A square plot whose two axes both run from 0 to `top`."""

    def __init__(self, top: float = 1.0) -> None:
        self.top = top

    def x(self, value: float) -> float:
        return round(_LEFT + _SIDE * value / self.top, 2)

    def y(self, value: float) -> float:
        return round(_TOP + _SIDE * (1 - value / self.top), 2)

    def line(self, points: Sequence[tuple[float, float]], width: float, more: str = "") -> str:
        pixels = " ".join(f"{self.x(across)},{self.y(up)}" for across, up in points)
        return f'<polyline points="{pixels}" fill="none" stroke="#000" stroke-width="{width}" {more}/>'

    def dot(self, across: float, up: float) -> str:
        return f'<circle cx="{self.x(across)}" cy="{self.y(up)}" r="3.2"/>'

    def document(self, title: str, across: str, up: str, marks: Sequence[str], notes: Sequence[str]) -> str:
        """Return the file, with the axes and the diagonal under the `marks`, and the `notes` below the plot."""
        bottom = _TOP + _SIDE
        height = _HEIGHT + _LINE * len(notes) + 4
        digits = 1 if self.top >= 0.4 else 2 if self.top >= 0.05 else 3
        parts = [
            f'<title>{escape(title)}</title><rect width="{_WIDTH}" height="{height}" fill="#fff"/>',
            self.line([(0, 0), (self.top, self.top)], 0.7, 'stroke-dasharray="4 3" stroke-opacity="0.55"'),
            f'<rect x="{_LEFT}" y="{_TOP}" width="{_SIDE}" height="{_SIDE}" fill="none" stroke="#000"/>',
        ]
        for tick in (self.top * step / _TOPS[self.top] for step in range(_TOPS[self.top] + 1)):
            parts.append(f'<path stroke="#000" d="M{self.x(tick)} {bottom}v4M{_LEFT} {self.y(tick)}h-4"/>')
            parts.append(_text(f"{tick:.{digits}f}", self.x(tick), bottom + 17, "middle"))
            parts.append(_text(f"{tick:.{digits}f}", _LEFT - 7, self.y(tick) + 4, "end"))
        parts.append(_text(across, _LEFT + _SIDE / 2, bottom + 35, "middle"))
        parts.append(f'<g transform="rotate(-90)">{_text(up, -(_TOP + _SIDE / 2), 14, "middle")}</g>')
        parts += marks
        parts += [_text(note, _LEFT, _HEIGHT + 11 + _LINE * row, "start") for row, note in enumerate(notes)]
        size = f'width="89mm" height="{89 * height / _WIDTH:.1f}mm" viewBox="0 0 {_WIDTH} {height}"'
        font = 'font-family="Helvetica, Arial, sans-serif" font-size="11.5"'
        return f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {font}>{"".join(parts)}</svg>\n'


def roc_svg(performance: Performance) -> str:
    """Return the ROC curve with the AUROC and a dot at the decision threshold, or "" if the results have no curve."""
    if not performance.roc:
        return ""
    plot = _Square()
    metrics = performance.metrics
    marks = [plot.line(performance.roc, 1.6, 'stroke-linejoin="round"')]
    notes = [_estimate("AUROC", metrics.get("auroc"), 3), _cohort(performance)]
    sensitivity, specificity = (
        metrics[name].value if name in metrics else None for name in ("sensitivity", "specificity")
    )
    if performance.threshold and sensitivity is not None and specificity is not None:
        marks.append(plot.dot(1 - specificity, sensitivity))
        notes.insert(1, f"\N{BLACK CIRCLE} Decision threshold {performance.threshold.value}")
    return plot.document("ROC curve", "1 \N{MINUS SIGN} specificity", "Sensitivity", marks, notes)


def calibration_svg(performance: Performance) -> str:
    """Return the observed against the predicted risk in each group, or "" if the results have no such curve."""
    if not (groups := performance.calibration):
        return ""
    highest = max(max(each.predicted, each.high or each.observed) for each in groups)
    plot = _Square(next(top for top in _TOPS if top >= min(1.0, highest * 1.02)))
    marks = [plot.line([(each.predicted, each.observed) for each in groups], 0.7)]
    for each in groups:
        if each.low is not None and each.high is not None:
            marks.append(plot.line([(each.predicted, each.low), (each.predicted, each.high)], 1))
        marks.append(plot.dot(each.predicted, each.observed))
    bars = "" if groups[0].low is None else ", with 95% CI"
    notes = [
        _estimate("Intercept", performance.metrics.get("calibration_intercept"), 2),
        _estimate("Slope", performance.metrics.get("calibration_slope"), 2),
        f"{len(groups)} groups by predicted risk{bars}" if len(groups) > 1 else f"One group{bars}",
        _cohort(performance),
    ]
    return plot.document("Calibration plot", "Predicted risk", "Observed proportion", marks, notes)


def _estimate(name: str, metric: Metric | None, digits: int) -> str:
    if metric is None or metric.value is None or not math.isfinite(metric.value):
        return f"{name} undefined"
    interval = "" if metric.low is None else f" (95% CI {metric.low:z.{digits}f} to {metric.high:z.{digits}f})"
    return f"{name} {metric.value:z.{digits}f}{interval}".replace("-", "\N{MINUS SIGN}")


def _cohort(performance: Performance) -> str:
    which = "External data" if performance.external else "Test data"
    return f"{which}: n = {performance.n:,}, with {performance.events:,} positive"


def _text(text: str, x: float, y: float, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'
