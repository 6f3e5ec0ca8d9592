"""Two small files in a coordinator's state folder, through which `umbel serve` and its ServerApp inform each other.

Flower tells a ServerApp only which nodes are online, and tells nobody why a ServerApp waits.
"""

import contextlib
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from umbel.common.errors import UsageError
from umbel.common.storage.files import PRIVATE, write_atomic
from umbel.common.storage.run_status import Record, read_json

STATE_VARIABLE = "UMBEL_COORDINATOR_STATE"  # tells a ServerApp where the files are


class Admissions(NamedTuple):
    """Which sites may sign in at a coordinator. Both parts are empty where that isn't known, as in a simulation.

    Attributes:
        admitted: The names of the sites that have a valid key.
        revoked: The name of each node whose key is revoked, by the node's id. The site may have a new key since.
    """

    admitted: frozenset[str] = frozenset()
    revoked: Mapping[int, str] = {}


class Notices:
    """The notices in the coordinator's state folder `state`. A missing or damaged file reads as an empty one."""

    def __init__(self, state: Path) -> None:
        self._admissions = state / "admissions.json"
        self._approvals = state / "awaited.json"

    def admissions(self) -> Admissions:
        stored = _read(self._admissions)
        revoked = {int(node): name for node, name in stored.get("revoked", {}).items()}
        return Admissions(frozenset(stored.get("admitted", ())), revoked)

    def post_admissions(self, admissions: Admissions) -> None:
        if admissions != self.admissions():
            _write(self._admissions, {"admitted": sorted(admissions.admitted), "revoked": admissions.revoked})

    def awaited(self, folder: Path) -> list[str]:
        """Return the sites whose operators have yet to approve the job that is at work on the run folder `folder`."""
        return _read(self._approvals).get(str(folder), [])

    def post_awaited(self, folder: Path, sites: Collection[str]) -> None:
        if sorted(sites) != self.awaited(folder):
            _write(self._approvals, {str(folder): sorted(sites)})  # a coordinator works on one job at a time


def _read(path: Path) -> Record:
    with contextlib.suppress(OSError, UsageError):
        return read_json(path)
    return {}


def _write(path: Path, content: Record) -> None:
    with contextlib.suppress(OSError):  # a notice only explains, so a full disk must stop no run and no revocation
        write_atomic(path, json.dumps(content).encode(), mode=PRIVATE)
