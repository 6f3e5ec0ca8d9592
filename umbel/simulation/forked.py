"""The `fork` engine: copies of this process, each on one core. They start at once, and share the loaded data."""

import contextlib
import logging
import mmap
import os
import signal
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait

import torch

from umbel.client.crashes import PackedCrash
from umbel.client.runtime import Request
from umbel.client.settings import RuntimeSettings
from umbel.common.errors import RunError
from umbel.common.model.devices import release_threads, using_threads
from umbel.simulation.forked_worker import Answered, Printed, work
from umbel.simulation.pool import HAND_BYTES, Answers, PooledGrid
from umbel.tasks.context import Loaded


@dataclass
class Worker:
    pid: int  # 0 once it has ended
    line: Connection
    tray: mmap.mmap  # shared memory for its replies, which a pipe would copy several times


def why_no_fork() -> str:
    """Return why this process can't be forked for training, or nothing if it can."""
    if sys.platform != "linux":
        return "it needs Linux"
    return "PyTorch can't train in a forked process on a machine with a GPU" if torch.cuda.device_count() else ""


class ForkGrid(PooledGrid):
    """While it is open this process computes on one thread too, since idle threads spin on the workers' cores."""

    def __init__(
        self, costs: Mapping[str, int], settings: RuntimeSettings, loaded: Loaded, *, workers: int, model_bytes: int
    ) -> None:
        super().__init__(costs, workers=workers, model_bytes=model_bytes)
        self.workers: list[Worker] = []
        with contextlib.ExitStack() as stack:
            stack.enter_context(using_threads(1))
            release_threads()  # they don't survive a fork, so a task that asked for more would wait for good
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

    def _await(self, workers: Iterable[int]) -> Iterator[Answers]:
        ready = wait([self.workers[number].line for number in workers])
        for number, worker in enumerate(self.workers):
            if worker.line not in ready:
                continue
            with _watching(worker) as line:
                item = line.recv()
            match item:
                case Answered(reply, sums):
                    yield Answers(number, [worker.tray[reply] if isinstance(reply, slice) else reply], sums)
                case PackedCrash():
                    item.reraise()
                case Printed(stream, text):
                    getattr(sys, stream).write(text)
                case record:
                    logging.getLogger(record.name).handle(record)

    def _fork(self, settings: RuntimeSettings, loaded: Loaded) -> Worker:
        ours, theirs = Pipe()
        tray = mmap.mmap(-1, 2 * HAND_BYTES)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of other threads' locks
            pid = os.fork()
        if not pid:
            os.close(self._held)
            work(theirs, tray, self._lifeline, settings, loaded)
        theirs.close()
        return Worker(pid, ours, tray)


@contextlib.contextmanager
def _watching(worker: Worker) -> Iterator[Connection]:
    try:
        yield worker.line
    except (EOFError, ConnectionError):
        status = _end(worker)
        cause = "was killed, perhaps for want of memory" if status == -signal.SIGKILL else f"ended with status {status}"
        raise RunError(
            f"A worker process {cause}. Resume with a lower simulation.workers, or with simulation.engine=local."
        ) from None


def _end(worker: Worker) -> int:
    """End a worker, and return its exit status. States are written atomically, so that is safe at any time."""
    pid = worker.pid
    worker.pid = 0
    if not pid:
        return 0
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
