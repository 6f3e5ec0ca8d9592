"""Attacks in which the faulty sites train on altered examples."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from umbel.attacks.base import Attack, AttackEvaluation, AttackRound
from umbel.attacks.labels import Labels
from umbel.common.errors import UsageError
from umbel.common.model.nested import map_leaves
from umbel.common.seeding import torch_generator


class LabelFlip(Attack):
    """A faulty site swaps the first class with the last, the second with the last but one, and so on."""

    name: ClassVar[str] = "label-flip"
    keeps_state: ClassVar[bool] = False

    def poison(self, batch: Any, indices: Tensor, current: AttackRound) -> Any:
        labels = current.labels
        assert labels is not None
        places = torch.searchsorted(labels.classes.double(), labels.values[indices].double())
        return labels.replace(batch, indices, labels.classes.flip(0)[places])

    def require_labels(self, labels: Labels) -> None:
        if len(labels.classes) < 2:
            raise UsageError("faults.kind = 'label-flip' needs labels of two classes.", code="attack-needs-labels")


class Backdoor(Attack):
    """The faulty sites teach the model to give the `target` class to any input with a trigger (Gu et al. 2017).

    The trigger is a square in an image's bottom right corner, or the last few entries of a vector. The metric
    `backdoor_success` is the share of the other classes' test examples that get the target class once they carry it.
    """

    name: ClassVar[str] = "backdoor"
    metric_prefix = "backdoor_"
    keeps_state: ClassVar[bool] = False

    target: int = Field(0, description="The class that the trigger leads to.")
    poisoned: float = Field(0.5, gt=0, le=1, description="The share of a faulty site's examples that get the trigger.")
    trigger_size: int = Field(2, ge=1, description="The side of the square, or the number of entries.")
    trigger_value: float | None = Field(None, description="What the trigger's inputs become. Unset: a batch's largest.")

    def poison(self, batch: Any, indices: Tensor, current: AttackRound) -> Any:
        labels = current.labels
        assert labels is not None
        return self._triggered(batch, indices, labels, _draws(len(labels.values))[indices] < self.poisoned)

    def metrics(self, evaluation: AttackEvaluation) -> Mapping[str, float]:
        labels = evaluation.labels
        others = (labels.values != self.target).nonzero().view(-1)

        def trigger_all(batch: Any, indices: Tensor) -> Any:
            return self._triggered(batch, indices, labels, torch.ones(len(indices), dtype=torch.bool))

        scores = evaluation.score(others, trigger_all)
        if len(others) and "accuracy" not in scores:
            problem = "faults.kind = 'backdoor' measures its success by the task's metric accuracy, and there is none."
            raise UsageError(problem, code="backdoor-needs-accuracy")
        return {"success": scores.get("accuracy", math.nan)}

    def require_labels(self, labels: Labels) -> None:
        if self.target not in labels.classes:
            raise UsageError(f"faults.target = {self.target} is not a class of the data.", code="unknown-target")

    def _triggered(self, batch: Any, indices: Tensor, labels: Labels, chosen: Tensor) -> Any:
        """Return the batch with the backdoor's pattern stamped on the `chosen` examples, and those given its label."""
        batch = labels.replace(batch, indices, torch.where(chosen, self.target, labels.values[indices]))
        stamped: list[Tensor] = []

        def stamp(value: Any) -> Any:
            is_input = isinstance(value, Tensor) and (value.is_floating_point() or value.dtype == torch.uint8)
            if stamped or not is_input or len(value.shape) < 2 or len(value) != len(indices) or value[0].numel() < 2:
                return value
            edge = slice(-self.trigger_size, None)
            rows = chosen.to(value.device)
            place: Any = (rows, ..., edge, edge) if value.ndim > 2 else (rows, edge)
            stamped.append(value.clone())
            brightest = value.max() if self.trigger_value is None else self.trigger_value
            stamped[0][place] = brightest
            return stamped[0]

        batch = map_leaves(batch, stamp)
        if not stamped:
            problem = "faults.kind = 'backdoor' finds no images or vectors of numbers in the task's batch."
            raise UsageError(problem, code="backdoor-needs-inputs")
        return batch


@cache
def _draws(count: int) -> Tensor:
    """Return a fixed random number in [0, 1) for each example, so that every round poisons the same examples."""
    return torch.rand(count, generator=torch_generator("backdoor"))
