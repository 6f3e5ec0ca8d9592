"""Recording which sites a coordinator admits. A site is a file in sites/, which anyone may copy or delete by hand."""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping

from umbel.common.errors import UsageError
from umbel.common.storage.trail import Trail, open_trail
from umbel.deployment.certificates import read_public_key
from umbel.deployment.coordinator import CoordinatorFolder

_ACTIONS = ("add-site", "rekey-site", "revoke-site")


class KeyWatch:
    """Keeps a coordinator's audit trail in step with the public keys in its sites/ folder."""

    def __init__(self, coordinator: CoordinatorFolder) -> None:
        self._coordinator = coordinator
        self._recorded: dict[str, str] | None = None

    def notice(self) -> None:
        """Record each key that has come, gone or changed without a command. This is cheap if none has."""
        if _keys(self._coordinator, self._recorded or {}) != self._recorded:
            with open_trail(self._coordinator.state) as trail:
                self._recorded = _record_changes(trail, self._coordinator, noticed=True)


@contextlib.contextmanager
def changing_keys(coordinator: CoordinatorFolder) -> Iterator[None]:
    """Record the block's changes to the keys as this account's. The block doesn't run if the trail can't be opened."""
    with open_trail(coordinator.state) as trail:
        _record_changes(trail, coordinator, noticed=True)
        try:
            yield
        finally:
            _record_changes(trail, coordinator)


def _record_changes(trail: Trail, coordinator: CoordinatorFolder, **marks: bool) -> dict[str, str]:
    """Add a line for each site whose key is not the one that the trail last gave it, and return the keys."""
    last = {entry["object"]: entry for entry in trail.entries if entry["action"] in _ACTIONS}
    before = {site: entry["details"].get("key") for site, entry in last.items() if entry["action"] != "revoke-site"}
    now = _keys(coordinator, before)
    for site in sorted(before.keys() - now.keys()):
        trail.add("revoke-site", site, **marks, key=before[site])
    for site, key in now.items():
        if before.get(site) != key:
            trail.add("rekey-site" if site in before else "add-site", site, **marks, key=key)
    return now


def _keys(coordinator: CoordinatorFolder, before: Mapping[str, str]) -> dict[str, str]:
    """Return the SHA-256 of each admitted site's public key. A file that holds no key admits no site.

    A site whose file can't be read keeps its key from `before`, as it does at the SuperLink.
    """
    keys = {site: key for site, key in before.items() if coordinator.is_key_unread(site)}
    for path in sorted((coordinator.path / "sites").glob("[!.]*.pub")):
        with contextlib.suppress(UsageError):
            keys[path.stem] = hashlib.sha256(read_public_key(path)).hexdigest()
    return keys
