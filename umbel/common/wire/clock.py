"""The clocks by which the server times its rounds. One interface serves both real and simulated time."""

import time
from typing import Protocol

from umbel.common.storage.state import State

POLL_SECONDS = 0.3  # each poll costs the SuperLink a database query


class Clock(Protocol):
    """The interface of a run's clock, real or virtual."""

    kind: str  # for the run's readers: wall or virtual

    def now(self) -> float:
        """Return the seconds since the run began, without the time for which it was stopped."""

    def wait(self, until: float) -> None:
        """Wait until the time `until`, or return sooner if a reply may have come."""

    def state(self) -> State: ...

    def restore(self, state: State) -> None:
        """Continue from the checkpointed `state` of a real or virtual clock, or from zero if `state` is empty."""


class WallClock:
    """A clock that follows real time, and sleeps between polls for replies."""

    kind = "wall"

    def __init__(self) -> None:
        self._woke = 0.0
        self._zero = time.monotonic()

    def now(self) -> float:
        return time.monotonic() - self._zero

    def wait(self, until: float) -> None:
        time.sleep(max(0.0, min(until, self._woke + POLL_SECONDS) - self.now()))
        self._woke = self.now()

    def state(self) -> State:
        return {"now": self.now()}

    def restore(self, state: State) -> None:
        self._woke = state.get("now", 0.0)
        self._zero = time.monotonic() - self._woke
