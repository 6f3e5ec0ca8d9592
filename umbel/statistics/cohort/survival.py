"""Kaplan-Meier curves from counts on a grid of times, and the log-rank test from each site's sums."""

import bisect
import math
from collections.abc import Callable, Sequence
from statistics import NormalDist

import numpy as np
import torch
from numpy.typing import NDArray

from umbel.statistics.cohort.models import Curve, LogRank
from umbel.statistics.cohort.rows import Mask

Floats = NDArray[np.float64]
Counts = NDArray[np.int64]

GRID_STEPS = 200
_EIGHTHS = 8  # the mean time of an interval's censorings is told in eighths of it, so that it shows no patient's own
# A curve ends before a merged interval that lacks a greater share of its follow-up, since the estimate there would
# depend on when in the interval the events happened.
_MOST_LACKING = 0.2
_Z = NormalDist().inv_cdf(0.975)


def round_up(time: float) -> float:
    """Return the least of ..., 0.5, 1, 2, 5, 10, ... that is not under `time`, or 1 for a time of zero."""
    if time <= 0:
        return 1.0
    power = math.floor(math.log10(time))
    return next(number for digit in (1, 2, 5, 10, 20) if (number := float(f"{digit}e{power}")) >= time)


def public_grid(chosen: Sequence[float] | None, horizon: float) -> Floats:
    """Return the user's grid of times, or else even steps up to `horizon`."""
    if chosen:
        return np.array(chosen, np.float64)
    return np.array([float(f"{horizon * step / GRID_STEPS:.12g}") for step in range(1, GRID_STEPS + 1)])


def interval_counts(times: Floats, events: Mask, groups: Counts, count: int, grid: Floats) -> Counts:
    """Return the events and the censorings of `count` groups, with the shape (group, 2, interval).

    An interval ends at its time in `grid`, and includes that time. One more interval has all the later times.
    """
    counts = np.zeros((count, 2, len(grid) + 1), np.int64)
    np.add.at(counts, (groups, (~events).astype(int), grid.searchsorted(times)), 1)
    return counts


def safe_cuts(points: int, can_split: Callable[[int, int, int], bool]) -> list[int]:
    """Return the places in a grid of `points` times that are kept when its small intervals are merged.

    `can_split(first, cut, end)` says whether the intervals from `first` to before `end` may be split after `cut`.
    The places are tried from coarse to fine in one public order, so that different sites keep mostly the same ones.
    """
    edges = [0, points + 1]
    for edge in sorted(range(1, points + 1), key=lambda number: -(number & -number)):
        place = bisect.bisect(edges, edge)
        if can_split(edges[place - 1], edge - 1, edges[place]):
            edges.insert(place, edge)
    return [edge - 1 for edge in edges[1:-1]]


def merged_counts(counts: Counts, grid: Floats, cuts: Sequence[int]) -> Counts:
    """Merge the intervals of `interval_counts` so that they end at the grid's places `cuts`.

    The result has a third row beside the events and the censorings: the follow-up that the censored lack to the
    interval's end, in eighths of the interval. It is zero for an interval that has not been merged.
    """
    starts = [0, *(cut + 1 for cut in cuts)]
    merged = np.add.reduceat(counts, starts, axis=2)
    lacking = np.zeros_like(merged[:, 1])
    for place, (first, last) in enumerate(zip(starts, cuts, strict=False)):
        if last > first:
            shares = (grid[last] - grid[first : last + 1]) / (grid[last] - (grid[first - 1] if first else 0))
            censored = merged[:, 1, place]
            mean = counts[:, 1, first : last + 1] @ shares / np.maximum(censored, 1)
            lacking[:, place] = censored * np.rint(_EIGHTHS * mean)
    return np.concatenate([merged, lacking[:, None]], axis=1)


def kaplan_meier(group: str, times: Floats, counts: Counts, *, merged: bool = False) -> Curve:
    """Return a group's curve from its `merged_counts`, with Greenwood's variance and bands on the log-log scale.

    In a merged interval the censored count as at risk only for the part that they were followed, as in a life table.
    Otherwise a long interval would overstate survival. On a `merged` grid the median is interpolated, and its
    limits are rounded outwards to the ends of their intervals.
    """
    leaving = counts[0] + counts[1]
    at_risk = leaving[::-1].cumsum()[::-1]
    is_reliable = (at_risk > 0) & (counts[2] / _EIGHTHS <= _MOST_LACKING * at_risk)
    kept = np.flatnonzero(np.logical_and.accumulate(is_reliable[:-1]))
    events, censored, lacking = counts[:, kept]
    exposed = at_risk[kept] - lacking / _EIGHTHS
    with np.errstate(divide="ignore", invalid="ignore"):
        survival = np.cumprod(1 - np.where(events > 0, events / exposed, 0))
        variance = np.cumsum(np.where(events > 0, events / (exposed * (exposed - events)), 0))
        spread = np.where((survival > 0) & (survival < 1), _Z * np.sqrt(variance) / -np.log(survival), 0)
    lower, upper = survival ** np.exp(spread), survival ** np.exp(-spread)
    ends = times[kept]
    starts = np.append(0, ends[:-1])
    return Curve(
        group=group,
        rows=int(leaving.sum()),
        total_events=int(counts[0].sum()),
        times=ends.tolist(),
        at_risk=at_risk[kept].tolist(),
        events=events.tolist(),
        censored=censored.tolist(),
        survival=survival.tolist(),
        lower=lower.tolist(),
        upper=upper.tolist(),
        median=_interpolated_half_time(ends, survival) if merged else _half_time(ends, survival),
        median_lower=_half_time(starts if merged else ends, lower),
        median_upper=_half_time(ends, upper),
    )


def log_rank_sums(times: Floats, events: Mask, groups: Counts, count: int) -> Floats:
    """Return one stratum's observed less expected events of each group as the first row, and then their covariance."""
    counts = interval_counts(times, events, groups, count, np.unique(times))[:, :, :-1]
    at_risk = counts.sum(1)[:, ::-1].cumsum(1)[:, ::-1]
    total = at_risk.sum(0)
    deaths = counts[:, 0].sum(0)
    shares = at_risk / total
    weights = deaths * (total - deaths) / np.maximum(total - 1, 1)
    covariance = np.diag(shares @ weights) - (shares * weights) @ shares.T
    return np.vstack([counts[:, 0].sum(1) - shares @ deaths, covariance])


def log_rank(sums: Floats, strata: int) -> LogRank | None:
    """Return the test from the strata's added `log_rank_sums`, or None if no stratum compares two groups."""
    values, vectors = np.linalg.eigh(sums[1:])
    informative = values > 1e-9 * max(1.0, values.max())
    if not (freedom := int(informative.sum())):
        return None
    statistic = float(((sums[0] @ vectors[:, informative]) ** 2 / values[informative]).sum())
    tail = torch.special.gammaincc(*torch.tensor([freedom / 2, statistic / 2], dtype=torch.float64))
    return LogRank(chi_squared=statistic, degrees_of_freedom=freedom, p_value=float(tail), strata=strata)


def _half_time(times: Floats, curve: Floats) -> float | None:
    """Return the first of the times at which a falling curve has reached one half, or None if it never does."""
    reached = np.flatnonzero(curve <= 0.5 + 1e-12)
    return float(times[reached[0]]) if len(reached) else None


def _interpolated_half_time(times: Floats, curve: Floats) -> float | None:
    if (end := _half_time(times, curve)) is None:
        return None
    before = times <= end
    return float(np.interp(-0.5, -np.append(1, curve[before]), np.append(0, times[before])))
