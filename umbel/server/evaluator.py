"""The server's own copy of the model, and its data for evaluation."""

import io
import logging
import os
import weakref
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch

from umbel.attacks import AttackEvaluation, Labels
from umbel.common.errors import UsageError
from umbel.common.model.batchnorm import require_trained_instance_norms, require_trained_statistics
from umbel.common.model.devices import server_device, using_threads
from umbel.common.model.layout import Weights
from umbel.common.plugin_values import named_numbers
from umbel.experiment import Experiment
from umbel.server.folder import RunFolder, choose_folder
from umbel.server.scoring.users import HeldOutUsers
from umbel.tasks.base import Data
from umbel.tasks.components import Components
from umbel.tasks.context import ModelContext
from umbel.tasks.evaluation import evaluate, prefixed
from umbel.tasks.models import read_model
from umbel.tasks.scored import ScoredTask
from umbel.tasks.splits.labels import as_array
from umbel.tasks.splits.partition import Indices

logger = logging.getLogger(__name__)


class CentralEvaluator:
    """Holds the server's copy of the model, and scores global weights on the server's validation and test data.

    The constructor builds the model and loads that data, so a mistake in either shows before a run folder is made.
    """

    def __init__(self, experiment: Experiment) -> None:
        self.config = config = experiment.config
        device = server_device(config.train.device)
        self.context = ModelContext(config, device, loaded=experiment.loaded)
        self.components = Components(self.context)
        self._threads = torch.get_num_threads()  # an engine may lower it for the time that its workers run
        self._sets: dict[str, tuple[Data, Indices | None]] = {}
        self._last_test: tuple[Callable[[], object], Mapping[str, float]] = (lambda: None, {})
        # The server can score the model only if the sites keep none of its weights to themselves.
        whole = self.components.shares_model and not self.context.kept_by_algorithm
        self.users = HeldOutUsers(experiment, self.context) if config.clients.held_out else None
        if config.evaluate.validation and whole:
            data = experiment.training_data()
            kept = experiment.partition.validation
            if config.clients.sites and config.clients.partition == "natural" and data.sites is not None:
                # A site that is left out may later be an external test, so it must pick no threshold and no model.
                kept = kept[np.isin(as_array(data.sites)[kept].astype(str), config.clients.sites)]
            if self.users and config.clients.partition == "natural" and data.sites is not None:
                kept = kept[~np.isin(as_array(data.sites)[kept].astype(str), list(experiment.held_out))]
            if not 0 < len(kept) < len(data):
                raise UsageError(
                    f"evaluate.validation keeps {len(kept)} of {len(data)} examples. Choose a share between.",
                    code="validation-share",
                )
            self._sets["val"] = data, kept
        if config.evaluate.central and whole:
            try:
                test = self.context.load("test")
            except UsageError as error:
                hint = "" if self.context.task.path else " At a server with no data, set evaluate.central=false."
                raise UsageError(f"{error}{hint}", code=error.code) from None
            if test:
                self._sets["test"] = test, None
            elif not self.users:
                task = self.context.task
                remedy = " or ".join([*(f"task.{key}" for key in sorted(task.split_keys)), "evaluate.central=false"])
                advice = f"Add some, or set {remedy}. {task.layout_advice()}"
                raise UsageError(f"The task found no test data in {task.path}. {advice}".strip(), code="no-test-data")

    def first_weights(self) -> Weights:
        """Return the weights that round 1 starts from: those in `start_from`, or else the seeded initial weights."""
        config = self.config
        context = self.context
        first = read_model(context, config.start_from, key="start_from") if config.start_from else context.initial
        if config.privacy.batchnorm is None and context.frozen_batchnorms:
            context.layout.write(context.model, first)
            require_trained_statistics(context.frozen_batchnorms)
        return first

    def score(self, weights: Weights) -> dict[str, float]:
        """Return the weights' metrics on the server's validation and test data, and any simulated attack's metrics."""
        context = self.context
        context.layout.write(context.model, weights)
        score = partial(evaluate, context, batch_size=self.config.evaluate.batch_size)
        metrics: dict[str, float] = {}
        with using_threads(self._threads):
            for prefix, (data, indices) in self._sets.items():
                metrics |= prefixed(prefix, scores := score(data, indices))
                if prefix == "test":
                    self._last_test = weakref.ref(weights.vector), scores
            if self.users:
                metrics |= self.users.score()
            if (attack := self.components.attack) and "test" in self._sets:
                test = self._sets["test"][0]
                evaluation = AttackEvaluation(
                    context.model.eval(),
                    Labels(test.labels),
                    lambda indices, change: score(test, torch.as_tensor(indices).numpy(), change=change),
                )
                source = f"What {type(attack).__name__}.metrics returns"
                metrics |= named_numbers(attack.metrics(evaluation), source, attack.metric_prefix)
        return metrics

    @property
    def last_test_scores(self) -> Mapping[str, float]:
        """The task's metrics of the weights that were last scored on the test split, or {} if none were."""
        return self._last_test[1]

    def has_split(self, split: str) -> bool:
        """Return whether the server scores the model on data of its own for "val" or "test"."""
        return split in self._sets

    def scores(self, split: str, weights: Weights) -> Mapping[str, float]:
        """Load the weights into the model, and return the task's metrics on one of the server's splits.

        The last round has just been scored on the test split, so that result is used again.
        """
        context = self.context
        context.layout.write(context.model, weights)
        if split == "test" and self._last_test[0]() is weights.vector:
            return self._last_test[1]
        with using_threads(self._threads):
            return evaluate(context, *self._sets[split], batch_size=self.config.evaluate.batch_size)

    def overlays(self, weights: Weights) -> dict[str, bytes]:
        """Return the task's images of these weights' predictions on the test split, as PNG bytes by name."""
        context = self.context
        images = {}
        if "test" in self._sets:
            context.layout.write(context.model, weights)
            with torch.no_grad():
                for name, image in context.task.overlays(context.model.eval(), self._sets["test"][0].examples).items():
                    image.save(content := io.BytesIO(), "PNG")
                    images[name] = content.getvalue()
        return images


def new_run(
    experiment: Experiment,
    out: str | os.PathLike[str] | None,
    *,
    trial: Callable[[Experiment, ModelContext], None] | None = None,
) -> tuple[RunFolder, CentralEvaluator]:
    """Check that an experiment can run, then create its run folder. Return the folder and the server's evaluator.

    Args:
        experiment: The experiment to run.
        out: The folder's path. With None, a new one is named after the experiment.
        trial: A further check that runs before the folder is created, such as a training step on a site's data.
    """
    path = choose_folder(out, experiment.name)
    evaluator = CentralEvaluator(experiment)
    _check_new_model(evaluator.context, evaluator.first_weights())
    _check_scoring(evaluator)
    if experiment.config.warm_start.steps:
        evaluator.context.task.generated_examples(1)  # raises if the task can't generate examples
    if trial:
        trial(experiment, evaluator.context)
    _warn_of_personal_models(evaluator)
    return RunFolder.create(path, experiment.config), evaluator


def _check_scoring(evaluator: CentralEvaluator) -> None:
    """Raise an error now for users' scores, a threshold or subgroups that the trained run could not give."""
    config = evaluator.config
    task = evaluator.context.task
    if evaluator.users:
        evaluator.users.require_examples()
    if not isinstance(task, ScoredTask):
        return
    task.decision()
    if task.subgroup_levels() and not (evaluator.has_split("test") or config.evaluate.sites):
        raise UsageError(
            "task.subgroups needs test data to score. Set evaluate.sites=true, with a task.test_share above 0.",
            code="subgroups-unscored",
        )
    sites_validate = config.evaluate.sites and config.clients.holdout
    if task.picks_threshold and not (evaluator.has_split("val") or sites_validate):
        raise UsageError(
            f"task.threshold = {task.threshold!r} is picked on validation data, and this run has none. Set "
            "clients.holdout=0.2 and evaluate.sites=true, or in a simulation evaluate.validation=0.2. Or give a "
            "number, as in task.threshold=0.1.",
            code="threshold-needs-validation",
        )


def _check_new_model(context: ModelContext, first: Weights) -> None:
    """Raise an error for a model that would train wrongly. Only new runs are checked, so a stored run always opens."""
    train = context.config.train
    layout = context.layout
    halves = [slot.name for slot in layout.shared if slot.dtype == torch.float16]
    if halves and (train.optimizer == "adamw" or train.precision == "float16"):
        raise UsageError(
            f"{halves[0]} is held in float16, in which AdamW's epsilon is zero and no loss can be scaled. Build the "
            "model in float32, and set train.precision=float16.",
            code="float16-weights",
        )
    if not context.sends_buffers:
        layout.write(context.model, first)
        require_trained_instance_norms(context.model, kept=[slot.name for slot in layout.site_only])
    if frozen := context.without_adapters:
        logger.warning(
            "%d layer(s), such as %s, are frozen and have no adapter. Name them in lora.targets to adapt them.",
            len(frozen),
            frozen[0],
            extra={"code": "layers-without-adapter"},
        )


def _warn_of_personal_models(evaluator: CentralEvaluator) -> None:
    """Warn of settings that defeat personalised federated learning.

    These are: the sites' own models are never evaluated, no parameter stays at the sites, or `start_from` doesn't
    initialise the parameters that do.
    """
    config = evaluator.config
    context = evaluator.context
    name = context.algorithm.name
    if not evaluator.components.shares_model and not config.evaluate.sites:
        message = "Only the sites can score this query's own models. Set clients.holdout=0.2 and evaluate.sites=true."
        logger.warning(message, extra={"code": "own-models-unscored"})
    if not context.algorithm.personalises:
        return
    if not (
        context.kept_by_algorithm or context.algorithm.keeps_personal_model or context.algorithm.picks_scored_model
    ):
        message = f"{name} finds nothing in this model to keep at the sites, so they share all of it."
        logger.warning(message, extra={"code": "nothing-personal"})
    elif not config.evaluate.sites:
        message = f"Only the sites can score {name}'s own models. Set clients.holdout=0.2 and evaluate.sites=true."
        logger.warning(message, extra={"code": "own-models-unscored"})
    if config.start_from and context.kept_by_algorithm:
        message = "start_from gives only the shared weights. The others start as the task builds them."
        logger.warning(message, extra={"code": "start-from-shared-only"})
