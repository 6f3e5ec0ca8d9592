"""The server's account of a private run."""

import hashlib
from collections import Counter
from collections.abc import Mapping

from torch import Tensor

from umbel.common.config.schema import Plan
from umbel.common.errors import UmbelError
from umbel.common.protocol.binary import to_bytes
from umbel.privacy.accounting import Release, epsilon
from umbel.privacy.assurances import Assurances
from umbel.privacy.ledger import Charge, Ledger, LedgerError
from umbel.privacy.mechanism import Mechanism
from umbel.privacy.terms import Terms

EVERYONE = ""


class BudgetSpent(UmbelError):
    """The next round would pass the run's epsilon."""


class Budget:
    """Counts releases for each subject: all sites as one at client level, each site by itself at provider level.

    At provider level a site is counted when it is asked, and that count decides when the run stops. A site that has
    lost its stored reply pays for a repeated instruction again, so the reported epsilon takes the larger count.
    """

    def __init__(self, plan: Plan, ledger: Ledger, assurances: Assurances) -> None:
        self._plan = plan
        self._ledger = ledger
        self.assurances = assurances
        self.mechanism = Mechanism.of(plan)
        self._release = self.mechanism.release

    @property
    def releases(self) -> int:
        """Of the worst subject."""
        return max(map(self._count, self._ledger.subjects()), default=0)

    @property
    def reported_releases(self) -> int:
        """The same, by the site's own count where that is larger."""
        counts = (self._count(site) + self.assurances.extra_releases(site) for site in self._ledger.subjects())
        return max(counts, default=0)

    def hear(self, site: str, terms: Terms) -> None:
        if self._plan.privacy.unit == "provider":
            self.assurances.hear(site, terms, asked=self._count(site))

    def epsilon(self, releases: int | None = None) -> float:
        privacy = self._plan.privacy
        spent = {self._release: self.reported_releases if releases is None else releases}
        return epsilon(spent, delta=privacy.delta, accountant=privacy.accountant)

    def allows(self, releases: int) -> bool:
        return self._plan.privacy.epsilon is None or self.epsilon(releases) <= self._plan.privacy.epsilon

    def require(self, releases: Mapping[str, str]) -> None:
        """Raise `BudgetSpent` unless each subject can pay for its release. One that was charged before is free."""
        new = [subject for subject, name in releases.items() if not self._ledger.holds(self._plan.run, subject, name)]
        if new and not self.allows(max(map(self._count, new)) + 1):
            raise BudgetSpent(f"another round would pass the budget of epsilon {self._plan.privacy.epsilon:g}")

    def charge(self, releases: Mapping[str, str]) -> None:
        self.require(releases)
        self._ledger.charge(Charge(self._plan.run, subject, name, *self._release) for subject, name in releases.items())

    def charge_aggregate(self, number: int, noised: Tensor) -> None:
        self.charge({EVERYONE: f"{number}-{hashlib.sha256(to_bytes(noised)).hexdigest()[:24]}"})

    def lifetime(self) -> Counter[Release]:
        """Every client-level release in the ledger, of this run and of those before it."""
        return self._ledger.spent(EVERYONE)

    def verify(self, releases: int) -> None:
        if self.releases < releases:
            raise LedgerError(
                f"The privacy ledger {self._ledger.path} holds {self.releases} releases of this run; the checkpoint "
                f"counts {releases}. Restore the ledger from a copy: the count never starts again from zero."
            )

    def _count(self, subject: str) -> int:
        return self._ledger.spent(subject, run=self._plan.run).total()
