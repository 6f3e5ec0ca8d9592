"""Evaluation metrics, computed from sums that add up across sites.

A site evaluates a model and gets `Scores`. It sends `Scores.sums()`, the server adds the sites' sums, and
`pooled_metrics` turns the totals into the metrics of all the examples together. Intervals take a second round: each
site gets the totals back and sends `Scores.spread_sums()`, from whose totals `pooled_intervals` builds them.
"""

from umbel.metrics.intervals import Interval, intervals_of, patients_of, pooled_intervals, spread_sums_of
from umbel.metrics.scores import Scores, as_scores, classification_metrics, pooled_metrics, spread_shapes
from umbel.metrics.terms import Sums, example_count

__all__ = [
    "Interval",
    "Scores",
    "Sums",
    "as_scores",
    "classification_metrics",
    "example_count",
    "intervals_of",
    "patients_of",
    "pooled_intervals",
    "pooled_metrics",
    "spread_shapes",
    "spread_sums_of",
]
