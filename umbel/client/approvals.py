"""The plans that a site's operator has approved, and those that await it."""

import hashlib
import logging
from pathlib import Path

from umbel.common.errors import UmbelError, UsageError
from umbel.common.protocol.wire import AWAITS_APPROVAL
from umbel.common.storage.files import make_folder, write_atomic

logger = logging.getLogger(__name__)

_MOST_PENDING = 20  # so that a server can't fill the disk with requests


class Unapproved(UmbelError):
    """The site's operator has yet to decide on a plan."""


class Approvals:
    """An approval is for a plan's exact bytes, so a server can change nothing after it."""

    def __init__(self, state: Path) -> None:
        self._pending = state / "approvals" / "pending"
        self._granted = state / "approvals" / "granted"

    def require(self, plan: bytes) -> None:
        """Raise `Unapproved`, and keep the plan for the operator, unless it has been approved."""
        name = f"{hashlib.sha256(plan).hexdigest()[:32]}.json"
        if (self._granted / name).exists():
            return
        if not (self._pending / name).exists():
            for oldest in self._requests()[: 1 - _MOST_PENDING]:
                oldest.unlink()
            write_atomic(self._pending / name, plan)
            logger.warning("A run awaits approval. `umbel site --pending` shows what it would send and cost.")
        raise Unapproved(AWAITS_APPROVAL)

    def pending(self) -> dict[str, bytes]:
        """Return the plans that await approval, by their ids."""
        return {path.stem: path.read_bytes() for path in self._requests()}

    def grant(self, request: str) -> None:
        if request not in self.pending():
            raise UsageError(f"--approve {request!r}: no such run awaits approval. `umbel site --pending` lists them.")
        make_folder(self._granted)
        (self._pending / f"{request}.json").rename(self._granted / f"{request}.json")

    def _requests(self) -> list[Path]:
        return sorted(self._pending.glob("[!.]*.json"), key=lambda path: path.stat().st_mtime)
