"""The plain training loop: from starting weights and examples to a change of weights, for any model and algorithm."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from umbel.algorithms import Phase
from umbel.common.config.schema import TrainConfig
from umbel.common.errors import Unsupported, UsageError
from umbel.common.model.batchnorm import batchnorm_layers
from umbel.common.model.checks import require_finite_buffer_starts, require_same_shapes
from umbel.common.model.layout import Weights, assign, find, owner_of
from umbel.common.model.nested import to_device
from umbel.common.model.schedule import learning_rate
from umbel.common.seeding import Part, seeded_globals
from umbel.common.wire.binary import all_finite
from umbel.common.wire.frames import OWN_METRICS
from umbel.privacy.mechanism import clip_factor
from umbel.tasks.context import ModelContext
from umbel.tasks.splits.subset import subset
from umbel.training.batches import Feed
from umbel.training.examples import gather
from umbel.training.gpus import SplitOverGpus
from umbel.training.job import Diverged, Job, Trained
from umbel.training.losses import Losses
from umbel.training.noised import NoFeed, NoisedStep
from umbel.training.own_fit import call_fit, fit_config
from umbel.training.own_loader import OwnLoader
from umbel.training.own_optimizer import OwnOptimizer
from umbel.training.step import Step
from umbel.training.workers import loaded

Objective = Callable[[nn.Module, Any], Tensor]


class Trainer:
    """Runs a round's local training for one site at a time, reusing one model. No state passes between sites."""

    def __init__(
        self,
        context: ModelContext,
        *,
        own: TrainConfig | None = None,
        held: Sequence[nn.Module] = (),
        objective: Objective | None = None,
        personal: bool = False,
    ) -> None:
        """Make a trainer. By default it trains the update that a site sends to the server.

        Args:
            context: The task, the model and the run's settings.
            own: Settings for plain training outside the federated algorithm, as in adaptation or a warm start. Such
                training uses one GPU.
            held: Layers to keep in evaluation mode, when training anything but a site's update.
            objective: A loss to minimise in place of the task's.
            personal: Whether to train a site's personal model, with the algorithm's `personal_step`.
        """
        self._context = context
        self._config = own or context.config.train
        self._objective = objective
        algorithm = context.algorithm
        for_update = own is None and not personal
        privacy = context.config.privacy
        self._radius = privacy.clip if for_update and privacy.project else None
        self._held = list(context.frozen_batchnorms.values()) if for_update else held
        self._sends_buffers = for_update and context.sends_buffers
        self._for_update = for_update
        self._fits = for_update and "fit" in context.overridden_hooks
        self._scheduled = own is None and "build_scheduler" in context.overridden_hooks
        self._feed_class = OwnLoader if "build_loader" in context.overridden_hooks else Feed
        self.phases = algorithm.phases() if for_update else [Phase()]
        self._hook = "personal_step" if personal else "local_step"
        self._method = f"{algorithm.name}.{self._hook}"
        own_step = personal or (for_update and algorithm.changes_steps)
        self._take: Callable[[Step], object] = getattr(algorithm.algorithm, self._hook) if own_step else Step.descend
        model = context.model
        layout = context.layout
        tensors = find(model, layout.shared) + find(model, layout.site_only)
        self._trainable = [tensor for tensor in tensors if tensor.requires_grad]
        self.first_site_only = [tensor.detach().clone() for tensor in find(model, layout.site_only)]
        saved = model.state_dict().keys()
        self._unsaved_buffers = {name: value.clone() for name, value in model.named_buffers() if name not in saved}
        self._has_batchnorm = bool(batchnorm_layers(model))
        self.losses = Losses(model, self._losses)
        gpus = self._config.gpus if own is None else 1
        self._split = SplitOverGpus(context, self.losses.forward, gpus) if gpus > 1 else None
        self._runner: Callable[[Any], dict[str, Tensor]] = self._split or self.losses.forward

    def close(self) -> None:
        """End the helper processes of `train.gpus` now. Otherwise they end when no trainer refers to them."""
        if self._split:
            self._split.close()

    def load(self, weights: Weights, site_only: Sequence[Tensor] = ()) -> None:
        """Write the global weights and a site's never-shared tensors into the model; reset non-persistent buffers."""
        model = self._context.model
        layout = self._context.layout
        layout.write(model, weights)
        assign(model, layout.site_only, site_only or self.first_site_only)
        for name, value in self._unsaved_buffers.items():
            setattr(owner_of(model, name), name.rpartition(".")[2], value.clone())

    def train(self, job: Job) -> Trained:
        """Run one round's local training and return the update. Raise `Diverged` if it or the loss is not finite."""
        context = self._context
        self._check_split(job)
        self.prepare(job)
        with _frozen(find(context.model, context.portion(job.round).left_out if self._for_update else [])):
            if self._fits:
                return self._fit(job)
            step = self.begin(job)
            with seeded_globals(*self.seed_of(job), device=context.device):
                for index, phase in enumerate(self.phases):
                    self._run(job, step, index, phase)
        return self.conclude(job, step)

    def seed_of(self, job: Job) -> Sequence[Part]:
        """Return the values from which the training job's random seed is derived, such as its round and its site."""
        return self._context.config.seed, job.round, *job.owner, f"train{job.span.start or ''}" if job.span else "train"

    def begin(self, job: Job) -> Step:
        """Create the `Step` object, which holds the optimiser and takes all of a training job's steps."""
        kind = NoisedStep if job.noised_gradient else Step
        return kind(self._context, self._config, job, self._trainable, self._runner)

    def take(self, step: Step, phase: Phase, batches: Sequence[tuple[Any, int]], number: int, lr: float) -> None:
        """Have the federated algorithm take one training step on these (batch, weight) pairs on the device."""
        step.begin(batches, number, lr)
        with self._context.algorithm.unchanged(self._hook, step.start, *step.state.values(), *step.received.values()):
            step.finish(self._method, self._take(step), shared=phase.trains != "site_only")
        if self._radius:
            self._project(step.start, self._radius)

    def conclude(self, job: Job, step: Step) -> Trained:
        """Return the result of finished local training: the change of weights, mean losses and optimiser state."""
        self._check_steps(step)
        metrics = {metric_name(name): float(total) / sum(step.sizes) for name, total in step.totals.items()}
        carries = self._config.keep_optimizer or job.span
        return replace(
            self._outcome(job, step.start, {**metrics, "lr": step.lr}, steps=len(step.sizes)),
            carried={"optimizer": step.optimizer.state(), "scaler": step.scaler.state_dict()} if carries else {},
            rates=step.rates,
            memory=step.memory,
        )

    def mean_gradient(self, job: Job) -> Tensor:
        """Return the full-batch gradient of the loss over a job's examples, at its starting weights, as one vector."""
        context = self._context
        self._check_split(job)
        self.prepare(job)
        full = self._config.model_copy(update={"precision": "full", "accumulate": 1})
        step = Step(context, full, job, self._trainable, self._runner)
        feed = Feed(context, full, job, purpose="gradient", no_lone_example=self._has_batchnorm)
        total = torch.zeros_like(job.start.vector)
        whole = job.data.weight_of(job.indices)
        with seeded_globals(context.config.seed, job.round, *job.owner, "gradient", device=context.device):
            for (draw,) in itertools.islice(feed.steps(feed.epoch_steps), feed.epoch_steps):
                step.begin([(to_device(feed.load(draw), context.device), draw.weight)], 0, 0.0)
                total.add_(step.gradient(raw=True), alpha=draw.weight / whole)
        return total

    @torch.no_grad()
    def mean_loss(self, job: Job) -> float:
        """Return the mean loss over a job's examples at its starting weights, or NaN if it has no examples.

        The model runs in evaluation mode on evaluation batches, and the global generators are left as they were.
        """
        context = self._context
        if not len(job.indices):
            return math.nan
        self.load(job.start, job.site_only)
        context.model.eval()
        total = 0.0
        with seeded_globals(context.config.seed, job.round, *job.owner, "loss", device=context.device):
            for indices in torch.from_numpy(job.indices).split(self._config.batch_size):
                batch = to_device(gather(context, job, indices.tolist(), training=False), context.device)
                total += float(self.losses(batch)["loss"]) * job.data.weight_of(indices)
        return total / job.data.weight_of(job.indices)

    def real_loss(self, job: Job) -> Callable[[Callable[..., Any]], Tensor]:
        """Return a function that takes a model's forward function and gives its loss on the site's next batch.

        Compression that sends an update as synthetic examples uses it to score candidate weights on the real data.
        """
        context = self._context
        feed = Feed(context, self._config, job, purpose="real-loss", no_lone_example=self._has_batchnorm)
        draws = itertools.chain.from_iterable(feed.steps(feed.epoch_steps))
        batches = (to_device(feed.load(draw), context.device) for draw in draws)
        return lambda forward: self._losses(cast(nn.Module, forward), next(batches))["loss"]

    def _check_split(self, job: Job) -> None:
        """Before this trainer's first step on several GPUs, refuse a model that would train otherwise than on one."""
        if not self._split or self._split.checked or not len(job.indices):
            return
        context = self._context

        def batch_of(size: int) -> Any:
            config = self._config.model_copy(update={"batch_size": size, "accumulate": 1})
            enough = replace(job, indices=np.resize(job.indices, max(size, len(job.indices))), round=1, relabel=None)
            feed = self._feed_class(context, config, enough, purpose="split", no_lone_example=False)
            return to_device(feed.load(next(feed.steps(1))[0]), context.device)

        self.prepare(job)
        with seeded_globals(context.config.seed, "split", device=context.device):
            self._split.check(batch_of)

    def _fit(self, job: Job) -> Trained:
        """Run local training through the user's own loop, `Task.fit`, and return the result with no count of steps."""
        context = self._context
        if job.relabel:
            raise Unsupported(
                f"The attack changes training batches, and {type(context.task).__name__}.fit makes its own. Write "
                "build_loader and build_optimizer in place of fit, or choose an attack on the update.",
                code="attack-needs-batches",
            )
        config = fit_config(context, self._config, job.round, job.owner)
        with seeded_globals(context.config.seed, job.round, *job.owner, "train", device=context.device):
            reported = call_fit(context, subset(job.data, job.indices), config)
        metrics = {metric_name(name): float(value) for name, value in reported.items()}
        return self._outcome(job, context.layout.rounded(job.start.vector), metrics, steps=None)

    def _outcome(self, job: Job, start: Tensor, metrics: dict[str, float], *, steps: int | None) -> Trained:
        """Return the trained model's change from the flat weights `start`, with its buffers and these metrics.

        Raise `Diverged` if the change or the loss is not finite.
        """
        model = self._context.model
        layout = self._context.layout
        require_same_shapes(model, layout)
        self._context.drop_gradients()
        trained = layout.read(model)
        delta = trained.vector.sub_(start)
        if not (math.isfinite(metrics.get("loss", 0)) and all_finite(delta)):
            raise Diverged()
        if self._sends_buffers:
            require_finite_buffer_starts(layout, job.start.buffers, trained.buffers)
        site_only = [tensor.detach().clone() for tensor in find(model, layout.site_only)]
        return Trained(
            delta=delta,
            buffers=trained.buffers,
            site_only=site_only,
            carried={},
            metrics=metrics,
            steps=steps,
            rates=(),
        )

    def _check_steps(self, step: Step) -> None:
        """Refuse an algorithm whose steps trained nothing, or bypassed an optimiser that the settings ask for."""
        if not step.totals:
            raise UsageError(
                f"{self._method} never took a gradient. Call step.gradient().", code="step-takes-no-gradient"
            )
        if step.applied:
            return
        if not step.ever_moved:
            raise UsageError(
                f"{self._method} never moved the weights. Call step.apply, or assign to step.weights.",
                code="step-never-moves",
            )
        config = self._config
        needs = {
            "train.optimizer": config.optimizer != "sgd",
            "train.momentum": config.momentum,
            "train.weight_decay": config.weight_decay,
            "the task's own optimiser": "build_optimizer" in self._context.overridden_hooks,
            "train.precision": config.precision == "float16",
            "the weights that stay at the site": self._context.layout.site_only,
        }
        if ignored := [name for name, value in needs.items() if value]:
            raise UsageError(
                f"{self._method} never calls step.apply, and so ignores {ignored[0]}.", code="step-ignores-key"
            )

    def prepare(self, job: Job) -> None:
        """Load a training job's starting weights, and set training mode on all layers but those kept in eval mode."""
        self.load(job.start, job.site_only)
        self._context.model.train()
        for layer in self._held:
            layer.eval()

    def _run(self, job: Job, step: Step, index: int, phase: Phase) -> None:
        """Take all the optimiser steps of one phase of local training, such as FedRep's phase for the head alone."""
        device = self._context.device
        feed, steps = self.feed(job, index, phase)
        span = job.steps_of(steps)
        rate = self._rates(job, step, feed, steps)
        planned = itertools.islice(feed.steps(steps), span.start, span.stop)
        with self.only(phase) as learns, closing(loaded(feed, planned)) as each_step:
            if not learns:
                return
            for number, batches in zip(span, each_step, strict=True):
                on_device = [(to_device(batch, device), weight) for batch, weight in batches]
                self.take(step, phase, on_device, number, rate(number))

    def _rates(self, job: Job, step: Step, feed: Feed, steps: int) -> Callable[[int], float]:
        """Return a function from a step's number to its learning rate, which it also sets in a user's own optimiser."""
        config = self._config
        optimizer = step.optimizer

        def usual(number: int) -> float:
            return learning_rate(config, round_number=job.round, step=number, steps=steps)

        if not isinstance(optimizer, OwnOptimizer):
            return usual
        interval = 1
        if self._scheduled:
            interval = feed.epoch_steps if self._context.task.scheduler_interval == "epoch" else 1
            optimizer.schedule(-(-(config.schedule_rounds or 1) * steps // interval))
        return lambda number: optimizer.prepare(usual(number), ((job.round - 1) * steps + number) // interval)

    @contextmanager
    def only(self, phase: Phase) -> Iterator[bool]:
        """Freeze, during the block, the weights and running statistics that this phase of training must not change.

        FedRep, for example, trains a site's own head in one phase and the shared body in another. Yield whether any
        weight is left to train.
        """
        model = self._context.model
        layout = self._context.layout
        slots = {"all": [], "shared": layout.site_only, "site_only": layout.shared + layout.buffers}[phase.trains]
        tensors = find(model, slots)
        owners = [
            owner_of(model, slot.name)
            for slot, tensor in zip(slots, tensors, strict=True)
            if not isinstance(tensor, nn.Parameter)
        ]
        stopped = [owner for owner in owners if owner.training]
        for owner in stopped:
            owner.training = False
        try:
            with _frozen(tensors):
                yield any(tensor.requires_grad for tensor in self._trainable)
        finally:
            for owner in stopped:
                owner.training = True

    def feed(self, job: Job, index: int, phase: Phase) -> tuple[Feed, int]:
        """Return the source of training batches, and the number of steps, for one phase of a round's local training.

        Most algorithms have one phase. A phase with no number of epochs of its own is shuffled as FedAvg's would be.
        """
        config = self._config
        kind = NoFeed if job.noised_gradient else self._feed_class
        purpose = f"shuffle{index}" if phase.epochs else "shuffle"
        feed = kind(self._context, config, job, purpose=purpose, no_lone_example=self._has_batchnorm)
        if phase.epochs or not config.steps:
            return feed, feed.epoch_steps * (phase.epochs or config.epochs or 1)
        return feed, config.steps

    def _losses(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        return {"loss": self._objective(model, batch)} if self._objective else self._context.losses(model, batch)

    def _project(self, origin: Tensor, radius: float) -> None:
        """Project the weights that go to the server onto the L2 ball of `radius` around the flat weights `origin`."""
        model = self._context.model
        layout = self._context.layout
        moved = layout.read(model).vector.sub_(origin)
        if (factor := clip_factor(moved, radius)) < 1:
            assign(model, layout.shared, layout.split(origin.add(moved, alpha=factor)))


@contextmanager
def _frozen(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Give these tensors no gradient during the block, so that no optimiser moves them."""
    training = [tensor for tensor in tensors if tensor.requires_grad]
    for tensor in training:
        tensor.requires_grad_(False)
    try:
        yield
    finally:
        for tensor in training:
            tensor.requires_grad_(True)


def metric_name(name: str) -> str:
    """Return the name under which a term of the loss is logged: its own, plus "_loss" if a built-in metric has it."""
    return f"{name}_loss" if name in OWN_METRICS else name
