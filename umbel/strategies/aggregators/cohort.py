"""All of a round's updates, for the rules that need them together."""

from collections.abc import Callable, Iterator
from functools import cached_property

import torch
from torch import Tensor

from umbel.common.storage.spill import SpilledArray, SpillFile

_BLOCK = 1 << 22  # entries that are worked on at once
_HELD_BYTES = 256 << 20
_HUGE = 1e300  # a product of float64 updates is cut to this, so that sums of them stay finite


class Cohort:
    """Updates past the first few hundred megabytes wait on disk."""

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
        """Apply a coordinate-wise `rule` to blocks in which the updates lie along `dim`. The result is in float64."""
        result = torch.empty_like(self._held[0], dtype=torch.float64)
        for part in self._parts():
            result[part] = rule(torch.stack(list(self._rows(part)), dim=dim))
        return result

    def combine(self, weights: Tensor) -> Tensor:
        """Return the sum of the updates with these weights."""
        total = torch.zeros_like(self._held[0], dtype=torch.float64)
        for update, weight in zip(self, weights.tolist(), strict=True):
            if weight:
                total.add_(update, alpha=weight)
        return total

    @cached_property
    def products(self) -> Tensor:
        """The inner product of each two updates, in float64 and on the CPU. No update may be added after this."""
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
    """An accumulator for a rule over the whole cohort. It ignores weights, because a faulty site could claim any."""

    def __init__(self, rule: Callable[[Cohort], Tensor]) -> None:
        self._rule = rule
        self._cohort = Cohort()

    def add(self, update: Tensor, weight: float) -> None:
        self._cohort.add(update)

    def result(self) -> Tensor:
        return self._rule(self._cohort)


def ranked(scores: Tensor, sites: list[str]) -> list[int]:
    """Return the updates' places from the lowest score up. Ties go by the sites' names."""
    values = scores.tolist()
    return sorted(range(len(values)), key=lambda place: (values[place], sites[place] if sites else ""))


def mean_of(cohort: Cohort, places: list[int]) -> Tensor:
    weights = torch.zeros(len(cohort), dtype=torch.float64)
    weights[places] = 1
    return cohort.combine(weights) / len(places)
