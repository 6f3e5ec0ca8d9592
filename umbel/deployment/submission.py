"""Handing a run folder to the SuperLink, and following the ServerApp's progress in that folder."""

import contextlib
import logging
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from umbel.common.config.schema import Config
from umbel.common.errors import RunError, UsageError
from umbel.deployment.coordinator import CoordinatorFolder
from umbel.deployment.flower_control import Control
from umbel.deployment.provisioning import template
from umbel.privacy.units import privacy_of
from umbel.server.folder import GOOD_ENDS, Record, RunFolder
from umbel.server.survey import read_survey
from umbel.strategies.recorder import log_event
from umbel.tasks.base import Task
from umbel.tasks.survey import Survey

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.3
_POLLS_FOR_EACH_ASK = 5  # of the SuperLink, which is dearer than a look at the folder


def submit_run(
    coordinator: CoordinatorFolder,
    run: RunFolder,
    *,
    own_ledger: bool = False,
    job: str = "",
    on_round: Callable[[Record, int], None] | None = None,
    watch: Callable[[], None] = lambda: None,
) -> None:
    """Submit `run` to the SuperLink, and follow it until it ends. Raise `RunError` unless it ends well.

    A `job` other than training is "adapt", "assess" or "survey".
    Ctrl-C stops the run. `watch` is called at each poll, and may raise too.
    """
    with contextlib.closing(coordinator.control()) as control:
        follower = _Follower(run, on_round)
        prefix = f"{job}_" if job else ""  # each job has its own keys in run.json
        with run.locked():
            _stop_runs(control, run)
            run.roll_back(run.checkpoint())
            run.set_status(**{f"{prefix}state": "submitted", f"{prefix}message": ""})
        follower.skip()
        advice = "" if job else f"{run.resuming(coordinator.path)} goes on from the last finished round."
        run_config = {"out": str(run.path), "ledger": "" if own_ledger else str(coordinator.ledger_path)}
        run_config["job"] = job
        try:
            flower_run = control.start({"pyproject.toml": template("app.toml").encode()}, run_config)
            _await_end(control, flower_run, run, follower, watch, prefix, advice)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                logger.warning("Stopping the run. %s", advice)
                with contextlib.suppress(OSError):
                    run.note_interrupt()
            with contextlib.suppress(RunError):
                _stop_runs(control, run)
            raise


def real_survey(coordinator: CoordinatorFolder, config: Config, task: Task, training: bool) -> Survey:
    """Return the statistics of the real sites' tables."""
    if "count" not in config.clients.model_fields_set:
        raise UsageError("The coordinator must know how many sites to wait for. Set clients.count.")
    with tempfile.TemporaryDirectory(dir=coordinator.state, prefix="survey-") as folder:
        run = RunFolder.create(Path(folder), config)
        run.set_status(training_rows=training)
        submit_run(coordinator, run, job="survey")
        return read_survey(run)


def _await_end(
    control: Control,
    flower_run: int,
    run: RunFolder,
    follower: "_Follower",
    watch: Callable[[], None],
    job: str,
    advice: str,
) -> None:
    for poll in range(1, 2**62):
        time.sleep(_POLL_SECONDS)
        watch()
        # The ServerApp holds the folder's lock for as long as it lives, so a crash shows here at once.
        over = run.status()[f"{job}state"] != "submitted" and not run.in_use()
        ended = poll % _POLLS_FOR_EACH_ASK == 0 and (report := control.runs(flower_run)[0]).finished
        follower.catch_up()
        if over or ended:
            status = run.status()
            if status[f"{job}state"] in GOOD_ENDS:
                return
            reason = status[f"{job}message"] or (report.details if ended else "") or "The ServerApp was stopped."
            raise RunError(f"{reason}\n{advice}".strip())


def _stop_runs(control: Control, run: RunFolder) -> None:
    for earlier in control.runs():
        if earlier.out == str(run.path) and not earlier.finished:
            control.stop(earlier.id)


class _Follower:
    """Passes on the rounds and events that the ServerApp logs."""

    def __init__(self, run: RunFolder, on_round: Callable[[Record, int], None] | None) -> None:
        self._run = run
        self._on_round = on_round
        self._config = run.config()
        self._secret = "sample" not in privacy_of(self._config).published
        self._rounds = self._events = 0

    def skip(self) -> None:
        self._rounds = len(self._run.metrics())
        self._events = len(self._run.events(secret=self._secret))

    def catch_up(self) -> None:
        for event in self._run.events(secret=self._secret, skip=self._events):
            self._events += 1
            log_event(event)
        for record in self._run.metrics(skip=self._rounds):
            self._rounds += 1
            if self._on_round:
                self._on_round(record, self._config.rounds)
