"""Adapting the finished global model to one site's data (Yu, Bagdasaryan and Shmatikov 2020)."""

import contextlib
import copy
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import kl_div

from umbel.client.data import ClientData
from umbel.common.config.schema import AdaptConfig
from umbel.common.errors import UsageError, describe
from umbel.common.model.attributes import attributes_restored
from umbel.common.model.layout import Weights, find, resolve
from umbel.common.model.nested import to_device
from umbel.common.seeding import numpy_generator, seeded_globals
from umbel.metrics.intervals import patients_of
from umbel.metrics.jackknife import jackknife_samples, p_value_of_lead
from umbel.tasks.base import Data
from umbel.tasks.context import ModelContext
from umbel.tasks.evaluation import evaluate
from umbel.tasks.scoring import direction
from umbel.tasks.splits.partition import Indices
from umbel.training.job import Diverged, Job
from umbel.training.loop import Objective, Trainer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Candidate:
    """A model that a site may choose to keep, with how well it does on the site's validation split."""

    weights: Weights
    site_only: Sequence[Tensor]
    merit: tuple[float, float] = (-math.inf, -math.inf)  # the headline metric, then minus the loss; more is better


class Adaptation:
    """Compares ways to adapt the global model to one site. Each method keeps its best epoch on validation data."""

    def __init__(
        self,
        trainer: Trainer,
        context: ModelContext,
        client_data: ClientData,
        site: str,
        config: AdaptConfig,
        *,
        batch_size: int,
    ) -> None:
        self._trainer = trainer
        self._context = context
        self._config = config
        self._data = client_data.data
        self._share = client_data.share(site)
        self._site = site
        self._batch_size = batch_size
        preferred = config.prefer or next(iter(config.methods), "global")
        self._methods = list(dict.fromkeys([preferred, "global", "alone", *config.methods]))

    def choose(self, weights: Weights, site_only: Sequence[Tensor]) -> tuple[str, Candidate, dict[str, float]]:
        """Return the chosen method, its model, and every method's score on the test split.

        A small validation split ranks the methods mostly by chance. So the site keeps the preferred method unless
        others beat it by more than chance explains, and of those it takes the best. The test split plays no part.
        """
        candidates = self.candidates(weights, site_only)
        chosen, best = next(candidates)
        beats_preferred = self._test_against(best)
        scores = {chosen: self._test(best)}
        for method, candidate in candidates:
            scores[method] = self._test(candidate)
            if candidate.merit > best.merit and beats_preferred(candidate):
                chosen = method
                best = candidate
        return chosen, best, {**scores, "chosen": scores[chosen]}

    def candidates(self, weights: Weights, site_only: Sequence[Tensor]) -> Iterator[tuple[str, Candidate]]:
        """Yield each method's name and model, leaving out a method that diverges or doesn't suit the task.

        The preferred method comes first. The global model comes next, and so takes its place if it is left out.
        """
        config = self._config
        first = self._trainer.first_site_only
        start = self._validated(weights, site_only or first)
        lr = self._context.config.train.lr
        alone = self._train("alone", Candidate(self._context.initial, first), config.alone_epochs, lr)
        for method in self._methods:
            if method == "global":
                found: Candidate | None = start
            elif method == "alone":
                found = alone
            else:
                found = self._adapt(method, start, config.epochs, config.lr or lr / 5)
            # Training alone gets more epochs and a higher rate. From a weak global model that alone can give it the
            # lead, and the site would wrongly conclude that it has gained nothing from joining.
            is_behind = found and alone and alone.merit[0] > found.merit[0]
            if found and is_behind and config.match_alone and method in config.methods[:1]:
                longer = self._adapt(method, start, config.alone_epochs, lr)
                if longer and longer.merit > found.merit:
                    found = longer
            if found:
                yield method, found

    def _test_against(self, preferred: Candidate) -> Callable[[Candidate], bool]:
        """Return a function that says whether a rival's lead over `preferred` on validation data is significant.

        The test is paired, takes a patient's examples together, and divides its level among the rivals (Bonferroni).
        """
        validation = self._share.validation
        level = self._config.significance / (len(self._methods) - 1)
        samples = jackknife_samples(validation, patients_of(self._data, validation))
        of_preferred = cache(partial(self._merits_on, samples, preferred))

        def is_beaten_by(rival: Candidate) -> bool:
            if self._config.significance == 1 or preferred.merit == Candidate.merit:
                return True
            if (lead := rival.merit[0] - preferred.merit[0]) <= 0:
                return False
            return p_value_of_lead(lead, self._merits_on(samples, rival) - of_preferred()) <= level

        return is_beaten_by

    def _merits_on(self, samples: Sequence[Indices], candidate: Candidate) -> NDArray[np.float64]:
        """Return a model's headline metric on each sample, signed so that more is better, or NaN where it has none."""
        task = self._context.task
        try:
            values = [self._score(candidate, sample)[task.headline] for sample in samples]
        except Exception as error:  # a task's own metric may need an example that a sample lacks, as of a rare class
            logger.warning(
                "%s: the task's evaluate fails on a part of the validation examples, so the models can't be compared "
                "and the preferred one is kept: %s",
                self._site,
                describe(error),
                extra={"code": "no-paired-test"},
            )
            return np.full(len(samples), math.nan)
        return np.array(values) * direction(task, task.headline)

    def _test(self, candidate: Candidate) -> float:
        return self._score(candidate, self._share.test)[self._context.task.headline]

    def _adapt(self, method: str, start: Candidate, epochs: int, lr: float) -> Candidate | None:
        context = self._context
        self._trainer.load(start.weights, start.site_only)
        if method == "freeze-base":
            with frozen_base(context, self._unused()) as base:
                return self._train(method, start, epochs, lr, held=base)
        if method == "ewc":
            return self._train(method, start, epochs, lr, self._elastic(start, lr))
        if method == "distil":
            return (objective := self._distilled()) and self._train(method, start, epochs, lr, objective)
        return self._train(method, start, epochs, lr)

    def _train(
        self,
        name: str,
        start: Candidate,
        epochs: int,
        lr: float,
        objective: Objective | None = None,
        held: Sequence[nn.Module] = (),
    ) -> Candidate | None:
        """Train from `start`, and return the best epoch's model, or None if the first epoch diverges."""
        context = self._context
        best = None
        changes = {"lr": lr, "epochs": 1, "steps": None, "schedule": "constant", "warmup_steps": 0, "proximal": 0}
        self._trainer.load(start.weights, start.site_only)
        own = context.config.train.model_copy(update={**changes, "keep_optimizer": True})
        trainer = Trainer(context, own=own, held=held, objective=objective)
        job = Job(
            start=start.weights,
            data=self._data,
            indices=self._share.train,
            round=1,
            owner=(self._site, name),
            site_only=start.site_only,
        )
        for _ in range(epochs):
            try:
                trained = trainer.train(job)
            except Diverged:
                logger.warning("%s: %s diverged in epoch %d. Try a lower rate.", self._site, name, job.round)
                break
            now = self._validated(context.layout.read(context.model), trained.site_only)
            best = now if best is None or now.merit > best.merit else best
            job = replace(job, start=now.weights, site_only=now.site_only, carried=trained.carried, round=job.round + 1)
        return best

    def _unused(self) -> list[Tensor]:
        """Return the trainable parameters on which the loss of a first batch doesn't depend."""
        context = self._context
        indices = torch.from_numpy(self._share.train[: max(2, context.config.train.batch_size)])
        context.model.zero_grad()
        with seeded_globals(context.config.seed, "unused", device=context.device), attributes_restored(context.model):
            batch = to_device(context.task.batch(self._data.examples, indices, training=True), context.device)
            context.losses(context.model.train(), batch)["loss"].backward()
        return [each for each in context.model.parameters() if each.requires_grad and each.grad is None]

    def _elastic(self, start: Candidate, lr: float) -> Objective:
        """Return the loss of elastic weight consolidation, which penalises moving important weights from `start`."""
        context = self._context
        layout = context.layout
        sample = numpy_generator(context.config.seed, self._site, "fisher").permutation(self._share.train)
        fisher = fisher_diagonal(context, self._data, sample[: self._config.fisher_examples])
        if context.config.train.optimizer == "sgd" and self._config.ewc_lambda:
            # At this cap one step takes a weight all the way back. Beyond it SGD would overshoot, and diverge.
            fisher = [part.clamp(max=1 / (lr * self._config.ewc_lambda)) for part in fisher]
        terms = list(zip(fisher, find(context.model, layout.shared), layout.split(start.weights.vector), strict=True))

        def objective(model: nn.Module, batch: Any) -> Tensor:
            distance = sum((weight * (now - was).square()).sum() for weight, now, was in terms)
            return context.losses(model, batch)["loss"] + self._config.ewc_lambda / 2 * distance

        return objective

    def _distilled(self) -> Objective | None:
        """Return a distillation loss with the current model as teacher, or None if the task has no logits."""
        context = self._context
        alpha = self._config.distil_alpha
        temperature = self._config.temperature
        if not context.task.has_logits():
            return None
        frozen = {id(tensor): tensor for tensor in find(context.model, context.layout.frozen)}
        teacher = copy.deepcopy(context.model, frozen).eval()  # it shares the frozen base

        def objective(model: nn.Module, batch: Any) -> Tensor:
            with torch.no_grad():
                taught = context.task.logits(teacher, batch)
            gap = distillation_loss(context.task.logits(model, batch), taught, temperature)
            return alpha * gap + (1 - alpha) * context.losses(model, batch)["loss"]

        return objective

    def _validated(self, weights: Weights, site_only: Sequence[Tensor]) -> Candidate:
        task = self._context.task
        metrics = self._score(Candidate(weights, site_only), self._share.validation)
        if task.headline not in metrics:
            raise UsageError(
                f"The task's headline, {task.headline!r}, is none of its metrics: {', '.join(metrics)}.",
                code="unknown-metric",
            )
        merit = metrics[task.headline] * direction(task, task.headline), -metrics.get("loss", 0)
        return Candidate(weights, site_only, merit if all(map(math.isfinite, merit)) else Candidate.merit)

    def _score(self, candidate: Candidate, indices: Indices) -> dict[str, float]:
        self._trainer.load(candidate.weights, candidate.site_only)
        metrics = evaluate(self._context, self._data, indices, batch_size=self._batch_size)
        return {name: float(value) for name, value in metrics.items()}


def distillation_loss(logits: Tensor, taught: Tensor, temperature: float) -> Tensor:
    """Return the KL divergence of a student's softened predictions from the teacher's, times temperature squared."""
    ours, theirs = ((each.float() / temperature).log_softmax(1) for each in (logits, taught))
    return temperature**2 * kl_div(ours, theirs, reduction="batchmean", log_target=True)


def fisher_diagonal(context: ModelContext, data: Data, indices: Indices) -> list[Tensor]:
    """Return the mean square of each example's own gradient, for each shared parameter of the model as it stands."""
    model = context.model.eval()
    shared = find(model, context.layout.shared)
    totals = [torch.zeros_like(tensor, dtype=context.layout.dtype) for tensor in shared]
    # cuDNN's recurrent layers give no gradient in evaluation mode.
    with (
        seeded_globals(context.config.seed, "fisher", device=context.device),
        torch.backends.cudnn.flags(enabled=False),
    ):
        for index in torch.from_numpy(indices).split(1):
            batch = to_device(context.task.batch(data.examples, index, training=True), context.device)
            gradients = torch.autograd.grad(context.losses(model, batch)["loss"], shared, materialize_grads=True)
            for total, gradient in zip(totals, gradients, strict=True):
                total.add_(gradient.to_dense().to(total.dtype).square(), alpha=1 / len(indices))
    return totals


@contextlib.contextmanager
def frozen_base(context: ModelContext, unused: Sequence[Tensor] = ()) -> Iterator[list[nn.Module]]:
    """Freeze all but the task's head for the block, and yield the base's layers that have buffers.

    A weight that is tied between the head and the base counts as base. The task picks its head with the `unused`
    parameters frozen, so the default is the last layer that the loss depends on.
    """
    model = context.model
    trainable = [each for each in model.parameters() if each.requires_grad]
    try:
        for parameter in unused:
            parameter.requires_grad_(False)
        head = {module for name in context.task.head(model) for module in resolve(model, name).modules()}
        base = [module for module in model.modules() if module not in head]
        for module in base:
            for parameter in module.parameters(recurse=False):
                parameter.requires_grad_(False)
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise UsageError(
                "freeze-base finds nothing to train in Task.head. Mend that, or drop it from adapt.methods.",
                code="nothing-to-train",
            )
        yield [module for module in base if list(module.buffers(recurse=False)) and not list(module.children())]
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)
