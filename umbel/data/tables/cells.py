"""Histograms whose cells never hold fewer patients than a site allows, and which can be summed across sites."""

from collections.abc import Callable, Iterable
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, model_validator

from umbel.common.config.settings import Settings

Count = Annotated[int, Field(ge=0, le=10**12)]
_PARTS = 16


class Cells(Settings):
    """Each cell is the mean of some neighbouring values, with their count. The means ascend."""

    values: list[float] = Field(default_factory=list)
    counts: list[Count] = Field(default_factory=list)
    spreads: list[NonNegativeFloat] = Field([])  # each cell's standard deviation, where it is told

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.values) != len(self.counts) or not all(self.counts):
            raise ValueError("give a count above zero for each value")
        if self.spreads and len(self.spreads) != len(self.values):
            raise ValueError("give a spread for each value, or none")
        return self

    @classmethod
    def of(
        cls,
        numbers: NDArray[Any],
        *,
        patients: NDArray[np.int64] | None = None,
        least: int = 1,
        most: int | None = None,
        with_spreads: bool = False,
        is_safe: Callable[[NDArray[Any], NDArray[np.int64]], bool] = lambda numbers, patients: True,
    ) -> "Cells":
        """Group finite `numbers` into at most `most` cells of at least `least` patients each. By default that is exact.

        `patients` says whose each number is. `is_safe` is a further test of a cell's numbers and their patients.
        """
        patients = np.arange(len(numbers)) if patients is None else patients
        if len(np.unique(patients)) < least:
            return cls()
        values, counts = np.unique(numbers.astype(np.float64), return_counts=True)
        size = max(least, -(-len(numbers) // most) if most and len(values) > most else 1)
        spreads = []
        if size > 1:
            starts = _starts(counts, size)
            if least > 1:
                order = numbers.argsort(kind="stable")
                firsts = np.append(0, counts.cumsum())

                def passes(start: int, end: int) -> bool:
                    rows = order[firsts[start] : firsts[end]]
                    return len(np.unique(patients[rows])) >= least and is_safe(numbers[rows], patients[rows])

                starts = _joined(starts, len(values), passes)
            sizes = np.add.reduceat(counts, starts)
            means = np.add.reduceat(values * counts, starts) / sizes
            if with_spreads:
                deviations = values - np.repeat(means, np.diff([*starts, len(values)]))
                spreads = np.sqrt(np.add.reduceat(deviations**2 * counts, starts) / sizes).tolist()
            values, counts = means, sizes
        return cls.model_construct(values=values.tolist(), counts=counts.tolist(), spreads=spreads)

    def spread_out(self) -> "Cells":
        """Return cells in which each of these is a few equal parts, which lie as a normal curve with its spread would.

        Ranks need this. A site's few ill patients overlap with the healthy, and would not if all stood at their mean.
        """
        from scipy.special import ndtri

        steps = ndtri((np.arange(_PARTS) + 0.5) / _PARTS)
        spreads = np.array(self.spreads or [0.0] * len(self.values))
        values = np.array(self.values)[:, None] + spreads[:, None] * (steps / steps.std())
        parts = Cells.model_construct(values=values.ravel().tolist(), counts=np.repeat(self.counts, _PARTS).tolist())
        return Cells.summed([parts])

    @classmethod
    def summed(cls, parts: Iterable["Cells"]) -> "Cells":
        parts = list(parts)
        values, places = np.unique([value for part in parts for value in part.values], return_inverse=True)
        counts = np.bincount(places.astype(int), [count for part in parts for count in part.counts], len(values))
        return cls.model_construct(values=values.tolist(), counts=counts.astype(np.int64).tolist())

    @property
    def total(self) -> int:
        return sum(self.counts)

    def quantiles(self, shares: Iterable[float]) -> list[float]:
        """Return them by linear interpolation, as NumPy and pandas would from the values themselves."""
        ranks = np.array(list(shares)) * (self.total - 1)
        ends = np.cumsum(self.counts)
        below, above = (
            np.array(self.values)[ends.searchsorted(each, "right")] for each in (ranks // 1, np.ceil(ranks))
        )
        return (below + (above - below) * (ranks % 1)).tolist()


def _starts(counts: NDArray[np.int64], size: int) -> list[int]:
    """Return the first of the distinct values in each cell, for cells of at least `size` numbers."""
    ends = counts.cumsum()
    starts = [0]
    while (last := int(ends.searchsorted(ends[starts[-1]] - counts[starts[-1]] + size))) < len(ends):
        if ends[-1] - ends[last] < size:  # the rest would be too few for a cell of their own
            break
        starts.append(last + 1)
    return starts


def _joined(starts: list[int], end: int, passes: Callable[[int, int], bool]) -> list[int]:
    """Return the starts that are left once each cell that doesn't pass has been joined with its neighbours."""
    kept = [0]
    for start in starts[1:]:
        if passes(kept[-1], start):
            kept.append(start)
    while len(kept) > 1 and not passes(kept[-1], end):
        kept.pop()
    return kept
