"""The geometric median, by smoothed Weiszfeld passes (Pillutla et al. 2022)."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from umbel.strategies.aggregators.base import AggregationRound
from umbel.strategies.aggregators.cohort import Cohort, ranked
from umbel.strategies.aggregators.robust import DistanceRule

_SMOOTHING = 1e-6  # a floor on distances, which are used as divisors


class GeometricMedian(DistanceRule):
    """The point with the least total distance to the updates. It tolerates any minority of faulty updates."""

    name: ClassVar[str] = "geometric-median"

    passes: int = Field(100, ge=1, le=100_000, description="Weiszfeld's passes, which need only the inner products.")

    def rule(self, cohort: Cohort, current: AggregationRound) -> Tensor:
        squares = cohort.squared_distances()
        # Start from the mean of the majority nearest to the most central update. Weiszfeld's iteration gets stuck if
        # it starts at an update, and converges slowly from the overall mean if there is a huge outlier.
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
