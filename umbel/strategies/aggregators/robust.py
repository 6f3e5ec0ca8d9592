"""The coordinate-wise median and trimmed mean (Yin et al. 2018).

Both ignore weights, because a faulty site could claim any.
"""

from collections.abc import Callable
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from umbel.common.storage.spill import SpilledArray, SpillFile
from umbel.strategies.aggregators.base import Accumulator, Aggregator

_BLOCK = 1 << 22  # entries sorted at once
_HELD_BYTES = 256 << 20


class Median(Aggregator):
    """The middle value of each coordinate, or the mean of the middle two."""

    name: ClassVar[str] = "median"

    def begin(self) -> Accumulator:
        return _Trimmed(lambda count: (count - 1) // 2)


class TrimmedMean(Aggregator):
    """The mean of each coordinate without its extremes."""

    name: ClassVar[str] = "trimmed-mean"

    trim: float = Field(0.1, ge=0, lt=0.5, description="Share of the updates dropped at each end, rounded down.")

    def begin(self) -> Accumulator:
        return _Trimmed(lambda count: min(int(self.trim * count + 1e-9), (count - 1) // 2))


class _Trimmed:
    """Updates past the first few hundred megabytes wait on disk."""

    def __init__(self, dropped: Callable[[int], int]) -> None:
        self._dropped = dropped
        self._held: list[Tensor] = []
        self._spilled: list[SpilledArray] = []

    def add(self, update: Tensor, weight: float) -> None:
        if len(self._held) * update.nbytes < _HELD_BYTES:
            self._held.append(update)
        else:
            spill = (
                self._spilled[0].spill if self._spilled else SpillFile(None, remedy="Set TMPDIR to a folder with room")
            )
            self._spilled.append(spill.put(update.cpu().numpy()))

    def result(self) -> Tensor:
        first = self._held[0]
        count = len(self._held) + len(self._spilled)
        dropped = self._dropped(count)
        step = max(1, _BLOCK // count)
        result = torch.empty_like(first, dtype=torch.float64)
        for part in (slice(start, start + step) for start in range(0, len(first), step)):
            rows = [update[part] for update in self._held]
            rows += [torch.from_numpy(update[part]).to(first.device) for update in self._spilled]
            result[part] = _sorted(torch.stack(rows, dim=1))[:, dropped : count - dropped].double().mean(dim=1)
        return result


def _sorted(block: Tensor) -> Tensor:
    if block.is_cuda:
        return block.sort(dim=1).values
    block.numpy().sort(axis=1)  # NumPy's is vectorised, and builds no indices
    return block
