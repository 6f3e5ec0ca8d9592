"""Starting, addressing and ending the helper processes, one for each GPU after the first."""

import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from umbel.common.errors import RunError
from umbel.training.gpus.group import Group, GroupBroken
from umbel.training.gpus.parcel import Key

PATIENCE = 600.0  # seconds to wait for a helper process before it counts as hung

_in_use: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()
_inherited: list[object] = []


def _disown() -> None:
    """Keep a forked process from using its parent's helpers, and from ending them when it collects garbage."""
    _inherited.extend(_in_use.values())
    _in_use.clear()


os.register_at_fork(after_in_child=_disown)


def import_path() -> list[str]:
    """Return the folders in which a helper is to look for modules: those in which this process does now."""
    return [str(Path(folder).absolute()) for folder in sys.path]


class Helpers:
    """The helper processes of the process that trains.

    They start when they are first needed. They end with `close`, with this object, with this process however it ends,
    and after any error, from which the next use starts new ones.

    Attributes:
        device: The first device, which is this process's own.
        held: The frozen tensors that the helpers have already.
    """

    def __init__(self, device: torch.device, gpus: int) -> None:
        self.device = device
        self._gpus = gpus
        self._processes: list[_Process] = []
        self._group: Group | None = None
        self._cleanup = ExitStack()
        self.held: dict[Key, Tensor] = {}
        weakref.finalize(self, self._cleanup.close)

    @classmethod
    def shared(cls, device: torch.device, gpus: int) -> Self:
        """Return the helpers for `gpus` devices from `device` on, which all of this process's trainers share."""
        return _in_use.setdefault((device, gpus), cls(device, gpus))

    @contextmanager
    def working(self) -> Iterator[Group]:
        """Yield the connection to the helpers for one exchange. Raise `RunError` if one of them fails or hangs."""
        try:
            yield (group := self._group or self._start())
            group.confirm()
        except BaseException as error:
            failure = self._failure() if isinstance(error, GroupBroken) else None
            self.close()  # the helpers are out of step with this process
            if failure:
                raise failure from error
            raise

    def tell(self, order: object) -> None:
        for process in self._processes:
            process.tell(order)

    def hear(self) -> list[Any]:
        """Return each helper's next reply."""
        return [process.hear() for process in self._processes]

    def close(self) -> None:
        self._cleanup.close()
        self._processes = []
        self._group = None
        self.held = {}

    def _start(self) -> Group:
        first = self.device
        folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="umbel-gpus-"))
        for rank in range(1, self._gpus):
            device = torch.device("cuda", first.index + rank) if first.type == "cuda" else first
            self._processes.append(process := _Process(folder, self._cleanup))
            # A helper waits longer than this process, which can then tell a hung helper from those that wait for it.
            process.tell((rank, self._gpus, device, 2 * PATIENCE, torch.get_default_dtype()))
        self.hear()
        self._group = Group(folder, 0, self._gpus, first, PATIENCE)
        for process in self._processes:
            threading.Thread(target=process.abort_at_end, args=[self._group], daemon=True).start()
        return self._group

    def _failure(self) -> RunError:
        """Return the error that says what became of the helpers."""
        ends = {rank: process.last_words() for rank, process in enumerate(self._processes, 1)}
        causes = [f"Helper process {rank} of train.gpus {words}." for rank, words in ends.items() if words]
        if causes:
            return RunError(f"{' '.join(causes)} Resume the run, if need be with train.gpus=1.", code="helper-failed")
        return RunError(
            f"A helper process of train.gpus hasn't answered for {PATIENCE:g} seconds. Resume the run, if need be with "
            "train.gpus=1.",
            code="helper-hung",
        )


class _Process:
    """One helper process, which meets the others in `folder` and is ended by `cleanup`."""

    def __init__(self, folder: str, cleanup: ExitStack) -> None:
        self._errors = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._socket, theirs = socket.socketpair()
        cleanup.enter_context(self._socket)
        self._replies = cleanup.enter_context(self._socket.makefile("rb"))
        self._socket.settimeout(PATIENCE)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "umbel.training.gpus.helper", str(theirs.fileno()), folder],
                cwd="/",
                env=os.environ | {"PYTHONPATH": os.pathsep.join(import_path()), "OMP_NUM_THREADS": "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=self._errors,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the training process to act on
            )
        cleanup.enter_context(self._process)
        cleanup.callback(self._process.kill)

    def tell(self, order: object) -> None:
        try:
            self._socket.sendall(pickle.dumps(order))
        except OSError as error:
            raise GroupBroken(str(error)) from error

    def hear(self) -> Any:
        try:
            return pickle.load(self._replies)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise GroupBroken(str(error)) from error

    def abort_at_end(self, group: Group) -> None:
        """Wait for the process to end, and then abort the group, since NCCL would wait on for a process that's gone."""
        self._process.wait()
        group.abort()

    def last_words(self) -> str:
        """Return how the process ended, or "" if it is still running."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2)  # a process closes its connections just before it ends
        status = self._process.returncode
        if status is None:
            return ""
        if status < 0:
            return f"was killed by signal {-status}, perhaps for want of memory"
        self._errors.seek(0)
        last_line = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
        return f"failed ({last_line})"
