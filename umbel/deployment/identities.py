"""The operators' part in secure aggregation: each site's identity key, and the roster that lists them all."""

from collections.abc import Sequence
from pathlib import Path

from umbel.client.identity import pinned_roster
from umbel.client.settings import SiteSettings
from umbel.common.config.settings import parse, suggest
from umbel.common.errors import UsageError
from umbel.common.storage.files import make_private_folder
from umbel.privacy.secure_sum.keys import identity_path, own_identity, public_bytes
from umbel.privacy.secure_sum.roster import IdentityRoster


def identity_line(settings: SiteSettings) -> str:
    """Return the site's `NAME=KEY` for the roster. The key is made here the first time, and its secret never leaves."""
    make_private_folder(settings.state_path)
    return f"{settings.name}={public_bytes(own_identity(settings.state_path, settings.name)).hex()}"


def describe_roster(settings: SiteSettings) -> str:
    """Return what an operator should compare with the others, or raise if the site couldn't use its roster."""
    roster = pinned_roster(settings.policy)
    assert roster is not None
    has_key = identity_path(settings.state_path, settings.name).exists()
    if not (has_key and roster.lists(settings.name, public_bytes(own_identity(settings.state_path, settings.name)))):
        raise UsageError(
            f"{settings.policy.roster_path} doesn't list {settings.name} with this site's key. Send the output of "
            "`umbel site --identity` to whoever keeps the roster, and take the new roster that comes back."
        )
    return f"{len(roster.sites)} sites ({', '.join(map(repr, sorted(roster.sites)))}), fingerprint {roster.fingerprint}"


def changed_roster(
    path: Path, identities: Sequence[str], *, revoke: Sequence[str], admitted: Sequence[str]
) -> IdentityRoster | None:
    """Return the roster at `path` with these `NAME=KEY` lines and without the revoked sites, if that changes it."""
    before = IdentityRoster.read(path).sites if path.exists() else {}
    sites = {name: key for name, key in before.items() if name not in revoke}
    for line in identities:
        name, found, key = (part.strip() for part in line.rpartition("="))
        if not found:
            raise UsageError(f"--identity {line!r}: give NAME=KEY, as `umbel site --identity` prints it at that site.")
        if name not in admitted:
            raise UsageError(f"--identity: no site {name!r} is admitted. {suggest(name, admitted) if admitted else ''}")
        sites[name] = key
    return parse(IdentityRoster, {"sites": sites}, section="--identity") if identities or sites != before else None
