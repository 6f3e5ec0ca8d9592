"""A simulation with a small cohort that adds the noise of a large one, as pfl-research does (Granqvist et al. 2024).

The run itself gets no guarantee from so little noise. Its epsilon belongs to an imagined deployment, so it has a name
of its own in every output, and no ledger records it.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from torch import Tensor

from umbel.common.config.schema import Config
from umbel.common.storage.metrics import IMAGINED_EPSILON
from umbel.privacy.accounting import Release, epsilon
from umbel.privacy.base import Privacy
from umbel.privacy.budget import Budget, BudgetSpent, RunLog, rounded_up
from umbel.privacy.ledger import Ledger
from umbel.privacy.mechanism import Mechanism
from umbel.privacy.units.client import ClientPrivacy


class ImaginedCohortPrivacy(ClientPrivacy):
    """Client-level clipping, with the noise on the mean that `privacy.noise_cohort` sites of a population would get.

    `privacy.noise_multiplier` is the deployment's z. The simulation's sum gets the deviation
    z * clip * per_round / noise_cohort, and is divided by per_round. An adaptive clip's count has noise in proportion
    to the cohort, so the same scaling gives it the deployment's noise too.
    """

    satisfies = frozenset({"none"})

    @property
    def accounted_cohort(self) -> float:
        return float(self.config.privacy.noise_cohort or 0)

    @property
    def mechanism(self) -> Mechanism:
        deployed = super().mechanism
        return replace(deployed, noise_multiplier=deployed.noise_multiplier * self.divisor / self.accounted_cohort)

    def releases(self, noise_multiplier: float, rounds: int) -> dict[Release, int]:
        assert self.config.privacy.population
        return {Release(noise_multiplier, self.accounted_cohort / self.config.privacy.population): rounds}

    def note_from_data(self, keys: Collection[str]) -> list[str]:
        """Allow `clients.count` to come from the data, since the deployment's sampling rate doesn't depend on it."""
        return Privacy.note_from_data(self, keys)

    def shown_table(self) -> dict[str, Any]:
        return {IMAGINED_EPSILON if key == "epsilon" else key: value for key, value in super().shown_table().items()}

    def open_budget(self, config: Config, run: RunLog, open_ledger: Callable[[], Ledger]) -> Budget:
        return ImaginedBudget(self)


class ImaginedBudget(Budget):
    """Counts the rounds of the imagined deployment, and stops the run where that deployment would have to stop.

    The count lives in the checkpoint alone. A round that is played again after a crash counts once.
    """

    def __init__(self, privacy: ImaginedCohortPrivacy) -> None:
        self._privacy = privacy
        self._settings = privacy.config.privacy
        self._rounds = 0

    @property
    def releases(self) -> int:
        return self._rounds

    def verify(self, releases: int) -> None:
        """Take the count from the checkpoint, since there is no ledger to hold it against."""
        self._rounds = releases

    def begin_round(self) -> None:
        if self.nearly_spent():
            problem = f"another round would pass the imagined deployment's budget of epsilon {self._settings.epsilon:g}"
            raise BudgetSpent(problem, code="budget-spent")

    def charge_aggregate(self, number: int, aggregate: Tensor, state: dict[str, Tensor]) -> Tensor:
        self._rounds = number
        return aggregate

    def nearly_spent(self) -> bool:
        limit = self._settings.epsilon
        return limit is not None and self._epsilon(self._rounds + 1) > limit

    def metrics(self) -> dict[str, float]:
        return {IMAGINED_EPSILON: self._epsilon(self._rounds)}

    def guarantee(self) -> list[str]:
        settings = self._settings
        assert settings.population
        clip = f"clip {settings.clip:g}"
        if settings.clip_quantile:
            clip = f"a clip that adapts from {settings.clip:g} to quantile {settings.clip_quantile:g}"
        lines = [
            f"This run has no privacy guarantee. It simulates the noise of an imagined deployment that samples "
            f"{settings.noise_cohort:,} of {settings.population:,} sites in a round, and that deployment would have "
            f"client-level epsilon {rounded_up(self._epsilon(self._rounds))} at delta {settings.delta:g} "
            f"({self._rounds} rounds with noise multiplier {settings.noise_multiplier:g} and {clip}; "
            f"{settings.accountant.upper()} accountant).",
            f"The run itself sampled {self._privacy.divisor:,.0f} of {self._privacy.config.clients.taking_part:,} "
            f"sites on average, with noise multiplier {self._privacy.mechanism.noise_multiplier:.4g}. Treat its model "
            "as one that was trained without privacy.",
        ]
        if settings.delta * settings.population > 1:
            lines.append(f"For that many sites, privacy.delta should be at most {1 / settings.population:.3g}.")
        return lines

    def _epsilon(self, rounds: int) -> float:
        settings = self._settings
        assert settings.noise_multiplier
        releases = self._privacy.releases(settings.noise_multiplier, rounds)
        return epsilon(releases, delta=settings.delta, accountant=settings.accountant)
