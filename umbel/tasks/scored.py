"""The settings with which a task says how its finished model is scored: at which threshold, and in which subgroups."""

from abc import abstractmethod
from collections.abc import Collection
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from umbel.common.errors import UsageError
from umbel.metrics.classification import USUAL_THRESHOLD
from umbel.metrics.performance import Decision
from umbel.tasks.base import Data, Split, Task
from umbel.tasks.splits.partition import Indices

if TYPE_CHECKING:
    from umbel.tasks.context import ModelContext


class ScoredTask(Task):
    """A task that has a decision threshold for two classes, and whose test examples can be divided into subgroups."""

    threshold: Annotated[float, Field(gt=0, lt=1)] | Literal["youden"] | None = Field(
        None,
        description="Of two classes, [the probability above which the second is predicted](metrics.md#the-decision-"
        "threshold). `youden` picks it on validation data. Unset: 0.5.",
    )
    subgroups: tuple[str, ...] | None = Field(
        None, min_length=1, description="Categorical columns for [metrics by subgroup](metrics.md#subgroups)."
    )
    _picked: float | None = None

    @property
    def picks_threshold(self) -> bool:
        return isinstance(self.threshold, str)

    def use_picked_threshold(self, threshold: float | None) -> None:
        """Set the threshold that was picked for the model that is scored next, or None if none was."""
        self._picked = threshold

    def threshold_in_use(self) -> float | None:
        """Return the decision threshold, or None if it is to be picked and none has been."""
        return self._picked if isinstance(self.threshold, str) else self.threshold or USUAL_THRESHOLD

    def decision(self) -> Decision | None:
        """Return the decision threshold with its origin, or None unless the outcome has two classes."""
        if positive := self.positive_class_name():
            return decision_for(self.threshold, self._picked, positive)
        if self.threshold is not None:
            raise UsageError("task.threshold needs an outcome of two classes. Drop it.", code="threshold-needs-two")
        return None

    @property
    @abstractmethod
    def has_events(self) -> bool:
        """Whether each example's outcome is 1 or 0, as with two classes or in survival analysis."""

    @abstractmethod
    def subgroup_levels(self) -> dict[str, tuple[str | None, ...]]:
        """Return the values of each column of `subgroups`, which are the same at all sites, and then None.

        None stands for a missing or unknown value. This reads no data.
        """

    @abstractmethod
    def subgroup_codes(self, split: Split, column: str) -> Indices:
        """Return for each example of a split the place of its value among the column's `subgroup_levels`."""


def decision_for(setting: float | str | None, picked: float | None, positive: str) -> Decision:
    """Return the threshold that a `setting` of `task.threshold` gives, with the one that was `picked`, if any."""
    if isinstance(setting, str):
        return Decision(value=picked, rule="youden", positive=positive)
    return Decision(value=setting or USUAL_THRESHOLD, rule="set" if setting else "default", positive=positive)


def decision_of(task: Task, metrics: Collection[str]) -> Decision | None:
    """Return the threshold behind the named metrics of any task, or None if its outcome doesn't have two classes."""
    if isinstance(task, ScoredTask):
        return task.decision()
    if all(name in metrics for name in ("sensitivity", "npv", "calibration_slope")):  # from `classification_metrics`
        return decision_for(None, None, task.positive_class_name())
    return None


def levels_of(task: Task) -> dict[str, tuple[str | None, ...]]:
    """Return any task's `subgroup_levels`."""
    return task.subgroup_levels() if isinstance(task, ScoredTask) else {}


def codes_of(context: "ModelContext", data: Data, column: str) -> Indices:
    """Return the `subgroup_codes` of `data`, which is one of the splits that `context` has loaded."""
    assert isinstance(context.task, ScoredTask)
    return context.task.subgroup_codes("test" if data is context.load("test") else "train", column)
