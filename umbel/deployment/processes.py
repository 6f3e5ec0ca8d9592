"""Child processes that never outlive their parent, even when it is killed."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from umbel.common.config.offline import OFFLINE
from umbel.common.errors import UsageError
from umbel.common.storage.files import make_private_file
from umbel.deployment import watchdog
from umbel.transport.flower.loopback import LOOPBACK

MAX_LOG_BYTES = 10_000_000
Process = subprocess.Popen[bytes]


class Children:
    """A context manager that starts child processes, and stops them when the block ends or this process dies.

    Each child leads its own process group, so its descendants are stopped with it. `grace` is the number of seconds
    between SIGTERM and SIGKILL.
    """

    def __init__(self, *, grace: float = watchdog.GRACE_SECONDS) -> None:
        self._grace = grace
        self._running: list[Process] = []
        command = [sys.executable, "-I", "-S", watchdog.__file__]
        self._watchdog = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop(*self._running)
        self._watchdog.communicate()

    def start(
        self, command: Sequence[object], *, log: Path, environment: Mapping[str, object] | None = None
    ) -> Process:
        """Start a program of this Python environment, with its output appended to the file `log`.

        Only this account can read the log, since a site's errors can quote its data.
        """
        search = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
        if (program := shutil.which(str(command[0]), path=search)) is None:
            raise UsageError(f"{command[0]} is not installed beside Umbel. Reinstall Umbel.", code="program-missing")
        own = {name: str(value) for name, value in (environment or {}).items()}
        make_private_file(log)
        if _older(log).exists():
            make_private_file(_older(log))
        with log.open("ab") as output:
            process = subprocess.Popen(
                [program, *map(str, command[1:])],
                env={**os.environ, **OFFLINE, "PATH": search, "PYTHONUNBUFFERED": "1", **own},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._set_running([*self._running, process])
        return process

    def stop(self, *processes: Process) -> None:
        for process in processes:
            watchdog.signal_group(process.pid, signal.SIGTERM)
        end = time.monotonic() + self._grace
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0.0, end - time.monotonic()))
            watchdog.await_group(process.pid, 2)  # its own children get a moment too
            watchdog.signal_group(process.pid, signal.SIGKILL)
            process.wait()
            watchdog.await_group(process.pid, 1)
        self._set_running([process for process in self._running if process not in processes])

    def _set_running(self, running: list[Process]) -> None:
        """Record which children are running, and tell the watchdog, which stops them if this process dies."""
        self._running = running
        if self._watchdog.stdin:
            with contextlib.suppress(BrokenPipeError):  # a service manager signals every process at once
                self._watchdog.stdin.write(" ".join(str(process.pid) for process in running).encode() + b"\n")


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(count)]


def rotate(log: Path) -> None:
    """Move a large log's contents to LOG.1. The log is truncated in place, so programs can go on appending to it."""
    with contextlib.suppress(OSError):
        if log.stat().st_size > MAX_LOG_BYTES:
            try:
                make_private_file(_older(log))
                shutil.copyfile(log, _older(log))
            finally:
                os.truncate(log, 0)


def _older(log: Path) -> Path:
    return log.with_name(f"{log.name}.1")


def last_lines(log: Path, count: int = 6) -> str:
    """Return the last `count` lines of a log, without colour codes, for quoting in an error."""
    if not log.exists():
        return ""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 4000))
        text = re.sub(r"\x1b\[[\d;]*m", "", file.read().decode(errors="replace"))  # Flower colours its logs
    return "\n".join(text.strip().splitlines()[-count:])
