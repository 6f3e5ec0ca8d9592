"""The loop of a run, which has a strategy play round after round, and evaluates, logs and checkpoints each."""

import contextlib
import json
import logging
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from umbel import assembly
from umbel.common.errors import Outage, RunError, StopEarly, as_run_error
from umbel.common.model.layout import Weights
from umbel.common.storage.files import write_atomic
from umbel.common.storage.run_status import GOOD_ENDS, VERSIONS_NAME, Display, Record
from umbel.common.version import VERSION
from umbel.compatibility import unsound_reasons
from umbel.privacy.adaptive import CLIP
from umbel.privacy.budget import BudgetSpent
from umbel.privacy.ledger import Ledger
from umbel.privacy.secure_sum.log import SumLog
from umbel.server.callbacks import Callback, ConsentToStart, DescribeCohort, FinalEvaluation, Patience
from umbel.server.ending import write_ending
from umbel.server.evaluator import CentralEvaluator
from umbel.server.folder import RunFolder
from umbel.server.progress import Progress
from umbel.server.scoring.threshold import pick_threshold
from umbel.server.sites.asker import Resample
from umbel.server.sites.federation import Federation
from umbel.server.sites.recorder import SERVER, Event, RoundRecorder, log_event
from umbel.server.tracking import Trackers
from umbel.strategies.base import BaseStrategy
from umbel.strategies.fedbuff import FedBuffStrategy
from umbel.strategies.learners.update_sums import Tap
from umbel.strategies.quafl import QuaflStrategy
from umbel.strategies.sync import SyncStrategy
from umbel.transport.base import Transport

logger = logging.getLogger(__name__)

STRATEGIES: dict[str, Callable[..., BaseStrategy]] = {
    "sync": SyncStrategy,
    "fedbuff": FedBuffStrategy,
    "quafl": QuaflStrategy,
}
OnRound = Callable[[Record, int], None]


class Coordinator:
    """Takes a run from its last checkpoint to its last round, over any transport. The caller holds the folder's lock.

    Args:
        folder: The run's folder.
        evaluator: The server's copy of the model, with its test data.
        transport: Carries the messages to the sites.
        ledger_path: The coordinator's privacy ledger, if it is not the folder's own.
        callbacks: What else happens around the rounds, such as the delivery of the model to real sites.
        observers: Builds a simulation's observers, which see each site's update.
    """

    def __init__(
        self,
        folder: RunFolder,
        evaluator: CentralEvaluator,
        transport: Transport,
        *,
        ledger_path: Path | None = None,
        callbacks: Sequence[Callback] = (),
        observers: Callable[[Federation], Sequence[Tap]] = lambda federation: (),
    ) -> None:
        self.folder = folder
        self.evaluator = evaluator
        self.config = config = evaluator.config
        self._privacy = evaluator.context.privacy
        self._secret = not self._privacy.publishes("sample")
        self._unsound = [conflict.reason for conflict in unsound_reasons(config)]
        self._callbacks = [ConsentToStart(), FinalEvaluation(), DescribeCohort(), *callbacks, Patience()]
        self._clock = transport.clock
        self._recorder = RoundRecorder(self._notify)
        self.progress = progress = Progress(folder, evaluator, self._unsound)
        self.sums = SumLog(folder)
        plan = folder.plan(config)
        budget = self._privacy.open_budget(config, folder, lambda: Ledger(ledger_path or folder.ledger_path))
        self.federation = federation = assembly.open_federation(
            config,
            plan,
            evaluator.components,
            progress.weights,
            transport,
            self._recorder,
            sums=self.sums,
            budget=budget,
        )
        learner = assembly.server_learner(federation, observers(federation))
        self.strategy = STRATEGIES[config.strategy.name](federation, learner)
        progress.restore(self.strategy)

    def run(self, *, on_round: OnRound | None = None) -> None:
        """Play the remaining rounds, and end the run with its report. `on_round` gets each round's metrics."""
        self.evaluator.context.rest()
        marks = {"unsound": self._unsound} if self._unsound else {}
        versions = {VERSION: self.progress.round + 1} | self.folder.status().get("umbel", {})  # with their first rounds
        self.folder.set_status(state="running", message="", clock=self._clock.kind, umbel=versions, **marks)
        status: Record = {"state": "interrupted", "message": ""}  # stands if Ctrl-C breaks off an `except` block
        outage = False
        trackers = Trackers(self.folder, self.config, self.progress.round + 1)
        try:
            self._start()
            ending = self._play_all(trackers, on_round)
            self._require_an_update()
            with as_run_error():
                for callback in self._callbacks:
                    callback.after_rounds(self)
            status = ending
        except OSError as error:
            outage = True
            message = f"{error}. The checkpoint of round {self.progress.committed} is whole."
            status = {"state": "failed", "message": message}
            raise RunError(message, code="disk-failed") from error
        except BaseException as error:
            state, message = self.folder.ending(error)
            outage = isinstance(error, Outage)
            if error.__cause__ and state == "failed" and not self._privacy.publishes("exceptions"):
                message = "An exception stopped the run. Its words are not kept, since this run is private."
            status = {"state": state, "message": message}
            raise
        finally:
            if self.folder.status().get("sites") == "real":  # `umbel serve` starts such a run again after an outage
                status["outage"] = outage
            write_ending(self, status)
            trackers.close(failed=status["state"] not in GOOD_ENDS)

    def _start(self) -> None:
        """Wait for the sites, and only then start the run's clock, so that the wait doesn't count."""
        if self.progress.round < self.config.rounds and not self.strategy.learner.is_done:
            members = self.federation.gather(self.progress.round + 1)
            if self.federation.roster.faulty:
                self.folder.set_status(faulty=sorted(self.federation.roster.faulty))
            for callback in self._callbacks:
                callback.before_rounds(self, members)
        self._tick = time.monotonic()
        self._clock.restore(self.progress.clock_state)
        self._check_time_limit()

    def _play_all(self, trackers: Trackers, on_round: OnRound | None) -> Record:
        """Play the remaining rounds, and return the `state` and the `message` that the run ends with."""
        progress = self.progress
        rounds = self.config.rounds
        learner = self.strategy.learner
        try:
            while progress.round < rounds and not (self._timed_out or learner.is_done):
                for callback in self._callbacks:
                    callback.before_round(self)
                with contextlib.suppress(Resample):
                    with as_run_error():
                        record = self._play(progress.round + 1)
                    trackers.log(record)
                    if on_round:
                        if not isinstance(on_round, Display):  # a user's callback may read the round's files
                            progress.wait()
                        on_round(record, progress.round if learner.is_done else rounds)
        except BudgetSpent as error:
            return {"state": "stopped", "message": f"Stopped after round {progress.round}: {error}."}
        except StopEarly as stop:
            if progress.round < rounds:
                reason = str(stop) or "on_round asked for it"
                return {"state": "finished", "message": f"Ended early, after round {progress.round}: {reason}."}
        finally:
            progress.wait()
        reason = learner.why_unfinished()
        if progress.round < rounds and not learner.is_done:
            reason = "the clock reached time_limit"
        if reason:
            return {"state": "stopped", "message": f"Stopped after round {progress.round}: {reason}."}
        return {"state": "finished", "message": ""}

    def _play(self, number: int) -> Record:
        """Play, evaluate, log and commit one round, and return its line of metrics.jsonl."""
        self.evaluator.context.rest()
        weights, training = self.strategy.play_round(number, self.progress.weights)
        of_sample: Record = dict(training)  # the metrics that tell who took part
        for callback in self._callbacks:
            of_sample |= callback.round_metrics()
        public: Record = dict(self.federation.budget.metrics())
        if CLIP in of_sample:  # an adaptive clipping bound follows from noised counts alone
            public[CLIP] = of_sample[CLIP]
        if self._unsound:
            public["unsound"] = 1
        self._check_time_limit()
        if self._evaluates(number):
            of_training = len(self._recorder.transfers)
            public |= pick_threshold(self.evaluator, self.strategy, number, weights)
            public |= self.evaluator.score(weights) | self.strategy.evaluate_at_sites(number, weights)
            if of_scoring := self._recorder.transfers[of_training:]:
                of_sample["bytes_scoring"] = sum(transfer.bytes for transfer in of_scoring)
            self.progress.consider_for_best(number, public)
        return self._log_and_commit(number, weights, of_sample, public)

    def _log_and_commit(self, number: int, weights: Weights, of_sample: Record, public: Record) -> Record:
        """Log and checkpoint a round, and return its line of the public metrics.jsonl.

        `of_sample` has the metrics that can reveal which sites took part. Under client-level privacy they go only to
        the coordinator's private log.
        """
        folder = self.folder
        transfers = self._recorder.take_transfers()
        of_sample["bytes_up"] = sum(transfer.bytes for transfer in transfers if transfer.receiver == SERVER)
        of_sample["bytes_down"] = sum(transfer.bytes for transfer in transfers if transfer.sender == SERVER)
        now = time.monotonic()
        times = {"seconds": round(now - self._tick, 6), "clock": round((clock := self._clock.state())["now"], 6)}
        self._tick = now
        record = {"round": number, **times, **of_sample}
        shown = {"round": number, **dict.fromkeys(times)} if self._secret else record  # times can reveal the sample
        shown = shown | public
        with self.progress.committing(number, weights, clock, self.strategy, repeatable=self._is_repeatable()):
            if self._secret:
                folder.log_metrics(record, secret=True)
            folder.log_traffic(number, transfers, secret=self._secret)
            folder.log_participation(number, self._recorder.participation, secret=self._secret)
            folder.log_metrics(shown)
        return shown

    def _is_repeatable(self) -> bool:
        """Return whether a round can safely be redone after a crash, so that its checkpoint may be flushed late.

        It can't if a site, the privacy ledger or the secure aggregation log has a record of it.
        """
        federation = self.federation
        remembered = federation.transport.holds_replies or federation.components.sites_keep_state
        return not (remembered or federation.budget.metrics() or self.sums.attempts)

    def _check_time_limit(self) -> None:
        """Note whether the run's time is up. This precedes evaluation, so that the last round is always evaluated."""
        self._timed_out = self._clock.now() >= (self.config.time_limit or math.inf)

    def _evaluates(self, number: int) -> bool:
        every = self.config.evaluate.every
        if number == self.config.rounds or self._timed_out or (every and number % every == 0):
            return True
        return self.strategy.learner.is_done or self.federation.budget.nearly_spent()

    def _require_an_update(self) -> None:
        """Raise `RunError` if no round used any site's update, unless privacy's random sampling just picked no site."""
        rounds = self.folder.metrics(secret=self._secret)
        if not rounds or any(line["clients"] for line in rounds):
            return
        if not self._secret or any(line["set_aside"] for line in rounds):
            problem = f"No site sent an update in any of the {len(rounds)} round(s). The run's events say why."
            raise RunError(problem, code="no-update")

    def _notify(self, event: Event) -> None:
        if self.folder.interrupt_noted():  # Flower drops a stopped run's messages, which is no fault of the site
            raise RunError("The run was interrupted.", code="interrupted")
        self.folder.log_event(event, secret=self._secret)
        log_event(event)
        if event.kind == "joined" and self._recorder.versions:
            write_atomic(self.folder.path / VERSIONS_NAME, json.dumps(self._recorder.versions).encode())
