"""The operators' part in secure aggregation: each site's identity key, and the roster that lists them all."""

from collections.abc import Sequence
from typing import NamedTuple

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from umbel.client.policy.identity import identity_of, pinned_roster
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
    has_key = settings.name in roster.provisioned or identity_path(settings.state_path, settings.name).exists()
    if not (has_key and roster.lists(settings.name, public_bytes(identity_of(settings.name, settings, roster)))):
        raise UsageError(
            f"{settings.policy.roster_path} doesn't list {settings.name} with this site's key. Send the output of "
            "`umbel site --identity` to whoever keeps the roster, and take the new roster that comes back."
        )
    told = f"{len(roster.sites)} sites ({', '.join(map(repr, sorted(roster.sites)))}), fingerprint {roster.fingerprint}"
    if not roster.provisioned:
        return told
    return (
        f"{told}. Whoever provisioned has seen the keys of {', '.join(map(repr, roster.provisioned))}, so it holds "
        "only against a coordinator that follows the protocol. `umbel site --identity` makes a key that nobody has seen"
    )


class RosterChange(NamedTuple):
    """A federation's next roster, with the secret keys that are made for it, by site."""

    roster: IdentityRoster
    keys: dict[str, Ed25519PrivateKey]


def changed_roster(
    before: IdentityRoster,
    identities: Sequence[str],
    *,
    revoke: Sequence[str],
    admitted: Sequence[str],
    new: Sequence[str],
) -> RosterChange:
    """Return the roster with these `NAME=KEY` lines, with keys for the `new` sites, and without the revoked ones.

    No key is made in a federation whose sites made their own, since one provisioned key would weaken it for all.
    """
    sites = {name: key for name, key in before.sites.items() if name not in revoke}
    provisioned = set(before.provisioned) - set(revoke)
    is_first = not before.sites and set(admitted) == set(new)
    keys = {name: Ed25519PrivateKey.generate() for name in new} if is_first or before.provisioned else {}
    for line in identities:
        name, found, key = (part.strip() for part in line.rpartition("="))
        if not found:
            raise UsageError(f"--identity {line!r}: give NAME=KEY, as `umbel site --identity` prints it at that site.")
        if name not in admitted:
            raise UsageError(f"--identity: no site {name!r} is admitted. {suggest(name, admitted) if admitted else ''}")
        if sites.get(name) != key:
            provisioned.discard(name)
        keys.pop(name, None)
        sites[name] = key
    sites |= {name: public_bytes(key).hex() for name, key in keys.items()}
    table = {"sites": sites, "provisioned": sorted(provisioned | keys.keys())}
    return RosterChange(parse(IdentityRoster, table, section="--identity"), keys)
