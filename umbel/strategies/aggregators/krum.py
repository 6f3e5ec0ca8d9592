"""Krum and multi-Krum (Blanchard et al. 2017).

Of n updates with f faulty, each one's score is the sum of its squared distances to its n - f - 2 nearest others.
"""

from typing import ClassVar

from pydantic import Field
from torch import Tensor

from umbel.common.errors import RunError
from umbel.strategies.aggregators.base import AggregationRound
from umbel.strategies.aggregators.cohort import Cohort, mean_of, ranked
from umbel.strategies.aggregators.robust import DistanceRule


class MultiKrum(DistanceRule):
    """The mean of the updates with the lowest Krum scores, which are those closest to their nearest neighbours."""

    name: ClassVar[str] = "multi-krum"

    faulty: int | None = Field(None, ge=0, description="Faulty updates to bear in a round. Unset: as many as it can.")
    keep: int | None = Field(None, ge=1, description="Updates that are averaged. Unset: all but `faulty`.")

    @property
    def fewest_updates(self) -> int:
        return 2 * (self.faulty or 0) + 3

    def rule(self, cohort: Cohort, current: AggregationRound) -> Tensor:
        count = len(cohort)
        if count < self.fewest_updates:
            raise RunError(
                f"Round {current.round} has {count} updates, and Krum needs {self.fewest_updates} to bear "
                f"{self.faulty or 0} faulty ones. Resume once more sites answer.",
                code="too-few-updates",
            )
        faulty = (count - 3) // 2 if self.faulty is None else self.faulty
        order = ranked(krum_scores(cohort, faulty), current.sites)
        return mean_of(cohort, order[: self.keep or count - faulty])


class Krum(MultiKrum):
    """The single update with the lowest Krum score, which is the one closest to its nearest neighbours."""

    name: ClassVar[str] = "krum"

    keep: int | None = Field(1, ge=1, description="Updates that are averaged. More than 1 is multi-Krum.")


def krum_scores(cohort: Cohort, faulty: int) -> Tensor:
    """Return each update's sum of squared distances to its n - `faulty` - 2 nearest others, among n updates."""
    nearest = cohort.squared_distances().sort(dim=1).values[:, 1:]  # the first is its distance to itself
    return nearest[:, : len(cohort) - faulty - 2].sum(dim=1)
