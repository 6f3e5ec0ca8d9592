"""The run: round after round of a strategy, each evaluated, logged and committed."""

import contextlib
import json
import logging
import math
import time
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid

from umbel.common.config.settings import suggest
from umbel.common.errors import Outage, RunError, StopEarly, UsageError, as_run_error
from umbel.common.model.layout import Weights
from umbel.common.storage.files import safe_name, write_atomic
from umbel.common.storage.metrics import SCORED_ON
from umbel.common.storage.run_status import GOOD_ENDS, VERSIONS_NAME, Display, Record
from umbel.common.storage.state import State
from umbel.common.wire.clock import Clock
from umbel.privacy.adaptive import CLIP
from umbel.privacy.budget import BudgetSpent
from umbel.privacy.ledger import Ledger
from umbel.privacy.secure_sum.log import SumLog
from umbel.reports import write_report
from umbel.server.assessment import Assessment
from umbel.server.commits import Commits
from umbel.server.delivery import deliver
from umbel.server.evaluator import CentralEvaluator
from umbel.server.folder import RunFolder
from umbel.server.guarantee import describe_guarantee
from umbel.server.resuming import require_same_experiment
from umbel.server.sites.exchange import Member
from umbel.server.sites.recorder import SERVER, Event, RoundRecorder, log_event
from umbel.server.sites.roster import audience
from umbel.server.tracking import Trackers
from umbel.server.warm_start import warmed
from umbel.strategies.kinds import build_strategy
from umbel.strategies.session import Resample, ServerSession
from umbel.studies.definition import model_definition
from umbel.tasks.models import dump_model
from umbel.tasks.scoring import direction

logger = logging.getLogger(__name__)


class Coordinator:
    """Takes a run folder from its last checkpoint to its last round, over any Grid. The caller holds its lock."""

    def __init__(
        self,
        run: RunFolder,
        evaluator: CentralEvaluator,
        *,
        clock: Clock,
        ledger_path: Path | None = None,
        superlink: bool = False,
    ) -> None:
        """`superlink` says that replies wait at a SuperLink until they are pulled."""
        self._run = run
        self._evaluator = evaluator
        self._config = evaluator.config
        self._privacy = evaluator.context.privacy
        self._secret = "sample" not in self._privacy.published
        checkpoint = run.checkpoint()
        run.roll_back(checkpoint)
        self._superlink = superlink
        self._outage = False
        self._early = ""  # why the run has ended before its last round, if it was asked to
        self._clock = clock
        self._clock_state = checkpoint["clock"] if checkpoint else {}
        self._round = 0
        self._best = dict[str, Any]()
        if checkpoint:
            require_same_experiment(checkpoint["config"], self._config)
            if checkpoint["fingerprint"] != evaluator.context.fingerprint:
                raise UsageError(
                    "The model's tensors or its frozen weights are not those that this run began with. Restore them."
                )
            self._round = checkpoint["round"]
            self._best = checkpoint["best"]
            self._weights = Weights(**checkpoint["weights"]).to(evaluator.context.device)
        else:
            self._weights = warmed(evaluator.context, self._config, evaluator.first_weights())
        self._commits = Commits(run.checkpoint_path, self._round)
        self._recorder = RoundRecorder(self._notify)
        self._warn_once = cache(logger.warning)
        plan = run.plan(self._config)
        self._budget = self._privacy.open_budget(self._config, run, lambda: Ledger(ledger_path or run.ledger_path))
        self._session = ServerSession(
            self._config,
            plan,
            evaluator.context,
            self._weights,
            clock=clock,
            recorder=self._recorder,
            budget=self._budget,
            sums=SumLog(run),
            pulls_singly=superlink and evaluator.context.is_large,
        )
        self._strategy = build_strategy(self._session, self._weights)
        if checkpoint:
            self._strategy.restore(checkpoint["strategy"])
            self._session.accepted = run.accepted(checkpoint)
            self._session.trainers = run.trainers()
            self._write_models()
            for name, before in checkpoint["code"].items():
                if evaluator.context.own_code.get(name) != before:
                    detail = f"the module of {name} has changed since the last round, and the run goes on with it"
                    self._notify(Event(self._round + 1, "differs", "", detail))

    def run(
        self,
        grid: Grid,
        *,
        on_round: Callable[[Record, int], None] | None = None,
        probe: Callable[[], dict[str, float]] = dict,
    ) -> None:
        """Play the remaining rounds. `probe` gives metrics of the last round that only a simulation can know."""
        self._evaluator.context.rest()
        self._run.set_status(state="running", message="", clock=self._clock.kind)
        state = "finished"
        message = ""
        trackers = Trackers(self._run, self._config)
        try:
            if self._round < self._config.rounds:
                members = self._session.gather(grid, self._round + 1)
                if not self._round:
                    self._require_consent_to_start(members)
            self._tick = time.monotonic()
            self._clock.restore(self._clock_state)  # only now, so that the wait for the sites doesn't count
            self._look_at_time()
            if reason := self._play_all(grid, trackers, on_round, probe):
                state = "stopped"
                message = f"Stopped after round {self._round}: {reason}."
            elif self._early:
                message = f"Ended early, after round {self._round}: {self._early}."
            self._require_an_update()
            with as_run_error():
                self._assess(grid)
                self._deliver(grid)
        except OSError as error:
            state = "failed"
            self._outage = True
            message = f"{error}. The checkpoint of round {self._commits.round} is whole."
            raise RunError(message) from error
        except BaseException as error:
            state, message = self._run.ending(error)
            self._outage = isinstance(error, Outage)
            if self._privacy.adds_noise and error.__cause__ and state == "failed":  # its words may quote a record
                message = "An exception stopped the run. Its words are not kept, since this run is private."
            raise
        finally:
            self._conclude(state, message)
            trackers.close(failed=state not in GOOD_ENDS)

    def _play_all(
        self,
        grid: Grid,
        trackers: Trackers,
        on_round: Callable[[Record, int], None] | None,
        probe: Callable[[], dict[str, float]],
    ) -> str:
        """Play the remaining rounds, and return why some are left, if any are."""
        try:
            while self._round < self._config.rounds and not self._timed_out:
                self._require_no_early_end()
                with contextlib.suppress(Resample):
                    with as_run_error():
                        record = self._play(grid, self._round + 1, probe)
                    trackers.log(record)
                    if on_round:
                        if not isinstance(on_round, Display):
                            self._commits.wait()
                        on_round(record, self._config.rounds)
        except BudgetSpent as error:
            return str(error)
        except StopEarly as stop:
            if self._round < self._config.rounds:
                self._early = str(stop) or "on_round asked for it"
            return ""
        finally:
            self._commits.wait()
        return "the clock reached time_limit" if self._round < self._config.rounds else ""

    def _require_consent_to_start(self, members: Sequence[Member]) -> None:
        """Refuse to send the sites first weights that are one real site's own model, unless that site consents."""
        start = self._config.start_from
        if start is None:
            return
        earlier = RunFolder(start if start.is_dir() else start.parent)
        if earlier.status().get("sites") != "real":
            return
        owner = earlier.sole_trainer()
        if owner != self._config.strategy.only_site and (reasons := audience(members, owner)[1]):
            raise RunError(f"start_from is one site's own model, and {min(reasons.values())}.")

    def _require_no_early_end(self) -> None:
        if self._superlink and (reason := self._run.take_stop()) is not None:
            raise StopEarly(reason)
        patience = self._config.evaluate.patience
        scored = self._config.evaluate.every and self._round % self._config.evaluate.every == 0
        if patience and self._best and scored and self._round - self._best["round"] >= patience:
            if "test_" in self._best["figure"] and not self._config.evaluate.best:
                raise UsageError(
                    "evaluate.patience would stop on the test data, since this run has no validation scores."
                )
            raise StopEarly(f"{self._best['figure']} has not improved since round {self._best['round']}")

    def _require_an_update(self) -> None:
        """Fail a run whose model no site has had a part in. A secret sample may well be empty by chance."""
        rounds = self._run.metrics(secret=self._secret)
        if not rounds or any(line["clients"] for line in rounds):
            return
        if not self._secret or any(line["set_aside"] for line in rounds):
            raise RunError(f"No site sent an update in any of the {len(rounds)} round(s). The run's events say why.")

    def _deliver(self, grid: Grid) -> None:
        if self._superlink and self._round:
            self._run.set_status(guarantee=describe_guarantee(self._config, self._budget, self._session.sums))
            deliver(self._run, self._session, grid, self._session.last_call(grid, self._round), self._round)

    def _assess(self, grid: Grid) -> None:
        """Write each site's results for the last model, unless they are there already."""
        if not (self._config.evaluate.sites and self._round) or self._run.site_results().get("round") == self._round:
            return
        session = self._session
        members, absent = session.audience(session.last_call(grid, self._round))
        asker = Assessment(self._config, session.context, session.roster.plan_digest, session.accepted, self._clock)
        self._run.write_site_results(asker.results(grid, members, self._round, self._weights, absent))

    def _play(self, grid: Grid, number: int, probe: Callable[[], dict[str, float]]) -> Record:
        strategy = self._strategy
        self._evaluator.context.rest()
        strategy.begin_round(number, self._weights, grid)
        weights, training = strategy.end_round(number, strategy.collect(grid))
        of_sample: Record = {**training, **probe()}
        public: Record = dict(self._budget.metrics())
        if self._config.privacy.clip_quantile and CLIP in of_sample:  # it follows from noised counts alone
            public[CLIP] = of_sample[CLIP]
        self._look_at_time()
        if self._evaluates(number):
            strategy.begin_evaluation(number, weights, grid)
            public |= {**self._evaluator.score(weights), **strategy.aggregate_evaluate(number, strategy.collect(grid))}
            self._consider(number, public)
        transfers = self._recorder.take_transfers()
        of_sample["bytes_up"] = sum(transfer.bytes for transfer in transfers if transfer.receiver == SERVER)
        of_sample["bytes_down"] = sum(transfer.bytes for transfer in transfers if transfer.sender == SERVER)
        now = time.monotonic()
        seconds = now - self._tick
        self._tick = now
        clock = self._clock.state()
        times = {"seconds": round(seconds, 6), "clock": round(clock["now"], 6)}
        record = {"round": number, **times, **of_sample}
        shown = {"round": number, **dict.fromkeys(times)} if self._secret else record  # a time tells of the sample
        shown = shown | public
        with self._commits.writing(number, overlap=self._can_be_lost(number)) as checkpoint:
            if self._secret:
                self._run.log_metrics(record, secret=True)
            self._run.log_traffic(number, transfers, secret=self._secret)
            self._run.log_participation(number, self._recorder.participation, secret=self._secret)
            self._run.log_metrics(shown)
            self._write_checkpoint(checkpoint, {"round": number, "clock": clock, "weights": vars(weights)})
            self._round = number
            self._weights = weights
            self._write_models()
        return shown

    def _write_checkpoint(self, path: Path, state: State) -> None:
        context = self._evaluator.context
        state = state | {"best": self._best, "config": self._config.table(), "strategy": self._strategy.state()}
        state |= {"fingerprint": context.fingerprint, "code": context.own_code}
        state["definition"] = model_definition(context.task, context.model)
        self._run.write_checkpoint(path, state, self._session.accepted.take_changes())

    def _can_be_lost(self, number: int) -> bool:
        """Return whether a crash may undo this round even after the next has begun, since it would only be repeated.

        That takes sites that remember nothing of it, and an earlier checkpoint from which its model files follow.
        """
        config = self._config
        remembered = self._superlink or self._evaluator.context.sites_keep_state
        recorded = config.privacy.on or config.secure_aggregation.enabled
        new_file = number in (1, self._best.get("round"), *config.evaluate.snapshots)
        return not (remembered or recorded or new_file)

    def _look_at_time(self) -> None:
        """Check the time limit once a round, before its evaluation, so that the last round is always evaluated."""
        self._timed_out = self._clock.now() >= (self._config.time_limit or math.inf)

    def _evaluates(self, number: int) -> bool:
        every = self._config.evaluate.every
        if number == self._config.rounds or self._timed_out or (every and number % every == 0):
            return True
        return self._budget.nearly_spent()

    def _consider(self, number: int, metrics: Record) -> None:
        """Note this round if it is the best so far, judged on validation data where there is any."""
        task = self._evaluator.context.task
        chosen = self._config.evaluate.best
        prefixes = ("val", "site_val", "test", "site_test")
        # Under a secure sum the sites' AUROCs have only a mean, which is named apart.
        usual = [f"{prefix}_{kind}{task.headline}" for prefix in prefixes for kind in ("", "mean_")]
        name = next(filter(metrics.__contains__, [chosen] if chosen else usual), None)
        if chosen and name is None and not chosen.startswith("site_"):  # sites may just have failed this time
            raise UsageError(f"evaluate.best = {chosen!r} is not a figure of this run. {suggest(chosen, metrics)}")
        if name is None and not chosen and (scores := [each for each in metrics if each.startswith(SCORED_ON)]):
            self._warn_once(f"No best model is kept: the task's headline, {task.headline!r}, is none of {scores}.")
        if name is None or not math.isfinite(metrics[name]):
            return
        sign = direction(task, name)
        if self._best.get("figure") != name or sign * metrics[name] > sign * self._best["value"]:
            self._best = {"round": number, "figure": name, "value": metrics[name], "lowest": sign < 0}

    def _write_models(self) -> None:
        """Write the model files. They follow from the checkpoint, so after a crash they are simply written again."""
        content = dump_model(self._evaluator.context, self._weights)
        write_atomic(self._run.model_path, content)
        if self._best.get("round") == self._round:
            write_atomic(self._run.best_path, content)
        if self._round in self._config.evaluate.snapshots:
            write_atomic(self._run.path / "snapshots" / f"round-{self._round}.safetensors", content)

    def _notify(self, event: Event) -> None:
        if self._run.interrupt_noted():  # Flower drops a stopped run's messages, which is no fault of the site
            raise RunError("The run was interrupted.")
        self._run.log_event(event, secret=self._secret)
        log_event(event)
        if event.kind == "joined" and self._recorder.versions:
            write_atomic(self._run.path / VERSIONS_NAME, json.dumps(self._recorder.versions).encode())

    def _conclude(self, state: str, message: str) -> None:
        context = self._evaluator.context
        context.layout.write(context.model, self._weights)  # the task may have kept the model that it built
        guarantee = describe_guarantee(self._config, self._budget, self._session.sums)
        status = {"state": state, "message": message, "round": self._round, "best": self._best, "guarantee": guarantee}
        if self._superlink:
            status["outage"] = self._outage
        try:
            self._run.set_status(**status)
            for name, picture in self._evaluator.overlays(self._weights).items() if self._run.ended_well() else ():
                write_atomic(self._run.path / "overlays" / f"{safe_name(name)}.png", picture)
            write_report(self._run, self._config, status)
        except OSError as error:  # a full disk has been reported already, and must not hide that report
            logger.warning("The report can't be written: %s", error)
