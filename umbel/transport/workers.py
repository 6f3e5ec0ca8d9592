"""The `fork` and `spawn` engines: a worker process on each core of this machine."""

import contextlib
import logging
import mmap
import os
import pickle
import signal
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait

import torch

from umbel.client.crashes import PackedCrash
from umbel.client.request import Request
from umbel.common.errors import RunError, UsageError
from umbel.common.model.devices import release_threads, using_threads
from umbel.common.partial_sum import SiteReply
from umbel.tasks.context import Loaded
from umbel.transport.pool import BATCH_BYTES, Answers, PooledTransport
from umbel.transport.worker import Answered, BuildSummary, Printed, WorkerConfig, fetch, put, work

logger = logging.getLogger(__name__)

_REPLACEMENTS = 2  # how often a worker that dies on one batch of requests is replaced


class BuiltDifferently(UsageError):
    """A spawned worker built another model, other data or another loss than the server's process did."""


@dataclass
class Worker:
    """One worker process, and the requests that it is working on."""

    pid: int  # 0 once it has ended
    pipe: Connection
    buffer: mmap.mmap  # shared memory for its requests and replies, which a pipe would copy several times
    requests: list[Request] = field(default_factory=list)
    answered: int = 0  # how many of the requests have replies, from this process or a dead one that it replaces
    repeats: int = 0  # how many of its next replies to drop, since the dead worker gave them already
    deaths: int = 0

    def take(self, number: int, message: Answered) -> Answers:
        """Return the replies in a message from this worker, whose place in the pool is `number`, without repeats."""
        read = partial(fetch, self.buffer)
        new = message.replies[self.repeats :]
        self.repeats -= len(message.replies) - len(new)
        self.answered += len(new)
        replies = [SiteReply(read(raw), pickle.loads(read(summed)) if summed else None) for raw, summed in new]
        return Answers(number, replies, read(message.sums))


def why_no_workers(engine: str) -> str:
    """Return the reason why the `fork` or `spawn` engine can't run in this process, or "" if it can."""
    if sys.platform != "linux":
        return "it needs Linux"
    has_gpu = engine == "fork" and torch.cuda.device_count()
    return "PyTorch can't train in a forked process on a machine with a GPU" if has_gpu else ""


class WorkerTransport(PooledTransport):
    """Runs simulated sites in worker processes on this machine, and replaces a worker that dies.

    While it is open the server's process computes on one thread, since idle threads would spin on the workers' cores.
    """

    def __init__(
        self, costs: Mapping[str, int], setup: WorkerConfig, shared: Loaded | None, *, workers: int, model_bytes: int
    ) -> None:
        """Start the workers: forked with the already loaded data `shared`, or spawned afresh if that is None."""
        super().__init__(costs, workers=workers, model_bytes=model_bytes)
        self._setup = setup
        self._shared = shared
        self.workers: list[Worker] = []
        with contextlib.ExitStack() as stack:
            stack.enter_context(using_threads(1))
            self._parent_pipe, self._held = os.pipe()
            stack.callback(os.close, self._parent_pipe)
            stack.callback(os.close, self._held)
            stack.callback(self._end_all)
            for _ in range(workers):
                self.workers.append(self._new_worker())
            self._cleanup = stack.pop_all()

    def close(self) -> None:
        self._cleanup.close()

    def require_same_build(self, here: BuildSummary) -> None:
        """Wait for the spawned workers to load, and raise unless their model, data size and loss match `here`."""
        for worker in self.workers:
            item = None
            with contextlib.suppress(EOFError, ConnectionError):
                while not isinstance(item := worker.pipe.recv(), BuildSummary):
                    pass  # this process has shown the same output, when it loaded the task
            if not (isinstance(item, BuildSummary) and item.matches(here)):
                cause = item.failure if isinstance(item, BuildSummary) else "it has ended"
                raise BuiltDifferently(
                    "A new process doesn't build the task as this one has "
                    f"({cause or 'its model, data or loss differs'}). Set simulation.engine=local.",
                    code="built-differently",
                )

    def _start(self, worker: int, requests: list[Request]) -> None:
        chosen = self.workers[worker]
        chosen.requests = requests
        chosen.answered = chosen.deaths = 0
        with contextlib.suppress(ConnectionError):  # `_await` then finds it dead
            chosen.buffer.seek(0)
            chosen.pipe.send(put(chosen.buffer, pickle.dumps(requests, pickle.HIGHEST_PROTOCOL)))

    def _await(self, workers: Iterable[int]) -> Iterator[Answers]:
        ready = wait([self.workers[number].pipe for number in workers])
        for number, worker in enumerate(self.workers):
            if worker.pipe not in ready:
                continue
            try:
                item = worker.pipe.recv()
            except (EOFError, OSError):
                self._replace(number)
                continue
            match item:
                case Answered():
                    yield worker.take(number, item)
                case PackedCrash():
                    item.reraise()
                case Printed(stream, text):
                    getattr(sys, stream).write(text)
                case logging.LogRecord():
                    logging.getLogger(item.name).handle(item)

    def _replace(self, number: int) -> None:
        """Replace a dead worker process, and resend all its last requests so that the same sites train together."""
        dead = self.workers[number]
        status = _end(dead)
        cause = "was killed, perhaps for want of memory" if status == -signal.SIGKILL else f"ended with status {status}"
        if dead.deaths >= _REPLACEMENTS:
            raise RunError(
                f"A worker process {cause}, as did {dead.deaths} before it. Resume with a lower simulation.workers, "
                "or with simulation.engine=local.",
                code="workers-died",
            ) from None
        logger.warning("A worker process %s. Another takes its place.", cause, extra={"code": "worker-replaced"})
        self.workers[number] = new = self._new_worker()
        self._start(number, dead.requests)
        new.answered = new.repeats = dead.answered
        new.deaths = dead.deaths + 1

    def _new_worker(self) -> Worker:
        ours, theirs = Pipe()
        with theirs:
            if self._shared is not None:
                buffer = mmap.mmap(-1, 2 * BATCH_BYTES)
                return Worker(self._fork(theirs, buffer, self._shared), ours, buffer)
            with os.fdopen(os.memfd_create("umbel-replies"), "r+b") as memory:
                memory.truncate(2 * BATCH_BYTES)
                pid = _spawn(theirs.fileno(), memory.fileno(), self._parent_pipe)
                ours.send(self._setup)
                return Worker(pid, ours, mmap.mmap(memory.fileno(), 0))

    def _fork(self, pipe: Connection, buffer: mmap.mmap, shared: Loaded) -> int:
        release_threads()  # threads don't survive a fork, and a worker that used the old pool would hang
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about forks with threads
            pid = os.fork()
        if not pid:
            os.close(self._held)
            work(pipe, buffer, self._parent_pipe, self._setup, shared)
        return pid

    def _end_all(self) -> None:
        for worker in self.workers:
            _end(worker)


def _spawn(*descriptors: int) -> int:
    """Start a worker that finds modules where this process does, and never runs the user's main script."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-P", "-m", "umbel.transport.spawned", *map(str, descriptors)]
    kept = [(os.POSIX_SPAWN_DUP2, each, each) for each in descriptors]
    return os.posix_spawn(sys.executable, command, environment, file_actions=kept, setsigmask=[signal.SIGINT])


def _end(worker: Worker) -> int:
    """Kill a worker, and return its exit status. Sites' states are written atomically, so a kill is always safe."""
    pid = worker.pid
    worker.pid = 0
    if not pid:
        return 0
    os.kill(pid, signal.SIGKILL)
    worker.pipe.close()
    worker.buffer.close()
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
