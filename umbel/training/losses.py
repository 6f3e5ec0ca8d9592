"""A task's loss as a module, which is what `functional_call` can run."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


class Losses(nn.Module):
    """Wraps a model as a module whose forward pass takes a batch and returns the task's loss and its named parts."""

    def __init__(self, model: nn.Module, compute: Callable[[nn.Module, Any], dict[str, Tensor]]) -> None:
        super().__init__()
        self.model = model
        self._compute = compute

    def forward(self, batch: Any) -> dict[str, Tensor]:
        return self._compute(self.model, batch)
