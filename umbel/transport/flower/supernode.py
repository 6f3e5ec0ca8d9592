"""Umbel's patches to Flower's SuperNode. They use Flower's internals."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from umbel.transport.flower.fleet import installed_transport
from umbel.transport.flower.patching import require_use, target
from umbel.transport.flower.patience import make_fleet_client_patient

PULSE_VARIABLE = "UMBEL_PULSE"  # names a file that the site's process keeps touching
SILENT_SECONDS = 60
_LEAST = 0.07  # the shortest sleep, as a share of the sleep that Flower asks for
_BACK_OFF = 0.1  # the sleep grows to this share of the time for which nothing has happened
_KEPT_TASKS = 8
_EXIT_SECONDS = 2


class Pace:
    """A stand-in for the `time` module in Flower's polling loops, which sleeps less while a run is active.

    Flower sleeps a fixed 3 s whenever it finds no message, and 0.5 s at a time while it awaits a reply, which is most
    of a short round. When Flower asks for a different duration than last time, something has happened, so the sleeps
    start short again and then grow.
    """

    def __init__(self) -> None:
        self._asked = 0.0
        self._since = 0.0

    def sleep(self, seconds: float) -> None:
        if seconds != self._asked:
            self._asked = seconds
            self._since = time.monotonic()
        time.sleep(min(seconds, max(_LEAST * seconds, _BACK_OFF * (time.monotonic() - self._since))))

    def __getattr__(self, name: str) -> Any:
        return getattr(time, name)


class Arrival:
    """A proxy for the SuperNode's state during a message's download. It defers the task that announces the message."""

    def __init__(self, state: Any) -> None:
        self._state = state
        self.task: dict[str, Any] = {}
        self.message_id = ""

    def create_task(self, **task: Any) -> int:
        self.task = task
        return 0

    def store_message(self, message: Any) -> object:
        self.message_id = message.metadata.message_id
        return self._state.store_message(message)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._state, name)


def pull_whole(pull: Callable[..., int | None], *, state: Any, object_store: Any, **others: Any) -> int | None:
    """Wrap Flower's `pull` so that a message is offered to the site only once it has been downloaded in full.

    Like `pull`, return the run's id, or None if there is no message. Flower offers the message first, and leaves the
    offer open if the run stops meanwhile. The site would then wait over an hour for the rest, or send a reply that
    nothing awaits and that leaves each later reply one message behind.
    """
    forget_finished_tasks(state)
    arrival = Arrival(state)
    run = pull(state=arrival, object_store=object_store, **others)
    if run is not None and state.create_task(**arrival.task) is not None:
        return run
    if arrival.message_id:
        state.delete_messages(message_ids=[arrival.message_id])
        object_store.delete(arrival.message_id)
    return None


def forget_finished_tasks(state: Any) -> None:
    """Drop all but the SuperNode's latest tasks. Flower keeps one for each message, and scans all at every poll."""
    with target(state, "lock_task_store"):
        for task in list(target(state, "task_store"))[:-_KEPT_TASKS]:
            del state.task_store[task]


def end_with_silent_site(pulse: Path) -> None:
    """Stop this SuperNode once the site's process has not touched the file `pulse` for `SILENT_SECONDS`.

    The SuperNode then signs out, so the coordinator no longer waits for a site that hangs.
    """
    latest = 0
    silent = 0  # counts checks and not elapsed time, so a machine that wakes from sleep isn't taken for hung
    while silent < SILENT_SECONDS:
        time.sleep(1)
        silent += 1
        with contextlib.suppress(OSError):
            if (touched := pulse.stat().st_mtime_ns) != latest:
                latest = touched
                silent = 0
    with contextlib.suppress(OSError):
        print(f"The site's process has been silent for {SILENT_SECONDS} s, so the SuperNode ends.", file=sys.stderr)
    os.kill(os.getpid(), signal.SIGTERM)


def end_with_main_thread() -> None:
    """End this process once its main thread has ended, so that the site starts a new SuperNode.

    After an error from the coordinator, such as that of a full disk, Flower signs out and leaves its main loop. The
    thread of its Runtime API would then keep the process alive for good, and the site would look healthy.
    """
    threading.main_thread().join()
    time.sleep(_EXIT_SECONDS)  # an orderly exit ends the process sooner, with its own status
    os._exit(1)


def end_with_failed_thread(failure: threading.ExceptHookArgs) -> None:
    """Log the exception that ended one of this process's threads, and stop the SuperNode, which then starts anew.

    One error from the coordinator ends Flower's thread of heartbeats. The SuperNode would go on polling, while the
    coordinator took it for offline and sent it nothing.
    """
    try:
        threading.__excepthook__(failure)
    finally:  # the log may be on a full disk
        os.kill(os.getpid(), signal.SIGTERM)


def apply() -> None:
    """Install the patches in this process. Call this before the SuperNode starts."""
    from flwr.supernode import start_client_internal

    require_use(start_client_internal, "start_client_internal", "time", "_pull_and_store_message")
    require_use(start_client_internal, "_pull_and_store_message", "create_task", "store_message")
    pull = target(start_client_internal, "_pull_and_store_message", "state", "object_store")
    vars(start_client_internal).update(time=Pace(), _pull_and_store_message=partial(pull_whole, pull))
    if installed_transport() == "https":
        make_fleet_client_patient()
    threading.excepthook = end_with_failed_thread
    threading.Thread(target=end_with_main_thread, daemon=True).start()
    if pulse := os.environ.get(PULSE_VARIABLE):
        threading.Thread(target=end_with_silent_site, args=[Path(pulse)], daemon=True).start()
