"""Local training: from given weights and examples to a delta."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from umbel.client.training.schedule import learning_rate
from umbel.common.config.schema import PrivacyConfig, TrainConfig
from umbel.common.errors import UmbelError
from umbel.common.model.batchnorm import batchnorm_layers
from umbel.common.model.devices import to_device
from umbel.common.model.layout import Weights, assign, find
from umbel.common.model.optimizer import Optimizer
from umbel.common.protocol.binary import all_finite
from umbel.common.protocol.wire import OWN_METRICS
from umbel.common.seeding import Part, seeded_globals, torch_generator
from umbel.common.storage.state import State
from umbel.privacy.mechanism import clip_factor
from umbel.tasks.context import ModelContext
from umbel.tasks.partition import Indices

Objective = Callable[[nn.Module, Any], Tensor]


class Diverged(UmbelError):
    def __init__(self) -> None:
        super().__init__("its loss turned NaN or infinite, so it keeps its last good state; try a lower train.lr")


@dataclass(frozen=True, kw_only=True)
class Job:
    start: Weights
    examples: Any
    indices: Indices
    round: int
    owner: Sequence[Part]  # the site, and the provider if there is one: with the round, this seeds the job
    site_only: Sequence[Tensor] = ()
    carried: State | None = None
    # For a round that is taken in pieces: the steps of this one, and the weights at which the first began.
    span: range | None = None
    origin: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class Trained:
    delta: Tensor
    buffers: Sequence[Tensor]
    site_only: list[Tensor]
    carried: State
    metrics: dict[str, float]
    steps: int


class Trainer:
    """Trains the resident model. Nothing of one job reaches the next."""

    def __init__(
        self,
        context: ModelContext,
        *,
        own: TrainConfig | None = None,
        held: Sequence[nn.Module] = (),
        objective: Objective | None = None,
    ) -> None:
        """`own` is for training that never leaves the site, so it needs no privacy. `held` layers stay in eval mode."""
        self._context = context
        self._config = own or context.config.train
        self._objective = objective
        self._privacy = PrivacyConfig() if own else context.config.privacy
        model = context.model
        layout = context.layout
        device = context.device
        self._shared = find(model, layout.shared)
        self._trainable = [tensor for tensor in self._shared + find(model, layout.site_only) if tensor.requires_grad]
        self.first_site_only = [tensor.detach().clone() for tensor in find(model, layout.site_only)]
        saved = model.state_dict().keys()
        self._unsaved_buffers = {name: value.clone() for name, value in model.named_buffers() if name not in saved}
        self._batchnorms = list(batchnorm_layers(model).values())
        self._held = self._batchnorms if self._privacy.on else held
        self._runner: nn.Module = model
        if self._config.gpus > 1:
            self._runner = nn.DataParallel(model, list(range(device.index, device.index + self._config.gpus)))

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
        config = self._config
        model = context.model
        layout = context.layout
        privacy = self._privacy
        self.load(job.start, job.site_only)
        model.train()
        for layer in self._held:
            layer.eval()
        carried = job.carried or {}
        optimizer = Optimizer(
            self._trainable,
            adam=config.optimizer == "adamw",
            momentum=config.momentum,
            weight_decay=config.weight_decay,
            state=carried.get("optimizer"),
        )
        scaler = torch.amp.GradScaler(context.device.type, enabled=config.precision == "float16")
        if carried.get("scaler"):
            scaler.load_state_dict(carried["scaler"])
        origin = layout.rounded(job.start.vector if job.origin is None else job.origin)
        key = (context.config.seed, job.round, *job.owner)
        steps, batches = self._schedule(job)
        span = job.span or range(steps)
        seen = 0
        totals: dict[str, Tensor] = {}
        with seeded_globals(*key, f"train{span.start or ''}", device=context.device):
            for step, indices in zip(span, itertools.islice(batches, span.start, span.stop), strict=True):
                seen += len(indices)
                lr = learning_rate(config, round_number=job.round, step=step, steps=steps)
                for name, value in self._step(
                    self._batch(job.examples, indices), origin, optimizer, scaler, lr
                ).items():
                    totals[name] = torch.add(totals.get(name, 0.0), value.detach().float(), alpha=len(indices))
                if privacy.project and privacy.clip:
                    self._project(origin, privacy.clip)
        metrics = {
            f"{name}_loss" if name in OWN_METRICS else name: float(total) / seen for name, total in totals.items()
        }
        trained = layout.read(model)
        delta = trained.vector.sub_(origin)
        if not (math.isfinite(metrics["loss"]) and all_finite(delta)):
            raise Diverged()
        carries = config.keep_optimizer or job.span
        return Trained(
            delta=delta,
            buffers=trained.buffers,
            site_only=[tensor.detach().clone() for tensor in find(model, layout.site_only)],
            carried={"optimizer": optimizer.state(), "scaler": scaler.state_dict()} if carries else {},
            metrics={**metrics, "lr": lr},
            steps=len(span),
        )

    def batches(self, job: Job) -> Iterator[Tensor]:
        """The indices of each step's examples."""
        steps, batches = self._schedule(job)
        return itertools.islice(batches, steps)

    def real_loss(self, job: Job) -> Callable[[Callable[..., Any]], Tensor]:
        """A function that scores any forward function on the next batch of the job's examples."""
        generator = torch_generator(self._context.config.seed, job.round, *job.owner, "real-loss")
        batches = itertools.chain.from_iterable(self._epochs(job.indices, generator))
        return lambda forward: self._losses(cast(nn.Module, forward), self._batch(job.examples, next(batches)))["loss"]

    def _schedule(self, job: Job) -> tuple[int, Iterator[Tensor]]:
        epochs = self._epochs(job.indices, torch_generator(self._context.config.seed, job.round, *job.owner, "shuffle"))
        first = next(epochs)
        steps = self._config.steps or len(first) * (self._config.epochs or 1)
        return steps, itertools.chain(first, itertools.chain.from_iterable(epochs))

    def _step(
        self, batch: Any, origin: Tensor, optimizer: Optimizer, scaler: torch.amp.GradScaler, lr: float
    ) -> dict[str, Tensor]:
        config = self._config
        for tensor in self._trainable:
            tensor.grad = None
        if config.precision == "full":
            parts = self._losses(self._runner, batch)
        else:
            with torch.autocast(self._context.device.type, getattr(torch, config.precision)):
                parts = self._losses(self._runner, batch)
        objective = parts["loss"]
        if config.proximal:
            pairs = zip(self._shared, self._context.layout.split(origin), strict=True)
            parts["proximal"] = (
                config.proximal / 2 * torch.stack([(now - was).square().sum() for now, was in pairs]).sum()
            )
            objective = objective + parts["proximal"]
        scaler.scale(objective).backward()
        if config.clip_grad_norm:
            scaler.unscale_(cast(Any, optimizer))
            nn.utils.clip_grad_norm_(self._trainable, config.clip_grad_norm)
        scaler.step(cast(Any, optimizer), lr)
        scaler.update()
        return parts

    def _losses(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        return {"loss": self._objective(model, batch)} if self._objective else self._context.losses(model, batch)

    def _project(self, origin: Tensor, radius: float) -> None:
        model = self._context.model
        layout = self._context.layout
        moved = layout.read(model).vector.sub_(origin)
        if (factor := clip_factor(moved, radius)) < 1:
            assign(model, layout.shared, layout.split(origin.add(moved, alpha=factor)))

    def _batch(self, examples: Any, indices: Tensor) -> Any:
        return to_device(self._context.task.batch(examples, indices, training=True), self._context.device)

    def _epochs(self, indices: Indices, generator: torch.Generator) -> Iterator[list[Tensor]]:
        while True:
            order = torch.from_numpy(indices)[torch.randperm(len(indices), generator=generator)]
            batches = list(order.split(self._config.batch_size))
            if self._batchnorms and len(batches) > 1 and len(batches[-1]) == 1:  # BatchNorm can't train on one example
                batches[-2:] = [torch.cat(batches[-2:])]
            yield batches
