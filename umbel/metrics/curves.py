"""What follows from the summed histogram of a two-class model's scores: its curves, and a decision threshold."""

import math
from typing import NamedTuple

import numpy as np

from umbel.metrics.classification import Histogram

_ROC_STEPS = 400  # along both axes together. Leaving out the points between moves the curve by under 0.005.
_MOST_GROUPS = 10
_SMALLEST_GROUP = 20
_Z = 1.959964


class RiskGroup(NamedTuple):
    """A point of a calibration curve: the examples of neighbouring risks, such as a decile.

    Attributes:
        n: The number of examples.
        predicted: Their mean predicted risk.
        observed: The share of them that is positive.
        low: The lower end of that share's 95% Wilson interval, if the examples are independent.
        high: The upper end.
    """

    n: int
    predicted: float
    observed: float
    low: float | None
    high: float | None


def roc_curve(histogram: Histogram) -> list[tuple[float, float]]:
    """Return the ROC curve's points (1 - specificity, sensitivity), from (0, 0) to (1, 1)."""
    _, negatives, positives = histogram.bins()
    across, up = (np.append(0, counts[::-1].cumsum()) / counts.sum() for counts in (negatives, positives))
    steps = np.floor((across + up) / 2 * _ROC_STEPS)
    moved = np.diff(steps) > 0
    kept = np.append(True, moved) | np.append(moved, True)  # both ends of each long segment, such as one of ties
    return list(zip(across[kept].round(6).tolist(), up[kept].round(6).tolist(), strict=True))


def calibration_curve(histogram: Histogram, *, independent: bool) -> list[RiskGroup]:
    """Return the predicted and the observed risk in up to ten groups of about equal size, from the lowest risk up.

    The groups get intervals only if the examples are `independent`, as they are with one for each patient.
    """
    log_odds, negatives, positives = histogram.bins()
    counts = negatives + positives
    wanted = min(_MOST_GROUPS, max(1, int(counts.sum()) // _SMALLEST_GROUP))
    groups = ((counts.cumsum() - counts / 2) / counts.sum() * wanted).astype(int)
    risks = 1 / (1 + np.exp(-log_odds))
    found = []
    for group in np.unique(groups):
        own = groups == group
        n = int(counts[own].sum())
        observed = float(positives[own].sum() / n)
        low, high = _wilson(observed, n) if independent else (None, None)
        found.append(RiskGroup(n, float(f"{counts[own] @ risks[own] / n:.6g}"), observed, low, high))
    return found


def youden_threshold(histogram: Histogram) -> float | None:
    """Return the probability at which sensitivity plus specificity is greatest, or None if all scores are alike.

    Any number between two neighbouring scores would do, so the result is the one near their middle that is shortest to
    write, with at least two digits.
    """
    log_odds, negatives, positives = histogram.bins()
    if len(log_odds) < 2:
        return None
    index = negatives.cumsum() / negatives.sum() - positives.cumsum() / positives.sum()
    below = int(index[:-1].argmax())
    edges = (log_odds[below] + histogram.width / 2, log_odds[below + 1] - histogram.width / 2)
    low, middle, high = (1 / (1 + math.exp(-each)) for each in (edges[0], sum(edges) / 2, edges[1]))
    slack = histogram.width / 100 * middle * (1 - middle)  # neighbouring bins have no gap between them
    rounded = (float(f"{middle:.{digits}g}") for digits in range(2, 18))
    return next((each for each in rounded if low - slack <= each <= high + slack and each < 1), middle)


def _wilson(share: float, n: int) -> tuple[float, float]:
    centre = share + _Z**2 / (2 * n)
    half = _Z * math.sqrt(share * (1 - share) / n + _Z**2 / (4 * n * n))
    return max(0.0, (centre - half) / (1 + _Z**2 / n)), min(1.0, (centre + half) / (1 + _Z**2 / n))
