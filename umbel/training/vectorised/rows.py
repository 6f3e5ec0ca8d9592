"""Selecting some sites' slices of tensors whose first dimension indexes the sites that train together under vmap."""

from collections.abc import Sequence

import torch
from torch import Tensor

from umbel.common.model.nested import to_device
from umbel.common.model.updates import as_index


class Rows:
    """Ascending indices into the first dimension of stacked model tensors: the sites that take a step together."""

    def __init__(self, numbers: Sequence[int], device: torch.device) -> None:
        self.numbers = numbers
        self.index = as_index(numbers, device)

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, stacked: Tensor) -> Tensor:
        """Return the selected rows of a tensor. The result may be a copy, so call `put` after changing it in place."""
        return stacked[self.index] if isinstance(self.index, slice) else stacked.index_select(0, self.index)

    def put(self, stacked: Tensor, taken: Tensor) -> None:
        """Write rows that `take` selected back into the stacked tensor. If they were a view, there is nothing to do."""
        if isinstance(self.index, Tensor):
            stacked.index_copy_(0, self.index, taken)


def for_each_row(values: Sequence[float], like: Tensor) -> Tensor | float:
    """Return `values`, one per row of the tensor `like`, as a tensor or a number that broadcasts against it."""
    if min(values) == max(values):
        return values[0]
    return to_device(torch.tensor(values, dtype=like.dtype), like.device).view(-1, *[1] * (like.ndim - 1))
