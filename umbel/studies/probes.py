"""What a study finds out about its runs before it makes them: whose models they end with, and which keys they read."""

import logging
from collections.abc import Collection
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import torch

from umbel.common.seeding import seeded_globals
from umbel.compatibility import Choices
from umbel.compatibility.unread import unread_keys
from umbel.experiment import Experiment, load_experiment
from umbel.queries.interface import query_of
from umbel.studies.jobs import Job, naming
from umbel.tasks import Task
from umbel.tasks.context import ModelContext, build_task
from umbel.tasks.script import overridden_hooks
from umbel.tasks.splits.subset import subset
from umbel.training.own_fit import call_fit, fit_config

logger = logging.getLogger(__name__)

# The keys whose values reach training only as an argument of one of the task's hooks, with that argument's name.
_THROUGH_FIT = {
    **dict.fromkeys(("train.lr", "train.schedule", "train.schedule_rounds"), "lr"),
    **dict.fromkeys(("train.power", "train.milestones", "train.gamma"), "lr"),
    "train.epochs": "epochs",
    "train.batch_size": "batch_size",
}
_ARGUMENTS = {
    "fit": _THROUGH_FIT,
    "build_optimizer": {"train.lr": "lr"},
    "build_loader": {"train.batch_size": "batch_size"},
}


class Probes:
    """Answers questions about a study's runs. What needs a task's model or data is worked out once for each task."""

    def __init__(self) -> None:
        self._answers: dict[tuple[str, ...], bool] = {}

    def has_own_models(self, job: Job) -> bool:
        """Return whether each site of a run ends with a model, or a part of one, that the server doesn't have."""
        with naming(job.path):
            config = job.asked
            query = query_of(config)
            if Choices.of(config).algorithm.personalises or (query and query.own_models) or config.lora.adapters > 1:
                return True
            if type(build_task(config)).site_only is Task.site_only:
                return False
            if (question := (repr(config.task), "site_only")) not in self._answers:
                self._answers[question] = bool(_Spare(job).context.layout.site_only)
            return self._answers[question]

    def unread(self, job: Job, keys: Collection[str]) -> frozenset[str]:
        """Return those of the dotted `keys` that nothing reads in a run: neither Umbel, nor the task's own hooks."""
        with naming(job.path):
            config = job.asked
            found = unread_keys(config).intersection(keys)
            hooks = overridden_hooks(type(build_task(config)))
            choices = Choices.of(config)
            algorithm = choices.algorithm
            if algorithm.changes_steps or algorithm.needs_rounds or choices.uplink.reads_data or config.query:
                hooks &= {"fit"}  # these may read the rate or the batch size too
            for hook in {"fit"} if "fit" in hooks else hooks & _ARGUMENTS.keys():
                for key in _ARGUMENTS[hook].keys() & keys:
                    argument = _ARGUMENTS[hook][key]
                    if (question := (repr(config.task), hook, argument)) not in self._answers:
                        self._answers[question] = _Spare(job).ignores(hook, argument)
                    if self._answers[question]:
                        found.add(key)
            return frozenset(found)


class _Unusable:
    """Takes a number's place, and raises `TypeError` in any code that computes with it or compares it."""

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError("this value is read")

    def __bool__(self) -> NoReturn:
        raise TypeError("this value is read")


class _Spare:
    """A spare copy of a run's task and model, on the CPU."""

    def __init__(self, job: Job) -> None:
        self._experiment: Experiment = load_experiment(job.source, job.changes).for_simulation()

    @cached_property
    def context(self) -> ModelContext:
        return ModelContext(self._experiment.config, torch.device("cpu"), loaded=self._experiment.loaded)

    def ignores(self, hook: str, argument: str) -> bool:
        """Return whether one of the task's hooks does its work when an argument has a value that nothing can use.

        Comparing the runs can't show this where they don't repeat, as under privacy's noise or on a GPU. A hook that
        fails for any reason counts as reading the argument, so that a key is never dropped on a guess.
        """
        context = self.context
        config = self._experiment.config
        data = self._experiment.training_data()
        two_batches = subset(data, np.arange(min(len(data), 2 * config.train.batch_size)))
        unusable: Any = _Unusable()
        try:
            with seeded_globals(config.seed, "probe"):
                if hook == "build_optimizer":
                    groups = context.task.build_optimizer(context.model, unusable).param_groups
                    return not any(value is unusable for group in groups for value in group.values())
                if hook == "build_loader":
                    next(iter(context.task.build_loader(two_batches, unusable)))
                    return True
                before = context.layout.read(context.model).vector
                for number in {1, config.rounds}:
                    given = fit_config(context, config.train, number, ["probe"]) | {argument: unusable}
                    call_fit(context, two_batches, given)
                return not torch.equal(before, context.layout.read(context.model).vector.cpu())
        except Exception:
            logger.debug("%s reads its %s.", hook, argument, exc_info=True)
            return False
