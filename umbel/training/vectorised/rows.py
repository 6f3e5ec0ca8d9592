"""Selecting some jobs' rows from the tensors of a client batch, which have one row for each job."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Rows:
    """The positions in a client batch, in ascending order, of the jobs that take a step together."""

    def __init__(self, numbers: Sequence[int], device: torch.device) -> None:
        self.numbers = numbers
        adjacent = numbers[-1] - numbers[0] + 1 == len(numbers)
        self.index = slice(numbers[0], numbers[-1] + 1) if adjacent else torch.tensor(numbers, device=device)

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, stacked: Tensor) -> Tensor:
        """Return these jobs' rows of a tensor. The result may be a copy, so call `put` after changing it in place."""
        return stacked[self.index] if isinstance(self.index, slice) else stacked.index_select(0, self.index)

    def put(self, stacked: Tensor, taken: Tensor) -> None:
        """Write back rows that `take` returned, if they were a copy and not a view."""
        if isinstance(self.index, Tensor):
            stacked.index_copy_(0, self.index, taken)


def for_each_row(values: Sequence[float], like: Tensor) -> Tensor | float:
    """Return a number or tensor that, by broadcasting, multiplies each row of `like` by its entry in `values`."""
    if min(values) == max(values):
        return values[0]
    return like.new_tensor(values).view(-1, *[1] * (like.ndim - 1))
