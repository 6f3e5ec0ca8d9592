"""The differences between two models' metrics on the same patients, with paired 95% intervals, from sums.

A patient's influence on a difference is the difference of the patient's influences on the two metrics. For the AUROC
these are DeLong's placements, which makes the interval that of DeLong's paired test, with patients as clusters.
"""

import math
from collections.abc import Mapping

import numpy as np
import torch
from pydantic import BaseModel

from umbel.metrics.intervals import Evaluate, has_terms_by_example, standard_errors, summed_over_parts
from umbel.metrics.performance import Decision
from umbel.metrics.scores import CLUSTERS, SPREAD, Scores, as_scores, finished, spread_shapes
from umbel.metrics.terms import EXAMPLES, Array, Sums, as_arrays, example_count, in_ascii

Pair = tuple[Sums, Sums]  # the pooled sums of the two models


class Difference(BaseModel):
    """One metric of two models. `difference` is the first's less the second's, and has the interval and the p-value."""

    first: float
    second: float
    difference: float
    low: float | None = None
    high: float | None = None
    p_value: float | None = None


class Differences(BaseModel):
    """Two models' results on the same test examples.

    Attributes:
        n: The number of examples.
        metrics: Each metric that is computed from sums and is defined for both models.
        thresholds: Each model's decision threshold, for two classes.
        sites: The sites whose examples these are. Empty for the test split that the server holds.
        left_out: Why each other site is missing.
        withheld: The metrics that are missing because some site keeps their sums back.
    """

    n: int
    metrics: dict[str, Difference]
    thresholds: tuple[Decision | None, Decision | None] = (None, None)
    sites: list[str] = []
    left_out: dict[str, str] = {}
    withheld: list[str] = []


def paired_outline(pooled: Pair) -> Sums:
    """Return zeros for the sums that each site sends for the intervals of the differences."""
    first, second = map(spread_shapes, pooled)
    shapes = {name: (3,) if shape else () for name, shape in first.items() if name in second}
    return {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}


def paired_spreads(
    scores: tuple[Scores, Scores], evaluate: tuple[Evaluate, Evaluate], pooled: Pair, indices: Array, patients: Array
) -> Sums:
    """Return a site's sums of the first, second and fourth powers of its patients' influences on each difference.

    Args:
        scores: The two models' evaluations of the same examples, in the same order.
        evaluate: For each model, gives the metrics of the examples at some indices.
        pooled: For each model, all the sites' sums.
        indices: The examples that were evaluated.
        patients: A number for each of them, which is the same for all the examples of one patient.
    """
    if all(has_terms_by_example(each, len(indices)) for each in scores):
        return _spreads(scores[0], scores[1], pooled, patients)

    def of_part(part: Array, one_patient: Array) -> Sums:
        return _spreads(as_scores(evaluate[0](part)), as_scores(evaluate[1](part)), pooled, one_patient)

    return summed_over_parts(of_part, indices, patients)


def paired_differences(pooled: Pair, spreads: Sums, exact: tuple[Scores, Scores] | None = None) -> Differences:
    """Return each metric's difference, from the sites' added sums and their added `paired_spreads`.

    Whoever has scored all the examples alone can give those `exact` metrics, which take the place of binned ones.
    """
    from scipy.special import stdtr, stdtrit

    first, second = (
        {name: each for name, each in finished(sums).items() if not isinstance(each, str)} for sums in pooled
    )
    names = [name for name in first if name in second]
    for values, scores in zip((first, second), exact or (), strict=False):
        values |= {name: scores[name] for name in names if math.isfinite(scores.get(name, math.nan))}
    errors = standard_errors(names, pooled[0], spreads)
    if not errors.keys() >= {"sensitivity", "specificity"}:
        # The models decide alike for all of one class, so the variances of these lack their largest part.
        errors = {name: each for name, each in errors.items() if name not in ("ppv", "npv")}
    metrics = {}
    for name in names:
        gap = first[name] - second[name]
        metrics[name] = found = Difference(first=first[name], second=second[name], difference=gap)
        if name in errors:
            error, freedom = errors[name]
            half = float(stdtrit(freedom, 0.975)) * error
            found.low, found.high = gap - half, gap + half
            found.p_value = float(2 * stdtr(freedom, -abs(gap) / error))
    return Differences(n=example_count(pooled[0]), metrics=metrics)


def _spreads(first: Scores, second: Scores, pooled: Pair, patients: Array) -> Sums:
    spreads = paired_outline(pooled)
    if first.terms is None or second.terms is None:
        return spreads
    with np.errstate(all="ignore"):
        count, of_first = _by_patient(first, pooled[0], patients)
        of_second = _by_patient(second, pooled[1], patients)[1]
        for name in of_first.keys() & of_second.keys():
            gaps = (of_first[name] - of_second[name]) * float(example_count(pooled[0]))
            powers = [float((gaps**power).sum()) for power in (1, 2, 4)]
            if (key := SPREAD + in_ascii(name)) in spreads and all(map(math.isfinite, powers)):
                spreads[key] = torch.tensor(powers, dtype=torch.float64)
    spreads[CLUSTERS] += count
    spreads[EXAMPLES] += int(first.terms.sizes.sum())
    return spreads


def _by_patient(scores: Scores, pooled: Sums, patients: Array) -> tuple[int, Mapping[str, Array]]:
    """Return the number of patients, and for each metric how far each of them moves its pooled value."""
    assert scores.terms is not None
    clusters, influences = scores.terms.influences(as_arrays(pooled), patients)
    names, clusters = np.unique(clusters, return_inverse=True)
    return len(names), {name: np.bincount(clusters, rows) for name, rows in influences.items()}
