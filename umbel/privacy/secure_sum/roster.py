"""The roster: a file of the sites' names and public keys, by which a site checks its peers in secure aggregation."""

import json
from pathlib import Path
from typing import Annotated, Self

import tomli_w
from cryptography.hazmat.primitives import hashes
from pydantic import Field, StringConstraints, model_validator

from umbel.common.config.settings import Settings, parse, read_toml
from umbel.common.errors import UsageError
from umbel.common.storage.files import write_atomic

ROSTER_FORMAT = 2
_HexKey = Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True, pattern=r"^\s*[0-9a-fA-F]{64}\s*$")]


class IdentityRoster(Settings):
    """The contents of `roster.toml`: each site's name and public identity key.

    A site that pins a roster joins a secure sum only with the peers listed there, so the server can't invent peers.
    """

    format: int = Field(ROSTER_FORMAT, ge=1, le=ROSTER_FORMAT)
    sites: dict[str, _HexKey]
    provisioned: tuple[str, ...] = ()  # the sites whose private key was made by `umbel provision`, not by the site

    @model_validator(mode="after")
    def _check(self) -> Self:
        owners: dict[str, str] = {}
        for name, key in self.sites.items():
            if owners.setdefault(key, name) != name:
                raise ValueError(f"{owners[key]!r} and {name!r} have the same key, so one party could play both")
        return self

    @classmethod
    def read(cls, path: Path) -> Self:
        table = read_toml(path)
        try:
            return parse(cls, table)
        except UsageError as error:
            raise UsageError(f"{path} is not a roster that this Umbel can read. {error}", code="bad-roster") from None

    def write(self, path: Path) -> None:
        table = {
            "format": ROSTER_FORMAT,
            "provisioned": sorted(self.provisioned),
            "sites": dict(sorted(self.sites.items())),
        }
        write_atomic(path, tomli_w.dumps(table).encode())

    def lists(self, name: str, identity: bytes) -> bool:
        """Return whether the roster has the site `name` with the public key `identity`."""
        return self.sites.get(name) == identity.hex()

    @property
    def fingerprint(self) -> str:
        """A SHA-256 of the roster's contents, for operators to compare. The file's order and layout don't affect it."""
        hasher = hashes.Hash(hashes.SHA256())
        hasher.update(json.dumps(["umbel roster", sorted(self.sites.items()), *sorted(self.provisioned)]).encode())
        return hasher.finalize().hex("-", 4)
