"""Client-level privacy with correlated noise, or DP-FTRL (Kairouz et al. 2021). It needs no secret sample."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from umbel.common.config.schema import Config, SharedConfig
from umbel.common.seeding import Part, derive_seed
from umbel.common.storage.files import PRIVATE
from umbel.common.storage.state import load_state, save_state
from umbel.privacy.accounting import MAX_NOISE, Release
from umbel.privacy.banded import BandedSum, Limits
from umbel.privacy.budget import UNCOVERED_SCORES, Budget, RunLog
from umbel.privacy.ledger import Cost, Ledger, LedgerError
from umbel.privacy.mechanism import Mechanism, PrivateSum
from umbel.privacy.randomness import SecureGenerator
from umbel.privacy.units.client import ClientPrivacy, ServerBudget

RELEASE_FORMAT = 1


def limits_of(config: SharedConfig) -> Limits:
    """Return the run's limits on how often a site takes part. By default the sites take turns evenly."""
    usual = config.clients.taking_part // config.clients.cohort
    return Limits(config.privacy.separation or usual, config.privacy.participations)


class CorrelatedPrivacy(ClientPrivacy):
    """Client-level privacy in which the sites take turns, and the server adds noise that later rounds partly cancel."""

    def releases(self, noise_multiplier: float, rounds: int) -> dict[Release, int]:
        return limits_of(self.config).releases(noise_multiplier, rounds)

    def sample(self, count: int, size: int, *key: Part) -> list[int]:
        """Return every site, since `CorrelatedBudget.choose` picks those whose turn it is."""
        return list(range(count))

    def new_sum(self, key: bytes, like: Tensor, state: dict[str, Tensor]) -> PrivateSum:
        return BandedSum(self.mechanism, SecureGenerator(key, "noise"), like, limits_of(self.config), state)

    def open_budget(self, config: Config, run: RunLog, open_ledger: Callable[[], Ledger]) -> Budget:
        return CorrelatedBudget(config, self.mechanism, run, open_ledger())


class CorrelatedBudget(ServerBudget):
    """The server's tracker of epsilon under correlated noise (DP-FTRL), which also limits how often a site trains.

    A round's noised aggregate is stored with the sites' turns before it is used. After a crash the round takes that
    aggregate again, whatever the sites send the second time.
    """

    def __init__(self, config: Config, mechanism: Mechanism, run: RunLog, ledger: Ledger) -> None:
        super().__init__(config, mechanism, run, ledger)
        self._limits = limits_of(config)
        self._cohort: Sequence[str] = ()
        self._last: dict[str, Any] = {"round": 0, "turns": {}}  # for each site its latest round, and how many it had
        if run.release_path.exists():
            self._last = load_state(run.release_path, version=RELEASE_FORMAT)

    def begin_round(self) -> None:
        """Leave the budget to `choose`, since a round that is replayed after a crash is free."""
        self._require_unrestored()

    def choose(self, number: int, sites: Sequence[str]) -> Sequence[str]:
        last = self._last["round"]
        if last not in (number - 1, number) or self.releases not in (number - 1, last):
            raise LedgerError(
                f"The run is at round {number}, its ledger holds {self.releases} rounds and {self._run.release_path} "
                f"holds round {last}. Correlated noise can't go back, so restore the newest copy of all three.",
                code="correlated-noise-rolled-back",
            )
        turns = self._last["turns"]
        if number == last:
            return [site for site in sites if turns.get(site, [0])[0] == number]
        super().begin_round()
        due = [site for site in sites if site not in turns or self._is_due(number, *turns[site])]
        due.sort(key=lambda site: (turns.get(site, [0])[0], derive_seed(self._config.seed, "rota", site)))
        self._cohort = due[: self._config.clients.cohort]
        return self._cohort

    def charge_aggregate(self, number: int, aggregate: Tensor, state: dict[str, Tensor]) -> Tensor:
        if number > self._last["round"]:
            before = self._last["turns"]
            turns = before | {site: [number, before.get(site, [0, 0])[1] + 1] for site in self._cohort}
            release = {"round": number, "turns": turns, "aggregate": aggregate, "state": dict(state)}
            save_state(self._run.release_path, release, version=RELEASE_FORMAT, mode=PRIVATE)
            self._last = release
        state.update(self._last["state"])
        return super().charge_aggregate(number, self._last["aggregate"].to(aggregate.device, copy=True), state)

    def _is_due(self, number: int, latest: int, count: int) -> bool:
        return number - latest >= self._limits.separation and count != self._limits.participations

    def _next_cost(self) -> Cost:
        """Return the privacy cost that the next round adds to the run's total, as one use of the Gaussian mechanism."""
        before, after = map(self._limits.squared_sensitivity, (self.releases, self.releases + 1))
        noise = self._mechanism.noise_multiplier / (after - before) ** 0.5 if after > before else MAX_NOISE
        return Cost(noise, 1.0)

    def _epsilon(self, releases: int) -> float:
        return self._cost(self._limits.releases(self._mechanism.noise_multiplier, releases))

    def _method(self) -> str:
        limits = self._limits
        most = f", and at most {limits.participations} times" if limits.participations else ""
        return (
            f"{self._reported()} rounds of correlated noise in {len(limits.coefficients)} bands, with noise multiplier "
            f"{self._mechanism.noise_multiplier:g} and clip {self._mechanism.clip:g}; a site takes part at least "
            f"{limits.separation} rounds apart{most}; {self._config.privacy.accountant.upper()} accountant"
        )

    def _describe(self, spent: str, method: str, uncovered: str) -> list[str]:
        return [
            f"Client-level differential privacy: {spent} ({method}). The unit is all of one site's data, against "
            "updates of zero.",
            "It holds against anyone who sees the models, even if they know who took part in each round. It does not "
            "hold against the server, which sees each update, or against someone who can watch the traffic.",
            f"Not covered: {UNCOVERED_SCORES}; one holder of data that joins under two names; how long a site takes; "
            f"{uncovered}; other runs.",
            *self._lifetime(),
        ]
