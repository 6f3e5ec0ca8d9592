"""The metrics of a model that gives each example several labels, from one site's predictions or from many sites' sums.

Each label has the sum `multi_label/NAME`, a histogram of its scores like those of classification.py. An example whose
label is unknown is in no histogram of that label.
"""

import copy
from collections.abc import Sequence
from typing import Self
from urllib.parse import unquote

import numpy as np

from umbel.metrics.calibration import ONE_CLASS
from umbel.metrics.classification import LEVELS, NOT_FINITE, are_counts, bounded, finest_level, score_counts
from umbel.metrics.small_cells import CellRule
from umbel.metrics.terms import IMPOSSIBLE, Array, Arrays, Found, Terms, Withheld, estimates, in_ascii, mean_terms

UNKNOWN = -1  # in place of a label's 0 or 1
_HISTOGRAM = "multi_label/"
_BINS_IN_ALL = 32_768  # of a level, shared among the labels
_MOST_BINS = 4096
_MOST_LABELS_FOR_AUROC = 128  # with more, each label's bins would be too coarse


class LabelPredictions(Terms):
    """A model's predictions of several labels, for the examples of one evaluation.

    Args:
        log_odds: A row for each example, with a column for each label.
        labels: In the same shape, 1, 0 or `UNKNOWN`.
        names: The labels' names.
    """

    def __init__(self, log_odds: Array, labels: Array, names: Sequence[str]) -> None:
        self._log_odds = log_odds
        self._labels = labels
        self._known = known = labels != UNKNOWN
        # A name that can't be sent is replaced by the label's number.
        self._metrics = [
            f"auroc_{name}" if in_ascii(f"auroc_{name}") and name.isprintable() else f"auroc_label {number}"
            for number, name in enumerate(names, 1)
        ]
        losses = np.logaddexp(0, np.where(labels == 1, -log_odds, log_odds))
        super().__init__({"mean/loss": mean_terms(np.where(known, losses, 0).sum(1), known.sum(1))})

    def metrics(self) -> Found:
        """Return the loss, each label's exact AUROC, and as `auroc` the mean of those that are defined."""
        areas: Found = {}
        for column, name in enumerate(self._metrics):
            others, own = (np.sort(self._log_odds[self._labels[:, column] == side, column]) for side in (0, 1))
            places = int(others.searchsorted(own, "left").sum() + others.searchsorted(own, "right").sum())
            areas[name] = places / (2 * len(own) * len(others)) if len(own) and len(others) else ONE_CLASS
        if np.isnan(self._log_odds).any():
            areas = dict.fromkeys(areas, NOT_FINITE)
        return {"loss": estimates(super().sums())["loss"].value, **_with_mean(areas)}

    def sums(self) -> Arrays:
        sums = super().sums()
        if len(self._metrics) <= _MOST_LABELS_FOR_AUROC:
            bins = min(_MOST_BINS, _BINS_IN_ALL // len(self._metrics) // 2 * 2)
            for column, name in enumerate(self._metrics):
                rows = self._known[:, column]
                scores, is_own = bounded(self._log_odds[rows, column]), self._labels[rows, column] == 1
                sums[_sum_name(name)] = score_counts(scores[:, None], is_own[:, None], bins)[0]
        return sums

    def too_rare(self, rule: CellRule) -> list[str]:
        """Return the metrics that rest on a label which too few patients have, or which too few lack."""
        columns = zip(self._metrics, self._labels.T, self._known.T, strict=True)
        rare = [name for name, labels, known in columns if rule.among(known).has_small_cell(labels[known])]
        # The loss of a model that is sure of one label would count the patients who have it.
        return ["loss", "auroc", *rare] if rare else []

    def without_small_cells(self, rule: CellRule) -> Self:
        """Return a copy with synthetic scores, which withholds the histogram of a label that has too few patients."""
        safe = copy.copy(self)
        safe._log_odds = bounded(self._log_odds)
        hidden = set(self.too_rare(rule))
        if hidden:
            safe.withheld += (Withheld(("mean/loss",), ("loss",), True),)
        for column, name in enumerate(self._metrics):
            sides = [self._labels[:, column] == side for side in (0, 1)]
            replaced = [rule.among(rows).stand_ins(safe._log_odds[rows, column]) for rows in sides]
            if any(each is None for each in replaced):
                safe.withheld += (Withheld((_sum_name(name),), ("auroc", name), name in hidden),)
            else:
                for rows, stand_ins in zip(sides, replaced, strict=True):
                    safe._log_odds[rows, column] = stand_ins
        return safe

    def influences(self, pooled: Arrays, patients: Array) -> tuple[Array, Arrays]:
        clusters, found = super().influences(pooled, patients)
        withheld = {name for each in self.withheld for name in each.metrics}
        by_label = {}
        for column, name in enumerate(self._metrics):
            if _is_histogram(counts := pooled.get(_sum_name(name), np.zeros(0))):
                histogram = finest_level(counts)
                if histogram.has_both():
                    moved = histogram.influences(bounded(self._log_odds[:, column]), self._labels[:, column] == 1)
                    by_label[name] = np.where(self._known[:, column], moved, 0)
        if by_label:
            found["auroc"] = np.mean(list(by_label.values()), axis=0)
        return clusters, {name: rows for name, rows in (found | by_label).items() if name not in withheld}


def pooled_labels(sums: Arrays) -> Found:
    """Compute each label's AUROC, and their mean, from the sites' added sums. Other sums give {}."""
    areas: Found = {}
    for key, counts in sums.items():
        name = unquote(key.removeprefix(_HISTOGRAM))
        if not (key.startswith(f"{_HISTOGRAM}auroc_") and name.isprintable()):
            continue
        if not _is_histogram(counts):
            areas[name] = IMPOSSIBLE
        elif np.isnan(sums.get("mean/loss", 0)).any():
            areas[name] = NOT_FINITE
        else:
            histogram = finest_level(counts)
            areas[name] = histogram.auroc() if histogram.has_both() else ONE_CLASS
    return _with_mean(areas) if areas else {}


def _with_mean(areas: Found) -> Found:
    defined = [each for each in areas.values() if not isinstance(each, str)]
    return {"auroc": sum(defined) / len(defined) if defined else next(iter(areas.values())), **areas}


def _sum_name(metric: str) -> str:
    return _HISTOGRAM + in_ascii(metric)


def _is_histogram(counts: Array) -> bool:
    return counts.shape[:-1] == (LEVELS, 2) and are_counts(counts)
