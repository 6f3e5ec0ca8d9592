"""Evaluation metrics as functions of sums over the examples, so that sites can pool a metric by adding their sums.

A sum's name says how to finish it, so that a server needs no data:

    examples               the number of examples
    mean/NAME              [total, weight], where the metric NAME is total / weight
    root_mean/NAME         the same, where NAME is the square root of that mean
    exp_mean/NAME          the same, where NAME is the exponential of that mean
    class_mean/NAME/CLASS  the same, for the metric NAME_CLASS. NAME is the mean over the classes that have any weight
    regression/moments     [count, sum of targets, sum of squared targets, sum of squared errors], for `r2`
    classification/...     see classification.py
    own/NAME               a sum that the task has declared, and that only the task can finish
"""

import copy
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self
from urllib.parse import quote, unquote

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from umbel.metrics.small_cells import CellRule

Sums = dict[str, Tensor]
Array = NDArray[Any]
Arrays = dict[str, Array]
Found = dict[str, float | str]  # for each metric, its value or the reason why it has none

EXAMPLES = "examples"
MOMENTS = "regression/moments"
OWN = "own/"
IMPOSSIBLE = "the sites' sums can't be those of any examples"
LONGEST_NAME = 80  # of a metric or a task's own sum, once it is spelled in ASCII
_WHY_NO_WEIGHT = {
    "f1": "no example is positive, or is predicted to be",
    "sensitivity": "no example is positive",
    "specificity": "no example is negative",
    "ppv": "no example is predicted to be positive",
    "npv": "no example is predicted to be negative",
    "c_index_within_sites": "no patient is known to have outlived another",
}


class Estimate(NamedTuple):
    """A metric's value, or the reason why it has none, with its derivatives by the sums that it is computed from."""

    value: float | str
    gradients: Mapping[str, Array] = {}


class Withheld(NamedTuple):
    """A record of the evaluation sums that a site doesn't send, because they would describe too few patients.

    Attributes:
        sums: The names of the sums.
        metrics: The metrics that can't be pooled without those sums.
        also_own: Whether the site's own values of those metrics would give the sums away, and so are kept back too.
    """

    sums: tuple[str, ...]
    metrics: tuple[str, ...]
    also_own: bool = False


class Terms:
    """Each example's contribution to the sums from which evaluation metrics are computed, such as its loss.

    They are kept apart so that confidence intervals can group them by patient.

    Args:
        columns: For each sum's name, an array whose rows add up to that sum.
        sizes: The number of consecutive examples behind each row, if a row stands for a whole batch.
    """

    # For a metric that is pooled under another name, that name. It is "" if the metric can have no interval at all.
    pooled_names: ClassVar[Mapping[str, str]] = {}
    withheld: tuple[Withheld, ...] = ()

    def __init__(self, columns: Arrays, sizes: Array | None = None) -> None:
        self.columns = columns
        self.sizes = np.ones(len(next(iter(columns.values()))), np.int64) if sizes is None else sizes

    def sums(self) -> Arrays:
        """Add up the examples' contributions to each metric's sums, including sums that privacy keeps at the site."""
        return {EXAMPLES: np.asarray(self.sizes.sum())} | {name: rows.sum(0) for name, rows in self.columns.items()}

    def without_small_cells(self, rule: CellRule) -> Self | None:
        """Return a copy that marks as `withheld` the evaluation sums that describe too few patients to leave the site.

        Return None if no sum may leave.
        """
        if MOMENTS in self.columns and rule.few_stand_out(self.columns[MOMENTS][:, 1]):
            return None
        return copy.copy(self)

    def influences(self, pooled: Arrays, patients: Array) -> tuple[Array, Arrays]:
        """Return each row's group number, and by metric how far each row moves the value pooled over all the sites.

        A row is an example or a batch. Confidence intervals treat the groups as independent: each is a patient, or the
        batches that have patients in common, or all the rows if nothing says which patient a row is from.
        """
        found = {
            name: sum(self.columns[key] @ gradient for key, gradient in gradients.items() if key in self.columns)
            + np.zeros(len(self.sizes))
            for name, (_, gradients) in estimates(pooled).items()
        }
        if self.sizes.sum() != len(patients):  # the task has made other rows of its examples, such as one a pixel
            return np.zeros(len(self.sizes), np.int64), found
        if len(self.sizes) == len(patients):
            return patients, found
        return _linked_batches(self.sizes, patients), found


def mean_terms(totals: ArrayLike, weights: ArrayLike = 1) -> Array:
    """Return a row [total, weight] for each example. Summed and divided, the two columns give a metric's weighted mean.

    The rows are int64 if both are counts, and float64 otherwise.
    """
    totals = np.asarray(totals)
    rows = np.empty((len(totals), 2), np.result_type(totals, np.asarray(weights), np.int64))
    rows[:, 0] = totals
    rows[:, 1] = weights
    return rows


def in_ascii(name: str) -> str:
    """Return a name of the user's with its special characters escaped as in a URL, or "" if it is too long to send."""
    escaped = quote(name, safe=" /")
    return escaped if len(escaped) <= LONGEST_NAME else ""


def as_arrays(sums: Mapping[str, Tensor]) -> Arrays:
    """Convert named tensors to float64 NumPy arrays, so that a faulty site's huge count can't overflow."""
    return {name: total.numpy(force=True).astype(np.float64) for name, total in sums.items()}


def example_count(sums: Mapping[str, Tensor]) -> int:
    """Return the number of examples recorded in an evaluation's sums, or 0 if it is missing or impossible."""
    count = float(sums[EXAMPLES].sum()) if EXAMPLES in sums else 0.0
    return int(count) if 0 < count < math.inf else 0


def estimates(sums: Arrays) -> dict[str, Estimate]:
    """Compute the means, functions of means and R² from an evaluation's named sums. Malformed sums are skipped."""
    found = {}
    by_class: dict[str, dict[str, Estimate]] = defaultdict(dict)
    for key, total in sums.items():
        kind, _, escaped = key.partition("/")
        name = unquote(escaped)
        if key == MOMENTS and total.shape == (4,):
            found["r2"] = _r2(*total.tolist())
        if total.shape != (2,) or not (escaped and len(escaped) <= LONGEST_NAME and name.isprintable()):
            continue
        if kind in ("mean", "root_mean", "exp_mean"):
            found[name] = _mean(key, *total.tolist())
        elif kind == "class_mean":
            metric, _, label = name.partition("/")
            classes = by_class[metric]
            if total[1]:
                classes[f"{metric}_{label}"] = _mean(key, *total.tolist())
    for metric, classes in by_class.items():
        found |= {metric: _mean_over_classes(metric, list(classes.values())), **classes}
    return found


def _mean(key: str, total: float, weight: float) -> Estimate:
    kind, _, name = key.partition("/")
    if not weight:
        return Estimate(_WHY_NO_WEIGHT.get(name, "no example has a value"))
    mean = total / weight
    if not 0 < weight < math.inf or (kind == "root_mean" and mean < 0):
        return Estimate(IMPOSSIBLE)
    value = mean
    slope = 1.0
    if kind == "root_mean":
        value = math.sqrt(mean)
        slope = 0.5 / value if value else 0.0
    elif kind == "exp_mean":
        value = slope = math.exp(min(mean, 700))
    return Estimate(value, {key: np.array([slope / weight, -slope * mean / weight])})


def _mean_over_classes(metric: str, classes: list[Estimate]) -> Estimate:
    if not classes:  # no class is in the truth or in the prediction, so the two agree
        return Estimate(0.0 if metric == "hd95" else 1.0)
    values = [each.value for each in classes if not isinstance(each.value, str)]
    if len(values) < len(classes):
        return Estimate(IMPOSSIBLE)
    gradients = {key: gradient / len(classes) for each in classes for key, gradient in each.gradients.items()}
    return Estimate(sum(values) / len(values), gradients)


def _r2(count: float, targets: float, squares: float, errors: float) -> Estimate:
    if not count > 0 or errors < 0 or squares < 0:
        return Estimate(IMPOSSIBLE)
    mean = targets / count
    variation = squares - mean * targets
    if variation <= 1e-12 * squares:  # what is left is rounding
        return Estimate("the target has one value only")
    unexplained = errors / variation
    gradient = np.array([unexplained * mean * mean, -2 * unexplained * mean, unexplained, -1]) / variation
    return Estimate(1 - unexplained, {MOMENTS: gradient})


def _linked_batches(sizes: Array, patients: Array) -> Array:
    """Return a group number for each batch, such that batches which share a patient are in the same group."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import connected_components

    batches = np.repeat(np.arange(len(sizes)), sizes)
    members = csr_array((np.ones(len(patients)), (batches, np.unique(patients, return_inverse=True)[1])))
    return connected_components(members @ members.T)[1]
