"""The plain training loop: from given weights and examples to a delta, for any model and any algorithm."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from umbel.algorithms import Phase
from umbel.client.training.job import Diverged, Job, Trained
from umbel.client.training.step import Step
from umbel.common.config.schema import TrainConfig
from umbel.common.errors import UsageError
from umbel.common.model.batchnorm import batchnorm_layers
from umbel.common.model.devices import to_device
from umbel.common.model.layout import Weights, assign, find
from umbel.common.model.schedule import learning_rate
from umbel.common.protocol.binary import all_finite
from umbel.common.protocol.wire import OWN_METRICS
from umbel.common.seeding import seeded_globals, torch_generator
from umbel.privacy.mechanism import clip_factor
from umbel.tasks.context import ModelContext
from umbel.tasks.partition import Indices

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
        self._phases = algorithm.phases() if for_update else [Phase()]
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
        self._runner: nn.Module = model
        if self._config.gpus > 1:
            first = context.device.index
            self._runner = nn.DataParallel(model, list(range(first, first + self._config.gpus)))

    def load(self, weights: Weights, site_only: Sequence[Tensor] = ()) -> None:
        """Make the resident model one site's."""
        model = self._context.model
        layout = self._context.layout
        layout.write(model, weights)
        assign(model, layout.site_only, site_only or self.first_site_only)
        for name, value in self._unsaved_buffers.items():
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, value.clone())

    def train(self, job: Job) -> Trained:
        context = self._context
        self._prepare(job)
        step = Step(context, self._config, job, self._trainable, partial(self._losses, self._runner))
        totals: dict[str, Tensor] = {}
        sizes: list[int] = []
        rates: list[float] = []
        piece = f"train{job.span.start or ''}" if job.span else "train"
        with (
            seeded_globals(context.config.seed, job.round, *job.owner, piece, device=context.device),
            context.algorithm.unchanged(self._hook, step.start, *job.state.values(), *job.received.values()),
        ):
            for index, phase in enumerate(self._phases):
                taken = len(step.rates)
                for size in self._run(job, step, index, phase):
                    sizes.append(size)
                    for name, value in step.parts.items():
                        totals[name] = torch.add(totals.get(name, 0.0), value.detach().float(), alpha=size)
                rates += step.rates[taken:] if phase.trains != "site_only" else []
        self._check_steps(step, took_gradient=bool(totals))
        seen = sum(sizes)
        metrics = {
            f"{name}_loss" if name in OWN_METRICS else name: float(total) / seen for name, total in totals.items()
        }
        trained = context.layout.read(context.model)
        delta = trained.vector.sub_(step.start)
        if not (math.isfinite(metrics["loss"]) and all_finite(delta)):
            raise Diverged()
        carries = self._config.keep_optimizer or job.span
        return Trained(
            delta=delta,
            buffers=trained.buffers,
            site_only=[tensor.detach().clone() for tensor in find(context.model, context.layout.site_only)],
            carried={"optimizer": step.optimizer.state(), "scaler": step.scaler.state_dict()} if carries else {},
            metrics={**metrics, "lr": step.lr},
            steps=len(sizes),
            rates=rates,
            memory=step.memory,
        )

    def mean_gradient(self, job: Job) -> Tensor:
        """Return the gradient of the mean loss over all the job's examples, at its first weights."""
        context = self._context
        self._prepare(job)
        full = self._config.model_copy(update={"precision": "full"})
        step = Step(context, full, job, self._trainable, partial(self._losses, self._runner))
        key = (context.config.seed, job.round, *job.owner, "gradient")
        total = torch.zeros_like(job.start.vector)
        with seeded_globals(*key, device=context.device):
            for indices in next(self._epochs(job.indices, torch_generator(*key))):
                step.begin(self._batch(job, indices), 0, 0.0)
                total.add_(step.gradient(raw=True), alpha=len(indices) / len(job.indices))
        return total

    def batches(self, job: Job) -> Iterator[Tensor]:
        """Yield the indices of each step's examples."""
        steps, batches = self._schedule(job, 0, Phase())
        return itertools.islice(batches, steps)

    def real_loss(self, job: Job) -> Callable[[Callable[..., Any]], Tensor]:
        """Return a function that scores any forward function on the next batch of the job's examples."""
        generator = torch_generator(self._context.config.seed, job.round, *job.owner, "real-loss")
        batches = itertools.chain.from_iterable(self._epochs(job.indices, generator))
        return lambda forward: self._losses(cast(nn.Module, forward), self._batch(job, next(batches)))["loss"]

    def _check_steps(self, step: Step, *, took_gradient: bool) -> None:
        """Refuse an algorithm's steps that train nothing, or that go round an optimiser which the settings need."""
        if not took_gradient:
            raise UsageError(f"{self._method} never took a gradient. Call step.gradient().")
        if step.applied:
            return
        if not step.rates:
            raise UsageError(f"{self._method} never moved the weights. Call step.apply, or assign to step.weights.")
        config = self._config
        needs = {
            "train.optimizer": config.optimizer != "sgd",
            "train.momentum": config.momentum,
            "train.weight_decay": config.weight_decay,
            "train.precision": config.precision == "float16",
            "the weights that stay at the site": self._context.layout.site_only,
        }
        if ignored := [name for name, value in needs.items() if value]:
            raise UsageError(f"{self._method} never calls step.apply, and so ignores {ignored[0]}.")

    def _prepare(self, job: Job) -> None:
        self.load(job.start, job.site_only)
        self._context.model.train()
        for layer in self._held:
            layer.eval()

    def _run(self, job: Job, step: Step, index: int, phase: Phase) -> Iterator[int]:
        """Take the steps of one phase, and yield the size of each one's batch."""
        steps, batches = self._schedule(job, index, phase)
        span = job.span or range(steps)
        with self._only(phase):
            if not any(tensor.requires_grad for tensor in self._trainable):
                return
            for number, indices in zip(span, itertools.islice(batches, span.start, span.stop), strict=True):
                lr = learning_rate(self._config, round_number=job.round, step=number, steps=steps)
                step.begin(self._batch(job, indices), number, lr)
                step.finish(self._method, self._take(step))
                if self._radius:
                    self._project(step.start, self._radius)
                yield len(indices)

    @contextmanager
    def _only(self, phase: Phase) -> Iterator[None]:
        """Freeze the weights that the phase doesn't train, and stop the layers that own its other buffers."""
        model = self._context.model
        layout = self._context.layout
        slots = {"all": [], "shared": layout.site_only, "site_only": layout.shared + layout.buffers}[phase.trains]
        tensors = find(model, slots)
        frozen = [tensor for tensor in tensors if tensor.requires_grad]
        owners = [
            model.get_submodule(slot.name.rpartition(".")[0])
            for slot, tensor in zip(slots, tensors, strict=True)
            if not isinstance(tensor, nn.Parameter)
        ]
        stopped = [owner for owner in owners if owner.training]
        for tensor in frozen:
            tensor.requires_grad_(False)
        for owner in stopped:
            owner.training = False
        try:
            yield
        finally:
            for tensor in frozen:
                tensor.requires_grad_(True)
            for owner in stopped:
                owner.training = True

    def _schedule(self, job: Job, index: int, phase: Phase) -> tuple[int, Iterator[Tensor]]:
        """Return a phase's number of steps, and its batches. One of the usual length gets FedAvg's batches."""
        purpose = f"shuffle{index}" if phase.epochs else "shuffle"
        epochs = self._epochs(job.indices, torch_generator(self._context.config.seed, job.round, *job.owner, purpose))
        first = next(epochs)
        usual = self._config.steps or len(first) * (self._config.epochs or 1)
        steps = len(first) * phase.epochs if phase.epochs else usual
        return steps, itertools.chain(first, itertools.chain.from_iterable(epochs))

    def _losses(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        return {"loss": self._objective(model, batch)} if self._objective else self._context.losses(model, batch)

    def _project(self, origin: Tensor, radius: float) -> None:
        model = self._context.model
        layout = self._context.layout
        moved = layout.read(model).vector.sub_(origin)
        if (factor := clip_factor(moved, radius)) < 1:
            assign(model, layout.shared, layout.split(origin.add(moved, alpha=factor)))

    def _batch(self, job: Job, indices: Tensor) -> Any:
        batch = self._context.task.batch(job.examples, indices, training=True)
        return to_device(job.relabel(batch, indices) if job.relabel else batch, self._context.device)

    def _epochs(self, indices: Indices, generator: torch.Generator) -> Iterator[list[Tensor]]:
        while True:
            order = torch.from_numpy(indices)[torch.randperm(len(indices), generator=generator)]
            batches = list(order.split(self._config.batch_size))
            if self._has_batchnorm and len(batches) > 1 and len(batches[-1]) == 1:  # it can't train on one example
                batches[-2:] = [torch.cat(batches[-2:])]
            yield batches
