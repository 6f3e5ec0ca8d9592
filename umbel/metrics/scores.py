"""A classifier's metrics, with what an interval and an AUROC over all sites need."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from umbel.common.errors import UsageError
from umbel.data.tables.cells import Cells

Histograms = list[tuple[Cells, Cells]]  # for each class, its scores on the other classes' examples and on its own
_CALIBRATION_BINS = 10
_MOST_CELLS = 1000  # of all the classes together


class Scores(dict[str, float]):
    """Metrics that keep the predictions behind them. `Task.evaluate` may return one in place of a dict."""

    def __init__(
        self,
        compute: Callable[..., Mapping[str, float | str]],
        *columns: NDArray[Any],
        outcomes: NDArray[Any] | None = None,
    ) -> None:
        """`compute` takes the `columns`, with a row for each example. For an undefined metric it gives the cause.

        `outcomes` has each example's class, or whether it had the event. A real site tells no score of a rare one.
        """
        found = compute(*columns)
        super().__init__({name: math.nan if isinstance(value, str) else value for name, value in found.items()})
        self.causes = {name: value for name, value in found.items() if isinstance(value, str)}
        self._compute = compute
        self.columns = columns
        self.outcomes = outcomes

    def of(self, rows: NDArray[np.int64]) -> "Scores":
        """Return the metrics of some of the examples."""
        return Scores(self._compute, *(column[rows] for column in self.columns))

    def patients_or_rows(self, patients: NDArray[np.int64] | None) -> NDArray[np.int64]:
        """Return `patients`, which has one for each example, unless the task has made other rows of the examples."""
        rows = len(self.columns[0])
        return patients if patients is not None and len(patients) == rows else np.arange(rows)

    def histograms(self, least: int, patients: NDArray[np.int64] | None = None) -> Histograms | None:
        """Return a classifier's scores in cells of at least `least` patients, or None if this is no classifier."""
        if self._compute is not _classification:
            return None
        probabilities, labels = self.columns
        classes = _judged(probabilities)
        most = max(20, _MOST_CELLS // len(classes) // 2)
        return _histograms(_log_odds(probabilities), labels, self.patients_or_rows(patients), least, most)


def classification_metrics(logits: Tensor, labels: Tensor) -> Scores:
    """Return `loss`, `accuracy`, `auroc`, `f1`, `calibration_error`, `sensitivity` and `specificity`.

    The last two are for two classes only. `logits` has a row for each example and a column for each class, or one
    column with the log odds of class 1. With more than two classes, `auroc` and `f1` are means over the classes. Return
    the result from `Task.evaluate` as it is, and the sites' AUROCs are combined through their histograms.

    Example:
        def evaluate(self, model, batches):
            pairs = [(model(inputs), labels) for (inputs, labels), _ in batches]
            return umbel.classification_metrics(*map(torch.cat, zip(*pairs)))
    """
    logits = logits.detach().double().reshape(len(logits), -1)
    if logits.shape[1] == 1:
        logits = logits * logits.new_tensor([0, 1])
    classes = labels.reshape(-1).long().numpy(force=True)
    if len(classes) != len(logits) or not 0 <= classes.min() <= classes.max() < logits.shape[1]:
        raise UsageError(f"classification_metrics needs one label from 0 to {logits.shape[1] - 1} for each example.")
    return Scores(_classification, logits.log_softmax(1).numpy(force=True), classes, outcomes=classes)


def summed_auroc(sites: Iterable[Histograms]) -> float:
    """Return the AUROC over all the sites' examples together, or NaN if it is undefined."""
    classes = [
        tuple(Cells.summed(cells.spread_out() for cells in side) for side in zip(*parts, strict=True))
        for parts in zip(*sites, strict=True)
    ]
    return _mean_auroc(classes)


def _log_odds(scores: NDArray[Any]) -> NDArray[Any]:
    """Turn logarithms of probabilities into log odds, which have the same order and are nearer to a normal curve."""
    scores = np.clip(scores, -700, -1e-300)
    return scores - np.log(-np.expm1(scores))


def _judged(scores: NDArray[Any]) -> Sequence[int]:
    return [1] if scores.shape[1] == 2 else range(scores.shape[1])


def _histograms(
    scores: NDArray[Any], labels: NDArray[Any], patients: NDArray[np.int64], least: int, most: int | None
) -> Histograms:
    finite = np.nan_to_num(scores, nan=0.0, neginf=-1e30)

    def cells(rows: NDArray[np.bool_], column: int) -> Cells:
        return Cells.of(finite[rows, column], patients=patients[rows], least=least, most=most, with_spreads=True)

    return [(cells(labels != each, each), cells(labels == each, each)) for each in _judged(scores)]


def _mean_auroc(classes: Iterable[Sequence[Cells]]) -> float:
    areas = []
    for others, own in classes:
        if others.counts and own.counts:
            below = np.cumsum([0, *others.counts])
            lower, not_higher = (below[np.searchsorted(others.values, own.values, side)] for side in ("left", "right"))
            areas.append(float((lower + not_higher) / 2 @ own.counts) / others.total / own.total)
    return sum(areas) / len(areas) if areas else math.nan


def _classification(scores: NDArray[Any], labels: NDArray[Any]) -> dict[str, float | str]:
    """`scores` are the logarithms of the probabilities."""
    count = scores.shape[1]
    guesses = scores.argmax(1)
    right = guesses == labels
    hits = np.bincount(labels[right], minlength=count)
    actual = np.bincount(labels, minlength=count)
    either = actual + np.bincount(guesses, minlength=count)
    f1 = [2 * hits[each] / either[each] for each in _judged(scores) if either[each]]
    found: dict[str, float | str] = {
        "loss": float(-scores[np.arange(len(labels)), labels].mean()),
        "accuracy": float(right.mean()),
    }
    if np.isnan(scores).any():
        found["auroc"] = "the model's outputs are not finite"
    else:
        area = _mean_auroc(_histograms(scores, labels, np.arange(len(labels)), 1, None))
        found["auroc"] = "the examples are all of one class" if math.isnan(area) else area
    found["f1"] = float(np.mean(f1)) if f1 else "no example is positive, or is predicted to be"
    if count == 2:
        found["sensitivity"] = float(hits[1] / actual[1]) if actual[1] else "no example is positive"
        found["specificity"] = float(hits[0] / actual[0]) if actual[0] else "no example is negative"
    chances, outcomes = (np.exp(scores[:, 1]), labels) if count == 2 else (np.exp(scores.max(1)), right)
    bins = np.minimum(np.nan_to_num(chances) * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(int)
    found["calibration_error"] = float(np.abs(np.bincount(bins, chances - outcomes)).sum() / len(labels))
    return found
