"""Centred clipping (Karimireddy et al. 2021).

The centre z starts at the last round's result. Each pass clips every update's difference from z to the norm `radius`,
and adds the mean of those differences to z.
"""

import statistics
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from umbel.strategies.aggregators.base import AggregationRound
from umbel.strategies.aggregators.cohort import Cohort
from umbel.strategies.aggregators.robust import DistanceRule


class CenteredClipping(DistanceRule):
    """A robust mean, which clips each update to within a radius of the last round's result before averaging."""

    name: ClassVar[str] = "centered-clipping"

    radius: float | None = Field(None, gt=0, description="The paper's tau. Unset: the updates' median distance.")
    passes: int = Field(1, ge=1, le=100, description="Passes in each round, usually 1 to 3.")

    def rule(self, cohort: Cohort, current: AggregationRound) -> Tensor:
        centre = current.state.get("centre")
        if centre is None:
            centre = torch.zeros_like(next(iter(cohort)), dtype=torch.float64)
        for _ in range(self.passes):
            distances = [float((update - centre).norm()) for update in cohort]
            radius = self.radius or statistics.median_low(distances)
            shares = [1.0 if distance <= radius else radius / distance for distance in distances]
            weights = torch.tensor(shares, dtype=torch.float64) / len(cohort)
            centre = cohort.combine(weights).add_(centre, alpha=1 - float(weights.sum()))
        current.state["centre"] = centre
        return centre
