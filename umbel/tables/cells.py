"""Histograms whose cells never hold fewer values than a site allows, and which can be summed across sites."""

from collections.abc import Iterable
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from umbel.common.config.settings import Settings

Count = Annotated[int, Field(ge=0, le=10**12)]


class Cells(Settings):
    """Each cell is the mean of some neighbouring values, with their count. The means ascend."""

    values: list[float] = Field(default_factory=list)
    counts: list[Count] = Field(default_factory=list)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.values) != len(self.counts) or not all(self.counts):
            raise ValueError("give a count above zero for each value")
        return self

    @classmethod
    def of(cls, numbers: NDArray[Any], *, least: int = 1, most: int | None = None) -> "Cells":
        """Group finite `numbers` into at most `most` cells of at least `least` each. By default that is exact."""
        values, counts = np.unique(numbers.astype(np.float64), return_counts=True)
        if len(numbers) < least:
            return cls()
        size = max(least, -(-len(numbers) // most) if most and len(values) > most else 1)
        if size > 1:
            ends = counts.cumsum()
            starts = [0]
            while (last := int(ends.searchsorted(ends[starts[-1]] - counts[starts[-1]] + size))) < len(ends):
                if len(numbers) - ends[last] < size:  # the rest would be too few for a cell of their own
                    break
                starts.append(last + 1)
            sums = np.add.reduceat(values * counts, starts)
            counts = np.add.reduceat(counts, starts)
            values = sums / counts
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
        """Return them by linear interpolation, as NumPy and pandas would from the values themselves."""
        ranks = np.array(list(shares)) * (self.total - 1)
        ends = np.cumsum(self.counts)
        below, above = (
            np.array(self.values)[ends.searchsorted(each, "right")] for each in (ranks // 1, np.ceil(ranks))
        )
        return (below + (above - below) * (ranks % 1)).tolist()
