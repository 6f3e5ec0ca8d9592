"""What a site tells the coordinator that it enforces. None of it comes from the site's data."""

import struct
from enum import IntFlag
from typing import Self

from pydantic import Field, ValidationError

from umbel.common.config.settings import Settings

_LAYOUT = "<HddI"


class Gap(IntFlag):
    """A way in which a site falls short of provider-level privacy against a server that cheats."""

    POLICY = 1  # its policy doesn't demand that privacy with a total budget
    TIMING = 2  # its reply times are not fixed and bounded
    POOLED = 4  # the server's seed deals it its data
    RANDOM_PROVIDERS = 8  # its providers are random groups of records
    VOID = 16  # something has left it that its ledger doesn't count
    LOADING = 32  # the server sets task keys on which it may depend whether its data loads
    STACKED = 64  # it is simulated, and trains providers in one stack
    PEERS = 128  # under distributed noise, it has no pinned roster or assumes more colluders than the run


class Terms(Settings):
    """A site that adds the noise sends these with its greeting and each update. The defaults promise the least."""

    gaps: int = Field(int(Gap.POLICY | Gap.TIMING), ge=0)
    epsilon: float = Field(0.0, ge=0)  # its total budget, or 0 if it has none
    delta: float = Field(0.0, ge=0, lt=1)
    releases: int = Field(0, ge=0)  # how many it has paid for in this run

    def encode(self) -> bytes:
        return struct.pack(_LAYOUT, self.gaps, self.epsilon, self.delta, self.releases)

    @classmethod
    def decode(cls, raw: bytes) -> Self:
        """Return the terms in `raw`. Terms that can't be read are taken to promise the least."""
        try:
            return cls(**dict(zip(cls.model_fields, struct.unpack(_LAYOUT, raw), strict=True)))
        except (struct.error, ValidationError):
            return cls()
