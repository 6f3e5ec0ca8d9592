"""What a table's model predicts: a class, a number, or a risk of an event."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy, mse_loss

from umbel.common.errors import UsageError
from umbel.common.failures import DataError, Failure
from umbel.data.tables.frames import Series, is_numeric
from umbel.data.tables.preprocessing import Encoding
from umbel.metrics.scores import Scores, classification_metrics
from umbel.tasks.tabular.survival import concordance, cox_loss

_EVENTS = {"1": 1.0, "true": 1.0, "yes": 1.0, "0": 0.0, "false": 0.0, "no": 0.0}


class Outcome(ABC):
    """One kind of study. `ratio` names what a linear model's exponentiated coefficient is, if anything."""

    ratio: ClassVar[str] = ""
    has_intercept: ClassVar[bool] = True
    width = 1  # of the model's output

    @abstractmethod
    def targets(self, columns: Sequence[Series]) -> Tensor: ...

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor: ...

    @abstractmethod
    def metrics(self, outputs: Tensor, targets: Tensor) -> Scores: ...

    @abstractmethod
    def predictions(self, outputs: Tensor) -> dict[str, list[Any]]:
        """Return the columns that `umbel predict` writes."""

    @abstractmethod
    def equations(self, weight: Tensor, bias: Tensor) -> dict[str, tuple[Tensor, float]]:
        """Return a linear model's weights and intercept in the outcome's own units, by what they predict."""


class Classification(Outcome):
    """With two classes the model gives the log odds of the second."""

    ratio: ClassVar[str] = "odds_ratio"

    def __init__(self, encoding: Encoding) -> None:
        self._encoding = encoding
        self._classes = encoding.categories or ()
        if len(self._classes) < 2:
            raise UsageError(
                f"task.target: {encoding.name!r} needs at least two classes, and the sites tell of "
                f"{list(self._classes)}. List them in task.classes."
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
    """The model gives the standardised target. The loss is half its squared error."""

    def __init__(self, encoding: Encoding) -> None:
        if encoding.categories is not None:
            raise UsageError(f"task.target: {encoding.name!r} holds no numbers. Set task.kind=classification.")
        self._encoding = encoding

    def targets(self, columns: Sequence[Series]) -> Tensor:
        return torch.from_numpy(self._encoding.apply(columns[0])[:, 0]).float()

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return mse_loss(outputs[:, 0], targets) / 2

    def metrics(self, outputs: Tensor, targets: Tensor) -> Scores:
        values = targets.double().numpy(force=True)
        outcomes = values if len(np.unique(values)) == 2 else None  # such a target is a class in all but name
        return Scores(self._errors, outputs[:, 0].double().numpy(force=True), values, outcomes=outcomes)

    def predictions(self, outputs: Tensor) -> dict[str, list[Any]]:
        return {"prediction": (outputs[:, 0].double() * self._encoding.scale + self._encoding.mean).tolist()}

    def equations(self, weight: Tensor, bias: Tensor) -> dict[str, tuple[Tensor, float]]:
        target = self._encoding
        return {target.name: (weight[0] * target.scale, float(bias[0]) * target.scale + target.mean)}

    def _errors(self, guesses: NDArray[Any], targets: NDArray[Any]) -> dict[str, float | str]:
        squared = float(np.square(guesses - targets).mean())
        return {
            "loss": squared / 2,
            "rmse": squared**0.5 * self._encoding.scale,
            "mae": float(np.abs(guesses - targets).mean()) * self._encoding.scale,
            "r2": 1 - squared / float(targets.var()) if np.ptp(targets) else "the target has one value only",
        }


class Survival(Outcome):
    """The model gives the logarithm of the hazard, relative to a patient at the means."""

    ratio: ClassVar[str] = "hazard_ratio"
    has_intercept: ClassVar[bool] = False

    def __init__(self, event_value: str | None) -> None:
        self._event_value = event_value

    def targets(self, columns: Sequence[Series]) -> Tensor:
        times, events = columns
        if len(times) and not (is_numeric(times) and (times >= 0).all()):
            raise UsageError(f"task.time: {times.name!r} must hold durations, as numbers that are not negative.")
        happened = events.str.lower().map(_EVENTS) if self._event_value is None else events == self._event_value
        if len(strange := events[happened.isna()]):
            raise UsageError(
                f"Row {strange.index[0]} has {strange.iloc[0]!r} under {events.name!r}, where 1 is an event and 0 is "
                "censored. Set task.event_value to what stands for an event."
            )
        return torch.from_numpy(np.stack([times.to_numpy(np.float64), happened.to_numpy(np.float64)], 1))

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return cox_loss(outputs[:, 0], targets[:, 0], targets[:, 1]).float()

    def metrics(self, outputs: Tensor, targets: Tensor) -> Scores:
        times, events = targets.numpy(force=True).T
        return Scores(_survival_metrics, outputs[:, 0].double().numpy(force=True), times, events, outcomes=events)

    def predictions(self, outputs: Tensor) -> dict[str, list[Any]]:
        return {"relative hazard": outputs[:, 0].double().exp().tolist()}

    def equations(self, weight: Tensor, bias: Tensor) -> dict[str, tuple[Tensor, float]]:
        return {"hazard": (weight[0], 0.0)}


def _survival_metrics(risks: NDArray[Any], times: NDArray[Any], events: NDArray[Any]) -> dict[str, float | str]:
    index = concordance(risks, times, events)
    return {
        "loss": float(cox_loss(*map(torch.from_numpy, (risks, times, events)))),
        "c_index": "no patient is known to have outlived another" if index is None else index,
    }
