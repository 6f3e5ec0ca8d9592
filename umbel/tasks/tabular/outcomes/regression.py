"""An outcome that is a measurement."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from umbel.common.errors import UsageError
from umbel.data.tables.frames import Series
from umbel.data.tables.preprocessing import Encoding
from umbel.metrics.scores import Scores, scores_of
from umbel.metrics.terms import MOMENTS, mean_terms
from umbel.tasks.tabular.outcomes.base import Outcome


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
