"""How many sites must stay in a secure sum, so that the server and colluding sites can't unmask another site."""

from dataclasses import dataclass, replace
from typing import Self

from umbel.common.config.schema import SharedConfig

LEAST_SITES = 3
MAX_SITES = 300  # in one sum. Each masks against every other, so the work grows with the square.


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    """The sizes that a secure sum's security depends on.

    Attributes:
        sites: The number of sites that the sum begins with.
        threshold: The number of sites that must stay to the end for the sum to be unmasked.
        colluders: The most sites that are assumed to share their secrets with the server.
        lying: Whether the server may tell sites different things. The sites then all sign the list of survivors.
    """

    sites: int
    threshold: int
    colluders: int
    lying: bool

    @classmethod
    def of(cls, config: SharedConfig, *, among_all: bool = False) -> Self:
        """Return how many sites a run's secure aggregation starts with, needs to the end, and assumes may collude.

        The numbers are for one round's sites or, with `among_all`, for a sum over all sites, as in evaluation. That sum
        withstands as many colluders as a round's could, so a site that has accepted the round's numbers is as safe.
        """
        section = config.secure_aggregation
        sites = config.clients.cohort
        lying = section.adversary == "lying"
        threshold = section.threshold or _usual_threshold(sites, lying)
        most_colluders = max(0, min(threshold - 2, 2 * threshold - sites - 1) if lying else threshold - 2)
        colluders = min(usual_colluders(sites), most_colluders) if section.colluders is None else section.colluders
        if among_all and sites < config.clients.taking_part:
            sites = config.clients.taking_part
            least = cls(sites=sites, threshold=threshold, colluders=most_colluders, lying=lying).least_threshold()
            threshold = max(threshold, least, _usual_threshold(sites, lying))
        return cls(sites=sites, threshold=threshold, colluders=colluders, lying=lying)

    @property
    def honest(self) -> int:
        """The fewest sites in a sum that don't collude."""
        return self.threshold - self.colluders

    def assuming(self, colluders: int) -> Self:
        """Return a copy that assumes at least `colluders` colluding sites."""
        return replace(self, colluders=max(self.colluders, colluders))

    def flaw(self) -> str:
        """Return the reason why these thresholds would not hide a site's input, or "" if they are safe."""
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
        """Return the fewest sites that must stay in a secure sum, so that colluders can't unmask another site."""
        return max(self.colluders + 2, (self.sites + self.colluders) // 2 + 1 if self.lying else 0)


def usual_colluders(sites: int) -> int:
    """Return the default number of colluders: the largest count under a third of the sites, and at least one."""
    return max(1, (sites - 1) // 3)


def _usual_threshold(sites: int, lying: bool) -> int:
    return (2 * sites // 3 if lying else sites // 2) + 1
