"""One step of a site's local training, as a federated algorithm's code sees it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from umbel.algorithms import LocalStep
from umbel.algorithms.rounds import ExtraLoss
from umbel.common.config.schema import TrainConfig
from umbel.common.errors import ReadOnly, UsageError
from umbel.common.model.layout import assign, find
from umbel.common.model.nested import cloned
from umbel.common.model.optimizer import Optimizer
from umbel.common.seeding import global_generators
from umbel.common.storage.state import State
from umbel.common.wire.binary import all_finite
from umbel.tasks.context import ModelContext
from umbel.training.job import Diverged, Job
from umbel.training.own_optimizer import OwnOptimizer

_LEAST_SCALE = 2.0**-14


class Step(LocalStep):
    """The implementation of `LocalStep`, through which a federated algorithm takes gradients and moves the weights.

    One object serves all of a site's steps in a round, and holds the optimiser and the running totals of the loss.
    """

    __slots__ = (
        "_batches", "_config", "_context", "_copies", "_losses", "_moved", "_replay", "_shared", "_trainable",
        "_weighs", "applied", "ever_moved", "optimizer", "parts", "rates", "ready", "scaler", "sizes", "totals",
    )  # fmt: skip

    def __init__(
        self,
        context: ModelContext,
        config: TrainConfig,
        job: Job,
        trainable: Sequence[Tensor],
        losses: Callable[[Any], dict[str, Tensor]],
    ) -> None:
        self._context = context
        self._config = config
        self._trainable = trainable
        self._losses = losses
        self._weighs = job.data.weights is not None
        self._shared = find(context.model, context.layout.shared)
        self.site = str(job.owner[0])
        self.round = job.round
        self.start = context.layout.rounded(job.start.vector if job.origin is None else job.origin)
        self.state = ReadOnly(
            job.state, "A step can't change the state. Use step.memory, which client_update can read."
        )
        self.received = ReadOnly(job.received, "A step can't change the parts that the site received.")
        self.memory = dict(job.memory)
        self.named = context.layout.named
        self.applied = False  # whether the optimiser has been asked for a step
        self.ever_moved = False
        self.rates: list[float] = []  # the learning rate of each step that moved the shared weights
        self.sizes: list[int] = []  # the total weight of each step's examples
        self.totals: dict[str, Tensor] = {}  # each part of the loss, summed over the examples
        # Set by the vectorised backend: installs gradients that it has already computed, and returns the losses.
        self.ready: Callable[[], dict[str, Tensor]] | None = None
        carried = job.carried or {}
        self.optimizer = _optimizer(context, config, trainable, carried.get("optimizer"))
        self.scaler = torch.amp.GradScaler(context.device.type, enabled=config.precision == "float16")
        if carried.get("scaler"):
            self.scaler.load_state_dict(carried["scaler"])

    def begin(self, batches: Sequence[tuple[Any, int]], number: int, lr: float) -> None:
        """Reset this object for a new training step, given its (batch, weight) pairs, number and learning rate."""
        self._batches = batches
        self.number = number
        self.lr = lr
        self.parts: dict[str, Tensor] = {}  # the loss and its parts, from the step's first pass
        self._replay: Sequence[Callable[[], None]] | None = None
        self._copies: list[tuple[Tensor, int]] = []  # to notice an in-place change of `weights`
        self._moved = False

    def finish(self, method: str, returned: object, *, shared: bool) -> None:
        """Record a finished training step's loss and learning rate, and raise if the algorithm misused the step.

        `method` names the algorithm's method that took the step, and `returned` is its result, which must be None.
        `shared` says whether the step could train the weights that go to the server.
        """
        if returned is not None:
            raise UsageError(
                f"{method} returned a value, which is not used. Give a gradient to step.apply.",
                code="step-returns-value",
            )
        if any(copy._version != version for copy, version in self._copies):
            raise UsageError(
                f"{method} changed step.weights in place, which is a copy. Assign a vector to it.",
                code="step-changes-copy",
            )
        self.ready = None
        self.ever_moved |= self._moved
        if self._moved and shared:
            self.rates.append(self.lr)
        self.sizes.append(sum(size for _, size in self._batches))
        for name, value in self.parts.items():
            self.totals[name] = torch.add(self.totals.get(name, 0.0), value.detach().float(), alpha=self.sizes[-1])

    def descend(self) -> None:
        """Take an ordinary optimiser step on the loss: a faster `apply(gradient())` that flattens no gradient."""
        optimizer = self.optimizer
        if isinstance(optimizer, OwnOptimizer) and optimizer.needs_closure and not self.scaler.is_enabled():
            optimizer.step(self.lr, self._closure)
            self.applied = self._moved = True
            return
        self.parts = self._backward(raw=False, only_pass=True)
        if self._config.clip_grad_norm:
            self.scaler.unscale_(cast(Any, self.optimizer))
            nn.utils.clip_grad_norm_(self._trainable, self._config.clip_grad_norm)
        self._take()

    @property
    def weights(self) -> Tensor:
        copy = self._flat(self._shared)
        self._copies.append((copy, copy._version))
        return copy

    @weights.setter
    def weights(self, vector: Tensor) -> None:
        self._write(vector)
        self._moved = True

    def gradient(self, at: Tensor | None = None, *, raw: bool = False, extra: ExtraLoss | None = None) -> Tensor:
        if at is None:
            self._pass(raw, extra)
        else:
            before = self._flat(self._shared)
            self._write(at)
            self._pass(raw, extra)
            self._write(before)
        self._rescale(1 / self.scaler.get_scale())
        if self._config.clip_grad_norm and not raw:
            nn.utils.clip_grad_norm_(self._trainable, self._config.clip_grad_norm)
        return self._flat([torch.zeros_like(each) if each.grad is None else each.grad for each in self._shared])

    def apply(self, gradient: Tensor) -> None:
        for tensor, value in zip(self._shared, self._split(gradient, "apply"), strict=True):
            if tensor.grad is not None and not tensor.grad.is_sparse:
                tensor.grad.copy_(value)
            elif tensor.requires_grad and (tensor.grad is not None or value.any()):  # an unused weight doesn't decay
                tensor.grad = value.detach().to(tensor.dtype, copy=True)
        self._rescale(self.scaler.get_scale())
        self._take()

    def _write(self, vector: Tensor) -> None:
        self.ready = None
        self._copies = [(copy, version) for copy, version in self._copies if copy is not vector]
        with torch.no_grad():
            for tensor, value in zip(self._shared, self._split(vector, "weights"), strict=True):
                if tensor.requires_grad:  # otherwise this phase keeps it frozen
                    tensor.copy_(value)

    def _pass(self, raw: bool, extra: ExtraLoss | None) -> None:
        """Compute the parameters' gradients on the step's batches.

        If an algorithm takes several gradients in a step, each starts from the same buffers and random state.
        """
        if self._replay is None:
            self._replay = global_generators(self._context.device), self._buffer_rewind()
            self.parts = self._backward(raw=raw, extra=extra)
            return
        after_first = self._buffer_rewind()
        for rewind in self._replay:
            rewind()
        self._backward(raw=raw, extra=extra)
        after_first()

    def _buffer_rewind(self) -> Callable[[], None]:
        """Return a function that puts the model's buffers back as they are now."""
        model = self._context.model
        slots = [*self._context.layout.buffers, *self._context.layout.site_only_buffers]
        return partial(assign, model, slots, [buffer.clone() for buffer in find(model, slots)])

    def _closure(self) -> Tensor:
        """Compute the gradients and return the loss, for an optimiser such as L-BFGS that asks many times in a step."""
        parts = self._backward(raw=False)
        self.parts = self.parts or parts
        if self._config.clip_grad_norm:
            nn.utils.clip_grad_norm_(self._trainable, self._config.clip_grad_norm)
        loss = (parts["loss"] + parts.get("proximal", 0)).detach()
        return loss if self._weighs else loss * len(self._batches) / self._config.accumulate

    def _backward(self, *, raw: bool, extra: ExtraLoss | None = None, only_pass: bool = False) -> dict[str, Tensor]:
        """Compute the parameters' gradients, and return the loss and its named parts.

        In float16, a loss scale that is not kept between rounds starts high, and skipping the steps that overflow could
        skip a whole short round. So a pass that overflows is repeated at half the scale.
        """
        scaler = self.scaler
        if not scaler.is_enabled() or self._config.keep_optimizer:
            return self._accumulate(raw, extra, lend=only_pass)
        rewinds = global_generators(self._context.device), self._buffer_rewind()
        while True:
            parts = self._accumulate(raw, extra, lend=False)
            # One number stands for all the gradients, since reading each would wait for the GPU each time.
            norm = nn.utils.get_total_norm([each.grad.to_dense() for each in self._trainable if each.grad is not None])
            if all_finite(norm) or not all_finite(parts["loss"].detach()):
                return parts
            if scaler.get_scale() <= _LEAST_SCALE:
                raise Diverged("gradient")
            scaler.update(scaler.get_scale() / 2)
            for rewind in rewinds:
                rewind()

    def _accumulate(self, raw: bool, extra: ExtraLoss | None, *, lend: bool) -> dict[str, Tensor]:
        """Sum the gradients of the step's batches, and return the mean losses.

        A loss may change its batch in place, so it gets a copy, unless `lend` says that no later pass needs the batch.
        """
        for tensor in self._trainable:
            tensor.grad = None
        total = sum(weight for _, weight in self._batches)
        each = []
        for batch, weight in self._batches:
            # Examples with weights give the mean over all the step's terms. Others are divided as in a script.
            divisor = total / weight if self._weighs else self._config.accumulate
            each.append(self._add_gradient(batch if lend else cloned(batch), raw, extra, divisor))
        if len(each) == 1:
            return each[0]
        means: dict[str, Tensor] = {}
        for parts, (_, weight) in zip(each, self._batches, strict=True):
            for name, value in parts.items():
                means[name] = torch.add(means.get(name, 0.0), value.detach().float(), alpha=weight / total)
        return means

    def _add_gradient(self, batch: Any, raw: bool, extra: ExtraLoss | None, divisor: float) -> dict[str, Tensor]:
        config = self._config
        for_extra = cloned(batch) if extra else None
        ready = None if extra else self.ready
        self.ready = None
        if ready:
            parts = ready()
        elif config.precision == "full":
            parts = self._losses(batch)
        else:
            with torch.autocast(self._context.device.type, getattr(torch, config.precision)):
                parts = self._losses(batch)
        objective = parts["loss"]
        if config.proximal and not raw:
            pairs = zip(self._shared, self._context.layout.split(self.start), strict=True)
            distance = torch.stack([(now - was).square().sum() for now, was in pairs]).sum()
            parts["proximal"] = config.proximal / 2 * distance
            objective = objective + parts["proximal"]
        rewind = self._buffer_rewind() if extra else None  # the extra loss may run the model again
        if extra:
            parts["extra"] = extra(self._context.model, for_extra)
            objective = objective + parts["extra"]
        if divisor != 1:
            objective = objective / divisor
        if objective.requires_grad or not ready:
            self.scaler.scale(objective).backward()
        if rewind:
            rewind()
        return parts

    def _take(self) -> None:
        """Step the optimiser along the parameters' present gradients, and note whether the weights moved."""
        self.ready = None
        taken = self.optimizer.steps
        self.scaler.step(cast(Any, self.optimizer), self.lr)
        self.applied = True
        self._moved |= self.optimizer.steps > taken
        self.scaler.update()

    def _rescale(self, factor: float) -> None:
        """Multiply the gradients by `factor`, to apply or remove float16's loss scale, which is a power of two."""
        if factor == 1:
            return
        for tensor in self._trainable:
            if tensor.grad is not None:
                tensor.grad.mul_(factor)

    def _flat(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat([each.detach().to_dense().reshape(-1).to(self.start.dtype) for each in tensors])

    def _split(self, vector: Tensor, member: str) -> list[Tensor]:
        if not (isinstance(vector, Tensor) and vector.shape == self.start.shape):
            raise UsageError(
                f"LocalStep.{member} takes a flat vector of the model's {len(self.start)} shared weights.",
                code="not-a-vector",
            )
        return self._context.layout.split(vector.detach().contiguous())


def _optimizer(
    context: ModelContext, config: TrainConfig, trainable: Sequence[Tensor], state: State | None
) -> Optimizer | OwnOptimizer:
    if "build_optimizer" in context.overridden_hooks:
        return OwnOptimizer(context.task, context.model, config.lr, state=state)
    adam = config.optimizer == "adamw"
    undecayed = [context.model.get_parameter(name) for name in context.task.without_weight_decay(context.model)]
    return Optimizer(
        trainable,
        adam=adam,
        momentum=config.momentum,
        weight_decay=config.weight_decay,
        undecayed=undecayed,
        state=state,
    )
