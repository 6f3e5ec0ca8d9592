"""The record of each site's last update that the server used."""

from collections.abc import Iterable, Mapping

from umbel.common.wire.frames import NO_TOKEN

Changes = Mapping[str, tuple[int, str]]  # by site: the round, and the token in hex


class Accepted:
    """Records, for each site, the last update that the server used: its round, and the id (token) of its request.

    The server repeats the token in its next request, so that the site knows which saved state to build on. Only each
    round's changes are stored, so that a checkpoint doesn't grow with the number of sites.
    """

    def __init__(self, history: Iterable[Changes] = ()) -> None:
        self._last = {site: last for changes in history for site, last in changes.items()}
        self._changes: dict[str, tuple[int, str]] = {}

    def round(self, site: str) -> int:
        """Return the round of the site's last update that the server used, or 0 if there is none."""
        return self._last[site][0] if site in self._last else 0

    def token(self, site: str) -> bytes:
        return bytes.fromhex(self._last[site][1]) if site in self._last else NO_TOKEN

    def set(self, site: str, number: int, token: bytes) -> None:
        self._last[site] = self._changes[site] = number, token.hex()

    def take_changes(self) -> Changes:
        changes = self._changes
        self._changes = {}
        return changes
