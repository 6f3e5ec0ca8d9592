"""Client-level privacy (McMahan et al. 2018): a trusted server hides whether one site took part."""

import hashlib
import logging
from abc import ABC
from collections.abc import Callable, Collection
from fractions import Fraction

from torch import Tensor

from umbel.common.config.schema import Config
from umbel.common.errors import UsageError
from umbel.common.model.updates import Updates
from umbel.common.seeding import Part
from umbel.common.wire.binary import to_bytes
from umbel.privacy.accounting import filter_epsilon
from umbel.privacy.base import LocalWork, Privacy
from umbel.privacy.budget import UNCOVERED_SCORES, Budget, BudgetSpent, LedgerBudget, RunLog, rounded_up
from umbel.privacy.ledger import Ledger, Void
from umbel.privacy.mechanism import Mechanism, PrivateSum, clip_factors
from umbel.privacy.randomness import SecureGenerator, privacy_key

logger = logging.getLogger(__name__)

EVERYONE = ""  # the subject in the server's ledger, which stands for all the sites together
_SUM_MARGIN = 1 - 2.0**-16  # a client batch's updates are added in float32, whose rounding must stay within the bound


class ClientPrivacy(Privacy):
    """Differential privacy that hides whether a site took part, for runs whose server is trusted.

    The server samples sites in secret, clips their updates, sums them and adds the noise.
    """

    unit = "client"
    satisfies = frozenset({"none", "client"})
    leaves_site = frozenset({"presence", "examples", "loss", "cosine", "errors"})
    noise_at_server = True
    hides_part_of_site = False

    @property
    def sample_rate(self) -> float:
        return self.config.clients.cohort / self.config.clients.taking_part

    @property
    def divisor(self) -> float:
        return float(self.config.clients.cohort)

    def sample(self, count: int, size: int, *key: Part) -> list[int]:
        generator = SecureGenerator(privacy_key(self.config, *key), "sample")
        clients = self.config.clients
        if clients.on_demand:
            return generator.sparse_poisson_sample(count, Fraction(clients.cohort, clients.taking_part))
        return generator.poisson_sample(count, self.sample_rate)

    def note_from_data(self, keys: Collection[str]) -> list[str]:
        if "clients.count" in keys:
            raise UsageError(
                "Under client-level privacy the sampling rate can't come from the data. Set clients.count.",
                code="rate-from-data",
            )
        return super().note_from_data(keys)

    def quorum(self, wanted: int) -> int:
        """Return 0 as the fewest updates that a round needs, since a failed round would reveal how few were sampled."""
        return 0

    def public_sample(self, count: int, share: float) -> tuple[int, float]:
        """Return the expected number of sites and their expected share, since the sample's true size is a secret."""
        return round(self.divisor), self.sample_rate

    def at_client(self, work: LocalWork) -> Tensor:
        return work.train_site()

    def clip_at_sites(self, updates: Updates) -> Updates:
        if self.config.privacy.clip_quantile:
            return updates  # only the server knows an adaptive clip, and it needs each norm from before any clipping
        return updates.scaled(clip_factors(updates.norms, self.mechanism.clip))

    def weights_in_sum(self, updates: Updates, weights: Tensor) -> Tensor:
        margin = 1 if len(updates) == 1 else _SUM_MARGIN
        return clip_factors(updates.norms, margin * self.mechanism.clip)

    def at_server(self, number: int, like: Tensor, state: dict[str, Tensor]) -> PrivateSum:
        return self.new_sum(privacy_key(self.config, number), like, state)

    def open_budget(self, config: Config, run: RunLog, open_ledger: Callable[[], Ledger]) -> Budget:
        return CentralBudget(config, self.mechanism, run, open_ledger())


class ServerBudget(LedgerBudget, ABC):
    """The budget where the server adds the noise: one account for all the sites, charged for each noised aggregate."""

    def begin_round(self) -> None:
        self._require_unrestored()
        self._require({EVERYONE: "next"})

    def charge_aggregate(self, number: int, aggregate: Tensor, state: dict[str, Tensor]) -> Tensor:
        self._charge({EVERYONE: f"{number}-{hashlib.sha256(to_bytes(aggregate)).hexdigest()[:24]}"})
        return aggregate

    def _require_unrestored(self) -> None:
        """Stop a run that was restored from a backup. Nobody but its lost coordinator knew what it released since.

        A second pass over the same rounds would spend the budget twice, and would reuse any correlated noise.
        """
        if self._restoration:
            raise BudgetSpent(
                "the run was restored from a backup, so its whole privacy budget counts as spent; "
                "a new run can take its model with start_from",
                code="budget-spent",
            )

    def _reported(self) -> int:
        return max(self.releases, self._whole_plan) if self._restoration else self.releases

    def _lifetime(self) -> list[str]:
        """Return a paragraph on the total epsilon of all runs in the ledger, or none if it has no other run."""
        if Void.LOST in self._ledger.voids:
            return ["No total over all runs is known: the coordinator's ledger is from a backup, and may lack some."]
        if (lifetime := self._ledger.spent(EVERYONE)).total() <= self.releases:
            return []
        total = rounded_up(filter_epsilon(lifetime, delta=self._config.privacy.delta))
        return [f"With the earlier runs in the coordinator's ledger, the Renyi filter stands at epsilon {total}."]


class CentralBudget(ServerBudget):
    """The budget of client-level privacy with independent noise.

    Its epsilon assumes that the sample of sites stays secret, so it warns of settings whose timing could reveal it.
    """

    def __init__(self, config: Config, mechanism: Mechanism, run: RunLog, ledger: Ledger) -> None:
        super().__init__(config, mechanism, run, ledger)
        settings = {
            "time_limit makes the number of rounds depend on who was sampled": config.time_limit,
            "tracking.wandb sees when each round ends": config.tracking.wandb,
        }
        if leaks := [leak for leak, value in settings.items() if value]:
            message = "Client-level privacy needs a secret sample, and %s."
            logger.warning(message, " and ".join(leaks), extra={"code": "timing-shows-sample"})
            run.set_status(timing_leaks=sorted({*leaks, *run.status().get("timing_leaks", [])}))

    def _describe(self, spent: str, method: str, uncovered: str) -> list[str]:
        lines = [
            f"Client-level differential privacy: {spent} ({method}). The unit is one site, with all its data.",
            "It holds against anyone who sees the models, as long as who took part stays secret. It does not hold "
            "against the server, which sees each update, or against someone who can watch the traffic or the run's "
            "pace.",
            f"Not covered: {UNCOVERED_SCORES}; a site that fails, if whether it answers can be seen; {uncovered}; "
            "other runs.",
        ]
        leaks = self._run.status().get("timing_leaks", [])
        if any(line["seconds"] is not None for line in self._run.metrics()):
            leaks.append("metrics.jsonl holds the times of its first rounds")
        if leaks:
            lines.append(f"Timing can show the sample: {'; '.join(leaks)}. {self._known_sample()}")
        return lines + self._lifetime()
