"""Setting up secure aggregation: making each site's identity key, and keeping the roster that lists the keys."""

from collections.abc import Sequence
from typing import NamedTuple

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from umbel.client.masking import identity_of
from umbel.client.settings import SiteSettings
from umbel.common.config.settings import parse, suggest
from umbel.common.errors import UsageError
from umbel.common.storage.files import make_private_folder
from umbel.deployment.certificates import require_private_key_file
from umbel.privacy.admission import pinned_roster
from umbel.privacy.secure_sum.keys import identity_path, own_identity, public_bytes
from umbel.privacy.secure_sum.roster import IdentityRoster


def identity_line(settings: SiteSettings) -> str:
    """Return `NAME=KEY` with the site's public identity key, for the roster. The key pair is created on first use."""
    make_private_folder(settings.state_path)
    return f"{settings.name}={public_bytes(own_identity(settings.state_path, settings.name)).hex()}"


def describe_roster(settings: SiteSettings) -> str:
    """Return the pinned roster's sites and fingerprint, for the operator to compare with the other sites' operators.

    Raise `UsageError` if the roster doesn't list this site with its key, or if other accounts can read that key.
    """
    roster = pinned_roster(settings.policy)
    assert roster is not None
    has_key = settings.name in roster.provisioned or identity_path(settings.state_path, settings.name).exists()
    if not (has_key and roster.lists(settings.name, public_bytes(identity_of(settings.name, settings, roster)))):
        raise UsageError(
            f"{settings.policy.roster_path} doesn't list {settings.name} with this site's key. Send the output of "
            "`umbel site --identity` to whoever keeps the roster, and take the new roster that comes back.",
            code="not-in-roster",
        )
    if settings.name in roster.provisioned and settings.provisioned_identity_path:
        require_private_key_file(settings.provisioned_identity_path, setting="provisioned_identity_path")
    summary = (
        f"{len(roster.sites)} sites ({', '.join(map(repr, sorted(roster.sites)))}), fingerprint {roster.fingerprint}"
    )
    if not roster.provisioned:
        return summary
    return (
        f"{summary}. Whoever provisioned has seen the keys of {', '.join(map(repr, roster.provisioned))}, so it holds "
        "only against a coordinator that follows the protocol. `umbel site --identity` makes a key that nobody has seen"
    )


class RosterChange(NamedTuple):
    """A federation's new roster, and the private identity keys that were generated for it, by site."""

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
    """Return the roster after a call of `umbel provision`, with any private keys that were generated for new sites.

    No key is generated if the existing sites all made their own, since one provisioned key weakens the whole roster.

    Args:
        before: The current roster.
        identities: `NAME=KEY` lines, with the public keys that sites made themselves.
        revoke: The sites to remove.
        admitted: All the sites that the federation has after the change.
        new: Those of the admitted sites that are being added.
    """
    sites = {name: key for name, key in before.sites.items() if name not in revoke}
    provisioned = set(before.provisioned) - set(revoke)
    is_first = not before.sites and set(admitted) == set(new)
    keys = {name: Ed25519PrivateKey.generate() for name in new} if is_first or before.provisioned else {}
    for line in identities:
        name, found, key = (part.strip() for part in line.rpartition("="))
        if not found:
            raise UsageError(
                f"--identity {line!r}: give NAME=KEY, as `umbel site --identity` prints it at that site.",
                code="bad-identity-line",
            )
        if name not in admitted:
            raise UsageError(
                f"--identity: no site {name!r} is admitted. {suggest(name, admitted) if admitted else ''}",
                code="site-not-admitted",
            )
        if sites.get(name) != key:
            provisioned.discard(name)
        keys.pop(name, None)
        sites[name] = key
    sites |= {name: public_bytes(key).hex() for name, key in keys.items()}
    table = {"sites": sites, "provisioned": sorted(provisioned | keys.keys())}
    return RosterChange(parse(IdentityRoster, table, section="--identity"), keys)
