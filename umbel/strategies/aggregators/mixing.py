"""Nearest-neighbour mixing (Allouah et al. 2023), a step before any aggregation rule that makes it more robust."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from torch import Tensor

from umbel.common.errors import RunError
from umbel.strategies.aggregators.base import Accumulator, AggregationRound
from umbel.strategies.aggregators.cohort import Cohort, mean_of, ranked


class NearestNeighborMixing:
    """Smooths a round's updates by nearest-neighbour mixing, and then passes them to another aggregation rule.

    Each of the n updates is replaced by the mean of its n - `faulty` nearest updates, itself included.
    """

    def __init__(
        self, begin: Callable[[AggregationRound], Accumulator], current: AggregationRound, faulty: int
    ) -> None:
        self._current = current
        self._inner_round = replace(current, sites=[])
        self._rule = begin(self._inner_round)
        self._faulty = faulty
        self._cohort = Cohort()

    @property
    def figures(self) -> Mapping[str, float]:
        return getattr(self._rule, "figures", {})

    def add(self, update: Tensor, weight: float) -> None:
        self._cohort.add(update)

    def result(self) -> Tensor:
        cohort = self._cohort
        sites = self._current.sites
        if len(cohort) <= self._faulty:
            raise RunError(
                f"Round {self._current.round} has {len(cohort)} updates, and strategy.nearest_neighbor_mixing leaves "
                f"out {self._faulty}. Resume once more sites answer.",
                code="too-few-updates",
            )
        dtype = next(iter(cohort)).dtype
        for site, distances in zip(sites, cohort.squared_distances().fill_diagonal_(-1), strict=True):
            self._inner_round.sites.append(site)
            self._rule.add(mean_of(cohort, ranked(distances, sites)[: len(cohort) - self._faulty]).to(dtype), 1)
        return self._rule.result()
