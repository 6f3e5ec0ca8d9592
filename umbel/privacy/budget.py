"""The server's account of the epsilon that a run has spent, and the text of the run's privacy guarantee."""

import bisect
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from umbel.common.config.schema import Config
from umbel.common.errors import UmbelError
from umbel.privacy.accounting import Release, epsilon, known_sample_epsilon
from umbel.privacy.ledger import Charge, Cost, Ledger, LedgerError
from umbel.privacy.mechanism import Mechanism
from umbel.privacy.restoration import Restoration
from umbel.privacy.terms import Terms

UNCOVERED_SCORES = (
    "evaluation on a site's data, or on any records of the same units; "
    "adaptation and personal models, with their scores"
)


class RunLog(Protocol):
    """The parts of a run's folder that a budget uses: the status file, the metrics and the last noised aggregate."""

    release_path: Path

    def status(self) -> dict[str, Any]: ...

    def set_status(self, **changes: Any) -> dict[str, Any]: ...

    def metrics(self) -> list[dict[str, Any]]: ...


class BudgetSpent(UmbelError):
    """Raised when another round would take the run's epsilon above `privacy.epsilon`. The run then stops cleanly."""


class Budget:
    """The server's tracker of the epsilon that a run has spent. This base class, for runs without noise, spends none.

    In each method, `calls` maps the name of each site to be asked for an update to the id of that request.
    """

    @property
    def releases(self) -> int:
        """The number of this run's noised releases in the ledger. Where each site pays, the largest site's count."""
        return 0

    def begin_round(self) -> None:
        """Raise `BudgetSpent` if another round would overspend, whichever sites are asked."""

    def require_calls(self, calls: Mapping[str, bytes]) -> None:
        """Raise `BudgetSpent` if asking these sites for an update would overspend. Nothing is charged."""

    def charge_calls(self, calls: Mapping[str, bytes]) -> None:
        """Record in the ledger that these sites are asked for an update, or raise `BudgetSpent`."""

    def choose(self, number: int, sites: Sequence[str]) -> Sequence[str]:
        """Return the `sites` that may train in round `number`: all of them, unless privacy makes sites take turns."""
        return sites

    def charge_aggregate(self, number: int, aggregate: Tensor, state: dict[str, Tensor]) -> Tensor:
        """Record the noised `aggregate` of round `number` in the ledger, and return the aggregate to use.

        A round that is replayed after a crash may have to use its first aggregate again. `state`, the noised sum's
        state, is then reset to the one that went with that aggregate.
        """
        return aggregate

    def hear(self, site: str, terms: Terms) -> None:
        """Record the privacy policy that a site says it enforces, which limits what the guarantee may claim."""

    def verify(self, releases: int) -> None:
        """Raise `LedgerError` if the privacy ledger has lost records: it has fewer than a checkpoint's `releases`."""

    def nearly_spent(self) -> bool:
        """Return whether one more release would overspend, so that the current round may be the run's last."""
        return False

    def metrics(self) -> dict[str, float]:
        return {}

    def guarantee(self) -> list[str]:
        """Return the run's privacy statement for the user, as paragraphs that say what is protected and what is not."""
        return ["No differential privacy. The data stays at the sites, but updates and the model can reveal it."]

    def caveats(self, escaped: Sequence[str]) -> list[str]:
        """Return a warning for the privacy statement on each un-noised output in `escaped`, if the run has privacy."""
        return []


class LedgerBudget(Budget, ABC):
    """A privacy budget that records each noised release in a ledger on disk, for each site or for all together."""

    def __init__(self, config: Config, mechanism: Mechanism, run: RunLog, ledger: Ledger) -> None:
        self._config = config
        self._mechanism = mechanism
        self._run = run
        self._run_id = run.status()["id"]
        self._ledger = ledger
        self._restoration = Restoration.of(run.status())

    @property
    def releases(self) -> int:
        return max(map(self._count, self._ledger.subjects()), default=0)

    def verify(self, releases: int) -> None:
        if self.releases < releases:
            raise LedgerError(
                f"The privacy ledger {self._ledger.path} holds {self.releases} releases of this run; the checkpoint "
                f"counts {releases}. Restore the ledger from a copy: the count never starts again from zero.",
                code="ledger-behind-checkpoint",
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
        flaw = "the floating-point form of the noise"
        if self._mechanism.honest:  # distributed noise is drawn as integers
            flaw = "the time that drawing the noise takes"
        uncovered = f"the task's settings; attacks on {flaw}; settings tuned on the same data"
        if self._config.start_from:
            uncovered += "; whatever the weights in start_from had learned"
        paragraphs = self._describe(spent, self._method(), uncovered)
        if self._restoration:
            paragraphs.append(
                f"The run was restored from a backup of {self._restoration.backup}, and may have gone on after that. "
                f"{self._describe_restoration(self._restoration)}"
            )
        return paragraphs

    def caveats(self, escaped: Sequence[str]) -> list[str]:
        return [f"Outside any guarantee: {what}." for what in escaped]

    def _method(self) -> str:
        """Return in words the mechanism's settings, from which a reader can recompute the run's epsilon."""
        privacy = self._config.privacy
        mechanism = self._mechanism
        steps = f" of {mechanism.steps} steps" if mechanism.steps > 1 else ""
        clip = f"clip {mechanism.clip:g}"
        if privacy.clip_quantile:
            clip = f"a clip that adapts from {mechanism.clip:g} to quantile {privacy.clip_quantile:g} within that cost"
        return (
            f"{self._reported()} releases{steps} with noise multiplier {mechanism.noise_multiplier:g}, {clip} "
            f"and sampling rate {mechanism.sample_rate:.4g}; {privacy.accountant.upper()} accountant"
        )

    @abstractmethod
    def _describe(self, spent: str, method: str, uncovered: str) -> list[str]:
        """Return the paragraphs of the run's differential-privacy statement, built from three phrases.

        `spent` gives the epsilon, `method` the noise settings, and `uncovered` what the noise doesn't protect.
        """

    def _describe_restoration(self, restoration: Restoration) -> str:
        """Return in words how the epsilon of a restored run counts the releases that the ledger may lack."""
        return (
            f"Its epsilon therefore counts all {restoration.planned} planned rounds, as far as its budget allowed. "
            "It doesn't count rounds that were added to the plan after the backup."
        )

    @cached_property
    def _whole_plan(self) -> int:
        """The releases of a restored run's whole plan, or as many of them as `privacy.epsilon` would have allowed."""
        assert self._restoration is not None
        planned = self._restoration.planned
        most = 1
        while most < planned and self._allows(most):  # from below, since the accountant is slow for a huge count
            most *= 2
        return bisect.bisect(range(1, min(most, planned) + 1), False, key=lambda count: not self._allows(count))

    def _cost(self, releases: Mapping[Release, int]) -> float:
        """Return the epsilon of `releases` by the run's accountant, at the run's delta."""
        return epsilon(releases, delta=self._config.privacy.delta, accountant=self._config.privacy.accountant)

    def _in_words(self, value: float) -> str:
        return f"epsilon {rounded_up(value)} at delta {self._config.privacy.delta:g}"

    def _reported(self) -> int:
        """Return how many noised releases to count in the epsilon that is reported to the user."""
        return self.releases

    def _require(self, releases: Mapping[str, str]) -> None:
        """Raise `BudgetSpent` if one more noised release would take any of these payers over the run's epsilon.

        `releases` maps each payer to the release's id. An id that the ledger already has costs nothing.
        """
        new = [subject for subject, name in releases.items() if not self._ledger.holds(self._run_id, subject, name)]
        self._require_room([self._count(subject) for subject in new])

    def _require_room(self, counts: Sequence[int]) -> None:
        """Raise `BudgetSpent` unless payers with these counts of releases can each afford one more."""
        if counts and not self._allows(max(counts) + 1):
            limit = self._config.privacy.epsilon
            raise BudgetSpent(f"another round would pass the budget of epsilon {limit:g}", code="budget-spent")

    def _charge(self, releases: Mapping[str, str]) -> None:
        self._require(releases)
        cost = self._next_cost()
        self._ledger.charge(Charge(self._run_id, subject, name, cost) for subject, name in releases.items())

    def _next_cost(self) -> Cost:
        return self._mechanism.cost()

    def _count(self, subject: str) -> int:
        return self._ledger.spent(subject, run=self._run_id).total()

    def _epsilon(self, releases: int) -> float:
        return self._cost({self._mechanism.release: releases})

    def _allows(self, releases: int) -> bool:
        limit = self._config.privacy.epsilon
        return limit is None or self._epsilon(releases) <= limit

    def _known_sample(self) -> str:
        known = known_sample_epsilon(self._mechanism.release, self._reported(), delta=self._config.privacy.delta)
        return f"Against someone who knows the sample, epsilon is {rounded_up(known)}."


def rounded_up(value: float) -> str:
    """Return an epsilon as text, rounded up to three decimals so that the text never overstates the privacy."""
    return f"{math.ceil(value * 1000 - 1e-6) / 1000:g}" if math.isfinite(value) else "infinity"
