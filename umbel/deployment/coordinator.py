"""The coordinator: its folder, and the SuperLink that it runs."""

import contextlib
import json
import logging
import socket
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from pydantic import Field

from umbel.common.config.overrides import anchor_paths
from umbel.common.config.settings import Settings, parse, read_toml
from umbel.common.errors import RunError, UsageError
from umbel.common.storage.files import exclusive, write_atomic
from umbel.deployment import flower_programs
from umbel.deployment.certificates import read_public_key
from umbel.deployment.flower_control import Control, Unreachable
from umbel.deployment.processes import LOOPBACK, Children, Process, last_lines
from umbel.deployment.provisioning import split_address

logger = logging.getLogger(__name__)

COORDINATOR_FORMAT = 1
_START_SECONDS = 180
_SYNC_SECONDS = 1


class CoordinatorSettings(Settings):
    """The keys of coordinator.toml."""

    format: int = Field(COORDINATOR_FORMAT, ge=1, le=COORDINATOR_FORMAT)
    listen: str
    control_port: int = Field(ge=1, le=65535)
    state_path: Path


class CoordinatorFolder:
    """The coordinator's folder that `umbel provision` wrote, with its settings, keys and state."""

    def __init__(self, path: Path) -> None:
        self.path = path = path.resolve()
        if not (path / "coordinator.toml").is_file():
            raise UsageError(
                f"{path} has no coordinator.toml. Name the coordinator/ folder that `umbel provision` wrote."
            )
        self.settings = parse(CoordinatorSettings, anchor_paths(read_toml(path / "coordinator.toml"), path))
        self.state = self.settings.state_path
        self.ledger_path = self.state / "ledger.jsonl"
        self._mode_path = self.state / "mode.json"

    def control(self) -> Control:
        insecure = self._mode_path.exists() and json.loads(self._mode_path.read_bytes())["insecure"]
        return Control(self.settings.control_port, None if insecure else self.path / "ca.pem")

    def record_mode(self, *, insecure: bool) -> None:
        write_atomic(self._mode_path, json.dumps({"insecure": insecure}).encode())


class SuperLink:
    """A running `flower-superlink` whose registered keys follow the folder's `sites/*.pub`."""

    def __init__(
        self, folder: CoordinatorFolder, processes: list[Process], control: Control, log: Path, *, insecure: bool
    ) -> None:
        self._folder = folder
        self._processes = processes
        self._control = control
        self._log = log
        self._insecure = insecure
        self._complain = cache(logger.warning)  # once for each complaint

    def require_running(self) -> None:
        for process in self._processes:
            if process.poll() is not None:
                raise RunError(f"The SuperLink ended with status {process.returncode}.\n{last_lines(self._log)}")

    def await_start(self) -> None:
        end = time.monotonic() + _START_SECONDS
        while True:
            self.require_running()
            try:
                self._sync_keys()
                for run in self._control.runs():
                    if not run.finished:  # it died with the last SuperLink, and its messages must not reach a site
                        self._control.stop(run.id)
                return
            except Unreachable:
                if time.monotonic() > end:
                    raise
                time.sleep(0.2)

    def serve_forever(self) -> None:
        while True:
            time.sleep(_SYNC_SECONDS)
            self.require_running()
            try:
                self._sync_keys()
            except RunError as error:  # a busy SuperLink must not take a run down with it
                self._complain(str(error))

    def _sync_keys(self) -> None:
        if self._insecure:
            return
        wanted = {}
        for path in sorted((self._folder.path / "sites").glob("[!.]*.pub")):
            try:
                wanted[read_public_key(path)] = path.stem
            except UsageError as error:
                self._complain(str(error))
        nodes = {node.key: node for node in self._control.nodes()}
        for key, node in nodes.items():
            if node.status != "unregistered" and key not in wanted:
                self._control.unregister(node.id)
                logger.info("Revoked %s.", node.name)
        for key, name in wanted.items():
            if key not in nodes:
                self._control.register(name, key)
                logger.debug("Admitted %s.", name)
            elif nodes[key].status == "unregistered" or nodes[key].name != name:
                self._complain(f"The key of {name} was revoked, or has another name. Give the site a new one.")


@contextlib.contextmanager
def running_superlink(
    folder: CoordinatorFolder, *, insecure: bool = False, log: Path | None = None
) -> Iterator[SuperLink]:
    settings = folder.settings
    log = log or folder.state / "superlink.log"
    host, port = split_address(settings.listen, key="listen")
    command: list[object] = [*flower_programs.command("flower-superlink"), "--fleet-api-address", f"{host}:{port}"]
    command += ["--host", LOOPBACK, "--port", settings.control_port, "--disable-runtime-dependency-installation"]
    # Nodes that signed in without a key must not be known to a later, secure SuperLink.
    command += ["--database", folder.state / ("insecure.db" if insecure else "superlink.db")]
    # The SuperLink would detach its own executor, whose ServerApps then outlive it and keep their run folders locked.
    command += ["--isolation", "process"]
    executor: list[object] = ["flower-superexec", "--runtime-api-address", f"{LOOPBACK}:{settings.control_port}"]
    executor += ["--insecure"] if insecure else ["--root-certificates", folder.path / "ca.pem"]
    if insecure:
        command += ["--insecure"]
    else:
        command += ["--enable-supernode-auth"]
        for flag, name in (
            ("--ssl-ca-certfile", "ca.pem"),
            ("--ssl-certfile", "server.pem"),
            ("--ssl-keyfile", "server.key"),
        ):
            if not (folder.path / name).is_file():
                raise UsageError(
                    f"{folder.path} has no {name}. Run `umbel provision` again; plain text needs --insecure."
                )
            command += [flag, folder.path / name]
    with exclusive(folder.state, "Another `umbel serve`"), Children() as children:
        _await_free(host.strip("[]"), port, "listen")
        _await_free(LOOPBACK, settings.control_port, "control_port")
        folder.record_mode(insecure=insecure)
        environment = {"FLWR_HOME": folder.state / "flwr"}
        with contextlib.closing(folder.control()) as control:
            processes = [children.start(command, log=log, environment=environment)]
            link = SuperLink(folder, processes, control, log, insecure=insecure)
            link.await_start()
            processes.append(children.start(executor, log=log, environment=environment))
            yield link


def _await_free(host: str, port: int, key: str) -> None:
    """Wait up to 10 s for a port to be free, and raise `UsageError` if it isn't.

    gRPC would share a taken port in silence. The wait is for a SuperLink whose parent has just been killed.
    """
    end = time.monotonic() + 10
    while True:
        try:
            socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
            return
        except OSError as error:
            if time.monotonic() > end:
                raise UsageError(f"{key} in coordinator.toml: port {port} can't be opened ({error}).") from None
            time.sleep(0.5)
