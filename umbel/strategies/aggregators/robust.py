"""The coordinate-wise median and trimmed mean (Yin et al. 2018), and the base class of distance-based rules."""

from abc import abstractmethod
from typing import ClassVar

from pydantic import Field
from torch import Tensor

from umbel.strategies.aggregators.base import Accumulator, AggregationRound, Aggregator
from umbel.strategies.aggregators.cohort import Cohort, WholeCohort


class Median(Aggregator):
    """The coordinate-wise median of the updates. With an even number of updates it is the mean of the middle two."""

    name: ClassVar[str] = "median"

    def begin(self) -> Accumulator:
        return WholeCohort(lambda cohort: _trimmed(cohort, len(cohort)))


class TrimmedMean(Aggregator):
    """The coordinate-wise mean of the updates, without each coordinate's largest and smallest values."""

    name: ClassVar[str] = "trimmed-mean"

    trim: float = Field(0.1, ge=0, lt=0.5, description="Share of the updates dropped at each end, rounded down.")

    def begin(self) -> Accumulator:
        return WholeCohort(lambda cohort: _trimmed(cohort, int(self.trim * len(cohort) + 1e-9)))


class DistanceRule(Aggregator):
    """The base class of robust rules that compare whole updates by Euclidean distance, such as Krum.

    The model's buffers get the coordinate-wise median instead, since counters among them would dominate any distance.
    """

    def begin(self) -> Accumulator:
        return WholeCohort(lambda cohort: self.rule(cohort, AggregationRound(1)))

    def begin_round(self, current: AggregationRound) -> Accumulator:
        if current.parameters is None:
            return Median().begin()
        return WholeCohort(lambda cohort: self.rule(cohort, current))

    @abstractmethod
    def rule(self, cohort: Cohort, current: AggregationRound) -> Tensor:
        """Return the aggregate of all the round's updates, which are in `cohort`."""


def _trimmed(cohort: Cohort, dropped: int) -> Tensor:
    count = len(cohort)
    dropped = min(dropped, (count - 1) // 2)
    return cohort.reduce(lambda block: _sorted(block)[:, dropped : count - dropped].double().mean(dim=1), dim=1)


def _sorted(block: Tensor) -> Tensor:
    if block.is_cuda:
        return block.sort(dim=1).values
    block.numpy().sort(axis=1)  # NumPy's is vectorised, and builds no indices
    return block
