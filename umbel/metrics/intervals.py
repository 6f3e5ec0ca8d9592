"""95% confidence intervals of metrics, in which the patient and not the example is the independent unit."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from umbel.common.seeding import numpy_generator
from umbel.metrics.scores import CLUSTERS, SHARES, SPREAD, Scores, as_scores, finished, pooled_metrics
from umbel.metrics.terms import EXAMPLES, Array, Sums, as_arrays, example_count, in_ascii

if TYPE_CHECKING:
    from umbel.tasks.base import Data
    from umbel.tasks.scoring import Scoring

logger = logging.getLogger(__name__)

Interval = tuple[float, float]
Evaluate = Callable[[Array], Mapping[str, float]]  # gives the metrics of the examples at some indices
_FEWEST_PATIENTS = 5
_PARTS_WITH_SUMS = 30
_PARTS_WITHOUT_SUMS = 10
_POSITIVE = ("loss", "brier", "rmse", "mae", "mse")


def patients_of(data: "Data", indices: Array) -> Array:
    """Return a number from 0 up for each example at `indices`, which is the same for the examples of one patient."""
    if data.providers is None:
        return np.arange(len(indices))
    providers = data.providers.numpy(force=True) if isinstance(data.providers, Tensor) else np.asarray(data.providers)
    return np.unique(providers[indices], return_inverse=True)[1].reshape(-1)


def pooled_intervals(task: "Scoring", sums: Sums, spreads: Sums) -> dict[str, Interval]:
    """Return 95% confidence intervals for the evaluation metrics that are pooled over all the sites.

    A metric gets none if it is undefined, if it is the same for all patients, or if there are fewer than five patients.

    Args:
        task: The task that was evaluated.
        sums: The sites' `Scores.sums()`, added up by name.
        spreads: The sites' `Scores.spread_sums(sums, patients)`, added up by name.
    """
    return _from_spreads(pooled_metrics(task, sums), sums, spreads)


def spread_sums_of(scores: Scores, evaluate: Evaluate, data: "Data", indices: Array, pooled: Sums) -> Sums:
    """Return a site's sums for the between-patient variance of each metric, from which confidence intervals are built.

    If the task gave only totals by batch, which hide how patients differ, it is evaluated again on groups of patients.
    """
    patients = patients_of(data, indices)
    if has_terms_by_example(scores, len(indices)):
        return scores.spread_sums(pooled, patients)
    return summed_over_parts(lambda part, one: as_scores(evaluate(part)).spread_sums(pooled, one), indices, patients)


def has_terms_by_example(scores: Scores, count: int) -> bool:
    """Return whether an evaluation of `count` examples needn't be repeated on parts of them to find its variance."""
    return scores.terms is None or len(scores.terms.sizes) == scores.terms.sizes.sum() == count


def summed_over_parts(spreads: Callable[[Array, Array], Sums], indices: Array, patients: Array) -> Sums:
    """Add up `spreads(indices, patients)` over groups of whole patients, each of which counts as one patient."""
    groups = parts_of_patients(indices, patients, _PARTS_WITH_SUMS)
    parts = [spreads(part, np.zeros(len(part), np.int64)) for part in groups]
    return {name: sum((part[name] for part in parts[1:]), total) for name, total in parts[0].items()}


def intervals_of(metrics: Mapping[str, float], evaluate: Evaluate, data: "Data", indices: Array) -> dict[str, Interval]:
    """Return 95% confidence intervals for one site's own evaluation metrics, leaving out those that can't have one.

    A metric that can be pooled gets the interval that `pooled_intervals` would give for this site alone. Any other gets
    a Student's t interval from its values on ten groups of the patients.

    Args:
        metrics: What `evaluate(indices)` returned.
        evaluate: Gives the metrics of the examples at some indices.
        data: The examples, with their patients.
        indices: The examples that were evaluated.
    """
    patients = patients_of(data, indices)
    if patients.max(initial=-1) + 1 < _FEWEST_PATIENTS:
        return {}
    scores = as_scores(metrics)
    sums = scores.sums()
    aliases = {} if scores.terms is None else scores.terms.pooled_names
    summed = finished(sums)
    with_sums = {aliases.get(name, name): name for name in scores if aliases.get(name, name) in summed}
    settled = {*with_sums.values(), *aliases, "calibration_error"}
    others = [name for name, value in scores.items() if name not in settled and math.isfinite(value)]
    found = {}
    try:
        if with_sums:
            spreads = spread_sums_of(scores, evaluate, data, indices, sums)
            intervals = _from_spreads({alias: scores[name] for alias, name in with_sums.items()}, sums, spreads)
            found = {with_sums[alias]: interval for alias, interval in intervals.items()}
        if others:
            parts = [evaluate(part) for part in parts_of_patients(indices, patients, _PARTS_WITHOUT_SUMS)]
            for name in others:
                if interval := _from_parts(name, scores[name], (part.get(name, math.nan) for part in parts)):
                    found[name] = interval
    except Exception as error:  # a task's own metric may need more examples than a part has
        logger.warning(
            f"The task's evaluate fails on a part of the examples, so there is no interval: {type(error).__name__}",
            extra={"code": "no-interval"},
        )
    return found


def parts_of_patients(indices: Array, patients: Array, most: int) -> list[Array]:
    """Split `indices` into at most `most` random parts, each of which holds whole patients."""
    groups = (numpy_generator("intervals").permutation(patients.max() + 1) % most)[patients]
    return [indices[groups == group] for group in np.unique(groups)]


def _from_spreads(values: Mapping[str, float], sums: Sums, spreads: Sums) -> dict[str, Interval]:
    """Return 95% confidence intervals around the metrics' `values`, by a sandwich variance clustered by patient."""
    errors = standard_errors(values, sums, spreads)
    found = {name: _interval(name, values[name], *error) for name, error in errors.items()}
    return {name: interval for name, interval in found.items() if interval}


def standard_errors(names: Iterable[str], sums: Sums, spreads: Sums) -> dict[str, tuple[float, float]]:
    """Return the standard error and its degrees of freedom for each of the named metrics that has one."""
    arrays = as_arrays(spreads)
    patients, answered = (float(arrays.get(name, np.zeros(1)).sum()) for name in (CLUSTERS, EXAMPLES))
    if not (_FEWEST_PATIENTS <= patients < math.inf and answered > 0 and example_count(sums)):
        return {}
    found = {}
    for name in names:
        powers = arrays.get(SPREAD + in_ascii(name), np.zeros(0))
        if powers.shape not in ((2,), (3,)):
            continue
        total, squares, *fourths = powers.tolist()
        # Where a site has left between the two rounds, the others' patients stand for its own.
        variance = (squares - total * total / patients) * patients / (patients - 1) / answered / example_count(sums)
        if not (0 < variance < math.inf and squares > 0):
            continue
        freedom = patients - 1
        if fourths and (unevenness := fourths[0] / squares / squares) > 0:
            # With a rare outcome an AUROC's variance rests on the few patients who have it. So the degrees of freedom
            # follow the effective number of patients, (sum of squares)² / (sum of fourth powers).
            freedom = min(freedom, max(2.0, 1 / unevenness))
        found[name] = math.sqrt(variance), freedom
    return found


def _from_parts(name: str, value: float, on_parts: Iterable[float]) -> Interval | None:
    values = np.array([float(each) for each in on_parts])
    if not np.isfinite(values).all():
        return None
    return _interval(name, value, float(values.std(ddof=1)) / math.sqrt(len(values)), len(values) - 1)


def _interval(name: str, value: float, error: float, freedom: float) -> Interval | None:
    """Return a metric's 95% Student's t interval from its standard error, on a scale that keeps it in range.

    Return None if the interval is not finite, or has no width and so would claim certainty.
    """
    from scipy.special import expit, logit, stdtrit

    halves = np.array([-1, 1]) * stdtrit(freedom, 0.975) * error
    with np.errstate(all="ignore"):
        if (name in (*SHARES, "anls") or name.partition("_")[0] in ("dice", "auroc")) and 0 <= value <= 1:
            ends = expit(logit(value) + halves / (value * (1 - value)))
        elif name in _POSITIVE and value > error:
            ends = value * np.exp(halves / value)
        elif name == "perplexity" and value > 1:
            ends = value ** np.exp(halves / (value * math.log(value)))  # the exponential of the loss's interval
        elif name == "r2" and value < 1:
            ends = 1 - (1 - value) * np.exp(-halves / (1 - value))
        else:
            ends = value + halves
    low, high = ends.tolist()
    return (low, high) if np.isfinite(ends).all() and not math.isclose(low, high) else None
