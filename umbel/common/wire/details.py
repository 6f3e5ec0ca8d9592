"""The payloads of replies that are JSON: a site's greeting, and what it demands of any run."""

from typing import Annotated, Self

from pydantic import Field, ValidationError, field_validator

from umbel.common.config.settings import Settings
from umbel.common.errors import WireError
from umbel.common.failures import Failure
from umbel.common.wire.binary import Bytes

_Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]


class Details(Settings):
    """A payload in JSON, which leaves out the fields that are at their defaults."""

    def encode(self) -> bytes:
        return self.model_dump_json(exclude_defaults=True).encode()

    @classmethod
    def decode(cls, raw: Bytes) -> Self:
        try:
            return cls.model_validate_json(bytes(raw) or b"{}")
        except ValidationError:
            raise WireError("its details can't be read") from None


class Demands(Details):
    """A site's answer, before a run's settings are fixed, to whether its policy requires secure aggregation."""

    secure_sum: bool = False


class Introduction(Details):
    """What a site tells the server on joining a run: its Umbel version, public keys and privacy choices."""

    hides_count: bool = False  # whether its policy keeps its number of examples from the server
    faulty: bool = False  # whether it is one of the sites that play an attack in a simulation
    version: str = Field("", pattern=r"^[\w.+!-]{0,60}$")  # of a real site's Umbel
    keeps_own_model: bool = False  # whether a model that it trains alone may go to no other site
    declines: str = Field("", pattern=r"^[A-Z_]{0,40}$")  # the `Failure` for which it takes no part in an exact fit
    lora_rank: int | None = Field(None, ge=1)  # its own, in a run with `lora.ranks`
    # Under secure aggregation:
    signed_keys: str = Field("", pattern=r"^([0-9a-f]{2}){0,400}$")  # its signed name and public keys, in hex
    roster: str = Field("", pattern=r"^[0-9a-f-]{0,80}$")  # the fingerprint of the roster that it has pinned
    roster_provisioned: bool = False  # whether `umbel provision` made, and so has seen, a private key of that roster
    demands_sum: bool = False  # whether its policy forbids an update in the clear

    @property
    def why_declined(self) -> str:
        """The site's reason, in words, to take no part in an exact fit, or "" if it takes part."""
        return Failure.__members__.get(self.declines, Failure.OTHER).value if self.declines else ""


class Greeting(Details):
    """A site's answer on joining a run. Its digests let the server check that the site has built the same model."""

    name: str
    fingerprint: _Digest  # of its model's layout
    initial: _Digest  # of the weights that it built from the seed
    code: _Digest  # of the module that its task is written in
    has_data: bool = True
    introduction: Introduction = Introduction()

    @field_validator("name")
    @classmethod
    def _is_showable(cls, name: str) -> str:
        if not (0 < len(name.encode()) < 256 and name.isprintable()):
            raise ValueError("it is empty, too long or unprintable")
        return name
