"""A run's progress as its checkpoint stores it: the last round, the global weights and the best model so far."""

import logging
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np

from umbel.common.config.schema import Config, TrainConfig
from umbel.common.config.settings import suggest
from umbel.common.errors import UsageError
from umbel.common.model.layout import Weights
from umbel.common.seeding import seeded_globals
from umbel.common.storage.files import write_atomic
from umbel.common.storage.metrics import SCORED_ON
from umbel.common.storage.run_status import Record
from umbel.common.storage.state import State, dump_tensors
from umbel.server.commits import Commits
from umbel.server.evaluator import CentralEvaluator
from umbel.server.folder import RunFolder
from umbel.server.resuming import require_same_experiment
from umbel.server.sites.recorder import Event
from umbel.strategies.base import BaseStrategy
from umbel.tasks.base import Data
from umbel.tasks.context import ModelContext
from umbel.tasks.definition import model_definition
from umbel.tasks.models import dump_model
from umbel.tasks.scoring import direction
from umbel.training.job import Diverged, Job
from umbel.training.loop import Trainer

logger = logging.getLogger(__name__)

# The splits that can pick the best model, by preference.
_BEST_PREFIXES = ("user_val", "val", "site_val", "test", "site_test", "user_test")


class Progress:
    """Reads a run's checkpoint, and commits a new one with the model files after each round.

    Attributes:
        round: The last finished round, or 0.
        weights: The global weights after that round.
        best: The `round`, the metric (as `figure`) and the `value` of the best model so far, if there is one.
        clock_state: The state of the run's wall clock or virtual clock at the checkpoint.
    """

    def __init__(self, folder: RunFolder, evaluator: CentralEvaluator, unsound: list[str]) -> None:
        self._folder = folder
        self._config = config = evaluator.config
        self._context = context = evaluator.context
        self._definition = model_definition(context.task, context.model)
        self._warn_of_headline = cache(partial(logger.warning, extra={"code": "unknown-headline"}))
        self._marks = {"unsound": " ".join(unsound)} if unsound else {}  # metadata for the model files
        self._checkpoint = checkpoint = folder.checkpoint()
        folder.roll_back(checkpoint)
        self.round: int = checkpoint["round"] if checkpoint else 0
        self.best: dict[str, Any] = checkpoint["best"] if checkpoint else {}
        self.clock_state: State = checkpoint["clock"] if checkpoint else {}
        if checkpoint:
            require_same_experiment(checkpoint["config"], config)
            if checkpoint["fingerprint"] != context.fingerprint:
                problem = "The model's tensors or its frozen weights are not those that this run began with."
                raise UsageError(f"{problem} Restore them.", code="model-changed")
            self.weights = Weights(**checkpoint["weights"]).to(context.device)
        else:
            self.weights = _warm_started(context, config, evaluator.first_weights())
        self._commits = Commits(folder.checkpoint_path, self.round)

    @property
    def committed(self) -> int:
        """The last round whose checkpoint is on the disk."""
        return self._commits.round

    def restore(self, strategy: BaseStrategy) -> None:
        """Put the strategy and its federation back as they stood at the checkpoint, if there is one."""
        checkpoint, self._checkpoint = self._checkpoint, None
        if checkpoint is None:
            return
        federation = strategy.federation
        strategy.restore(checkpoint["strategy"])
        federation.roster.accepted = self._folder.accepted(checkpoint)
        federation.trainers = self._folder.trainers()
        self._write_models(strategy)
        for name, before in checkpoint["code"].items():
            if federation.components.own_code.get(name) != before:
                detail = f"the module of {name} has changed since the last round, and the run goes on with it"
                federation.recorder.notify(Event(self.round + 1, "differs", "", detail))

    def consider_for_best(self, number: int, metrics: Record) -> None:
        """Make round `number` the run's `best` if its `metrics` beat those of the best round so far.

        The deciding metric is `evaluate.best`, or else the task's headline metric, on validation data if there is any.
        """
        task = self._context.task
        chosen = self._config.evaluate.best
        wanted = [chosen] if chosen else [f"{prefix}_{task.headline}" for prefix in _BEST_PREFIXES]
        # A metric that doesn't add up across the sites has only a mean, under a name that says so.
        names = [each for name in wanted for each in (name, _name_of_mean(name))]
        name = next(filter(metrics.__contains__, names), None)
        if chosen and name is None and not chosen.startswith("site_"):  # sites may just have failed this time
            problem = f"evaluate.best = {chosen!r} is not a metric of this run. {suggest(chosen, metrics)}"
            raise UsageError(problem, code="unknown-metric")
        if name is None and not chosen and (scores := [each for each in metrics if each.startswith(SCORED_ON)]):
            problem = f"the task's headline, {task.headline!r}, is none of {scores}"
            self._warn_of_headline("No best model is kept: %s.", problem)
        if name is None or not math.isfinite(metrics[name]):
            return
        sign = direction(task, name)
        same_metric = name in (self.best.get("figure"), _name_of_mean(self.best.get("figure", "")))
        if not same_metric or sign * metrics[name] > sign * self.best["value"]:
            self.best = {"round": number, "figure": name, "value": metrics[name], "lowest": sign < 0}

    @contextmanager
    def committing(
        self, number: int, weights: Weights, clock: State, strategy: BaseStrategy, *, repeatable: bool
    ) -> Iterator[None]:
        """Write round `number`'s checkpoint and model files, after the `with` block has written the round's logs.

        `repeatable` means that the round can safely be redone after a crash. Its files are then flushed to the disk
        in the background, except in the first round, a best round or a snapshot round, whose model files wouldn't
        match the previous checkpoint.
        """
        new_file = number in (1, self.best.get("round"), *self._config.evaluate.snapshots)
        with self._commits.writing(number, overlap=repeatable and not new_file) as path:
            yield
            state = {
                "round": number,
                "clock": clock,
                "weights": weights.state(),
                "best": self.best,
                "config": self._config.table(),
                "strategy": strategy.state(),
                "fingerprint": self._context.fingerprint,
                "definition": self._definition,
                "code": strategy.federation.components.own_code,
            }
            self._folder.write_checkpoint(path, state, strategy.federation.roster.accepted.take_changes())
            self.round = number
            self.weights = weights
            self._write_models(strategy)

    def wait(self) -> None:
        """Block until the last round's checkpoint is on the disk, or raise the error from writing it."""
        self._commits.wait()

    def _write_models(self, strategy: BaseStrategy) -> None:
        """Write the run's model files: the latest, any new best model or snapshot, and the learner's other results."""
        folder = self._folder
        for name, tensors in strategy.learner.results().items():
            write_atomic(folder.path / f"{name}.safetensors", dump_tensors(tensors))
        notes = strategy.learner.model_notes()
        self._context.task.write_results(notes, folder.path)
        content = dump_model(self._context, self.weights, **self._marks, **notes)
        write_atomic(folder.model_path, content)
        if self.best.get("round") == self.round:
            write_atomic(folder.best_path, content)
        if self.round in self._config.evaluate.snapshots:
            write_atomic(folder.path / "snapshots" / f"round-{self.round}.safetensors", content)


def _warm_started(context: ModelContext, config: Config, first: Weights) -> Weights:
    """Return the weights after `[warm_start]`: training at the server on examples that the task generates.

    The result depends on the seed and on no site's data. Without a warm start it is `first`.
    """
    warm = config.warm_start
    if not warm.steps:
        return first
    with seeded_globals(config.seed, "warm start"):
        data = Data(context.task.generated_examples(warm.steps * warm.batch_size))
    logger.info("Warm start: %d steps on %d generated examples.", warm.steps, len(data))
    train = TrainConfig(optimizer="adamw", lr=warm.lr, batch_size=warm.batch_size, steps=warm.steps)
    job = Job(start=first, data=data, indices=np.arange(len(data)), round=1, owner=("warm start",))
    try:
        Trainer(context, own=train, held=list(context.frozen_batchnorms.values())).train(job)
    except Diverged:
        problem = "The warm start's loss turned NaN or infinite. Lower warm_start.lr."
        raise UsageError(problem, code="warm-start-diverged") from None
    return context.layout.read(context.model)


def _name_of_mean(name: str) -> str:
    """Return the name of a metric's mean over the sites: `site_test_mean_auroc` for `site_test_auroc`."""
    return re.sub(r"^(site|user)_(val|test)_", r"\g<0>mean_", name)
