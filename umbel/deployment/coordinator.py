"""The coordinator's folder, which holds its settings, its keys and its state."""

import json
import os
from pathlib import Path

from pydantic import Field

from umbel.common.config.overrides import anchor_paths
from umbel.common.config.settings import Settings, parse, read_toml
from umbel.common.errors import UsageError
from umbel.common.storage.files import make_private_file, make_private_folder, write_atomic
from umbel.common.storage.notices import Notices
from umbel.common.storage.run_status import read_json
from umbel.common.version import VERSION
from umbel.deployment.run_queue import RunQueue
from umbel.transport.flower.control import Control
from umbel.transport.flower.fleet import FleetTransport
from umbel.transport.flower.patience import ANSWER_SECONDS

COORDINATOR_FORMAT = 1


class CoordinatorSettings(Settings):
    """The keys of coordinator.toml."""

    format: int = Field(COORDINATOR_FORMAT, ge=1, le=COORDINATOR_FORMAT)
    listen: str
    transport: FleetTransport = "grpc"
    control_port: int = Field(ge=1, le=65535)
    state_path: Path
    restarts: int = Field(6, ge=0, le=1000)
    control_users: tuple[str, ...] = ()


class CoordinatorFolder:
    """The coordinator's folder that `umbel provision` wrote, with its settings, keys and state."""

    def __init__(self, path: Path) -> None:
        self.path = path = path.resolve()
        if not (path / "coordinator.toml").is_file():
            raise UsageError(
                f"{path} has no coordinator.toml. Name the coordinator/ folder that `umbel provision` wrote.",
                code="not-a-coordinator",
            )
        self.settings = parse(CoordinatorSettings, anchor_paths(read_toml(path / "coordinator.toml"), path))
        self.state = self.settings.state_path
        self.ledger_path = self.state / "ledger.jsonl"
        self.queue = RunQueue(self.state / "queue")
        self.notices = Notices(self.state)
        self._mode_path = self.state / "mode.json"

    def close_state(self) -> None:
        """Make the state folder private to this account, since its database holds the sites' replies unencrypted.

        The folder's contents are made private too, because the mode of a mounted volume may be its owner's alone to
        change.
        """
        for folder in (self.state, self.queue.path, self.state / "flwr"):
            make_private_folder(folder)
        for pattern in ("*.db", "*.db-wal", "*.db-shm", "*.db-journal"):
            for path in self.state.glob(pattern):
                make_private_file(path)

    def is_key_unread(self, site: str) -> bool:
        """Return whether a site's key file is empty or closed to this account, as while it is being copied.

        That must not revoke the key for good, so the site stays as it was.
        """
        path = self.path / "sites" / f"{site}.pub"
        if not os.access(path.parent, os.R_OK | os.X_OK):
            return True
        return os.path.lexists(path) and not (os.access(path, os.R_OK) and path.stat().st_size)

    def control(self, timeout: float = ANSWER_SECONDS) -> Control:
        """Return a client for this coordinator's Control API, with TLS unless the SuperLink was started without."""
        if os.access(self.state, os.F_OK) and not os.access(self.state, os.X_OK):
            raise UsageError(
                f"{self.state} holds the sites' replies, so only the account that runs `umbel serve` can open it. "
                "Run this command as that account.",
                code="wrong-account",
            )
        insecure = self._mode_path.exists() and json.loads(self._mode_path.read_bytes())["insecure"]
        return Control(self.settings.control_port, None if insecure else self.path / "ca.pem", timeout)

    def record_mode(self, *, insecure: bool) -> None:
        """Save whether the SuperLink runs without TLS, so that other commands know how to connect to it."""
        write_atomic(self._mode_path, json.dumps({"insecure": insecure, "version": VERSION}).encode())

    def serving_version(self) -> str:
        """Return the version of Umbel with which `umbel serve` was last started. Version 0.1.0 didn't record itself."""
        return read_json(self._mode_path).get("version", "0.1.0")
