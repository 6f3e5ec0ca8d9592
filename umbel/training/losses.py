"""A task's loss as a module, which is what `functional_call` and `DataParallel` can run."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from umbel.common.model.nested import leaves_of


class Losses(nn.Module):
    """Wraps a model as a module whose forward pass takes a batch and returns the task's loss and its named parts."""

    def __init__(self, model: nn.Module, compute: Callable[[nn.Module, Any], dict[str, Tensor]]) -> None:
        super().__init__()
        self.model = model
        self._compute = compute

    def forward(self, batch: Any) -> dict[str, Tensor]:
        return self._compute(self.model, batch)


class SplitOverGpus:
    """Computes a batch's losses on several GPUs, and averages them weighted by each GPU's number of examples."""

    def __init__(self, losses: Losses, gpus: Sequence[int]) -> None:
        self._parallel = nn.DataParallel(_GpuShare(losses), list(gpus))

    def __call__(self, batch: Any) -> dict[str, Tensor]:
        # DataParallel's threads know whether autocast is on, and forget its dtype.
        sums, sizes = self._parallel(batch, torch.get_autocast_dtype("cuda"))
        return {name: each.sum() / sizes.sum() for name, each in sums.items()}


class _GpuShare(nn.Module):
    """Computes the summed losses and the size of one GPU's part of a batch, on that GPU's copy of the model."""

    def __init__(self, losses: Losses) -> None:
        super().__init__()
        self.losses = losses

    def forward(self, batch: Any, dtype: torch.dtype) -> tuple[dict[str, Tensor], Tensor]:
        first = leaves_of(batch)[0]
        size = torch.tensor([len(first)], device=first.device)
        with torch.autocast("cuda", dtype, enabled=torch.is_autocast_enabled("cuda")):
            return {name: part.reshape(1).float() * size for name, part in self.losses(batch).items()}, size
