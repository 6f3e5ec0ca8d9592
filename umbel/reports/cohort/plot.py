"""The Kaplan-Meier plot, as an SVG that stands alone: curves, bands, a legend, the test and the numbers at risk."""

from collections.abc import Iterator, Sequence
from html import escape

from umbel.common.wire.frames import printable
from umbel.reports.cohort.wording import at_risk_text, last_time, log_rank_name, p_text, risk_times, time_text
from umbel.statistics.cohort.models import Curve, Survival

# Okabe and Ito's colours, which readers with colour blindness can tell apart. The dashes serve a print in grey.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DASHES = ("none", "7 3", "2 2.5", "8 3 2 3")
_MOST_BANDS = 4  # more bands would hide one another
_MOST_MARKS = 300  # of censored times on one curve
_LONGEST_NAME = 28
# Lengths in pixels.
_WIDTH = 520
_HEIGHT = 320
_TOP = 34
_ROW = 19
_LETTER = 7.5
_SAMPLE = 26


def survival_svg(survival: Survival, by: str | None = None) -> str:
    """Return the plot of these curves. `by` is the column that their groups are of.

    The table of the numbers at risk has a sample of each curve's line, and so is the legend too.
    """
    names = [_short(curve.group) for curve in survival.curves]
    left = max(70, _SAMPLE + 44 + _LETTER * max(map(len, names)))
    plot = _Plot(survival, left)
    table_top = _TOP + _HEIGHT + 66
    width, height = round(left + _WIDTH + 28), table_top + _ROW * len(names) + 16
    parts = [f'<rect width="{width}" height="{height}" fill="#fff"/>', *plot.axes()]
    if test := survival.log_rank:
        parts.append(_text(f"{log_rank_name(test)}: {p_text(test)}", left + _WIDTH, 16, "end"))
    heading = f"Number at risk, by {_short(by)}" if by and len(names) > 1 else "Number at risk"
    parts.append(f'<g font-weight="bold">{_text(heading, 10, table_top, "start")}</g>')
    for place, (name, curve) in enumerate(zip(names, survival.curves, strict=True)):
        colour = _COLOURS[place % len(_COLOURS)]
        line = f'fill="none" stroke="{colour}" stroke-width="1.8" stroke-dasharray="{_DASHES[place % len(_DASHES)]}"'
        y = table_top + _ROW * (place + 1)
        parts += [*plot.curve(curve, colour, line), f'<path d="M10 {y}h{_SAMPLE}" {line}/>']
        parts.append(_text(name, 16 + _SAMPLE, y, "start"))
        parts += [_text(at_risk_text(survival, curve, time), plot.x(time), y) for time in plot.times]
    frame = f'xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    font = 'font-family="Helvetica, Arial, sans-serif" font-size="13"'
    return f'<svg {frame} {font} role="img"><title>Kaplan-Meier curves</title>{"".join(parts)}</svg>\n'


class _Plot:
    """The area with the curves, whose left edge is at the pixel `left`."""

    def __init__(self, survival: Survival, left: float) -> None:
        self._survival = survival
        self._left = left
        self._end = last_time(survival)
        self._has_bands = len(survival.curves) <= _MOST_BANDS and any(curve.lower for curve in survival.curves)
        self.times = risk_times(survival)

    def x(self, time: float) -> float:
        return round(self._left + _WIDTH * time / self._end, 1)

    def y(self, share: float) -> float:
        return round(_TOP + _HEIGHT * (1 - share), 1)

    def axes(self) -> Iterator[str]:
        left, bottom = self._left, self.y(0)
        shares = [fifth / 5 for fifth in range(6)]
        ticks = [*(f"M{self.x(time)} {bottom}v5" for time in self.times), *(f"M{left} {self.y(s)}h-5" for s in shares)]
        yield f'<path d="M{left} {_TOP}V{bottom}h{_WIDTH}{"".join(ticks)}" fill="none" stroke="#000"/>'
        yield from (_text(time_text(time), self.x(time), bottom + 16) for time in self.times)
        yield from (_text(f"{share:.1f}", left - 9, self.y(share), "end") for share in shares)
        yield _text(_short(self._survival.time), left + _WIDTH / 2, bottom + 38)
        label = "Survival probability (95% CI)" if self._has_bands else "Survival probability"
        yield f'<g transform="rotate(-90)">{_text(label, -self.y(0.5), left - 46)}</g>'

    def curve(self, curve: Curve, colour: str, line: str) -> Iterator[str]:
        if self._has_bands:
            around = [*self._points(curve.times, curve.upper), *reversed(self._points(curve.times, curve.lower))]
            yield f'<polygon points="{" ".join(around)}" fill="{colour}" fill-opacity="0.14"/>'
        yield f'<polyline points="{" ".join(self._points(curve.times, curve.survival))}" {line}/>'
        points = list(zip(curve.times, curve.survival, curve.censored, strict=True))
        if self._survival.resolution == "merged":
            yield from (f'<circle cx="{self.x(t)}" cy="{self.y(s)}" r="2.2" fill="{colour}"/>' for t, s, _ in points)
        elif self._survival.resolution == "exact":
            marks = [f"M{self.x(time)} {self.y(share)}m0 -3.5v7" for time, share, censored in points if censored]
            if 0 < len(marks) <= _MOST_MARKS:
                yield f'<path d="{"".join(marks)}" stroke="{colour}"/>'

    def _points(self, times: Sequence[float], shares: Sequence[float]) -> list[str]:
        """Return a curve's corners. It falls in steps, except across merged intervals, where steps would be high."""
        points = [(0.0, 1.0)]
        for time, share in zip(times, shares, strict=True):
            if self._survival.resolution != "merged":
                points.append((time, points[-1][1]))
            points.append((time, share))
        return list(dict.fromkeys(f"{self.x(time)},{self.y(share)}" for time, share in points))


def _short(name: str) -> str:
    name = printable(name)  # XML has no way to write a control character
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"


def _text(text: str, x: float, y: float, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" dy="0.35em" text-anchor="{anchor}">{escape(text)}</text>'
