"""Putting a run folder in the coordinator's queue, and following the ServerApp's progress in that folder."""

import contextlib
import datetime
import logging
import shlex
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from umbel.common.config.schema import Config
from umbel.common.errors import RunError, StopEarly, Terminated, UsageError
from umbel.common.storage.run_status import GOOD_ENDS, Record, job_key
from umbel.common.storage.trail import record, record_or_warn
from umbel.common.version import VERSION
from umbel.compatibility import require_no_simulation_keys
from umbel.deployment.coordinator import CoordinatorFolder
from umbel.deployment.run_queue import Entry, RunQueue, job_name
from umbel.deployment.stopping import stop_run
from umbel.experiment import before_statistics
from umbel.privacy.units import privacy_of
from umbel.reports.cohort import read_cohort
from umbel.server.demands import read_demands
from umbel.server.folder import RunFolder
from umbel.server.logs import Tail
from umbel.server.sites.exchange import listed
from umbel.server.sites.recorder import Event, log_event
from umbel.server.statistics import WANTS_STATISTICS, read_survey
from umbel.statistics.cohort.models import Cohort
from umbel.tasks.base import Task
from umbel.tasks.tables.survey import Survey

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.3
_ABSENCE_SECONDS = 120  # how long to wait for a stopped `umbel serve`, which a service manager may restart


def require_serving(coordinator: CoordinatorFolder) -> None:
    """Raise `RunError` unless `umbel serve` is running for this coordinator and is ready for runs."""
    with contextlib.closing(coordinator.control()) as control:
        control.nodes()
    if not coordinator.queue.is_served():
        raise RunError(
            "`umbel serve` is still starting, or was started before Umbel was upgraded. Restart it if so.",
            code="not-serving",
        )
    if (serving := coordinator.serving_version()) != VERSION:
        raise RunError(
            f"`umbel serve` is Umbel {serving}, and this command is Umbel {VERSION}. Start both from one installation.",
            code="other-version-serving",
        )


def submit_run(
    coordinator: CoordinatorFolder,
    run: RunFolder,
    *,
    own_ledger: bool = False,
    job: str = "",
    on_round: Callable[[Record, int], None] | None = None,
    watch: Callable[[], None] = lambda: None,
    outlives_caller: bool = True,
) -> None:
    """Queue a job on `run` and wait until it ends. Raise `RunError` if it fails.

    Ctrl-C stops the run. Whatever else ends the wait, such as a closed pipe or an error in `on_round`, leaves it going.

    Args:
        coordinator: The folder of the coordinator whose `umbel serve` does the work.
        run: The run's folder.
        own_ledger: Whether the run keeps its own privacy ledger instead of using the coordinator's.
        job: "" for training, or else "adapt", "assess", "survey" or "cohort".
        on_round: Called with each finished round's metrics and the total number of rounds.
        watch: Called at each poll. An exception from it ends the wait.
        outlives_caller: False if the job's folder or its coordinator ends with the caller, so that the job must too.
    """
    require_no_simulation_keys(run.config())
    require_serving(coordinator)
    queue = coordinator.queue
    ahead = queue.entries()
    if any(entry.folder == run.path for entry in ahead):
        raise UsageError(
            f"{run.path} is in the queue already. `umbel status` shows how it stands.", code="already-queued"
        )
    with run.locked():
        run.roll_back(run.checkpoint(), for_training=not job)
        run.take_stop()
        _note_submission(coordinator, run, job)
    follower = _Follower(run, job, on_round, coordinator)
    advice = "" if job else f"{run.resuming(coordinator.path)} goes on from the last finished round."
    entry = queue.add(run.path, job, own_ledger=own_ledger)
    if ahead:
        logger.info("It is queued behind %d run(s).", len(ahead))
    try:
        ended = _follow(entry, queue, follower, watch)
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) and not isinstance(error, Terminated):
            stop_run(coordinator, run.path, by="Ctrl-C")
            logger.warning("The run is stopped. %s", advice)
        elif not outlives_caller:
            stop_run(coordinator, run.path, by="the end of its command")
        elif entry.is_queued():
            command = shlex.join(["umbel", "stop", str(run.path), "--coordinator", str(coordinator.path)])
            logger.warning("The run goes on. `%s` stops it.", command, extra={"code": "run-goes-on"})
        raise
    if not ended:
        raise RunError(
            "`umbel serve` has stopped. The run stays in the queue, and goes on when that starts again.",
            code="serve-stopped",
        )
    state, message = (run.status().get(job_key(job, key)) for key in ("state", "message"))
    if state not in GOOD_ENDS and run.interrupt_noted():
        raise RunError(f"The run was stopped with `umbel stop`.\n{advice}".strip(), code="run-stopped")
    if state not in GOOD_ENDS:
        reason = message if state == "failed" else "The run has left the queue. The log of `umbel serve` says why."
        raise RunError(f"{reason}\n{advice}".strip(), code="run-failed")


def _note_submission(coordinator: CoordinatorFolder, run: RunFolder, job: str) -> None:
    """Record a job's submission in the audit trail and then in run.json, whose `submitted` is that of the first."""
    status = run.set_status()
    is_resumed = not job and "state" in status
    name = "resume" if is_resumed else job_name(job)
    record(coordinator.state, "submit", run.path, job=name, run=status["id"], task=run.config().task.name)
    changes = {job_key(job, "state"): "submitted", job_key(job, "message"): ""}
    if not job and not is_resumed:
        changes["submitted"] = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    run.set_status(**changes)


def real_survey(coordinator: CoordinatorFolder, config: Config, task: Task, training: bool) -> Survey:
    """Collect the federated statistics of the real sites' tables, as a job in the coordinator's queue.

    A real site uses its own task settings in place of `task`, and always describes all its rows. With `training`, a
    study that needs no statistics asks only for the findings.
    """
    if not privacy_of(config).lets_leave("statistics"):  # a private study learns nothing of the tables
        return Survey([], {})
    with _job_before_run(coordinator, config, "survey", **{WANTS_STATISTICS: not training}) as run:
        return read_survey(run)


def real_cohort(coordinator: CoordinatorFolder, config: Config) -> Cohort | None:
    """Describe the cohort of a study that the real sites have admitted, as a job in the coordinator's queue."""
    with _job_before_run(coordinator, config, "cohort") as run:
        return read_cohort(run.path)


def real_demands(coordinator: CoordinatorFolder, config: Config) -> dict[str, bool | None]:
    """Return whether each of an experiment's real sites demands secure aggregation, or None if it doesn't answer."""
    require_serving(coordinator)
    with _job_before_run(coordinator, config, "poll") as run:
        return read_demands(run)


@contextlib.contextmanager
def _job_before_run(coordinator: CoordinatorFolder, config: Config, job: str, **status: bool) -> Iterator[RunFolder]:
    """Have the coordinator do a job for an experiment that has no run yet, and yield the folder with its result.

    `status` goes into that folder's run.json, where the job finds it.
    """
    study = before_statistics(config)
    with tempfile.TemporaryDirectory(dir=coordinator.state, prefix=f"{job}-") as folder:
        run = RunFolder.create(Path(folder), study)
        run.set_status(**status)
        submit_run(coordinator, run, job=job, outlives_caller=False)
        yield run


def _follow(entry: Entry, queue: RunQueue, follower: "_Follower", watch: Callable[[], None]) -> bool:
    """Relay a job's progress until it ends. Return False if `umbel serve` stops and doesn't come back in time."""
    served_at = time.monotonic()
    while time.monotonic() < served_at + _ABSENCE_SECONDS:
        time.sleep(_POLL_SECONDS)
        watch()
        queued = entry.is_queued()
        follower.catch_up()
        if not queued:
            return True
        served = queue.is_served()
        follower.note_service(served)
        if served:
            served_at = time.monotonic()
    return False


class _Follower:
    """Tails a run's folder: calls `on_round` for each new round, and logs events, waits and restarts."""

    def __init__(
        self, run: RunFolder, job: str, on_round: Callable[[Record, int], None] | None, coordinator: CoordinatorFolder
    ) -> None:
        self._run = run
        self._notices = coordinator.notices
        self._awaited: list[str] = []
        self._state = coordinator.state
        self._job = job
        self._on_round = on_round
        self._config = run.config()
        self._events = [Tail(run.log_path("events.jsonl", secret)) for secret in (False, True)]
        self._metrics = Tail(run.log_path("metrics.jsonl", False))
        self._round = len(run.metrics())
        self._news = ""
        self._served = True

    def note_service(self, served: bool) -> None:
        if self._served and not served:
            logger.warning("`umbel serve` has stopped. Waiting up to %d s for it to start again.", _ABSENCE_SECONDS)
        self._served = served

    def catch_up(self) -> None:
        for events in self._events:
            for line in events.new_lines():
                log_event(Event(**line))
        self._tell_of_approvals()
        for metrics in self._metrics.new_lines():
            if metrics["round"] > self._round and self._on_round:  # a restart may log a round a second time
                try:
                    self._on_round(metrics, self._config.rounds)
                except StopEarly as stop:
                    record_or_warn(self._state, "stop", self._run.path, by="StopEarly")
                    self._run.ask_to_stop(str(stop))
            self._round = max(self._round, metrics["round"])
        status = self._run.status()
        news = status.get(job_key(self._job, "message"), "")
        if news and news != self._news and status.get(job_key(self._job, "state")) == "submitted":
            logger.warning("%s", news)
        self._news = news

    def _tell_of_approvals(self) -> None:
        awaited = self._notices.awaited(self._run.path)
        if awaited and awaited != self._awaited:
            logger.warning(
                "Approval is awaited from %s. At each site, the operator runs `umbel site --pending FOLDER` and then "
                "`umbel site --approve ID FOLDER`.",
                listed(awaited),
                extra={"code": "approval-awaited"},
            )
        self._awaited = awaited
