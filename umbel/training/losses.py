"""A task's loss as a module, which is what `functional_call` and `DataParallel` can run."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from umbel.common.model.nested import leaves_of


class Losses(nn.Module):
    """Its forward pass gives the parts of a batch's loss."""

    def __init__(self, model: nn.Module, compute: Callable[[nn.Module, Any], dict[str, Tensor]]) -> None:
        super().__init__()
        self.model = model
        self._compute = compute

    def forward(self, batch: Any) -> dict[str, Tensor]:
        return self._compute(self.model, batch)


class OverCards:
    """Splits each batch over several cards, and weighs each card's loss by its examples."""

    def __init__(self, losses: Losses, cards: Sequence[int]) -> None:
        self._parallel = nn.DataParallel(_Share(losses), list(cards))

    def __call__(self, batch: Any) -> dict[str, Tensor]:
        # DataParallel's threads know whether autocast is on, and forget its dtype.
        sums, sizes = self._parallel(batch, torch.get_autocast_dtype("cuda"))
        return {name: each.sum() / sizes.sum() for name, each in sums.items()}


class _Share(nn.Module):
    """One card's work. The task's loss is given that card's copy of the model, and no wrapper."""

    def __init__(self, losses: Losses) -> None:
        super().__init__()
        self.losses = losses

    def forward(self, batch: Any, dtype: torch.dtype) -> tuple[dict[str, Tensor], Tensor]:
        first = leaves_of(batch)[0]
        size = torch.tensor([len(first)], device=first.device)
        with torch.autocast("cuda", dtype, enabled=torch.is_autocast_enabled("cuda")):
            return {name: part.reshape(1).float() * size for name, part in self.losses(batch).items()}, size
