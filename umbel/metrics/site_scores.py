"""What goes with a site's metrics: why one is undefined, histograms for an overall AUROC, and intervals."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from umbel.common.seeding import numpy_generator
from umbel.common.wire.details import Details
from umbel.data.tables.cells import Cells, Count
from umbel.metrics.scores import Scores
from umbel.tasks.base import Data
from umbel.tasks.labels import as_array
from umbel.tasks.partition import Indices, group

logger = logging.getLogger(__name__)

Interval = tuple[float, float]
_RESAMPLES = 200
_MOST_RESAMPLED = 20_000  # predicted numbers
_GROUPS = 10
_FEWEST_UNITS = 5
_SHARES = ("accuracy", "auroc", "f1", "sensitivity", "specificity", "calibration_error", "c_index", "dice", "anls")


class ScoreDetails(Details):
    """The payload of a reply with scores. Its keys are the metrics' names with their prefixes."""

    causes: dict[str, Annotated[str, Field(max_length=200)]] = Field(default_factory=dict)
    # By the name of an AUROC. It is None where the site may not tell its counts.
    histograms: dict[str, list[tuple[Cells, Cells]] | None] = Field(default_factory=dict)
    intervals: dict[str, Interval] = Field(default_factory=dict)
    test_examples: Count | None = None


def patients_of(data: Data, indices: Indices) -> Indices:
    """Return a number for each of these examples that is the same for the examples of one patient."""
    if data.providers is None:
        return np.arange(len(indices))
    return np.unique(as_array(data.providers)[indices], return_inverse=True)[1]


def intervals_of(
    metrics: Mapping[str, float], evaluate: Callable[[Indices], Mapping[str, float]], data: Data, indices: Indices
) -> dict[str, Interval]:
    """Return a 95% interval for each metric that has one. A provider's examples are resampled together.

    It is a percentile bootstrap where the predictions are at hand and few. Otherwise it is Student's interval from the
    spread of the metric over ten parts of the examples. A metric that never varies gets none, since one of no width
    would claim certainty.
    """
    found = _intervals(metrics, evaluate, data, indices)
    return {name: (low, high) for name, (low, high) in found.items() if not math.isclose(low, high)}


def _intervals(
    metrics: Mapping[str, float], evaluate: Callable[[Indices], Mapping[str, float]], data: Data, indices: Indices
) -> dict[str, Interval]:
    units = patients_of(data, indices)
    count = int(units.max(initial=-1)) + 1
    generator = numpy_generator("intervals")
    if count < _FEWEST_UNITS:
        return {}
    if (
        isinstance(metrics, Scores)
        and len(metrics.columns[0]) == len(units)
        and metrics.columns[0].size <= _MOST_RESAMPLED
    ):
        draws = (np.bincount(generator.integers(count, size=count), minlength=count) for _ in range(_RESAMPLES))
        samples = [metrics.of(np.repeat(np.arange(len(units)), times[units])) for times in draws]
        return {
            name: (float(np.quantile(values, 0.025)), float(np.quantile(values, 0.975)))
            for name in metrics
            if len(values := _finite(samples, name)) > _RESAMPLES / 2
        }
    parts = group((generator.permutation(count) % _GROUPS)[units], 0)
    try:
        samples_of_parts = [evaluate(indices[part]) for part in parts]
    except Exception as error:  # a task's own metric may need more examples than a part has
        logger.warning(
            "The task's evaluate fails on a part of the examples, so there is no interval: %s", type(error).__name__
        )
        return {}
    found = {name: _finite(samples_of_parts, name) for name in metrics if math.isfinite(metrics[name])}
    return {
        name: _student(name, float(metrics[name]), values)
        for name, values in found.items()
        if len(values) == len(parts)
    }


def _finite(samples: Sequence[Mapping[str, float]], name: str) -> list[float]:
    return [value for each in samples if math.isfinite(value := float(each.get(name, math.nan)))]


def _student(name: str, centre: float, values: Sequence[float]) -> Interval:
    from scipy.special import stdtrit

    half = float(stdtrit(len(values) - 1, 0.975) * np.std(values, ddof=1) / math.sqrt(len(values)))
    if name in _SHARES and 0 <= min(values) <= max(values) <= 1:
        return max(0.0, centre - half), min(1.0, centre + half)
    return centre - half, centre + half
