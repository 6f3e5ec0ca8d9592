"""The server's account of a run's privacy, and the guarantee that it can give for it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from umbel.common.config.schema import Config
from umbel.common.errors import UmbelError
from umbel.privacy.accounting import Release, epsilon, known_sample_epsilon
from umbel.privacy.ledger import Charge, Cost, Ledger, LedgerError
from umbel.privacy.mechanism import Mechanism
from umbel.privacy.terms import Terms

UNCOVERED_SCORES = (
    "evaluation on a site's data, or on any records of the same units; "
    "adaptation and personal models, with their scores"
)


class RunLog(Protocol):
    """The run's folder, as far as its budget needs it."""

    release_path: Path

    def status(self) -> dict[str, Any]: ...

    def set_status(self, **changes: Any) -> dict[str, Any]: ...

    def metrics(self) -> list[dict[str, Any]]: ...


class BudgetSpent(UmbelError):
    """The next round would pass the run's epsilon."""


class Budget:
    """The account of a run that spends nothing. `calls` always maps each site to the token of its instruction."""

    @property
    def releases(self) -> int:
        """The server's count for the subject that has paid for the most."""
        return 0

    def begin_round(self) -> None:
        """Raise `BudgetSpent` if the round can't be paid for, whoever is asked."""

    def require_calls(self, calls: Mapping[str, bytes]) -> None:
        """Raise `BudgetSpent` unless these sites can be asked."""

    def charge_calls(self, calls: Mapping[str, bytes]) -> None:
        """Pay for asking these sites."""

    def choose(self, number: int, sites: Sequence[str]) -> Sequence[str]:
        """Return those of the sampled `sites` that may be asked in round `number`."""
        return sites

    def charge_aggregate(self, number: int, aggregate: Tensor, state: dict[str, Tensor]) -> Tensor:
        """Pay for a round's aggregate, and return the one to use. `state` is its sum's, and is made to match."""
        return aggregate

    def hear(self, site: str, terms: Terms) -> None:
        """Take in what a site says that it enforces."""

    def verify(self, releases: int) -> None:
        """Refuse to go on from a checkpoint that counts more releases than the ledger."""

    def nearly_spent(self) -> bool:
        """Return whether the round that was last paid for may be the last."""
        return False

    def metrics(self) -> dict[str, float]:
        return {}

    def guarantee(self) -> list[str]:
        """Return the guarantee in a few short paragraphs. It says what is enforced, and names what is not."""
        return ["No differential privacy. The data stays at the sites, but updates and the model can reveal it."]

    def caveats(self, escaped: Sequence[str]) -> list[str]:
        """Return a paragraph for each of the things that `escaped` the noise. A run without noise needs none."""
        return []


class LedgerBudget(Budget, ABC):
    """Counts releases in a ledger, for each subject that pays by itself."""

    def __init__(self, config: Config, mechanism: Mechanism, run: RunLog, ledger: Ledger) -> None:
        self._config = config
        self._mechanism = mechanism
        self._run = run
        self._run_id = run.status()["id"]
        self._ledger = ledger

    @property
    def releases(self) -> int:
        return max(map(self._count, self._ledger.subjects()), default=0)

    def verify(self, releases: int) -> None:
        if self.releases < releases:
            raise LedgerError(
                f"The privacy ledger {self._ledger.path} holds {self.releases} releases of this run; the checkpoint "
                f"counts {releases}. Restore the ledger from a copy: the count never starts again from zero."
            )

    def nearly_spent(self) -> bool:
        return not self._allows(self.releases + 1)

    def metrics(self) -> dict[str, float]:
        return {"epsilon": self._epsilon(self._reported())}

    def guarantee(self) -> list[str]:
        privacy = self._config.privacy
        spent = self._in_words(self._epsilon(self._reported()))
        if privacy.seeded:
            return [
                "No guarantee holds: with privacy.seeded, anyone who knows the seed can subtract the noise. "
                f"With secret noise this run would have had {privacy.unit}-level {spent}."
            ]
        flaw = (
            "the time that drawing the noise takes"
            if self._mechanism.honest
            else "the floating-point form of the noise"
        )
        uncovered = f"the task's settings; attacks on {flaw}; settings tuned on the same data"
        if self._config.start_from:
            uncovered += "; whatever the weights in start_from had learned"
        return self._describe(spent, self._method(), uncovered)

    def caveats(self, escaped: Sequence[str]) -> list[str]:
        return [f"Outside any guarantee: {what}." for what in escaped]

    def _method(self) -> str:
        """Return the figures from which the run's epsilon can be worked out again."""
        privacy = self._config.privacy
        mechanism = self._mechanism
        steps = f" of {mechanism.steps} steps" * (mechanism.steps > 1)
        clip = f"clip {mechanism.clip:g}"
        if privacy.clip_quantile:
            clip = f"a clip that adapts from {mechanism.clip:g} to quantile {privacy.clip_quantile:g} within that cost"
        return (
            f"{self._reported()} releases{steps} with noise multiplier {mechanism.noise_multiplier:g}, {clip} "
            f"and sampling rate {mechanism.sample_rate:.4g}; {privacy.accountant.upper()} accountant"
        )

    @abstractmethod
    def _describe(self, spent: str, method: str, uncovered: str) -> list[str]:
        """Return the guarantee of a run with secret noise. `uncovered` is what no kind of privacy covers."""

    def _spent(self, release: Release) -> str:
        """Return in words what the run's releases would cost if each were `release`."""
        privacy = self._config.privacy
        return self._in_words(epsilon({release: self._reported()}, delta=privacy.delta, accountant=privacy.accountant))

    def _in_words(self, value: float) -> str:
        return f"epsilon {rounded_up(value)} at delta {self._config.privacy.delta:g}"

    def _reported(self) -> int:
        """Return the number of releases that the run's epsilon is stated for."""
        return self.releases

    def _require(self, releases: Mapping[str, str]) -> None:
        """Raise `BudgetSpent` unless each subject can pay for its release. One that was charged before is free."""
        new = [subject for subject, name in releases.items() if not self._ledger.holds(self._run_id, subject, name)]
        if new and not self._allows(max(map(self._count, new)) + 1):
            raise BudgetSpent(f"another round would pass the budget of epsilon {self._config.privacy.epsilon:g}")

    def _charge(self, releases: Mapping[str, str]) -> None:
        self._require(releases)
        cost = self._next_cost()
        self._ledger.charge(Charge(self._run_id, subject, name, cost) for subject, name in releases.items())

    def _next_cost(self) -> Cost:
        return self._mechanism.cost()

    def _count(self, subject: str) -> int:
        return self._ledger.spent(subject, run=self._run_id).total()

    def _epsilon(self, releases: int) -> float:
        privacy = self._config.privacy
        return epsilon({self._mechanism.release: releases}, delta=privacy.delta, accountant=privacy.accountant)

    def _allows(self, releases: int) -> bool:
        limit = self._config.privacy.epsilon
        return limit is None or self._epsilon(releases) <= limit

    def _known_sample(self) -> str:
        known = known_sample_epsilon(self._mechanism.release, self._reported(), delta=self._config.privacy.delta)
        return f"Against someone who knows the sample, epsilon is {rounded_up(known)}."


def rounded_up(value: float) -> str:
    """Return an epsilon as text that never claims more than the accountant."""
    return f"{math.ceil(value * 1000 - 1e-6) / 1000:g}" if math.isfinite(value) else "infinity"
