"""Works through a coordinator's queue, one run at a time, and restarts a run that has died."""

import contextlib
import logging
import time
from dataclasses import dataclass

from umbel.common.errors import RunError, UsageError
from umbel.common.storage.files import is_held
from umbel.common.storage.run_status import GOOD_ENDS, Record, job_key, last_round, read_status, update_status
from umbel.common.storage.trail import record, record_or_warn
from umbel.deployment.provisioning import template
from umbel.deployment.run_queue import Entry, job_name
from umbel.deployment.superlink import SuperLink, backoff

logger = logging.getLogger(__name__)

_ASK_SECONDS = 2  # between queries to the SuperLink, which cost more than reading the run's folder
_STUCK_SECONDS = 30  # how long a ServerApp may outlive its Flower run before it counts as hung


@dataclass
class _Progress:
    """The dispatcher's bookkeeping for the queue entry that it is working on."""

    entry: Entry
    flower_run: int | None = None
    link_starts: int = 0  # how often the SuperLink had been started when the Flower run began
    not_before: float = 0.0
    seen_alive: float = 0.0  # when the SuperLink last listed the Flower run as unfinished
    restarts: int = 0  # since the run last finished a round
    round: int = 0
    is_start_recorded: bool = False  # while the SuperLink has yet to accept the start, which is tried at every step


class Dispatcher:
    """Starts the queued runs on the SuperLink one at a time, and restarts those that crash. Call `step` regularly."""

    def __init__(self, link: SuperLink, *, restarts: int, quiet: bool = False) -> None:
        """Set up a dispatcher for the queue of `link`'s coordinator.

        Args:
            link: The running SuperLink.
            restarts: How many times in a row a run may be restarted without finishing a round.
            quiet: Whether to log progress at the DEBUG level instead of INFO.
        """
        self._link = link
        self._coordinator = link.folder
        self._limit = restarts
        self._level = logging.DEBUG if quiet else logging.INFO
        self._current: _Progress | None = None
        self.restarts = 0  # of all runs
        self.flower_runs: set[int] = set()  # the ids of those that this dispatcher has started

    def step(self) -> None:
        """Start, restart or remove the first entry of the queue if that is due. This never waits for a run to end."""
        if self._current and not self._current.entry.is_queued():
            logger.log(self._level, "%s was stopped.", self._current.entry.folder)
            self._stop(self._current)
            self._finish(self._current, "interrupted")
        if self._current is None:
            self._current = next(map(_Progress, self._coordinator.queue.entries()), None)
        if (current := self._current) is None:
            return
        try:
            if not (current.entry.folder / "run.json").exists():
                raise UsageError("It has been moved or deleted.", code="run-folder-missing")
            if current.flower_run is None:
                self._start_when_due(current)
            elif self._has_ended(current, current.flower_run):
                self._settle(current, read_status(current.entry.folder))
        except (UsageError, PermissionError) as error:
            logger.warning("%s is dropped from the queue. %s", current.entry.folder, error)
            self._stop(current)
            self._finish(current, "dropped")

    def _start_when_due(self, current: _Progress) -> None:
        entry = current.entry
        if time.monotonic() < current.not_before or is_held(entry.folder):
            return
        if (state := read_status(entry.folder).get(job_key(entry.job, "state"))) in GOOD_ENDS:
            self._finish(current, state)  # it ended under an earlier server
            return
        self._record(entry, state="submitted", outage=False)
        ledger = "" if entry.own_ledger else str(self._coordinator.ledger_path)
        run_config = {"out": str(entry.folder), "ledger": ledger, "job": entry.job}
        self._link.control.stop_runs(entry.folder)
        if not current.is_start_recorded:
            record(self._coordinator.state, "start-run", entry.folder, job=job_name(entry.job))
            current.is_start_recorded = True
        current.flower_run = self._link.control.start({"pyproject.toml": template("app.toml").encode()}, run_config)
        current.is_start_recorded = False
        self.flower_runs.add(current.flower_run)
        current.link_starts = self._link.starts
        current.seen_alive = time.monotonic()
        logger.log(self._level, "Started %s%s.", entry.folder, f" ({entry.job})" if entry.job else "")

    def _has_ended(self, current: _Progress, flower_run: int) -> bool:
        """Return whether the entry's ServerApp has ended. Restart the SuperLink if the ServerApp hangs.

        A ServerApp holds its run folder's lock while it works, so most crashes show there without asking the SuperLink.
        """
        entry = current.entry
        begun = read_status(entry.folder).get(job_key(entry.job, "state")) != "submitted"
        held = is_held(entry.folder)
        if not held and (begun or current.link_starts != self._link.starts):
            return True
        if time.monotonic() < current.seen_alive + _ASK_SECONDS:
            return False
        if not self._link.control.runs(flower_run)[0].finished:
            current.seen_alive = time.monotonic()
            return False
        if held and time.monotonic() > current.seen_alive + _STUCK_SECONDS:
            current.seen_alive = time.monotonic()
            self._link.restart("The ServerApp has stopped answering.")
        return not held

    def _settle(self, current: _Progress, status: Record) -> None:
        """Handle a ServerApp that has ended: remove its entry if the run is over, or else schedule a restart."""
        entry = current.entry
        state, message, outage = (status.get(job_key(entry.job, key)) for key in ("state", "message", "outage"))
        if state in GOOD_ENDS:
            logger.log(self._level, "%s has %s.", entry.folder, state)
            self._finish(current, state)
            return
        same_link = current.link_starts == self._link.starts
        reported_failure = state == "failed" and same_link
        if reported_failure:
            reason = message
        else:
            reason = "The ServerApp was stopped." if same_link else "The SuperLink was restarted."
        if (reached := last_round(entry.folder)) > current.round:
            current.round = reached
            current.restarts = 0
        self._stop(current)
        if (reported_failure and not outage) or current.restarts >= self._limit:
            tried = f" It was restarted {current.restarts} time(s) in vain." if current.restarts else ""
            self._record(entry, state="failed", message=f"{reason}{tried}")
            logger.log(self._level, "%s has failed. %s%s", entry.folder, reason, tried)
            self._finish(current, "failed")
            return
        pause = backoff(current.restarts)
        news = f"{reason} The run goes on in {pause} s: restart {current.restarts + 1} of {self._limit}."
        self._record(entry, state="submitted", message=news)  # first, so that a full disk uses up no restart
        logger.warning("%s: %s", entry.folder, news)
        self.restarts += 1
        current.restarts += 1
        current.flower_run = None
        current.not_before = time.monotonic() + pause

    def _record(self, entry: Entry, **changes: object) -> None:
        update_status(entry.folder, **{job_key(entry.job, key): value for key, value in changes.items()})

    def _stop(self, current: _Progress) -> None:
        with contextlib.suppress(RunError):
            self._link.control.stop_runs(current.entry.folder)

    def _finish(self, current: _Progress, state: str) -> None:
        entry = current.entry
        record_or_warn(self._coordinator.state, "end-run", entry.folder, job=job_name(entry.job), state=state)
        entry.remove()
        self._current = None
