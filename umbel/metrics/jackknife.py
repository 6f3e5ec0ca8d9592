"""A paired test of whether one model beats another on the same patients, which works for any metric.

`differences.py` serves the metrics that sites can pool, from each example's part in their sums. This test needs only a
function that scores some examples, so it also serves a task's own metric. It pays for that with more evaluations.
"""

import math

import numpy as np

from umbel.metrics.intervals import parts_of_patients
from umbel.metrics.terms import Array

_MOST_GROUPS = 20
_ROUNDING = 1e-4  # a standard error below this share of the lead is the rounding of a float32 metric


def jackknife_samples(indices: Array, patients: Array) -> list[Array]:
    """Split the patients into at most 20 groups, and return for each group the `indices` of all the other examples.

    One patient alone gives no samples, since nothing would be left to score.
    """
    groups = parts_of_patients(indices, patients, _MOST_GROUPS)
    return [indices[~np.isin(indices, group)] for group in groups] if len(groups) > 1 else []


def p_value_of_lead(lead: float, on_samples: Array) -> float:
    """Return the one-sided p-value of a model's lead over another, with the jackknife's standard error.

    For a metric that is a mean, and patients with one example each, the statistic is that of the paired t-test. The
    p-value is 1 if the metric is undefined on any sample, as an AUROC is without the only patient who has the outcome.

    Args:
        lead: The first model's metric less the second's, on all the examples, with a sign such that more is better.
        on_samples: The same on each of `jackknife_samples`.
    """
    from scipy.special import stdtr

    groups = len(on_samples)
    if not (groups and math.isfinite(lead) and np.isfinite(on_samples).all()):
        return 1.0
    squares = np.square(on_samples - on_samples.mean())
    error = math.sqrt(squares.sum() * (groups - 1) / groups)
    if error <= _ROUNDING * abs(lead):
        # All groups agree exactly, as two right answers do. That shows no spread, so only the sign test applies.
        return 0.5**groups if lead > 0 else 1.0
    # Where the models differ on a few patients only, or an outcome is rare, the standard error rests on those few. So
    # the degrees of freedom follow the effective number of groups, (sum of squares)² / (sum of fourth powers).
    freedom = min(groups - 1, 1 / float(np.square(squares / squares.sum()).sum()))
    return float(stdtr(freedom, -lead / error))
