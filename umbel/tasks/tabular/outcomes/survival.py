"""An outcome that is a time to an event, which may be censored."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from umbel.common.errors import UsageError
from umbel.data.tables.checks.declared import event_code
from umbel.data.tables.frames import Series, is_numeric
from umbel.metrics.scores import Scores
from umbel.tasks.tabular.outcomes.base import Outcome
from umbel.tasks.tabular.survival import cox_loss, survival_scores


class Survival(Outcome):
    """An outcome that is a time to an event. The model gives the log hazard, relative to a patient with mean inputs."""

    ratio: ClassVar[str] = "hazard_ratio"
    has_intercept: ClassVar[bool] = False

    def __init__(self, event_value: str | None) -> None:
        self._event_value = event_value

    def targets(self, columns: Sequence[Series]) -> Tensor:
        times, events = columns
        if len(times) and not (is_numeric(times) and (times >= 0).all()):
            wrong = times[times < 0] if is_numeric(times) else times
            raise UsageError(
                f"task.time: {times.name!r} must hold durations, as numbers that are not negative, and row "
                f"{wrong.index[0]} has {wrong.iloc[0]}. Mend the table, or list such a value in task.missing.",
                code="bad-durations",
            )
        codes = events.map(event_code)
        happened = codes == event_code(self._event_value or "1")
        if self._event_value is None and len(strange := events[~codes.isin(["0", "1"])]):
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
