"""The class labels of a task's examples, and a way for an attack to replace them in a batch of any structure."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from umbel.common.errors import UsageError
from umbel.common.model.nested import map_leaves


class Labels:
    """The numbered class of each example, from the `labels` of a task's data."""

    def __init__(self, labels: Any) -> None:
        self._given = labels

    @cached_property
    def values(self) -> Tensor:
        """A vector with each example's class."""
        labels = np.asarray([] if self._given is None else self._given)
        if labels.ndim != 1 or not len(labels) or labels.dtype.kind not in "iubf":
            problem = "faults.kind needs a numbered class for each example in the data's labels."
            raise UsageError(problem, code="attack-needs-labels")
        return torch.tensor(labels)

    @cached_property
    def classes(self) -> Tensor:
        """The different classes, in ascending order."""
        return self.values.unique()

    def replace(self, batch: Any, indices: Tensor, labels: Tensor) -> Any:
        """Return a copy of a batch with other labels.

        A task's batch can have any structure, so the first tensor in it that equals the true labels is replaced.

        Args:
            batch: A batch, as the task's `batch` made it.
            indices: The positions of the batch's examples in the data.
            labels: The new class of each of those examples.
        """
        own = self.values[indices].tolist()
        found: list[Tensor] = []

        def swap(value: Any) -> Any:
            if found or not isinstance(value, Tensor) or value.numel() != len(own) or value.flatten().tolist() != own:
                return value
            found.append(value)
            return labels.to(value).view(value.shape)

        changed = map_leaves(batch, swap)
        if not found:
            problem = "faults.kind finds no tensor in the task's batch that holds its labels."
            raise UsageError(problem, code="attack-finds-no-labels")
        return changed
