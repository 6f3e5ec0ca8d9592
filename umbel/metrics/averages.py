"""The mean of a metric over separate test sets, such as the folds of a cross-validation, with a 95% interval.

The sets share no patient, so the mean's variance is the weighted sum of the sets' own variances (LeDell et al. 2015;
Bayle et al. 2020). The spread between the sets' values plays no part: a handful of values estimates it badly. Each
end of the interval is built from the same ends of the sets' intervals (Zou and Donner 2008), which keeps their skew.
"""

from collections.abc import Sequence

import numpy as np

from umbel.metrics.performance import Metric, metric_of


def weighted_mean(metrics: Sequence[Metric], sizes: Sequence[int]) -> Metric:
    """Return the mean of a metric over the test sets in which it is defined, weighted by their numbers of examples.

    A set that is too small or too uniform for an interval is taken to vary, for each example, as the others do. The
    mean has no interval if such sets hold most of the examples.
    """
    defined = [(each, size) for each, size in zip(metrics, sizes, strict=True) if each.value is not None]
    if not defined:
        return Metric(value=None, undefined="it is undefined in every test set")
    values, lows, highs = np.array([(each.value, each.low, each.high) for each, _ in defined], float).T
    weights = np.array([size for _, size in defined], float)
    weights /= weights.sum()
    mean = float(weights @ values)
    bounded = ~np.isnan(lows)
    if (share := weights[bounded].sum()) < 0.5:
        return metric_of(mean, "", None)
    below, above = (np.linalg.norm((weights * (ends - values))[bounded]) / np.sqrt(share) for ends in (lows, highs))
    # The mean of the true values can't lie past all of them, so this keeps the interval in the metric's range.
    low = max(mean - below, np.fmin(lows, values).min())
    high = min(mean + above, np.fmax(highs, values).max())
    return metric_of(mean, "", (low, high))
