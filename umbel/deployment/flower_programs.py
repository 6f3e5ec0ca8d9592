"""Runs the SuperNode or the SuperLink with changes that use names outside Flower's public API, tested on flwr 1.39.

This file runs as a bare script and imports nothing of Umbel.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import entry_points
from typing import Any

_LEAST = 0.07  # of Flower's own pause
_BACK_OFF = 0.1  # of the time for which nothing has happened
_LOCK_SECONDS = 120


def command(program: str) -> list[str]:
    return [sys.executable, "-P", __file__, program]


class Pace:
    """Stands in for the `time` module, with shorter pauses while a run is busy.

    Flower sleeps a fixed 3 s whenever it finds no message, and 0.5 s at a time for a reply, which is most of a short
    round. A pause of another length than the last shows that something has happened.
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
    """Stands in for the SuperNode's state while a message arrives, and holds back the task that announces it."""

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
    """Offer a message to the site only once all of it is here. `pull` gives the run's id, or None for no message.

    Flower offers it first, and leaves the offer open if the run stops meanwhile. The site would then wait over an hour
    for the rest, or give a reply that nothing awaits and that leaves each later reply one message behind.
    """
    arrival = Arrival(state)
    run = pull(state=arrival, object_store=object_store, **others)
    if run is not None and state.create_task(**arrival.task) is not None:
        return run
    if arrival.message_id:
        state.delete_messages(message_ids=[arrival.message_id])
        object_store.delete(arrival.message_id)
    return None


def change_supernode() -> None:
    from flwr.supernode import start_client_internal

    names = vars(start_client_internal)
    names.update(time=Pace(), _pull_and_store_message=partial(pull_whole, names["_pull_and_store_message"]))


def change_superlink() -> None:
    """Lengthen the time for which the SuperLink waits for its database.

    Flower fails any request that has waited 5 s for it, and a large model keeps it busy for longer.
    """
    from flwr.supercore import sql_mixin

    names = vars(sql_mixin)
    names["SQLITE_PRAGMAS"] = tuple((dict(names["SQLITE_PRAGMAS"]) | {"busy_timeout": _LOCK_SECONDS * 1000}).items())


def main() -> None:
    del sys.argv[0]
    {"flower-supernode": change_supernode, "flower-superlink": change_superlink}[sys.argv[0]]()
    sys.exit(entry_points(group="console_scripts")[sys.argv[0]].load()())


if __name__ == "__main__":
    main()
