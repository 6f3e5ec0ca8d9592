"""The plain training loop: from given weights and examples to a delta, for any model and any algorithm."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from umbel.algorithms import Phase
from umbel.common.config.schema import TrainConfig
from umbel.common.errors import Unsupported, UsageError
from umbel.common.model.batchnorm import batchnorm_layers
from umbel.common.model.checks import require_same_shapes
from umbel.common.model.layout import Weights, assign, find, owner_of
from umbel.common.model.nested import to_device
from umbel.common.model.schedule import learning_rate
from umbel.common.seeding import Part, seeded_globals
from umbel.common.wire.binary import all_finite
from umbel.common.wire.frames import OWN_METRICS
from umbel.privacy.mechanism import clip_factor
from umbel.tasks.context import ModelContext
from umbel.tasks.script import ScriptTask
from umbel.tasks.subset import subset
from umbel.training.batches import Feed
from umbel.training.job import Diverged, Job, Trained
from umbel.training.losses import Losses, OverCards
from umbel.training.noised import NoFeed, NoisedStep
from umbel.training.own_loader import OwnLoader
from umbel.training.own_optimizer import OwnOptimizer
from umbel.training.step import Step
from umbel.training.workers import loaded

Objective = Callable[[nn.Module, Any], Tensor]


class Trainer:
    """Trains the resident model. Nothing of one job reaches the next."""

    def __init__(
        self,
        context: ModelContext,
        *,
        own: TrainConfig | None = None,
        held: Sequence[nn.Module] = (),
        objective: Objective | None = None,
        personal: bool = False,
    ) -> None:
        """By default it trains for the site's update.

        With `own` settings it takes plain steps on a model that never leaves the site, and keeps the `held` layers in
        evaluation mode. With `personal` it takes the algorithm's steps on the site's personal model.
        """
        self._context = context
        self._config = own or context.config.train
        self._objective = objective
        algorithm = context.algorithm
        for_update = own is None and not personal
        privacy = context.config.privacy
        self._radius = privacy.clip if for_update and privacy.project else None
        self._held = list(context.frozen_batchnorms.values()) if for_update else held
        self._fits = for_update and "fit" in context.overridden_hooks
        self._scheduled = own is None and "build_scheduler" in context.overridden_hooks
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
        self._runner: Callable[[Any], dict[str, Tensor]] = self.losses.forward
        if self._config.gpus > 1:
            self._runner = OverCards(self.losses, range(context.device.index, context.device.index + self._config.gpus))

    def load(self, weights: Weights, site_only: Sequence[Tensor] = ()) -> None:
        """Make the resident model one site's."""
        model = self._context.model
        layout = self._context.layout
        layout.write(model, weights)
        assign(model, layout.site_only, site_only or self.first_site_only)
        for name, value in self._unsaved_buffers.items():
            setattr(owner_of(model, name), name.rpartition(".")[2], value.clone())

    def train(self, job: Job) -> Trained:
        context = self._context
        self.prepare(job)
        if self._fits:
            return self._fit(job)
        step = self.begin(job)
        with seeded_globals(*self.seed_of(job), device=context.device):
            for index, phase in enumerate(self.phases):
                self._run(job, step, index, phase)
        return self.conclude(job, step)

    def seed_of(self, job: Job) -> Sequence[Part]:
        """Return what seeds the global generators for the job's steps."""
        return self._context.config.seed, job.round, *job.owner, f"train{job.span.start or ''}" if job.span else "train"

    def begin(self, job: Job) -> Step:
        kind = NoisedStep if job.noised_gradient else Step
        return kind(self._context, self._config, job, self._trainable, self._runner)

    def take(self, step: Step, phase: Phase, batches: Sequence[tuple[Any, int]], number: int, lr: float) -> None:
        """Take one step on the resident model. `batches` are on its device, each with its size."""
        step.begin(batches, number, lr)
        with self._context.algorithm.unchanged(self._hook, step.start, *step.state.values(), *step.received.values()):
            step.finish(self._method, self._take(step), shared=phase.trains != "site_only")
        if self._radius:
            self._project(step.start, self._radius)

    def conclude(self, job: Job, step: Step) -> Trained:
        """Return what the job's steps have made of the resident model."""
        self._check_steps(step)
        metrics = {metric_name(name): float(total) / sum(step.sizes) for name, total in step.totals.items()}
        carries = self._config.keep_optimizer or job.span
        return replace(
            self._outcome(step.start, {**metrics, "lr": step.lr}, steps=len(step.sizes)),
            carried={"optimizer": step.optimizer.state(), "scaler": step.scaler.state_dict()} if carries else {},
            rates=step.rates,
            memory=step.memory,
        )

    def mean_gradient(self, job: Job) -> Tensor:
        """Return the gradient of the mean loss over all the job's examples, at its first weights."""
        context = self._context
        self.prepare(job)
        full = self._config.model_copy(update={"precision": "full", "accumulate": 1})
        step = Step(context, full, job, self._trainable, self._runner)
        feed = Feed(context, full, job, purpose="gradient", no_lone_example=self._has_batchnorm)
        total = torch.zeros_like(job.start.vector)
        with seeded_globals(context.config.seed, job.round, *job.owner, "gradient", device=context.device):
            for (draw,) in itertools.islice(feed.steps(feed.epoch_steps), feed.epoch_steps):
                step.begin([(to_device(feed.load(draw), context.device), draw.size)], 0, 0.0)
                total.add_(step.gradient(raw=True), alpha=draw.size / len(job.indices))
        return total

    def real_loss(self, job: Job) -> Callable[[Callable[..., Any]], Tensor]:
        """Return a function that scores any forward function on the next batch of the job's examples."""
        context = self._context
        feed = Feed(context, self._config, job, purpose="real-loss", no_lone_example=self._has_batchnorm)
        draws = itertools.chain.from_iterable(feed.steps(feed.epoch_steps))
        batches = (to_device(feed.load(draw), context.device) for draw in draws)
        return lambda forward: self._losses(cast(nn.Module, forward), next(batches))["loss"]

    def _fit(self, job: Job) -> Trained:
        """Run the task's own training loop."""
        context = self._context
        config = self._config
        lr = learning_rate(config, round_number=job.round, step=0, steps=1)
        told = {"round": job.round, "lr": lr, "epochs": config.epochs or 1, "batch_size": config.batch_size}
        context.model.zero_grad()
        with seeded_globals(context.config.seed, job.round, *job.owner, "train", device=context.device):
            data = subset(job.data, job.indices)
            figures = cast(ScriptTask, context.task).fit(context.model, data, told | {"device": context.device})
        if not isinstance(figures, Mapping | None):
            raise Unsupported(
                f"{type(context.task).__name__}.fit must train the model that it is given, and return None or named "
                'figures, as in {"loss": value}.'
            )
        context.model.to(context.device)
        metrics = {metric_name(name): float(value) for name, value in (figures or {}).items()}
        start = context.layout.rounded(job.start.vector)
        return self._outcome(start, metrics, steps=config.steps_for(len(job.indices)))

    def _outcome(self, start: Tensor, metrics: dict[str, float], *, steps: int) -> Trained:
        """Return what training has made of the resident model."""
        model = self._context.model
        layout = self._context.layout
        require_same_shapes(model, layout)
        self._context.drop_gradients()
        trained = layout.read(model)
        delta = trained.vector.sub_(start)
        if not (math.isfinite(metrics.get("loss", 0)) and all_finite(delta)):
            raise Diverged()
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
        """Refuse an algorithm's steps that train nothing, or that go round an optimiser which the settings need."""
        if not step.totals:
            raise UsageError(f"{self._method} never took a gradient. Call step.gradient().")
        if step.applied:
            return
        if not step.ever_moved:
            raise UsageError(f"{self._method} never moved the weights. Call step.apply, or assign to step.weights.")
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
            raise UsageError(f"{self._method} never calls step.apply, and so ignores {ignored[0]}.")

    def prepare(self, job: Job) -> None:
        self.load(job.start, job.site_only)
        self._context.model.train()
        for layer in self._held:
            layer.eval()

    def _run(self, job: Job, step: Step, index: int, phase: Phase) -> None:
        """Take the steps of one phase."""
        device = self._context.device
        feed, steps = self.feed(job, index, phase)
        span = job.steps_of(steps)
        rate = self._rates(job, step, feed, steps)
        planned = itertools.islice(feed.steps(steps), span.start, span.stop)
        with self.only(phase) as learns, closing(loaded(feed, planned)) as each_step:
            for number, batches in zip(span, each_step, strict=True) if learns else ():
                self.take(
                    step, phase, [(to_device(batch, device), size) for batch, size in batches], number, rate(number)
                )

    def _rates(self, job: Job, step: Step, feed: Feed, steps: int) -> Callable[[int], float]:
        """Return a function that gives a step's rate, and sets it in an optimiser of the task's own."""
        config = self._config
        optimizer = step.optimizer

        def usual(number: int) -> float:
            return learning_rate(config, round_number=job.round, step=number, steps=steps)

        if not isinstance(optimizer, OwnOptimizer):
            return usual
        interval = 1
        if self._scheduled:
            interval = feed.epoch_steps if cast(ScriptTask, self._context.task).scheduler_interval == "epoch" else 1
            optimizer.schedule(-(-(config.schedule_rounds or 1) * steps // interval))
        return lambda number: optimizer.prepare(usual(number), ((job.round - 1) * steps + number) // interval)

    @contextmanager
    def only(self, phase: Phase) -> Iterator[bool]:
        """Freeze the weights that the phase doesn't train, and stop the layers that own its other buffers.

        Yield whether any weight is left to train.
        """
        model = self._context.model
        layout = self._context.layout
        slots = {"all": [], "shared": layout.site_only, "site_only": layout.shared + layout.buffers}[phase.trains]
        tensors = find(model, slots)
        frozen = [tensor for tensor in tensors if tensor.requires_grad]
        owners = [
            owner_of(model, slot.name)
            for slot, tensor in zip(slots, tensors, strict=True)
            if not isinstance(tensor, nn.Parameter)
        ]
        stopped = [owner for owner in owners if owner.training]
        for tensor in frozen:
            tensor.requires_grad_(False)
        for owner in stopped:
            owner.training = False
        try:
            yield any(tensor.requires_grad for tensor in self._trainable)
        finally:
            for tensor in frozen:
                tensor.requires_grad_(True)
            for owner in stopped:
                owner.training = True

    def feed(self, job: Job, index: int, phase: Phase) -> tuple[Feed, int]:
        """Return a phase's batches, and its number of steps. One of the usual length gets FedAvg's batches."""
        config = self._config
        kind = OwnLoader if "build_loader" in self._context.overridden_hooks else Feed
        kind = NoFeed if job.noised_gradient else kind
        purpose = f"shuffle{index}" if phase.epochs else "shuffle"
        feed = kind(self._context, config, job, purpose=purpose, no_lone_example=self._has_batchnorm)
        if phase.epochs or not config.steps:
            return feed, feed.epoch_steps * (phase.epochs or config.epochs or 1)
        return feed, config.steps

    def _losses(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        return {"loss": self._objective(model, batch)} if self._objective else self._context.losses(model, batch)

    def _project(self, origin: Tensor, radius: float) -> None:
        model = self._context.model
        layout = self._context.layout
        moved = layout.read(model).vector.sub_(origin)
        if (factor := clip_factor(moved, radius)) < 1:
            assign(model, layout.shared, layout.split(origin.add(moved, alpha=factor)))


def metric_name(name: str) -> str:
    return f"{name}_loss" if name in OWN_METRICS else name
