"""Storage and shared arithmetic for the aggregation rules that need all of a round's updates at once."""

from collections.abc import Callable, Iterator
from functools import cached_property

import torch
from torch import Tensor

from umbel.common.storage.spill import SpilledArray, SpillFile

_BLOCK = 1 << 22  # entries that are worked on at once
_HELD_BYTES = 256 << 20
_HUGE = 1e300  # inner products are clamped to this, so that their sums stay finite


class Cohort:
    """All of a round's flat updates. The first few hundred megabytes are held in memory, and the rest on disk."""

    def __init__(self) -> None:
        self._held: list[Tensor] = []
        self._spilled: list[SpilledArray] = []

    def __len__(self) -> int:
        return len(self._held) + len(self._spilled)

    def __iter__(self) -> Iterator[Tensor]:
        return self._rows(slice(None))

    def add(self, update: Tensor) -> None:
        if len(self._held) * update.nbytes < _HELD_BYTES:
            self._held.append(update)
            return
        spill = self._spilled[0].spill if self._spilled else SpillFile(None, remedy="Set TMPDIR to a folder with room")
        self._spilled.append(spill.put(update.cpu().numpy()))

    def reduce(self, rule: Callable[[Tensor], Tensor], *, dim: int = 0) -> Tensor:
        """Reduce the updates to one float64 vector with a coordinate-wise `rule`, such as the median.

        To bound memory, `rule` gets one block of coordinates at a time, with the updates stacked along `dim`.
        """
        result = torch.empty_like(self._held[0], dtype=torch.float64)
        for part in self._parts():
            result[part] = rule(torch.stack(list(self._rows(part)), dim=dim))
        return result

    def combine(self, weights: Tensor) -> Tensor:
        """Return the weighted sum of the updates, in float64. `weights` has one entry for each update."""
        total = torch.zeros_like(self._held[0], dtype=torch.float64)
        for update, weight in zip(self, weights.tolist(), strict=True):
            if weight:
                total.add_(update, alpha=weight)
        return total

    @cached_property
    def products(self) -> Tensor:
        """The updates' Gram matrix, in float64 and on the CPU. It is cached, so add no update after reading it."""
        products = torch.zeros(len(self), len(self), dtype=torch.float64)
        for part in self._parts():
            block = torch.stack(list(self._rows(part))).double()
            products += (block @ block.T).cpu()
        return ((products + products.T) / 2).nan_to_num().clamp(-_HUGE, _HUGE)

    def squared_distances(self) -> Tensor:
        squares = self.products.diagonal()
        return (squares[:, None] + squares - 2 * self.products).clamp(min=0)

    def _parts(self) -> Iterator[slice]:
        step = max(1, _BLOCK // len(self))
        return (slice(start, start + step) for start in range(0, len(self._held[0]), step))

    def _rows(self, part: slice) -> Iterator[Tensor]:
        yield from (update[part] for update in self._held)
        yield from (torch.from_numpy(update[part]).to(self._held[0].device) for update in self._spilled)


class WholeCohort:
    """Collects all of a round's updates, and then aggregates them at once with `rule`, such as the median.

    The updates' weights are ignored, because a faulty site could claim any weight.
    """

    def __init__(self, rule: Callable[[Cohort], Tensor]) -> None:
        self._rule = rule
        self._cohort = Cohort()

    def add(self, update: Tensor, weight: float) -> None:
        self._cohort.add(update)

    def result(self) -> Tensor:
        return self._rule(self._cohort)


def ranked(scores: Tensor, sites: list[str]) -> list[int]:
    """Return the updates' indices from the lowest score to the highest. Ties are broken by the sites' names."""
    values = scores.tolist()
    return sorted(range(len(values)), key=lambda index: (values[index], sites[index] if sites else ""))


def mean_of(cohort: Cohort, indices: list[int]) -> Tensor:
    """Return the unweighted mean of the updates at `indices`."""
    weights = torch.zeros(len(cohort), dtype=torch.float64)
    weights[indices] = 1
    return cohort.combine(weights) / len(indices)
