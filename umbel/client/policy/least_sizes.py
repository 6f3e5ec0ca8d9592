"""Withholding evaluation metrics that rest on fewer patients than the site's `policy.min_cell_size`."""

import math
from collections.abc import Mapping

import numpy as np

from umbel.metrics import Scores, patients_of
from umbel.metrics.multi_label import LabelPredictions
from umbel.metrics.small_cells import CellRule
from umbel.tasks.base import Data, Task
from umbel.tasks.splits.partition import Indices

RARE_CLASS = "a class has fewer patients here than policy.min_cell_size"
OF_ALL_CLASSES = ("loss", "accuracy")  # the metrics of a classifier that single out none of many classes


def count(patients: Indices) -> int:
    """Return how many different patients these examples belong to."""
    return len(np.unique(patients))


def is_enough(task: Task, data: Data, indices: Indices, *, least: int) -> bool:
    """Return whether the examples, and those of each class, come from either no patient or at least `least`."""
    if least == 1 or not len(indices):
        return True
    patients = patients_of(data, indices)
    groups = [patients, *(patients[has_class[indices]] for has_class in task.class_members(data).values())]
    return not any(0 < count(group) < least for group in groups)


def may_add(task: Task, scores: Scores, data: Data, indices: Indices, *, least: int) -> bool:
    """Return whether an evaluation's sums may leave the site once `Scores.without_small_cells` has gone over them."""
    if isinstance(scores.terms, LabelPredictions):  # a rare label withholds only the sums that it is in
        return count(patients_of(data, indices)) >= least
    return tellable(task, scores, data, indices, least=least) is scores


def tellable(task: Task, scores: Scores, data: Data, indices: Indices, *, least: int) -> Mapping[str, float]:
    """Return the evaluation metrics that are safe to send, as they describe no group of under `least` patients.

    That is `scores` itself if all are safe, and otherwise a dict that is empty or has NaN for the unsafe ones.
    With two classes a rare one withholds all: the accuracy of always saying "healthy" gives the share of the ill.
    With more classes, the loss and the accuracy single out none of them.
    """
    if least == 1:
        return scores
    if isinstance(scores.terms, LabelPredictions):
        rule = CellRule(patients_of(data, indices), least)
        if count(rule.patients) < least:
            return {}
        rare = scores.terms.too_rare(rule)
        return {**scores, **dict.fromkeys(rare, math.nan)} if rare else scores
    if scores.outcomes is None:  # such metrics don't say which class they depend on, so one rare class withholds all
        return scores if is_enough(task, data, indices, least=least) else {}
    patients = patients_of(data, indices)
    if count(patients) < least:
        return {}
    of_rows = scores.patients_or_rows(patients)
    classes = np.unique(scores.outcomes)
    if all(count(of_rows[scores.outcomes == each]) >= least for each in classes):
        return scores
    if len(classes) <= 2:
        return {}
    return {name: value if name in OF_ALL_CLASSES else math.nan for name, value in scores.items()}
