"""Histograms in which each cell (bin) covers at least a minimum number of patients, and which add up across sites."""

from collections.abc import Callable, Iterable
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from umbel.common.config.settings import Settings

Count = Annotated[int, Field(ge=0, le=10**12)]


class Cells(Settings):
    """A histogram. Each cell (bin) is the mean and the count of some neighbouring values, and the means ascend."""

    values: list[float] = Field(default_factory=list)
    counts: list[Count] = Field(default_factory=list)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.values) != len(self.counts) or not all(self.counts):
            raise ValueError("give a count above zero for each value")
        return self

    @classmethod
    def of(
        cls,
        numbers: NDArray[Any],
        *,
        patients: NDArray[np.int64] | None = None,
        least: int = 1,
        most: int | None = None,
        is_safe: Callable[[NDArray[Any], NDArray[np.int64]], bool] = lambda numbers, patients: True,
    ) -> "Cells":
        """Build the histogram of finite `numbers`. With the defaults, each distinct value has a cell of its own.

        Args:
            numbers: The values to count.
            patients: The patient of each number. None means that each number is from another patient.
            least: The fewest patients in a cell. With fewer patients in all, the histogram is empty.
            most: The most cells.
            is_safe: A further test of a cell's numbers and patients, applied if `least` is over 1. A cell that fails is
                merged with a neighbour.
        """
        patients = np.arange(len(numbers)) if patients is None else patients
        if len(np.unique(patients)) < least:
            return cls()
        values, counts = np.unique(numbers.astype(np.float64), return_counts=True)
        size = max(least, -(-len(numbers) // most) if most and len(values) > most else 1)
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
            values, counts = means, sizes
        return cls.model_construct(values=values.tolist(), counts=counts.tolist())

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
        """Return the quantile for each of `shares` (from 0 to 1), by linear interpolation as in NumPy and pandas."""
        ranks = np.array(list(shares)) * (self.total - 1)
        ends = np.cumsum(self.counts)
        below, above = (
            np.array(self.values)[ends.searchsorted(each, "right")] for each in (ranks // 1, np.ceil(ranks))
        )
        return (below + (above - below) * (ranks % 1)).tolist()


def _starts(counts: NDArray[np.int64], size: int) -> list[int]:
    """Group sorted values, each with its count, into histogram bins of at least `size`. Return the bins' starts."""
    ends = counts.cumsum()
    starts = [0]
    while (last := int(ends.searchsorted(ends[starts[-1]] - counts[starts[-1]] + size))) < len(ends):
        if ends[-1] - ends[last] < size:  # the rest would be too few for a cell of their own
            break
        starts.append(last + 1)
    return starts


def _joined(starts: list[int], end: int, passes: Callable[[int, int], bool]) -> list[int]:
    """Merge each histogram bin that fails `passes(start, end)` with a neighbour, and return the bins' starts."""
    kept = [0]
    for start in starts[1:]:
        if passes(kept[-1], start):
            kept.append(start)
    while len(kept) > 1 and not passes(kept[-1], end):
        kept.pop()
    return kept
