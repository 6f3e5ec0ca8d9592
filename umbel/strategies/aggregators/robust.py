"""The coordinate-wise median and trimmed mean (Yin et al. 2018)."""

from abc import abstractmethod
from typing import ClassVar

from pydantic import Field
from torch import Tensor

from umbel.strategies.aggregators.base import Accumulator, AggregationRound, Aggregator
from umbel.strategies.aggregators.cohort import Cohort, WholeCohort


class Median(Aggregator):
    """The middle value of each coordinate, or the mean of the middle two."""

    name: ClassVar[str] = "median"

    def begin(self) -> Accumulator:
        return WholeCohort(lambda cohort: _trimmed(cohort, len(cohort)))


class TrimmedMean(Aggregator):
    """The mean of each coordinate without its extremes."""

    name: ClassVar[str] = "trimmed-mean"

    trim: float = Field(0.1, ge=0, lt=0.5, description="Share of the updates dropped at each end, rounded down.")

    def begin(self) -> Accumulator:
        return WholeCohort(lambda cohort: _trimmed(cohort, int(self.trim * len(cohort) + 1e-9)))


class DistanceRule(Aggregator):
    """A rule that goes by whole vectors' lengths. Buffers get the median, since their counters would swamp those."""

    def begin(self) -> Accumulator:
        return WholeCohort(lambda cohort: self.rule(cohort, AggregationRound(1)))

    def begin_round(self, current: AggregationRound) -> Accumulator:
        if current.parameters is None:
            return Median().begin()
        return WholeCohort(lambda cohort: self.rule(cohort, current))

    @abstractmethod
    def rule(self, cohort: Cohort, current: AggregationRound) -> Tensor: ...


def _trimmed(cohort: Cohort, dropped: int) -> Tensor:
    count = len(cohort)
    dropped = min(dropped, (count - 1) // 2)
    return cohort.reduce(lambda block: _sorted(block)[:, dropped : count - dropped].double().mean(dim=1), dim=1)


def _sorted(block: Tensor) -> Tensor:
    if block.is_cuda:
        return block.sort(dim=1).values
    block.numpy().sort(axis=1)  # NumPy's is vectorised, and builds no indices
    return block
