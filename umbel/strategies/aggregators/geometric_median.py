"""The geometric median, by smoothed Weiszfeld passes (Pillutla et al. 2022)."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from umbel.strategies.aggregators.base import AggregationRound
from umbel.strategies.aggregators.cohort import Cohort, ranked
from umbel.strategies.aggregators.robust import DistanceRule

_SMOOTHING = 1e-6  # the least distance that is divided by


class GeometricMedian(DistanceRule):
    """The point with the least total distance to the updates. It bears any minority of faulty ones."""

    name: ClassVar[str] = "geometric-median"

    passes: int = Field(100, ge=1, le=100_000, description="Weiszfeld's passes, which need only the inner products.")

    def rule(self, cohort: Cohort, current: AggregationRound) -> Tensor:
        squares = cohort.squared_distances()
        # Weiszfeld's rule sticks on an input, and from the mean it is slow to leave a huge outlier behind.
        centre = ranked(squares.sqrt().sum(dim=1), current.sites)[0]
        majority = ranked(squares[centre], current.sites)[: len(cohort) // 2 + 1]
        weights = torch.zeros(len(cohort), dtype=torch.float64)
        weights[majority] = 1 / len(majority)
        for _ in range(self.passes):
            # The point is a mean of the updates, so its distance to each follows from their inner products.
            with_point = cohort.products @ weights
            squares = cohort.products.diagonal() - 2 * with_point + weights @ with_point
            distances = squares.clamp(min=_SMOOTHING**2).sqrt()
            weights = distances.reciprocal() / distances.reciprocal().sum()
        return cohort.combine(weights)
