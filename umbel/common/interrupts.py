"""Treating quickly repeated Ctrl-Cs as one, so that the second doesn't break off the clean-up after the first."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from umbel.common.errors import Terminated

QUIET_SECONDS = 2.0  # after this long a further signal counts again, so that a user can end a clean-up that hangs


class InterruptHandler:
    """A signal handler that raises `KeyboardInterrupt`, unless it has done so in the last `QUIET_SECONDS`."""

    def __init__(self) -> None:
        self._raised_at = -math.inf

    def __call__(self, number: int, *_: object) -> None:
        now = time.monotonic()
        if now - self._raised_at >= QUIET_SECONDS:
            self._raised_at = now
            raise Terminated if number == signal.SIGTERM else KeyboardInterrupt


@contextmanager
def repeated_interrupts_ignored() -> Iterator[None]:
    """Use an `InterruptHandler` for Ctrl-C within the block. A program that has a handler of its own keeps that."""
    in_main_thread = threading.current_thread() is threading.main_thread()  # no other thread may set a handler
    if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, InterruptHandler())
    try:
        yield
    finally:
        if isinstance(signal.getsignal(signal.SIGINT), InterruptHandler):
            signal.signal(signal.SIGINT, signal.default_int_handler)
