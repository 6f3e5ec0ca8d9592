"""An outcome that is a count of events, perhaps over a time at risk."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from umbel.common.errors import UsageError
from umbel.common.findings import toml_lines
from umbel.data.tables.frames import Series, is_numeric
from umbel.metrics.scores import Scores, scores_of
from umbel.metrics.terms import mean_terms
from umbel.tasks.tabular.outcomes.base import Outcome


class Count(Outcome):
    """The model gives the logarithm of the rate for one unit of exposure. The loss is half of Poisson's deviance."""

    ratio: ClassVar[str] = "rate_ratio"

    def __init__(self, name: str) -> None:
        self._name = name

    def targets(self, columns: Sequence[Series]) -> Tensor:
        """Return each row's count and the logarithm of its exposure, which is 1 if the study names no column for it."""
        counts, *exposure = columns
        if len(counts) and not (is_numeric(counts) and ((counts >= 0) & (counts % 1 == 0)).all()):
            raise UsageError(
                f"task.target: {counts.name!r} must hold counts, as whole numbers that are not negative. For a "
                "measurement, set task.kind=regression.",
                code="wrong-target-kind",
            )
        offsets = np.zeros(len(counts))
        for column in exposure:
            if len(wrong := column[~(column > 0)] if is_numeric(column) else column):
                remedy = "Mend the table."
                if is_numeric(column):
                    codes = toml_lines({"missing": {str(column.name): wrong.unique()[:5].tolist()}})[0]
                    remedy = f"To leave out the rows with no time at risk, add under [task]: {codes}"
                raise UsageError(
                    f"task.exposure: {column.name!r} must hold numbers above zero, and row {wrong.index[0]} has "
                    f"{wrong.iloc[0]}. {remedy}",
                    code="bad-exposure",
                )
            offsets = np.log(column.to_numpy(np.float64))
        return torch.from_numpy(np.stack([counts.to_numpy(np.float64), offsets], 1))

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return _half_deviances(outputs, targets).mean().float()

    def metrics(self, outputs: Tensor, targets: Tensor) -> Scores:
        counts = targets[:, 0].numpy(force=True)
        errors = (outputs[:, 0] + targets[:, 1]).exp().numpy(force=True) - counts
        columns = {
            "mean/loss": mean_terms(_half_deviances(outputs, targets).numpy(force=True)),
            "root_mean/rmse": mean_terms(np.square(errors)),
            "mean/mae": mean_terms(np.abs(errors)),
        }
        return scores_of(columns, outcomes=counts > 0)

    def predictions(self, outputs: Tensor) -> dict[str, list[Any]]:
        return {"rate": outputs[:, 0].double().exp().tolist()}

    def equations(self, weight: Tensor, bias: Tensor) -> dict[str, tuple[Tensor, float]]:
        return {self._name: (weight[0], float(bias[0]))}


def _half_deviances(outputs: Tensor, targets: Tensor) -> Tensor:
    counts = targets[:, 0]
    log_means = outputs[:, 0] + targets[:, 1]
    return torch.xlogy(counts, counts) - counts * log_means - counts + log_means.exp()
