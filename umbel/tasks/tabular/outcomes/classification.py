"""An outcome that is one of several classes."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from umbel.common.errors import UsageError
from umbel.common.failures import DataError, Failure
from umbel.data.tables.frames import Series
from umbel.data.tables.preprocessing import Encoding
from umbel.metrics.classification import USUAL_THRESHOLD, predicted_classes
from umbel.metrics.scores import Scores, classifier_scores
from umbel.tasks.tabular.outcomes.base import Outcome


class Classification(Outcome):
    """An outcome that is a class. The model gives a logit for each, or with two classes the log odds of the second.

    Args:
        encoding: The target column's classes.
        threshold: Gives the decision threshold for two classes, or None while it has yet to be picked.
    """

    ratio: ClassVar[str] = "odds_ratio"

    def __init__(self, encoding: Encoding, threshold: Callable[[], float | None] = lambda: USUAL_THRESHOLD) -> None:
        self._threshold = threshold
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
        return classifier_scores(outputs, targets, self._threshold())

    def predictions(self, outputs: Tensor) -> dict[str, list[Any]]:
        if (threshold := self._threshold()) is None:
            raise UsageError(
                "No threshold has been picked for this model. Give one, as in --set task.threshold=0.1.",
                code="no-threshold",
            )
        logits = self.logits(outputs).double()
        places = predicted_classes(logits.log_softmax(1).numpy(force=True), threshold)
        chances = logits.softmax(1)
        columns = {f"probability {label}": each for label, each in zip(self._classes, chances.T.tolist(), strict=True)}
        return {"prediction": [self._classes[place] for place in places.tolist()], **columns}

    def equations(self, weight: Tensor, bias: Tensor) -> dict[str, tuple[Tensor, float]]:
        if self.width > 1:
            weight = weight[1:] - weight[0]
            bias = bias[1:] - bias[0]
        rows = zip(self._classes[1:], weight, bias.tolist(), strict=True)
        return {f"{label} against {self._classes[0]}": (row, intercept) for label, row, intercept in rows}
