"""How many sites must stay in a round, so that those who collude with the server learn nothing."""

from dataclasses import dataclass, replace
from typing import Self

from umbel.common.config.schema import SharedConfig

LEAST_SITES = 3
MAX_SITES = 300  # in one sum. Each masks against every other, so the work grows with the square.


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    """Of a round's `sites`, `threshold` can unmask the sum, and `colluders` may tell the server all that they know."""

    sites: int
    threshold: int
    colluders: int
    lying: bool  # whether the sites agree on the survivors, which stops a server that tells them different things

    @classmethod
    def of(cls, config: SharedConfig) -> Self:
        """Return a run's, with the defaults filled in."""
        section = config.secure_aggregation
        sites = config.clients.cohort
        lying = section.adversary == "lying"
        threshold = section.threshold or (2 * sites // 3 if lying else sites // 2) + 1
        colluders = section.colluders
        if colluders is None:
            allowed = min(threshold - 2, 2 * threshold - sites - 1) if lying else threshold - 2
            colluders = max(0, min(usual_colluders(sites), allowed))
        return cls(sites=sites, threshold=threshold, colluders=colluders, lying=lying)

    @property
    def honest(self) -> int:
        """The fewest sites in a sum that don't collude."""
        return self.threshold - self.colluders

    def assuming(self, colluders: int) -> Self:
        return replace(self, colluders=max(self.colluders, colluders))

    def flaw(self) -> str:
        """Return why these would not hide a site, or "" if they would."""
        if not LEAST_SITES <= self.sites <= MAX_SITES:
            return f"a secure sum needs from {LEAST_SITES} to {MAX_SITES} sites in a round, and this has {self.sites}"
        if self.threshold > self.sites:
            return f"a threshold of {self.threshold} can't be met by {self.sites} sites in a round"
        if self.honest < 2:
            return f"a threshold of {self.threshold} with {self.colluders} colluders could leave a site alone in a sum"
        if self.lying and 2 * self.threshold <= self.sites + self.colluders:
            return (
                f"a server that lies could split {self.sites} sites, with {self.colluders} colluders, into two groups "
                f"that each meet a threshold of {self.threshold}"
            )
        return ""

    def least_threshold(self) -> int:
        return max(self.colluders + 2, (self.sites + self.colluders) // 2 + 1 if self.lying else 0)


def usual_colluders(sites: int) -> int:
    """Return the most that are under a third of the sites, and at least one."""
    return max(1, (sites - 1) // 3)
