"""A classifier's metrics, from one site's predictions or from the sums of many sites.

Beside its means, a classifier has these sums:

    classification/calibration  for each tenth of the confidence, the sum of the confidence less the outcome
    classification/f1           with over two classes: each class's hits, and its examples plus its predictions
    classification/histogram    counts by class, by level, by [other classes' examples, the class's own] and by bin

The histogram's bins are fixed, and even on the logit scale. Level 0 spans the log odds from -32 to 32. A barely trained
model's scores would fill only a few of those bins, so each further level has bins an eighth as wide, and wraps around
to keep their number. The server reads the finest level whose one turn holds all the scores.
"""

import copy
import math
from typing import NamedTuple, Self

import numpy as np

from umbel.metrics import calibration
from umbel.metrics.small_cells import CellRule
from umbel.metrics.terms import IMPOSSIBLE, Array, Arrays, Found, Terms, Withheld, estimates, mean_terms

_CALIBRATION = "classification/calibration"
_F1 = "classification/f1"
_HISTOGRAM = "classification/histogram"
_CALIBRATION_BINS = 10
OF_CONFUSION = ("f1", "sensitivity", "specificity", "ppv", "npv")  # ratios of a confusion matrix's four cells
OF_DECISIONS = ("accuracy", *OF_CONFUSION)  # with two classes, the metrics that depend on the decision threshold
USUAL_THRESHOLD = 0.5
_LIMIT = 32.0  # log odds beyond this count as equal in the histogram and in the calibration
LEVELS = 4
_ZOOM = 8
_BINS = 6144  # of a level, shared among the classes
_MOST_CLASSES_FOR_AUROC = 24  # with more, each class's bins would be too coarse
_MOST_CLASSES_FOR_F1 = 20_000
NOT_FINITE = "the model's outputs are not finite"


class Predictions(Terms):
    """A classifier's predictions for the examples of one evaluation.

    Args:
        log_probabilities: A row for each example, with a column for each class.
        labels: Each example's true class.
        threshold: With two classes, the probability above which an example is predicted to be positive. With None the
            metrics that need a threshold are left out.
    """

    def __init__(self, log_probabilities: Array, labels: Array, threshold: float | None = USUAL_THRESHOLD) -> None:
        self.log_probabilities = log_probabilities
        self.labels = labels
        self._classes = log_probabilities.shape[1]
        self._guesses = predicted_classes(log_probabilities, threshold or USUAL_THRESHOLD)
        self._right = right = self._guesses == labels
        probabilities = np.exp(log_probabilities)
        of_truth = log_probabilities[np.arange(len(labels)), labels]
        columns = {"mean/loss": mean_terms(-of_truth), "mean/accuracy": mean_terms(right)}
        if self._classes == 2:
            confidences = probabilities[:, 1]
            gaps = confidences - labels
            columns["mean/f1"] = mean_terms(2 * right * labels, labels + self._guesses)
            columns["mean/sensitivity"] = mean_terms(right * labels, labels)
            columns["mean/specificity"] = mean_terms(right * (1 - labels), 1 - labels)
            columns["mean/ppv"] = mean_terms(right * labels, self._guesses)
            columns["mean/npv"] = mean_terms(right * (1 - labels), 1 - self._guesses)
            columns["mean/brier"] = mean_terms(np.square(gaps))
            if threshold is None:
                columns = {name: rows for name, rows in columns.items() if name.partition("/")[2] not in OF_DECISIONS}
        else:
            confidences = probabilities.max(1)
            gaps = confidences - right
            probabilities[np.arange(len(labels)), labels] -= 1
            columns["mean/brier"] = mean_terms(np.einsum("ij,ij->i", probabilities, probabilities))
        self._tenths = np.fmin(confidences * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(int)
        self._gaps = np.bincount(self._tenths, gaps, _CALIBRATION_BINS)
        self._stand_ins: Array | None = None  # replace the log odds in the histogram and in the influences
        super().__init__(columns)

    def metrics(self) -> Found:
        """Return the metrics of these examples, with an AUROC and a calibration that use exact scores and no bins."""
        found: Found = {name: each.value for name, each in estimates(super().sums()).items()}
        found["calibration_error"] = float(np.abs(self._gaps).sum() / len(self.labels))
        if self._classes > 2:
            found["f1"] = _macro_f1(self._f1_counts())
        if np.isnan(self._gaps).any():
            return found | dict.fromkeys(_ranking_names(binary=self._classes == 2), NOT_FINITE)
        found["auroc"] = self._exact_auroc()
        if self._classes == 2:
            found |= calibration.calibration(self._log_odds()[:, 0], 1.0 - self.labels, 1.0 * self.labels)
        return found

    def sums(self) -> Arrays:
        sums = super().sums() | {_CALIBRATION: self._gaps}
        if 2 < self._classes <= _MOST_CLASSES_FOR_F1:
            sums[_F1] = self._f1_counts()
        if self._classes <= _MOST_CLASSES_FOR_AUROC:
            sums[_HISTOGRAM] = self._histogram()
        return sums

    def without_small_cells(self, rule: CellRule) -> Self:
        """Return a copy whose sums may leave the site, since no count in them describes too few patients.

        The scores are replaced by synthetic ones, and a table of counts with too small a group is marked as withheld.
        """
        safe = copy.copy(self)
        if self._classes == 2:
            if "mean/f1" in self.columns and rule.has_small_cell(2 * self.labels + self._guesses):
                safe.withheld += (Withheld(tuple(f"mean/{name}" for name in OF_CONFUSION), OF_CONFUSION, True),)
        elif any(rule.has_small_cell(2 * classes + self._right) for classes in (self.labels, self._guesses)):
            safe.withheld += (Withheld((_F1,), ("f1",)),)
        # A threshold within a tenth cuts it in two, and the confusion matrix could be set against either part.
        if rule.has_small_cell(2 * self._tenths + self._guesses if self._classes == 2 else self._tenths):
            safe.withheld += (Withheld((_CALIBRATION,), ("calibration_error",)),)
        if self._classes <= _MOST_CLASSES_FOR_AUROC:
            safe._stand_ins = self._stand_ins_by(rule)
            if safe._stand_ins is None:
                safe.withheld += (Withheld((_HISTOGRAM,), _ranking_names(binary=self._classes == 2)),)
        return safe

    def few_decisions_differ(self, other: "Predictions", rule: CellRule) -> bool:
        """Return whether the examples of some class that only one of two models gets right are of too few patients."""
        differing = self._right != other._right
        return rule.among(differing).has_small_cell((2 * self.labels + self._right)[differing])

    def influences(self, pooled: Arrays, patients: Array) -> tuple[Array, Arrays]:
        clusters, found = super().influences(pooled, patients)
        if _F1 in pooled:
            hits, either = pooled[_F1]
            weights = np.where(either > 0, 1 / either, 0) / np.count_nonzero(either)
            costs = np.where(either > 0, 2 * hits / either, 0) * weights
            found["f1"] = 2 * self._right * weights[self.labels] - costs[self.labels] - costs[self._guesses]
        if _HISTOGRAM in pooled and are_counts(pooled[_HISTOGRAM]):
            histograms = [finest_level(levels) for levels in pooled[_HISTOGRAM]]
            log_odds = self._log_odds()
            by_class = [
                each.influences(scores, is_own)
                for each, scores, is_own in zip(histograms, log_odds.T, self._is_own().T, strict=True)
                if each.has_both()
            ]
            if by_class:
                found["auroc"] = np.mean(by_class, axis=0)
            if self._classes == 2:
                found |= calibration.calibration_influences(histograms[0].bins(), log_odds[:, 0], self.labels)
        return clusters, found

    def _f1_counts(self) -> Array:
        hits = np.bincount(self.labels[self._right], minlength=self._classes)
        return np.stack([hits, np.bincount(np.concatenate([self.labels, self._guesses]), minlength=self._classes)])

    def _exact_auroc(self) -> float | str:
        areas = []
        for each in [1] if self._classes == 2 else np.unique(self.labels):
            scores = self.log_probabilities[:, each]
            own = scores[self.labels == each]
            others = np.sort(scores[self.labels != each])
            if len(own) and len(others):
                places = others.searchsorted(own, "left").sum() + others.searchsorted(own, "right").sum()
                areas.append(int(places) / (2 * len(own) * len(others)))
        return sum(areas) / len(areas) if areas else calibration.ONE_CLASS

    def _log_odds(self) -> Array:
        """Return a column of bounded log odds for each class, or with two classes for the positive class alone."""
        if self._stand_ins is not None:
            log_odds = self._stand_ins
        elif self._classes == 2:
            log_odds = self.log_probabilities[:, 1:] - self.log_probabilities[:, :1]
        else:
            scores = np.minimum(self.log_probabilities, -1e-300)
            log_odds = scores - np.log(-np.expm1(scores))
        return bounded(log_odds)

    def _stand_ins_by(self, rule: CellRule) -> Array | None:
        """Return synthetic log odds that hide individual patients' scores, or None if the patients are too few.

        Each class's positive and negative examples are replaced separately, which keeps the AUROC about the same.
        """
        log_odds = self._log_odds()
        for scores, is_own in zip(log_odds.T, self._is_own().T, strict=True):
            for side in (is_own, ~is_own):
                if (replaced := rule.among(side).stand_ins(scores[side])) is None:
                    return None
                scores[side] = replaced
        return log_odds

    def _is_own(self) -> Array:
        """Return one-versus-rest labels: a boolean column for each class, or only for the positive one of two."""
        return self.labels[:, None] == (np.array([1]) if self._classes == 2 else np.arange(self._classes))

    def _histogram(self) -> Array:
        is_own = self._is_own()
        bins = _BINS // is_own.shape[1] // 2 * 2  # an even number, so that a probability of 0.5 is an edge
        return score_counts(self._log_odds(), is_own, bins)


class Histogram(NamedTuple):
    """Histograms of one class's scores, on its positive (`own`) and negative (`others`) examples, for an AUROC."""

    others: Array
    own: Array
    level: int
    first: int  # the number of bins of this level between the log odds of -32 and the first count

    def has_both(self) -> bool:
        return bool(self.others.any() and self.own.any())

    def auroc(self) -> float:
        return float(_share_below(self.others) @ (self.own / self.own.sum()))

    def influences(self, log_odds: Array, is_own: Array) -> Array:
        """Return how far each example moves the AUROC, from its rank among those of the opposite label (DeLong)."""
        places = np.clip(_place(log_odds, len(self.own), self.level) - self.first, 0, len(self.own) - 1)
        area = self.auroc()
        of_own = (_share_below(self.others)[places] - area) / self.own.sum()
        return np.where(is_own, of_own, (1 - _share_below(self.own)[places] - area) / self.others.sum())

    @property
    def width(self) -> float:
        """The width of a bin, in log odds."""
        return 2 * _LIMIT / len(self.own) / _ZOOM**self.level

    def bins(self) -> tuple[Array, Array, Array]:
        """Return the log odds at the middle of each bin that isn't empty, and those bins' two counts."""
        filled = np.flatnonzero(self.others + self.own)
        return (self.first + filled + 0.5) * self.width - _LIMIT, self.others[filled], self.own[filled]


def bounded(log_odds: Array) -> Array:
    """Return the log odds within the range of a histogram's bins."""
    return np.fmin(np.fmax(log_odds, -_LIMIT), _LIMIT - 1e-9)  # unlike `clip`, these leave no NaN


def score_counts(log_odds: Array, is_own: Array, bins: int) -> Array:
    """Count `bounded` scores, which have a column for each class, by class, level, `is_own` and bin."""
    classes = is_own.shape[1]
    levels = np.arange(LEVELS)
    places = _place(log_odds[:, :, None], bins, levels) % bins
    rows = (np.arange(classes)[:, None] * LEVELS + levels) * 2 + is_own[:, :, None]
    counts = np.bincount((rows * bins + places).ravel(), minlength=classes * LEVELS * 2 * bins)
    return counts.reshape(classes, LEVELS, 2, bins)


def predicted_classes(scores: Array, threshold: float) -> Array:
    """Return each row's class, from its logits or log probabilities: of two the second if it is above `threshold`."""
    if scores.shape[1] != 2:
        return scores.argmax(1)
    return (scores[:, 1] - scores[:, 0] > math.log(threshold / (1 - threshold))).astype(np.int64)


def binary_histogram(sums: Arrays) -> Histogram | None:
    """Return the histogram of a two-class model's scores, or None unless the sums have one with both classes in it."""
    counts = sums.get(_HISTOGRAM, np.zeros(0))
    if counts.shape != (1, LEVELS, 2, _BINS) or not are_counts(counts) or np.isnan(sums.get("mean/brier", 0)).any():
        return None
    histogram = finest_level(counts[0])
    return histogram if histogram.has_both() else None


def pooled_classification(sums: Arrays) -> Found:
    """Compute a classifier's AUROC, macro F1 and calibration metrics from the sites' added sums, where possible."""
    found: Found = {}
    gaps = sums.get(_CALIBRATION, np.zeros(0))
    if gaps.shape == (_CALIBRATION_BINS,) and (brier := sums.get("mean/brier", gaps)).shape == (2,):
        found["calibration_error"] = float(np.abs(gaps).sum() / brier[1]) if brier[1] > 0 else IMPOSSIBLE
    if _F1 in sums and sums[_F1].shape[:-1] == (2,):
        found["f1"] = _macro_f1(sums[_F1])
    counts = sums.get(_HISTOGRAM, np.zeros(0))
    if counts.shape[1:-1] != (LEVELS, 2) or not counts.size:
        return found
    if np.isnan(sums.get("mean/brier", gaps)).any() or not are_counts(counts):
        cause = NOT_FINITE if are_counts(counts) else IMPOSSIBLE
        return found | dict.fromkeys(_ranking_names(binary=len(counts) == 1), cause)
    histograms = [finest_level(levels) for levels in counts]
    areas = [each.auroc() for each in histograms if each.has_both()]
    found["auroc"] = sum(areas) / len(areas) if areas else calibration.ONE_CLASS
    if len(histograms) == 1:
        found |= calibration.calibration(*histograms[0].bins())
    return found


def _ranking_names(*, binary: bool) -> tuple[str, ...]:
    """Return the names of the metrics that need the distribution of the scores."""
    return ("auroc", *calibration.NAMES) if binary else ("auroc",)


def _macro_f1(counts: Array) -> float | str:
    hits, either = counts
    if not (are_counts(counts) and either.any()):
        return IMPOSSIBLE
    return float(np.mean(2 * hits[either > 0] / either[either > 0]))


def are_counts(values: Array) -> bool:
    return bool(((values >= 0) & (values < 2.0**63)).all())


def _place(log_odds: Array, bins: int, level: int | Array) -> Array:
    """Return the histogram bin of each log odds at a zoom `level`, before it is taken modulo the number of bins."""
    return ((log_odds + _LIMIT) * (bins / (2 * _LIMIT)) * _ZOOM**level).astype(np.int64)


def finest_level(levels: Array) -> Histogram:
    """Pick, from one class's score histograms at several zoom levels, the finest whose window holds all the scores.

    A zoomed histogram wraps around, so the result is rotated to put its bins in ascending order.
    """
    counts = levels[0]
    level = 0
    first = 0
    while level + 1 < LEVELS:
        filled = np.flatnonzero(counts.any(0))
        if not len(filled) or (filled[-1] + 1 - filled[0]) * _ZOOM > counts.shape[1]:
            break
        level += 1
        first = (first + int(filled[0])) * _ZOOM
        counts = np.roll(levels[level], -first, axis=1)
    return Histogram(counts[0], counts[1], level, first)


def _share_below(counts: Array) -> Array:
    """Return for each bin the share of the counts in lower bins, with half of the bin's own."""
    return (counts.cumsum() - counts / 2) / counts.sum()
