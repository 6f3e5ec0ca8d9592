"""The code that runs inside a worker process of the `fork` or `spawn` engine."""

import gc
import io
import logging
import math
import mmap
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from typing import NamedTuple, NoReturn, Self

import torch

from umbel.client.crashes import PackedCrash, SiteCrash
from umbel.client.environment import Simulation
from umbel.client.request import Request
from umbel.client.runtime import ClientRuntime
from umbel.client.settings import RuntimeSettings
from umbel.common.config.schema import Config
from umbel.common.errors import describe
from umbel.common.model.attributes import attributes_restored
from umbel.common.model.nested import to_device
from umbel.common.seeding import seeded_globals
from umbel.tasks.base import Data
from umbel.tasks.context import Loaded, ModelContext
from umbel.tasks.splits.on_demand import some_training_data
from umbel.training.vectorised import Findings
from umbel.transport.probe import MeanProbe


class WorkerConfig(NamedTuple):
    """The settings for a process that runs simulated sites. `batching` says how to train several at once, if at all."""

    config: Config
    settings: RuntimeSettings
    batching: Findings | None
    log_levels: dict[str, int]

    def runtime(self, probe: MeanProbe, loaded: Loaded) -> ClientRuntime:
        observed = bool(self.config.simulation.observers)
        return ClientRuntime(
            self.settings, Simulation(self.settings, probe, loaded, self.batching, shows_updates=observed)
        )


class BuildSummary(NamedTuple):
    """A digest of the model, the data's size and one loss, to check that a spawned worker built the same task."""

    weights: bytes = b""
    examples: int = 0
    loss: float = 0.0
    failure: str = ""

    @classmethod
    def of(cls, context: ModelContext) -> Self:
        data = some_training_data(context.task, context.config, context.loaded) or Data([])
        indices = torch.linspace(0, len(data) - 1, min(len(data), context.config.train.batch_size, 16)).long()
        context.layout.write(context.model, context.initial)
        with torch.no_grad(), seeded_globals("built"), attributes_restored(context.model):
            batch = to_device(context.task.batch(data.examples, indices, training=True), context.device)
            loss = context.losses(context.model.eval(), batch)["loss"]
        return cls(context.initial_digest, len(data), float(loss.nan_to_num()))

    def matches(self, other: Self) -> bool:
        return self[:2] == other[:2] and math.isclose(self.loss, other.loss, rel_tol=1e-3, abs_tol=1e-6)


Placed = bytes | slice  # some bytes, or their place in the memory that a worker shares with the server


def put(buffer: mmap.mmap, raw: bytes) -> Placed:
    """Append `raw` to the shared buffer and return its place there, or return `raw` itself if it doesn't fit."""
    start = buffer.tell()
    return slice(start, start + buffer.write(raw)) if len(raw) <= len(buffer) - start else raw


def fetch(buffer: mmap.mmap, placed: Placed) -> bytes:
    return buffer[placed] if isinstance(placed, slice) else placed


class Answered(NamedTuple):
    """A worker process's message with some sites' replies.

    Attributes:
        replies: Each site's encoded reply, and its pickled `Summed` or nothing.
        sums: With the last reply, the summed updates for measuring compression error.
    """

    replies: list[tuple[Placed, Placed]]
    sums: Placed


class Printed(NamedTuple):
    """The message in which a worker passes on text that the task wrote to stdout or stderr."""

    stream: str
    text: str


Send = Callable[[Answered | Printed | logging.LogRecord], None]


def work(pipe: Connection, buffer: mmap.mmap, parent_pipe: int, setup: WorkerConfig, shared: Loaded | None) -> NoReturn:
    """Run a worker process: answer the server's requests to simulated sites, as they arrive on `pipe`.

    It never returns, and ends when it is killed or when the parent closes `parent_pipe`.
    """
    lock = threading.RLock()
    status = 1

    def send(item: object) -> None:
        with lock:
            pipe.send(item)

    try:
        gc.freeze()  # a collection would write to, and so copy, every page of the parent's objects
        _exit_with_parent(parent_pipe)
        _forward_output(send)
        probe = MeanProbe()
        loaded = {} if shared is None else shared
        if shared is None:
            send(_build(setup, loaded))
        runtime = setup.runtime(probe, loaded)
        while placed := pipe.recv():
            requests = pickle.loads(fetch(buffer, placed))
            for answered in _answer(runtime, probe, requests, buffer):
                send(answered)
    except SiteCrash as crash:
        send(PackedCrash.of(crash))
        pipe.recv()  # wait for the parent, which kills this worker once it has read the crash
    except SystemExit as ended:
        status = ended.code if isinstance(ended.code, int) else 1
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _answer(
    runtime: ClientRuntime, probe: MeanProbe, requests: Sequence[Request], buffer: mmap.mmap
) -> Iterator[Answered]:
    """Yield the messages with the replies to these requests. Replies whose updates are in one sum share a message."""
    buffer.seek(0)
    place = partial(put, buffer)
    replies = []
    for count, (raw, summed) in enumerate(runtime.answer_together(requests), 1):
        replies.append((place(raw), place(pickle.dumps(summed, pickle.HIGHEST_PROTOCOL)) if summed else b""))
        is_last = count == len(requests)
        if is_last or not summed:
            yield Answered(replies, place(probe.drain()) if is_last else b"")
            replies = []


def _build(setup: WorkerConfig, loaded: Loaded) -> BuildSummary:
    """Give a spawned worker its parent's log levels, load the task, and return a summary for the parent to check."""
    for name, level in setup.log_levels.items():
        logging.getLogger(name).setLevel(level)
    try:
        return BuildSummary.of(ModelContext(setup.config, torch.device("cpu"), loaded=loaded))
    except Exception as error:
        return BuildSummary(failure=describe(error))


def _exit_with_parent(parent_pipe: int) -> None:
    """Make this worker exit when its parent process does, and ignore Ctrl-C, which the parent handles."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)  # SIG_IGN would be inherited by the task's own subprocesses
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])  # a spawned worker starts with SIGINT blocked

    def wait() -> None:
        os.read(parent_pipe, 1)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def _forward_output(send: Send) -> None:
    """Send this worker's prints and logs to the parent. Writing them here could deadlock on a lock from the fork."""

    class Stream(io.TextIOBase):
        def __init__(self, name: str) -> None:
            self._name = name

        def write(self, text: str) -> int:
            send(Printed(self._name, text))
            return len(text)

    class Handler(QueueHandler):
        def __init__(self) -> None:
            logging.Handler.__init__(self)

        def enqueue(self, record: logging.LogRecord) -> None:
            send(record)

    sys.stdout = Stream("stdout")
    sys.stderr = Stream("stderr")
    for logger in logging.root.manager.loggerDict.values():
        if isinstance(logger, logging.Logger):
            logger.handlers = []
            logger.propagate = True
    logging.root.handlers = [Handler()]
