"""Picking some jobs' rows out of a stack's tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Rows:
    """The ascending rows of the jobs that take a step together."""

    def __init__(self, numbers: Sequence[int], device: torch.device) -> None:
        self.numbers = numbers
        adjacent = numbers[-1] - numbers[0] + 1 == len(numbers)
        self.index = slice(numbers[0], numbers[-1] + 1) if adjacent else torch.tensor(numbers, device=device)

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, stacked: Tensor) -> Tensor:
        """Return these rows. That may be a view or a copy, so `put` must follow a change in place."""
        return stacked[self.index] if isinstance(self.index, slice) else stacked.index_select(0, self.index)

    def put(self, stacked: Tensor, taken: Tensor) -> None:
        if isinstance(self.index, Tensor):
            stacked.index_copy_(0, self.index, taken)


def for_each_row(values: Sequence[float], like: Tensor) -> Tensor | float:
    """Return a factor that multiplies each row of `like` by its own value."""
    if min(values) == max(values):
        return values[0]
    return like.new_tensor(values).view(-1, *[1] * (like.ndim - 1))
