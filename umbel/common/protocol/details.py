"""The newer fields of a greeting, which are JSON and go only to a coordinator that asks for them."""

from typing import Self

from pydantic import ConfigDict, Field, ValidationError

from umbel.common.config.settings import Settings
from umbel.common.errors import WireError


class Details(Settings):
    """Some of those fields. A reader passes over the ones that it doesn't know."""

    model_config = ConfigDict(extra="ignore")

    @classmethod
    def decode(cls, raw: bytes) -> Self:
        try:
            return cls.model_validate_json(raw or b"{}")
        except ValidationError:
            raise WireError("its details can't be read") from None


class Introduction(Details):
    """What a site says of itself where the run needs it."""

    weight: int = Field(1, ge=0)  # of its updates, for an algorithm that weighs a site among all sites
    colludes: bool = False  # whether it is one of a simulation's faulty sites that act together
    version: str = Field("", pattern=r"^[\w.+!-]{0,60}$")  # of a real site's Umbel
    # Under secure aggregation:
    card: str = Field("", pattern=r"^([0-9a-f]{2}){0,400}$")  # its signed keys, in hex
    roster: str = Field("", pattern=r"^[0-9a-f-]{0,80}$")  # the fingerprint of the roster that it has pinned
    demands_sum: bool = False  # whether its policy forbids an update in the clear
