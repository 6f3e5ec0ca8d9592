"""Holding a site's scores against the least number of patients that its policy lets a number rest on."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from umbel.metrics.scores import Scores
from umbel.tasks.partition import Indices

RARE_CLASS = "a class has fewer patients here than policy.min_cell_size"
_OF_ALL_CLASSES = ("loss", "accuracy")


def count(patients: Indices) -> int:
    return len(np.unique(patients))


def _has_rare_class(classes: NDArray[Any], patients: Indices, least: int) -> bool:
    return any(count(patients[classes == each]) < least for each in np.unique(classes))


def tellable(metrics: Mapping[str, float], patients: Indices, least: int) -> Mapping[str, float]:
    """Return the metrics that may leave. It is `metrics` itself if all may, and otherwise a plain dict.

    With two outcomes every metric tells of a rare one, since its complement does: the accuracy of a model that always
    says "healthy" is the share of the ill. With more classes, the loss and the accuracy single out none of them.
    """
    if count(patients) < least:
        return {}
    if least == 1 or not isinstance(metrics, Scores) or metrics.outcomes is None:
        return metrics
    if not _has_rare_class(metrics.outcomes, metrics.patients_or_rows(patients), least):
        return metrics
    if len(np.unique(metrics.outcomes)) <= 2:
        return {}
    return {name: value if name in _OF_ALL_CLASSES else math.nan for name, value in metrics.items()}
