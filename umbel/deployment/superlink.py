"""Starting and supervising the coordinator's SuperLink, the Flower server that the sites connect to."""

import contextlib
import logging
import os
import pwd
import socket
import sqlite3
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from umbel.common.errors import RunError, UsageError
from umbel.common.storage.files import exclusive, make_private_file
from umbel.common.storage.notices import STATE_VARIABLE, Admissions
from umbel.deployment.certificates import read_public_key
from umbel.deployment.coordinator import CoordinatorFolder
from umbel.deployment.processes import Children, Process, last_lines, rotate
from umbel.deployment.provisioning import split_address
from umbel.transport.flower import programs as flower_programs
from umbel.transport.flower.control import Control, Node, Unreachable
from umbel.transport.flower.fleet import listening_options, require_transport
from umbel.transport.flower.loopback import LOOPBACK, USERS_VARIABLE, owners_are_known
from umbel.transport.flower.patience import ANSWER_SECONDS

logger = logging.getLogger(__name__)

_START_SECONDS = 180
_STEADY_SECONDS = 30  # a SuperLink that has run this long resets the count of consecutive restarts
_LONGEST_PAUSE = 300
_REVOKED = "unregistered"  # Flower's status for a node whose key is revoked
_UNKNOWN_SCHEMA = "Can't locate revision"  # as Alembic, which migrates Flower's database, words it
_TLS_FILES = {"--ssl-ca-certfile": "ca.pem", "--ssl-certfile": "server.pem", "--ssl-keyfile": "server.key"}


def backoff(restarts: int) -> int:
    """Return the seconds to wait before a restart. The wait doubles with each of the `restarts` in a row before it."""
    return min(2 << restarts, _LONGEST_PAUSE)


class SuperLink:
    """Supervises the `flower-superlink` process, and the executor process that starts its ServerApps.

    The sites that may sign in are kept in step with the public keys in the coordinator's `sites/*.pub`.
    """

    def __init__(
        self, folder: CoordinatorFolder, children: Children, control: Control, log: Path, *, insecure: bool
    ) -> None:
        self.folder = folder
        self.control = control
        self.starts = 0
        self._children = children
        self._log = log
        self._insecure = insecure
        # Nodes that signed in without a key must not be known to a later, secure SuperLink.
        self._database = folder.state / ("insecure.db" if insecure else "superlink.db")
        fleet = "{}:{}".format(*split_address(folder.settings.listen, key="listen"))
        self._listening, environment = listening_options(fleet)
        self._environment = {"FLWR_HOME": str(folder.state / "flwr"), **environment, **_admitted_accounts(folder)}
        self._environment[STATE_VARIABLE] = str(folder.state)
        self._processes: list[Process] = []
        self._warn_once = cache(logger.warning)  # logs each distinct warning only once
        self._online: set[str] = set()
        self._restarts = 0  # in a row
        self._started_at = self._answered_at = time.monotonic()

    def start(self) -> None:
        settings = self.folder.settings
        command, executor = self._commands()
        host, port = split_address(settings.listen, key="listen")
        _await_free(host.strip("[]"), port, "listen")
        _await_free(LOOPBACK, settings.control_port, "control_port")
        if self._database.exists():  # SQLite never gives space back by itself
            with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(self._database)) as database:
                database.execute("VACUUM")
        make_private_file(self._database)  # SQLite gives its -wal and -shm files the database's mode
        self.starts += 1
        self._processes = [self._children.start(command, log=self._log, environment=self._environment)]
        self._await_start()
        self._processes.append(self._children.start(executor, log=self._log, environment=self._environment))
        self._started_at = self._answered_at = time.monotonic()

    def require_running(self) -> None:
        for process in self._processes:
            if process.poll() is not None:
                if _UNKNOWN_SCHEMA in last_lines(self._log, 1):
                    raise RunError(
                        f"A newer Flower has written {self._database}, and this one can't read it. Install that Flower "
                        f"again, or move {self._database.name}* elsewhere. The sites, the queue and the ledger are "
                        "kept without it, but `umbel status` then forgets the past runs and the revoked sites.",
                        code="database-too-new",
                    )
                raise RunError(
                    f"The SuperLink ended with status {process.returncode}.\n{last_lines(self._log)}",
                    code="superlink-ended",
                )

    def keep_running(self) -> None:
        """Restart the SuperLink if it has ended or hangs. Raise `RunError` after too many restarts in a row."""
        try:
            self.require_running()
        except RunError as error:
            self.restart(str(error))
        if time.monotonic() > self._answered_at + 2 * ANSWER_SECONDS:
            self.restart("The SuperLink has stopped answering.")

    def restart(self, reason: str) -> None:
        limit = self.folder.settings.restarts
        if time.monotonic() > self._started_at + _STEADY_SECONDS:
            self._restarts = 0
        while self._restarts < limit:
            pause = backoff(self._restarts)
            self._restarts += 1
            logger.warning("%s\nIt starts again in %d s: restart %d of %d.", reason, pause, self._restarts, limit)
            self._children.stop(*self._processes)
            time.sleep(pause)
            try:
                self.start()
                logger.info("The SuperLink is serving again.")
                return
            except (RunError, UsageError, OSError) as error:
                reason = str(error)
        raise RunError(reason, code="superlink-ended")

    def tend(self) -> None:
        """Do the regular upkeep: admit and revoke sites by their key files, log who came and left, rotate the log."""
        rotate(self._log)
        nodes = self.control.nodes()
        self._answered_at = time.monotonic()
        online = {node.name or f"node {node.id}" for node in nodes if node.status == "online"}
        for name in sorted(online ^ self._online):
            logger.info("%s has %s.", name, "connected" if name in online else "left")
        self._online = online
        self._sync_keys(nodes)

    def _commands(self) -> tuple[list[object], list[object]]:
        """Return the commands of the SuperLink and of its executor."""
        folder = self.folder
        port = folder.settings.control_port
        command: list[object] = [*flower_programs.command("flower-superlink"), *self._listening]
        command += ["--host", LOOPBACK, "--port", port, "--disable-runtime-dependency-installation"]
        # The SuperLink would detach its own executor, whose ServerApps then outlive it and keep their folders locked.
        command += ["--database", self._database, "--isolation", "process"]
        executor: list[object] = ["flower-superexec", "--runtime-api-address", f"{LOOPBACK}:{port}"]
        if self._insecure:
            return [*command, "--insecure"], [*executor, "--insecure"]
        for flag, name in _TLS_FILES.items():
            command += [flag, folder.path / name]
        return [*command, "--enable-supernode-auth"], [*executor, "--root-certificates", folder.path / "ca.pem"]

    def _await_start(self) -> None:
        end = time.monotonic() + _START_SECONDS
        while True:
            self.require_running()
            try:
                self._sync_keys(self.control.nodes())
                self.control.stop_runs()  # they died with the last SuperLink, and their messages must not reach a site
                return
            except Unreachable:
                if time.monotonic() > end:
                    raise
                time.sleep(0.2)

    def _sync_keys(self, listed: list[Node]) -> None:
        """Register each key in `sites/*.pub` that the SuperLink lacks, and unregister each node whose file is gone."""
        if self._insecure:
            self.folder.notices.post_admissions(Admissions())
            return
        wanted = {}
        unread = set()
        for path in sorted((self.folder.path / "sites").glob("[!.]*.pub")):
            try:
                wanted[read_public_key(path)] = path.stem
            except UsageError as error:
                self._warn_once(str(error))
                if self.folder.is_key_unread(path.stem):
                    unread.add(path.stem)
        nodes = {node.key: node for node in listed}
        if nodes and not os.access(self.folder.path / "sites", os.R_OK):
            self._warn_once(f"{self.folder.path / 'sites'} can't be read, so no site is admitted or revoked.")
            return
        wanted |= {key: node.name for key, node in nodes.items() if node.name in unread and node.status != _REVOKED}
        revoked = {key: node for key, node in nodes.items() if node.status == _REVOKED or key not in wanted}
        admitted = frozenset(name for key, name in wanted.items() if key not in revoked)
        # This comes first, so that a ServerApp knows the reason by the time that a site's reply fails to come.
        self.folder.notices.post_admissions(Admissions(admitted, {node.id: node.name for node in revoked.values()}))
        for node in revoked.values():
            if node.status != _REVOKED:
                self.control.unregister(node.id)
                logger.info("Revoked %s.", node.name)
        for key, name in wanted.items():
            if key not in nodes:
                self.control.register(name, key)
                logger.debug("Admitted %s.", name)
            elif nodes[key].status == _REVOKED or nodes[key].name != name:
                self._warn_once(f"The key of {name} was revoked, or has another name. Give the site a new one.")


@contextlib.contextmanager
def running_superlink(
    folder: CoordinatorFolder, *, insecure: bool = False, log: Path | None = None
) -> Iterator[SuperLink]:
    """Lock the coordinator's state folder, and run its SuperLink for the duration of the block."""
    require_transport(folder.settings.transport, key="transport in coordinator.toml")
    for name in _TLS_FILES.values():
        if not insecure and not (folder.path / name).is_file():
            raise UsageError(
                f"{folder.path} has no {name}. Run `umbel provision` again; plain text needs --insecure.",
                code="tls-file-missing",
            )
    with exclusive(folder.state, "Another `umbel serve`"), Children() as children:
        folder.close_state()
        folder.record_mode(insecure=insecure)
        with contextlib.closing(folder.control()) as control:
            link = SuperLink(folder, children, control, log or folder.state / "superlink.log", insecure=insecure)
            link.start()
            yield link


def _admitted_accounts(folder: CoordinatorFolder) -> dict[str, str]:
    """Return the environment that tells the SuperLink which accounts of this machine may use its Control API."""
    if not owners_are_known():
        logger.warning("This system doesn't tell who owns a connection, so all its accounts can use the Control API.")
        return {}
    try:
        named = [pwd.getpwnam(name).pw_uid for name in folder.settings.control_users]
    except KeyError as error:
        raise UsageError(f"control_users in coordinator.toml: {error.args[0]}.", code="unknown-account") from None
    return {USERS_VARIABLE: " ".join(map(str, [0, os.geteuid(), *named]))}


def _await_free(host: str, port: int, key: str) -> None:
    """Wait up to 10 s for a port to be free, and raise `UsageError`, naming the setting `key`, if it isn't.

    gRPC would silently share a port that is taken. The wait lets a SuperLink whose parent was just killed finish.
    """
    end = time.monotonic() + 10
    while True:
        try:
            socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
            return
        except PermissionError:
            raise UsageError(
                f"{key} in coordinator.toml: this account may not open port {port}. A port under 1024 needs the "
                "capability CAP_NET_BIND_SERVICE, which deploy/systemd/umbel-coordinator.service grants. Or listen on "
                "a higher port, and have the firewall forward this one to it.",
                code="port-needs-capability",
            ) from None
        except OSError as error:
            if time.monotonic() > end:
                raise UsageError(
                    f"{key} in coordinator.toml: port {port} can't be opened ({error}).", code="port-unavailable"
                ) from None
            time.sleep(0.5)
