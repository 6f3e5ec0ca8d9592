"""The result of an evaluation, the sums that a site sends for it, and the metrics of many sites' sums."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING
from urllib.parse import unquote

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from umbel.common.errors import UsageError
from umbel.metrics.classification import OF_DECISIONS, USUAL_THRESHOLD, Predictions, pooled_classification
from umbel.metrics.multi_label import LabelPredictions, pooled_labels
from umbel.metrics.small_cells import CellRule
from umbel.metrics.terms import (
    EXAMPLES,
    IMPOSSIBLE,
    OWN,
    Array,
    Arrays,
    Found,
    Sums,
    Terms,
    as_arrays,
    estimates,
    example_count,
    in_ascii,
    mean_terms,
)

if TYPE_CHECKING:
    from umbel.tasks.scoring import Scoring

logger = logging.getLogger(__name__)

SPREAD = "spread/"
CLUSTERS = "patients"
SMALL_CELL = "one of its counts has fewer patients than policy.min_cell_size"
SHARES = (*OF_DECISIONS, "auroc", "c_index", "c_index_within_sites", "exact_match")
_OF_PAIRS = ("auroc", "c_index_within_sites")
_CLASSIFIER_ORDER = ("loss", "accuracy", "auroc", *OF_DECISIONS[1:], "brier", "calibration_error")


class Scores(dict[str, float]):
    """A dict of one evaluation's metrics, which also keeps what is needed to pool them with other sites' metrics.

    An undefined metric is NaN, and `causes` has the reason under the metric's name.

    Args:
        found: Each metric's value, or in its place the reason why it is undefined.
        terms: What each example adds to the metrics' sums. Without them the metrics can't be pooled.
        outcomes: Each example's class, or whether it had the event. A real site reveals no metric of a rare outcome.
    """

    def __init__(
        self, found: Mapping[str, float | str], terms: Terms | None = None, *, outcomes: Array | None = None
    ) -> None:
        super().__init__({name: math.nan if isinstance(value, str) else value for name, value in found.items()})
        self.causes = {name: value for name, value in found.items() if isinstance(value, str)}
        self.outcomes = outcomes
        self._terms = terms
        self._as_computed = dict(self)

    @property
    def terms(self) -> Terms | None:
        """Each example's contribution to the metrics, or None if unknown or a metric was since changed or removed."""
        for name, value in self._as_computed.items():
            if name not in self or not (self[name] == value or math.isnan(value)):
                return None
        return self._terms

    def patients_or_rows(self, patients: Array | None) -> Array:
        """Return a patient number for each outcome that was predicted, given the `patients` of the examples.

        If an example has several outcomes, such as one for each pixel, each outcome counts as a patient of its own.
        """
        if self.outcomes is None:
            return np.zeros(0, np.int64) if patients is None else patients
        rows = len(self.outcomes)
        return patients if patients is not None and len(patients) == rows else np.arange(rows)

    def sums(self) -> Sums:
        """Return this evaluation's totals, such as the summed loss, which the server adds up over the sites."""
        if (terms := self.terms) is None:
            return {}
        withheld = {name for each in terms.withheld for name in each.sums}
        return {name: torch.from_numpy(np.asarray(each)) for name, each in terms.sums().items() if name not in withheld}

    def withheld(self) -> list[str]:
        """Return the names of the metrics whose sums stay at the site, because they describe too few patients."""
        return [name for each in self.terms.withheld for name in each.metrics] if self.terms else []

    def without_small_cells(self, patients: Array, least: int) -> "Scores | None":
        """Return these metrics with counts of fewer than `least` patients suppressed, or None if nothing may be sent.

        This protects what a site sends without secure aggregation.

        Args:
            patients: A number for each example, which is the same for all the examples of one patient.
            least: The site's `policy.min_cell_size`.
        """
        if least == 1 or self.terms is None:
            return self
        if (terms := self.terms.without_small_cells(CellRule(self.patients_or_rows(patients), least))) is None:
            return None
        hidden = {name: SMALL_CELL for each in terms.withheld if each.also_own for name in each.metrics}
        return Scores({**self, **self.causes, **hidden}, terms, outcomes=self.outcomes)

    def spread_sums(self, pooled: Sums, patients: Array) -> Sums:
        """Return this site's sums for `pooled_intervals`, which say how much the metrics vary between patients.

        A patient's influence on a metric is how far the patient's examples move the pooled value, times the number of
        pooled examples. For each metric this returns the sums of the influences and of their squares, and for an AUROC
        or a C-index also of their fourth powers. All are finite, with the names and shapes of `spread_shapes(pooled)`.

        Args:
            pooled: All the sites' `sums`, added up.
            patients: A number for each example, which is the same for all the examples of one patient.
        """
        spreads = {name: torch.zeros(shape, dtype=torch.float64) for name, shape in spread_shapes(pooled).items()}
        if (terms := self.terms) is None:
            return spreads
        with np.errstate(all="ignore"):
            clusters, influences = terms.influences(as_arrays(pooled), patients)
            names, clusters = np.unique(clusters, return_inverse=True)
            for name, rows in influences.items():
                if (key := SPREAD + in_ascii(name)) in spreads:
                    by_cluster = np.bincount(clusters, rows) * float(example_count(pooled))
                    powers = np.array([(by_cluster**power).sum() for power in (1, 2, 4)[: len(spreads[key])]])
                    if np.isfinite(powers).all():
                        spreads[key] = torch.from_numpy(powers)
        spreads[CLUSTERS] += len(names)
        spreads[EXAMPLES] += int(terms.sizes.sum())
        return spreads


def as_scores(result: Mapping[str, float]) -> Scores:
    """Convert the metrics from a task's `evaluate` to `Scores`. Those in a plain dict can't be pooled over sites."""
    return result if isinstance(result, Scores) else Scores({name: float(value) for name, value in result.items()})


def scores_of(columns: Arrays, *, outcomes: Array | None = None) -> Scores:
    """Compute metrics that can be pooled over sites from `columns`: each example's share of each named sum."""
    terms = Terms(columns)
    return Scores({name: each.value for name, each in estimates(terms.sums()).items()}, terms, outcomes=outcomes)


def token_losses(logits: Tensor, targets: Tensor, is_predicted: Tensor) -> Array:
    """Return for each sequence of a batch its summed cross entropy and its number of predicted tokens.

    Args:
        logits: A row for each predicted token of the batch, in order.
        targets: The right token for each of those rows.
        is_predicted: A mask with a row for each sequence, which says where those tokens are.
    """
    losses = cross_entropy(logits.detach().float(), targets, reduction="none")
    totals = losses.new_zeros(is_predicted.shape).masked_scatter_(is_predicted, losses).sum(1)
    return mean_terms(totals.numpy(force=True), is_predicted.sum(1).numpy(force=True))


def classification_metrics(logits: Tensor, labels: Tensor) -> Scores:
    """Return a classifier's usual metrics, in a form that Umbel can pool over the sites and give intervals for.

    They are `loss`, `accuracy`, `auroc`, `f1`, `brier` and `calibration_error`. Two classes also get `sensitivity`,
    `specificity`, `ppv` and `npv`, at a threshold of 0.5, and `calibration_intercept` and `calibration_slope`. With
    more classes, `auroc` and `f1` are means over the classes. Return the result itself from `Task.evaluate`, since a
    copy in a plain dict can't be pooled.

    Args:
        logits: A row for each example, with a column for each class or one column with the log odds of class 1.
        labels: Each example's true class, counted from 0.

    Example:
        def evaluate(self, model, batches):
            pairs = [(model(inputs), labels) for (inputs, labels), _ in batches]
            return umbel.classification_metrics(*map(torch.cat, zip(*pairs)))
    """
    return classifier_scores(logits, labels, USUAL_THRESHOLD)


def classifier_scores(logits: Tensor, labels: Tensor, threshold: float | None) -> Scores:
    """Return `classification_metrics` at a decision threshold, or with None only the metrics that need none."""
    logits = logits.detach().double().reshape(len(logits), -1)
    if logits.shape[1] == 1:
        logits = logits * logits.new_tensor([0, 1])
    classes = labels.reshape(-1).long().numpy(force=True)
    if len(classes) != len(logits) or not 0 <= classes.min() <= classes.max() < logits.shape[1]:
        raise UsageError(
            f"classification_metrics needs one label from 0 to {logits.shape[1] - 1} for each example.",
            code="labels-out-of-range",
        )
    predictions = Predictions(logits.log_softmax(1).numpy(force=True), classes, threshold)
    return Scores(_in_classifier_order(predictions.metrics()), predictions, outcomes=classes)


def multi_label_metrics(logits: Tensor, labels: Tensor, names: Sequence[str]) -> Scores:
    """Return the loss and each label's AUROC, from a column of log odds and one of 1, 0 or unknown for each label."""
    predictions = LabelPredictions(logits.detach().double().numpy(force=True), labels.numpy(force=True), names)
    return Scores(predictions.metrics(), predictions)


def pooled_metrics(task: "Scoring", sums: Sums) -> Scores:
    """Return the metrics of all the examples behind `sums`, as one evaluation of those examples would give them.

    A metric that doesn't add up is left out. Impossible sums make metrics undefined, and raise nothing.

    Args:
        task: The task that was evaluated, which finishes any sums that it has declared itself.
        sums: The sites' `Scores.sums()`, added up by name.
    """
    found = finished(sums)
    if own := {unquote(name.removeprefix(OWN)): total.clone() for name, total in sums.items() if name.startswith(OWN)}:
        try:
            found |= {name: _finite(float(value)) for name, value in task.metrics_from_sums(own).items()}
        except Exception as error:  # a faulty site's sums must not end the run
            logger.warning(
                f"{type(task).__name__}.metrics_from_sums fails on the sites' sums, so its metrics are left out: "
                f"{type(error).__name__}",
                extra={"code": "own-sums-fail"},
            )
    return Scores(found if example_count(sums) else dict.fromkeys(found, "no site has sent sums of any example"))


def spread_shapes(pooled: Sums) -> dict[str, tuple[int, ...]]:
    """Return the names and shapes of the float64 sums that each site sends for the metrics' confidence intervals."""
    names = [in_ascii(name) for name in finished(pooled) if name != "calibration_error"]  # which is biased upwards
    return {EXAMPLES: (), CLUSTERS: ()} | {SPREAD + name: (3 if _is_of_pairs(name) else 2,) for name in names if name}


def finished(sums: Sums) -> Found:
    """Compute the built-in evaluation metrics from their named sums. Sums that a task declared itself are ignored."""
    arrays = as_arrays(sums)
    with np.errstate(all="ignore"):
        found: Found = {name: each.value for name, each in estimates(arrays).items()} | pooled_labels(arrays)
        if ranked := pooled_classification(arrays):
            found = _in_classifier_order(found | ranked)
    if any(name.startswith("classification/") for name in sums):
        # Only here is a share known to lie within 0 and 1. A user's own `accuracy` may be in per cent.
        found |= {name: IMPOSSIBLE for name in SHARES if _is_outside_0_to_1(found.get(name, 0.0))}
    return {name: _finite(value) for name, value in found.items()}


def _is_of_pairs(name: str) -> bool:
    return name in _OF_PAIRS or name.startswith("auroc_")


def _is_outside_0_to_1(value: float | str) -> bool:
    return not isinstance(value, str) and not -1e-9 <= value <= 1 + 1e-9


def _finite(value: float | str) -> float | str:
    return value if isinstance(value, str) or math.isfinite(value) else "the task gave no finite number"


def _in_classifier_order(found: Found) -> Found:
    return {name: found[name] for name in _CLASSIFIER_ORDER if name in found} | found
