"""What a site's operator decides, as lines in the site's audit trail: its settings, its approvals, and leaving.

Each of those is a file, which an operator can also change without a command. So the site compares the files with what
the trail last said of them, and records each difference as `noticed`.
"""

import contextlib
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from umbel.client.policy.approvals import Approvals
from umbel.client.settings import SiteSettings
from umbel.common.config.overrides import dotted
from umbel.common.config.settings import read_toml
from umbel.common.errors import Revoked, UsageError
from umbel.common.storage.files import write_atomic
from umbel.common.storage.trail import Entry, Trail, open_trail

_LEFT_NAME = "left"


class _Decisions(NamedTuple):
    """The SHA-256 of site.toml, the ids of the approved studies, and whether the site has left its federation."""

    digest: str
    approved: frozenset[str]
    has_left: bool


class DecisionWatch:
    """Keeps the audit trail of the site whose site.toml is at `path` in step with its operator's files."""

    def __init__(self, path: Path, settings: SiteSettings) -> None:
        self._path = path
        self._site = settings.name
        self._state = settings.state_path
        self._recorded: _Decisions | None = None

    def notice(self) -> None:
        """Record whatever has changed without a command, or raise `TrailError`. This is cheap if nothing has."""
        if self._now() == self._recorded:
            return
        with open_trail(self._state) as trail:
            now = self._now()  # a command that held the lock has finished by now
            self._notice_settings(trail, now.digest)
            approved = _approved(trail.entries)
            for request in sorted(approved - now.approved):
                trail.add("unapprove", request, noticed=True)
            for request in sorted(now.approved - approved):
                trail.add("approve", request, noticed=True)
            moves = [entry["action"] for entry in trail.entries if entry["action"] in ("leave", "return")]
            if now.has_left != (moves[-1:] == ["leave"]):
                trail.add("leave" if now.has_left else "return", self._site, noticed=True)
        self._recorded = now

    def _now(self) -> _Decisions:
        digest = ""
        with contextlib.suppress(OSError):  # the site tells of a missing file when it next reads its settings
            digest = hashlib.sha256(self._path.read_bytes()).hexdigest()
        return _Decisions(digest, Approvals(self._state).granted_ids(), has_left(self._state))

    def _notice_settings(self, trail: Trail, digest: str) -> None:
        earlier = [
            entry["details"]
            for entry in trail.entries
            if (entry["action"], entry["object"]) == ("settings", self._site)
        ]
        if earlier and earlier[-1].get("sha256") == digest:
            return
        try:
            now = json.loads(json.dumps(dotted(read_toml(self._path)), default=str))
        except UsageError:
            trail.add("settings", self._site, noticed=True, sha256=digest, unreadable=True)
            return
        before: dict[str, Any] = {}
        for details in earlier:
            before |= details.get("changed", {})
        changed = {key: now.get(key) for key in before | now if now.get(key) != before.get(key)}
        trail.add("settings", self._site, noticed=True, sha256=digest, changed=changed)


def _approved(entries: Sequence[Entry]) -> set[str]:
    """Return the ids of the studies that are approved according to the trail."""
    last = {entry["object"]: entry["action"] for entry in entries if entry["action"] in ("approve", "unapprove")}
    return {request for request, action in last.items() if action == "approve"}


def has_left(state: Path) -> bool:
    return (state / _LEFT_NAME).exists()


def require_not_left(settings: SiteSettings) -> None:
    """Raise `Revoked` if the site's operator has taken it out of its federation."""
    if has_left(settings.state_path):
        raise Revoked(
            f"{settings.name} has left its federation, and answers nothing. To take part again, delete "
            f"{settings.state_path / _LEFT_NAME}.",
            code="site-has-left",
        )


def leave(settings: SiteSettings) -> None:
    """Take the site out of its federation, and take back its approvals, so that a return doesn't renew any of them."""
    state = settings.state_path
    with open_trail(state) as trail:
        if not has_left(state):
            trail.add("leave", settings.name)
            write_atomic(state / _LEFT_NAME, b"This site has left its federation. Delete this file to return.\n")
    approvals = Approvals(state)
    for request in sorted(approvals.granted_ids()):
        approvals.take_back(request)
