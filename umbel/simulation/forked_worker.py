"""What a forked worker does, from the fork to its end."""

import gc
import io
import logging
import mmap
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from typing import NamedTuple, NoReturn

from umbel.client.crashes import PackedCrash, SiteCrash
from umbel.client.environment import Simulation
from umbel.client.runtime import ClientRuntime
from umbel.client.settings import RuntimeSettings
from umbel.simulation.probe import MeanProbe
from umbel.tasks.context import Loaded


class Answered(NamedTuple):
    reply: bytes | slice  # or its place on the tray
    sums: bytes


class Printed(NamedTuple):
    stream: str
    text: str


Send = Callable[[Answered | Printed | logging.LogRecord], None]


def work(line: Connection, tray: mmap.mmap, lifeline: int, settings: RuntimeSettings, loaded: Loaded) -> NoReturn:
    """Answer each list of requests on `line`, until this process is killed or the parent closes `lifeline`."""
    lock = threading.RLock()
    status = 1

    def send(item: object) -> None:
        with lock:
            line.send(item)

    try:
        gc.freeze()  # a collection would write to, and so copy, every page of the parent's objects
        _follow(lifeline)
        _forward_output(send)
        probe = MeanProbe()
        runtime = ClientRuntime(settings, Simulation(settings, probe, loaded))
        while requests := line.recv():
            tray.seek(0)
            for count, reply in enumerate(runtime.answer(requests), 1):
                start = tray.tell()
                fits = len(reply) <= len(tray) - tray.tell()
                sums = probe.drain() if count == len(requests) else b""
                send(Answered(slice(start, start + tray.write(reply)) if fits else reply, sums))
    except SiteCrash as crash:
        send(PackedCrash.of(crash))
        line.recv()  # the parent ends this worker once it has read that
    except SystemExit as ended:
        status = ended.code if isinstance(ended.code, int) else 1
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _follow(lifeline: int) -> None:
    """End when the parent does, and leave Ctrl-C to it."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)  # SIG_IGN would be inherited by the task's own subprocesses

    def wait() -> None:
        os.read(lifeline, 1)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def _forward_output(send: Send) -> None:
    """Send all output to the parent. Its streams and handlers may have been locked by another thread at the fork."""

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
