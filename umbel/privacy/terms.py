"""Each site's report of the privacy policy that it enforces, and the server's record of those reports.

A report never depends on the site's data. A run's guarantee claims no more than the weakest report.
"""

import struct
from collections.abc import Callable
from enum import IntFlag
from typing import Any, Self

from pydantic import Field, ValidationError

from umbel.common.config.settings import Settings

NAMED = 4  # the most sites that are named for one caveat; one more is stored, to show that there are others
_LAYOUT = "<HddI"


class Gap(IntFlag):
    """A flag for one way in which a site's differential privacy might not hold against a server that cheats."""

    POLICY = 1  # the site's policy doesn't demand this privacy with a total budget
    TIMING = 2  # the site's reply times are not fixed and bounded
    POOLED = 4  # the site's data is a partition of pooled data, chosen by the server's seed
    RANDOM_PROVIDERS = 8  # the site's providers are random groups of records
    VOID = 16  # the site has sent something that its ledger doesn't count
    LOADING = 32  # whether the site's data loads may depend on task keys that the server sets
    STACKED = 64  # the site is simulated, and trains several providers together in one vectorised batch
    PEERS = 128  # under distributed noise, the site has no pinned roster or assumes more colluders than the run


class Terms(Settings):
    """The privacy policy that a site enforces: its caveats, its total budget and the releases that it has paid for.

    A site that adds its own noise sends this when it joins and with each update. The defaults are the weakest claim.
    """

    gaps: int = Field(int(Gap.POLICY | Gap.TIMING), ge=0)
    epsilon: float = Field(0.0, ge=0)  # the site's total budget, or 0 if it has none
    delta: float = Field(0.0, ge=0, lt=1)
    releases: int = Field(0, ge=0)  # the noised releases that the site has paid for in this run

    @property
    def has_count(self) -> bool:
        """Whether `releases` is from the site's ledger. The terms that stand in for a missing report have no delta."""
        return self.delta > 0

    def encode(self) -> bytes:
        return struct.pack(_LAYOUT, self.gaps, self.epsilon, self.delta, self.releases)

    @classmethod
    def decode(cls, raw: bytes) -> Self:
        """Parse the bytes that `encode` made. If they are invalid, return the defaults, which claim the least."""
        try:
            return cls(**dict(zip(cls.model_fields, struct.unpack(_LAYOUT, raw), strict=True)))
        except (struct.error, ValidationError):
            return cls()


class Assurances:
    """Tracks the weakest privacy policy that any site has reported at any time in a run.

    `saved` is the state of a resumed run, or None. `save` is called with the state whenever the state changes.
    """

    def __init__(self, saved: dict[str, Any] | None, save: Callable[[dict[str, Any]], object]) -> None:
        self._state = saved or {"gaps": {}, "epsilon": 0.0, "delta": 0.0, "extra_releases": {}}
        self._save = save

    @property
    def gaps(self) -> dict[int, list[str]]:
        """For each reported weakness in a site's privacy (a `Gap`), the names of the first few sites that have it."""
        return {int(gap): sites for gap, sites in self._state["gaps"].items()}

    @property
    def largest_budget(self) -> tuple[float, float]:
        """The largest epsilon and the largest delta among the sites' total privacy budgets."""
        return self._state["epsilon"], self._state["delta"]

    def extra_releases(self, site: str) -> int:
        """Return how many more noised releases the site says it has paid for than the server has requested from it."""
        return self._state["extra_releases"].get(site, 0)

    def hear(self, site: str, terms: Terms, *, asked: int) -> None:
        """Record the policy that a site reports, and whether it has sent more noised updates than the `asked` ones."""
        before = self._state
        gaps = dict(before["gaps"])
        for gap in (str(1 << bit) for bit in range(terms.gaps.bit_length()) if terms.gaps >> bit & 1):
            gaps[gap] = sorted({site, *gaps.get(gap, [])})[: NAMED + 1]
        extra = before["extra_releases"]
        if terms.releases - asked > self.extra_releases(site):
            extra = extra | {site: terms.releases - asked}
        self._state = {
            "gaps": gaps,
            "epsilon": max(before["epsilon"], terms.epsilon),
            "delta": max(before["delta"], terms.delta),
            "extra_releases": extra,
        }
        if self._state != before:
            self._save(self._state)
