"""Recording the runs that reach the SuperLink without passing the queue, such as those of `flwr run`."""

import time
from collections.abc import Collection
from pathlib import Path

from umbel.common.storage.trail import record
from umbel.transport.flower.control import Control

_ASK_SECONDS = 5


class OutsideRuns:
    """Compares the SuperLink's list of runs with those that the dispatcher has started, and records the others.

    The Control API doesn't say which account has started a run, so the lines are only marked as `noticed`.

    Args:
        state: The coordinator's state folder.
        control: A client of the SuperLink, which has only just started.
        own: The ids of the dispatcher's Flower runs. The dispatcher goes on adding to it.
    """

    def __init__(self, state: Path, control: Control, own: Collection[int]) -> None:
        self._state = state
        self._control = control
        self._own = own
        self._ended = {run.id for run in control.runs() if run.finished}  # those of earlier services, at first
        self._begun: set[int] = set()
        self._due = 0.0

    def notice_when_due(self) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _ASK_SECONDS
            self.notice()

    def notice(self) -> None:
        for run in self._control.runs():
            if run.id in self._own or run.id in self._ended:
                continue
            if run.id not in self._begun:
                record(self._state, "outside-run", run.out, noticed=True, flower_run=run.id, submitted=run.submitted_at)
                self._begun.add(run.id)
            if run.finished:
                record(self._state, "end-run", run.out, noticed=True, flower_run=run.id, state=run.outcome)
                self._ended.add(run.id)
