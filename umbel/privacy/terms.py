"""What a site tells the coordinator that it enforces. None of it comes from the site's data."""

from collections.abc import Mapping
from enum import IntFlag
from typing import Self

from pydantic import Field, ValidationError

from umbel.common.protocol.details import Details

MAX_COUNT = 1 << 24  # a reply's float32 holds every whole number up to here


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


class Terms(Details):
    """A greeting holds these, and a reply's metrics bring them up to date. The defaults stand for an older site."""

    gaps: int = Field(int(Gap.POLICY | Gap.TIMING), ge=0, lt=MAX_COUNT)
    epsilon: float = Field(0.0, ge=0)  # its total budget, or 0 if it has none
    delta: float = Field(0.0, ge=0, lt=1)
    releases: int = Field(0, ge=0, le=MAX_COUNT)  # how many it has paid for in this run

    @classmethod
    def in_metrics(cls, metrics: Mapping[str, float]) -> Self | None:
        """Return the terms that a reply's metrics bring, if they bring valid ones."""
        if "gaps" not in metrics:
            return None
        try:
            return cls.model_validate(metrics)
        except ValidationError:
            return None

    def weaker_than(self, other: Self) -> bool:
        return bool(self.gaps & ~other.gaps) or self.epsilon > other.epsilon or self.delta > other.delta
