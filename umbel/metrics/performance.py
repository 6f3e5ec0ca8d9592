"""The results of a finished model on all the test examples together, as a run stores them in performance.json."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from umbel.common.storage.run_status import read_result
from umbel.metrics.classification import binary_histogram
from umbel.metrics.curves import RiskGroup, calibration_curve, roc_curve
from umbel.metrics.intervals import Interval
from umbel.metrics.scores import CLUSTERS, Scores
from umbel.metrics.terms import Sums, as_arrays, example_count

PERFORMANCE_NAME = "performance.json"
PERFORMANCE_FORMAT = 1
_ORIGINS = {
    "default": "which is the default",
    "set": "as task.threshold sets it",
    "youden": "picked on validation data by Youden's index",
}


class Metric(BaseModel):
    """A metric's value with any 95% interval, or the reason why it is `undefined`."""

    value: float | None
    low: float | None = None
    high: float | None = None
    undefined: str | None = None

    def entry(self) -> dict[str, Any]:
        """Return the metric as sites.json has it."""
        return self.model_dump(exclude_defaults=True)


class Decision(BaseModel):
    """The probability above which a two-class model predicts the positive class.

    Attributes:
        value: The threshold, or None if it was to be picked and none has been for this model.
        rule: Where the threshold comes from.
        positive: The name of the positive class, if the task tells it.
    """

    value: float | None
    rule: Literal["default", "set", "youden"]
    positive: str = ""

    def sentence(self) -> str:
        """Return the words in which every output names the threshold."""
        if self.value is None:
            return "No decision threshold has been picked for this model, so it has no metric that needs one."
        outcome = repr(self.positive) if self.positive else "the positive class"
        origin = _ORIGINS[self.rule]
        return f"The decision threshold is {self.value}, {origin}: a higher probability predicts {outcome}."


class Subgroup(BaseModel):
    """The results of the test examples that have one value in one column.

    Attributes:
        column: The column's name.
        level: The value, or None for the examples whose cell is missing or is none of the shared categories.
        n: The number of examples, or None if the subgroup is withheld.
        metrics: Their metrics by name.
        left_out: The sites that keep their examples of this subgroup back, though they are in the overall results.
        note: Why the subgroup has no metrics.
    """

    column: str
    level: str | None
    n: int | None = None
    metrics: dict[str, Metric] = {}
    left_out: list[str] = []
    note: str = ""


class Performance(BaseModel):
    """A model's results on all the test examples together.

    Attributes:
        round: The round that the model comes from.
        n: The number of test examples.
        events: How many of them are positive, for two classes.
        metrics: The metrics by name, such as `auroc`.
        sites: The sites whose examples these are. Empty for the test split that the server holds.
        left_out: Why each other site is missing.
        external: Whether the examples are other data than the run's own.
        threshold: The decision threshold, for two classes.
        roc: The ROC curve's points (1 - specificity, sensitivity), for two classes.
        calibration: The calibration curve's points, for two classes.
        subgroups: The results for each value of each column of `task.subgroups`.
    """

    format: int = PERFORMANCE_FORMAT
    round: int
    n: int
    events: int | None = None
    metrics: dict[str, Metric]
    sites: list[str] = []
    left_out: dict[str, str] = {}
    external: bool = False
    threshold: Decision | None = None
    roc: list[tuple[float, float]] = []
    calibration: list[RiskGroup] = []
    subgroups: list[Subgroup] = []


def read_performance(folder: Path) -> Performance | None:
    """Return the results that a run's folder or an external evaluation's folder holds, or None if it has none."""
    return read_result(folder / PERFORMANCE_NAME, Performance, PERFORMANCE_FORMAT)


def metric_of(value: float, cause: str, interval: Sequence[float] | None) -> Metric:
    """Return a metric rounded to six digits. `cause` says why it is undefined, if it is not finite."""
    if not math.isfinite(value):
        return Metric(value=None, undefined=cause or "the task gave no finite number")
    low, high = (float(f"{each:.6g}") for each in interval) if interval else (None, None)
    return Metric(value=float(f"{value:.6g}"), low=low, high=high)


def metrics_of(scores: Scores, intervals: Mapping[str, Interval]) -> dict[str, Metric]:
    return {name: metric_of(scores[name], scores.causes.get(name, ""), intervals.get(name)) for name in scores}


def performance_of(
    scores: Scores, intervals: Mapping[str, Interval], sums: Sums, spreads: Sums, number: int
) -> Performance:
    """Return the results of the model of round `number`, with curves if its `sums` are those of two classes.

    Of the `spreads` only the count of patients is used.
    """
    found = Performance(round=number, n=example_count(sums), metrics=metrics_of(scores, intervals))
    histogram = binary_histogram(as_arrays(sums))
    # Without an AUROC some site has withheld its histogram, and the curves would be those of other patients.
    if histogram and math.isfinite(scores.get("auroc", math.nan)):
        found.events = int(histogram.own.sum())
        found.roc = roc_curve(histogram)
        found.calibration = calibration_curve(histogram, independent=float(spreads.get(CLUSTERS, 0)) == found.n)
    return found
