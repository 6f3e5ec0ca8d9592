"""What a table's model predicts: a class, a number, or a risk of an event."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, mse_loss

from umbel.common.errors import UsageError
from umbel.common.failures import DataError, Failure
from umbel.data.tables.frames import Series, is_numeric
from umbel.data.tables.preprocessing import Encoding
from umbel.metrics.scores import Scores, classification_metrics, scores_of
from umbel.metrics.terms import MOMENTS, mean_terms
from umbel.tasks.tabular.survival import cox_loss, survival_scores

_EVENTS = {"1": 1.0, "true": 1.0, "yes": 1.0, "0": 0.0, "false": 0.0, "no": 0.0}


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


class Classification(Outcome):
    """An outcome that is a class. The model gives a logit for each, or with two classes the log odds of the second."""

    ratio: ClassVar[str] = "odds_ratio"

    def __init__(self, encoding: Encoding) -> None:
        self._encoding = encoding
        self._classes = encoding.categories or ()
        if len(self._classes) < 2:
            raise UsageError(
                f"task.target: {encoding.name!r} needs at least two classes, and the sites tell of "
                f"{list(self._classes)}. List them in task.classes.",
                code="too-few-classes",
            )
        self.width = 1 if len(self._classes) == 2 else len(self._classes)

    def targets(self, columns: Sequence[Series]) -> Tensor:
        codes = self._encoding.codes(columns[0])
        if len(strange := columns[0][codes < 0]):
            raise DataError(
                f"Row {strange.index[0]} has the class {strange.iloc[0]!r}, which is none of {list(self._classes)}. "
                "Mend it, or list all the classes in task.classes.",
                Failure.UNKNOWN_CLASS,
            )
        return torch.from_numpy(codes)

    def logits(self, outputs: Tensor) -> Tensor:
        return torch.cat([torch.zeros_like(outputs), outputs], 1) if self.width == 1 else outputs

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(self.logits(outputs), targets)

    def metrics(self, outputs: Tensor, targets: Tensor) -> Scores:
        return classification_metrics(outputs, targets)

    def predictions(self, outputs: Tensor) -> dict[str, list[Any]]:
        chances = self.logits(outputs).double().softmax(1)
        columns = {f"probability {label}": each for label, each in zip(self._classes, chances.T.tolist(), strict=True)}
        return {"prediction": [self._classes[place] for place in chances.argmax(1).tolist()], **columns}

    def equations(self, weight: Tensor, bias: Tensor) -> dict[str, tuple[Tensor, float]]:
        if self.width > 1:
            weight = weight[1:] - weight[0]
            bias = bias[1:] - bias[0]
        rows = zip(self._classes[1:], weight, bias.tolist(), strict=True)
        return {f"{label} against {self._classes[0]}": (row, intercept) for label, row, intercept in rows}


class Regression(Outcome):
    """An outcome that is a number. The model predicts it standardised, and the loss is half the squared error."""

    def __init__(self, encoding: Encoding) -> None:
        if encoding.categories is not None:
            raise UsageError(
                f"task.target: {encoding.name!r} holds no numbers. Set task.kind=classification.",
                code="wrong-target-kind",
            )
        self._encoding = encoding

    def targets(self, columns: Sequence[Series]) -> Tensor:
        return torch.from_numpy(self._encoding.apply(columns[0])[:, 0]).float()

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return mse_loss(outputs[:, 0], targets) / 2

    def metrics(self, outputs: Tensor, targets: Tensor) -> Scores:
        values = targets.double().numpy(force=True)
        errors = outputs[:, 0].double().numpy(force=True) - values
        columns = {
            "mean/loss": mean_terms(np.square(errors) / 2),
            "root_mean/rmse": mean_terms(np.square(errors * self._encoding.scale)),
            "mean/mae": mean_terms(np.abs(errors) * self._encoding.scale),
            MOMENTS: np.stack([np.ones_like(values), values, np.square(values), np.square(errors)], 1),
        }
        outcomes = values if len(np.unique(values)) == 2 else None  # such a target is a class in all but name
        return scores_of(columns, outcomes=outcomes)

    def predictions(self, outputs: Tensor) -> dict[str, list[Any]]:
        return {"prediction": (outputs[:, 0].double() * self._encoding.scale + self._encoding.mean).tolist()}

    def equations(self, weight: Tensor, bias: Tensor) -> dict[str, tuple[Tensor, float]]:
        target = self._encoding
        return {target.name: (weight[0] * target.scale, float(bias[0]) * target.scale + target.mean)}


class Survival(Outcome):
    """An outcome that is a time to an event. The model gives the log hazard, relative to a patient with mean inputs."""

    ratio: ClassVar[str] = "hazard_ratio"
    has_intercept: ClassVar[bool] = False

    def __init__(self, event_value: str | None) -> None:
        self._event_value = event_value

    def targets(self, columns: Sequence[Series]) -> Tensor:
        times, events = columns
        if len(times) and not (is_numeric(times) and (times >= 0).all()):
            raise UsageError(
                f"task.time: {times.name!r} must hold durations, as numbers that are not negative.",
                code="bad-durations",
            )
        happened = events.str.lower().map(_EVENTS) if self._event_value is None else events == self._event_value
        if len(strange := events[happened.isna()]):
            raise UsageError(
                f"Row {strange.index[0]} has {strange.iloc[0]!r} under {events.name!r}, where 1 is an event and 0 is "
                "censored. Set task.event_value to what stands for an event.",
                code="unknown-event-code",
            )
        return torch.from_numpy(np.stack([times.to_numpy(np.float64), happened.to_numpy(np.float64)], 1))

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return cox_loss(outputs[:, 0], targets[:, 0], targets[:, 1]).float()

    def metrics(self, outputs: Tensor, targets: Tensor) -> Scores:
        times, events = targets.numpy(force=True).T
        return survival_scores(outputs[:, 0].double().numpy(force=True), times, events)

    def predictions(self, outputs: Tensor) -> dict[str, list[Any]]:
        return {"relative hazard": outputs[:, 0].double().exp().tolist()}

    def equations(self, weight: Tensor, bias: Tensor) -> dict[str, tuple[Tensor, float]]:
        return {"hazard": (weight[0], 0.0)}
