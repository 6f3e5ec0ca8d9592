"""The `fork` engine: copies of this process, each on one core. They start at once, and share the loaded data."""

import contextlib
import ctypes
import gc
import logging
import mmap
import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NoReturn

import torch

from umbel.client.host import Host, Request
from umbel.client.pipeline import Simulated
from umbel.client.settings import HostSettings
from umbel.common.devices import using_threads
from umbel.common.errors import RunError
from umbel.simulation.pool import HAND_BYTES, WAIT_SECONDS, Answers, PooledGrid
from umbel.simulation.probe import MeanProbe
from umbel.tasks.blueprint import Loaded


@dataclass
class Worker:
    pid: int  # 0 once it has ended
    line: Connection
    tray: mmap.mmap  # shared memory for its replies, which a pipe would copy several times


def why_no_fork() -> str:
    """Empty if this process can be forked for training."""
    if sys.platform != "linux":
        return "it needs Linux"
    return "PyTorch can't train in a forked process on a machine with a GPU" if torch.cuda.device_count() else ""


class ForkGrid(PooledGrid):
    """While it is open this process computes on one thread too, since idle threads spin on the workers' cores."""

    def __init__(
        self, costs: Mapping[str, int], settings: HostSettings, loaded: Loaded, *, workers: int, model_bytes: int
    ) -> None:
        super().__init__(costs, workers=workers, model_bytes=model_bytes)
        self.workers: list[Worker] = []
        with contextlib.ExitStack() as stack:
            stack.enter_context(using_threads(1))
            _release_openmp()
            self._lifeline, self._held = os.pipe()
            stack.callback(os.close, self._lifeline)
            stack.callback(os.close, self._held)
            for _ in range(workers):
                self.workers.append(worker := self._fork(settings, loaded))
                stack.enter_context(worker.tray)
                stack.enter_context(worker.line)
                stack.callback(_end, worker)
            self._cleanup = stack.pop_all()

    def close(self) -> None:
        self._cleanup.close()

    def _start(self, worker: int, requests: list[Request]) -> None:
        with _watching(self.workers[worker]) as line:
            line.send(requests)

    def _await(self) -> Iterator[Answers]:
        ready = wait([self.workers[number].line for number in self._busy], WAIT_SECONDS)
        for number, worker in enumerate(self.workers):
            if worker.line in ready:
                with _watching(worker) as line:
                    item = line.recv()
                if isinstance(item, logging.LogRecord):
                    logging.getLogger(item.name).handle(item)
                else:
                    reply, sums = item
                    yield Answers(number, [worker.tray[reply] if isinstance(reply, slice) else reply], sums)

    def _fork(self, settings: HostSettings, loaded: Loaded) -> Worker:
        (ours, theirs), tray = Pipe(), mmap.mmap(-1, 2 * HAND_BYTES)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # see `_detach` on threads
            pid = os.fork()
        if not pid:
            try:
                os.close(self._held)
                _detach(theirs, self._lifeline)
                _serve(theirs, tray, settings, loaded)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        theirs.close()
        return Worker(pid, ours, tray)


class _Forward(QueueHandler):
    def __init__(self, line: Connection) -> None:
        logging.Handler.__init__(self)
        self._line = line

    def enqueue(self, record: Any) -> None:
        self._line.send(record)


def _release_openmp() -> None:
    """Its threads don't survive a fork, so a task that asked for more than one would wait for them for good."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all(1)


def _detach(line: Connection, lifeline: int) -> None:
    """Let go of the parent's output, whose locks another of its threads may have held, and end when the parent does."""
    gc.freeze()  # a collection would write to, and so copy, every page of the parent's objects
    sys.stdout, sys.stderr = (os.fdopen(number, "w", 1, closefd=False) for number in (1, 2))
    for logger in (logging.getLogger(), logging.getLogger("umbel")):
        logger.handlers, logger.propagate = [_Forward(line)], False
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)

    def follow() -> None:
        os.read(lifeline, 1)
        os._exit(1)

    threading.Thread(target=follow, daemon=True).start()


def _serve(line: Connection, tray: mmap.mmap, settings: HostSettings, loaded: Loaded) -> NoReturn:
    probe = MeanProbe()
    host = Host(settings, simulated=Simulated(probe, loaded))
    while True:
        requests = line.recv()
        tray.seek(0)
        for count, reply in enumerate(host.answer(requests), 1):
            start, fits = tray.tell(), len(reply) <= len(tray) - tray.tell()
            sums = probe.drain() if count == len(requests) else b""
            line.send((slice(start, start + tray.write(reply)) if fits else reply, sums))


@contextlib.contextmanager
def _watching(worker: Worker) -> Iterator[Connection]:
    try:
        yield worker.line
    except (EOFError, ConnectionError):
        raise RunError(
            f"A worker process died with status {_end(worker)}; -9 often means that memory ran out. "
            "Resume with a lower simulation.workers, or with simulation.engine=local."
        ) from None


def _end(worker: Worker) -> int:
    """Its exit status. A site's state is written atomically, so a worker can be killed at any time."""
    pid, worker.pid = worker.pid, 0
    if not pid:
        return 0
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
