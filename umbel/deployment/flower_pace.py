"""Runs `flower-supernode` with shorter pauses while a run is busy. It uses a name outside Flower's public API.

Flower 1.39 sleeps a fixed 3 s whenever it finds no message, and 0.5 s at a time for a reply, which is most of a short
round. This file runs as a bare script and imports nothing of Umbel.
"""

import sys
import time
from importlib.metadata import entry_points
from typing import Any

_PROGRAM = "flower-supernode"
_LEAST = 0.07  # of Flower's own pause
_BACK_OFF = 0.1  # of the time for which nothing has happened


def command() -> list[str]:
    return [sys.executable, "-P", __file__, _PROGRAM]


class Pace:
    """Stands in for the `time` module. A pause of another length than the last shows that something has happened."""

    def __init__(self) -> None:
        self._asked, self._since = 0.0, 0.0

    def sleep(self, seconds: float) -> None:
        if seconds != self._asked:
            self._asked, self._since = seconds, time.monotonic()
        time.sleep(min(seconds, max(_LEAST * seconds, _BACK_OFF * (time.monotonic() - self._since))))

    def __getattr__(self, name: str) -> Any:
        return getattr(time, name)


def main() -> None:
    from flwr.supernode import start_client_internal

    vars(start_client_internal)["time"] = Pace()
    del sys.argv[0]
    sys.exit(entry_points(group="console_scripts")[_PROGRAM].load()())


if __name__ == "__main__":
    main()
