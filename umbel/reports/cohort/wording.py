"""The numbers that both a cohort's tables and its plot show: the times of the axis, the numbers at risk, the test."""

import bisect
import math

from umbel.statistics.cohort.models import Curve, LogRank, Survival
from umbel.statistics.cohort.survival import round_up

_MOST_TICKS = 8


def last_time(survival: Survival) -> float:
    """Return the time at which the longest curve ends, or 1 if no curve goes beyond zero."""
    return max((curve.times[-1] for curve in survival.curves if curve.times), default=0) or 1.0


def risk_times(survival: Survival) -> list[float]:
    """Return the times at which the numbers at risk are shown. On a grid they are known only at the grid's times."""
    end = last_time(survival)
    step = round_up(end / _MOST_TICKS)
    ticks = [float(f"{step * number:.12g}") for number in range(math.floor(end / step) + 1)]
    known = sorted({0.0, *(time for curve in survival.curves for time in curve.times)})
    if survival.resolution == "exact" or set(ticks) <= set(known):
        return ticks
    chosen = [0.0]
    for time in known:
        if time - chosen[-1] >= end / (1.5 * _MOST_TICKS):
            chosen.append(time)
    return chosen


def at_risk_text(survival: Survival, curve: Curve, time: float) -> str:
    """Return the rows that are at risk at one of the `risk_times`, or "" if the curve ends earlier with some left.

    On a grid, those are the rows that are followed beyond the time.
    """
    passed = (bisect.bisect_left if survival.resolution == "exact" else bisect.bisect_right)(curve.times, time)
    left = curve.rows - sum(curve.events[:passed]) - sum(curve.censored[:passed])
    return "" if left and time > max(curve.times, default=0) else str(left)


def p_text(test: LogRank) -> str:
    return "p < 0.001" if test.p_value < 0.001 else f"p = {test.p_value:.{3 if test.p_value < 0.1 else 2}f}"


def log_rank_name(test: LogRank) -> str:
    return "Log-rank test, stratified by site" if test.strata > 1 else "Log-rank test"


def time_text(time: float) -> str:
    return f"{time:.0f}" if time >= 1000 else f"{time:.4g}"
