"""The interface of an outcome, which is what a table's model predicts."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor

from umbel.data.tables.frames import Series
from umbel.metrics.scores import Scores


class Outcome(ABC):
    """The kind of thing that a table's model predicts, which decides its targets, loss, metrics and predictions."""

    ratio: ClassVar[str] = ""  # what a linear model's exponentiated coefficient is called, if it has a meaning
    has_intercept: ClassVar[bool] = True
    width = 1  # of the model's output

    @abstractmethod
    def targets(self, columns: Sequence[Series]) -> Tensor:
        """Return each row's training target, from the table's outcome columns."""

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the mean training loss of the model's outputs for a batch."""

    @abstractmethod
    def metrics(self, outputs: Tensor, targets: Tensor) -> Scores:
        """Return the evaluation metrics of the model's outputs for all the evaluated rows."""

    @abstractmethod
    def predictions(self, outputs: Tensor) -> dict[str, list[Any]]:
        """Return the columns that `umbel predict` writes."""

    @abstractmethod
    def equations(self, weight: Tensor, bias: Tensor) -> dict[str, tuple[Tensor, float]]:
        """Return a linear model's weights and intercept in the outcome's own units, keyed by what they predict."""
