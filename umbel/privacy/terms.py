"""A site's report to the coordinator of the privacy policy that it enforces. Nothing in it depends on the data."""

import struct
from enum import IntFlag
from typing import Self

from pydantic import Field, ValidationError

from umbel.common.config.settings import Settings

_LAYOUT = "<HddI"


class Gap(IntFlag):
    """A caveat: one way in which a site's provider-level privacy might not hold against a server that cheats."""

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

    def encode(self) -> bytes:
        return struct.pack(_LAYOUT, self.gaps, self.epsilon, self.delta, self.releases)

    @classmethod
    def decode(cls, raw: bytes) -> Self:
        """Parse the bytes that `encode` made. If they are invalid, return the defaults, which claim the least."""
        try:
            return cls(**dict(zip(cls.model_fields, struct.unpack(_LAYOUT, raw), strict=True)))
        except (struct.error, ValidationError):
            return cls()
