"""One step of local training, as the plain loop offers it to an algorithm."""

from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import Any, cast

import torch
from torch import Tensor, nn

from umbel.algorithms import LocalStep
from umbel.client.training.job import Job
from umbel.common.config.schema import TrainConfig
from umbel.common.errors import UsageError
from umbel.common.model.layout import assign, find
from umbel.common.model.optimizer import Optimizer
from umbel.common.seeding import global_generators
from umbel.tasks.context import ModelContext


class Step(LocalStep):
    """It serves all the steps of one job. `begin` turns it to the next batch."""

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
        self._shared = find(context.model, context.layout.shared)
        self.site = str(job.owner[0])
        self.round = job.round
        self.start = context.layout.rounded(job.start.vector if job.origin is None else job.origin)
        self.state = MappingProxyType(job.state)
        self.received = MappingProxyType(job.received)
        self.memory = dict(job.memory)
        carried = job.carried or {}
        self.optimizer = Optimizer(
            trainable,
            adam=config.optimizer == "adamw",
            momentum=config.momentum,
            weight_decay=config.weight_decay,
            state=carried.get("optimizer"),
        )
        self.scaler = torch.amp.GradScaler(context.device.type, enabled=config.precision == "float16")
        if carried.get("scaler"):
            self.scaler.load_state_dict(carried["scaler"])

    def begin(self, batch: Any, number: int, lr: float) -> None:
        self._batch = batch
        self.number = number
        self.lr = lr
        self.parts: dict[str, Tensor] = {}  # of the loss, from the step's first pass
        self._replay: Callable[[], None] | None = None

    def descend(self) -> None:
        """Take FedAvg's step. It is `apply(gradient())` without making the gradient flat."""
        self.parts = self._backward(raw=False)
        if self._config.clip_grad_norm:
            self.scaler.unscale_(cast(Any, self.optimizer))
            nn.utils.clip_grad_norm_(self._trainable, self._config.clip_grad_norm)
        self._take()

    @property
    def weights(self) -> Tensor:
        return self._flat(self._shared)

    @weights.setter
    def weights(self, vector: Tensor) -> None:
        with torch.no_grad():
            for tensor, value in zip(self._shared, self._split(vector, "weights"), strict=True):
                if tensor.requires_grad:  # otherwise this phase keeps it frozen
                    tensor.copy_(value)

    def gradient(self, at: Tensor | None = None, *, raw: bool = False) -> Tensor:
        if at is None:
            self._pass(raw)
        else:
            before = self.weights
            self.weights = at
            self._pass(raw)
            self.weights = before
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

    def _pass(self, raw: bool) -> None:
        """Fill the gradients. Every pass of a step starts from the same buffers and draws the same random numbers."""
        model = self._context.model
        layout = self._context.layout
        slots = [*layout.buffers, *layout.site_only_buffers]
        buffers = [buffer.clone() for buffer in find(model, slots)]
        if self._replay is None:
            rewind = global_generators(self._context.device)

            def replay() -> None:
                rewind()
                assign(model, slots, buffers)

            self._replay = replay
            self.parts = self._backward(raw=raw)
            return
        self._replay()
        self._backward(raw=raw)
        assign(model, slots, buffers)

    def _backward(self, *, raw: bool) -> dict[str, Tensor]:
        config = self._config
        for tensor in self._trainable:
            tensor.grad = None
        if config.precision == "full":
            parts = self._losses(self._batch)
        else:
            with torch.autocast(self._context.device.type, getattr(torch, config.precision)):
                parts = self._losses(self._batch)
        objective = parts["loss"]
        if config.proximal and not raw:
            pairs = zip(self._shared, self._context.layout.split(self.start), strict=True)
            distance = torch.stack([(now - was).square().sum() for now, was in pairs]).sum()
            parts["proximal"] = config.proximal / 2 * distance
            objective = objective + parts["proximal"]
        self.scaler.scale(objective).backward()
        return parts

    def _take(self) -> None:
        self.scaler.step(cast(Any, self.optimizer), self.lr)
        self.scaler.update()

    def _rescale(self, factor: float) -> None:
        """Move the gradients between float16's loss scale and their own. The scale is a power of two."""
        for tensor in self._trainable if factor != 1 else ():
            if tensor.grad is not None:
                tensor.grad.mul_(factor)

    def _flat(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat([each.detach().to_dense().reshape(-1).to(self.start.dtype) for each in tensors])

    def _split(self, vector: Tensor, member: str) -> list[Tensor]:
        if not (isinstance(vector, Tensor) and vector.shape == self.start.shape):
            raise UsageError(f"LocalStep.{member} takes a flat vector of the model's {len(self.start)} shared weights.")
        return self._context.layout.split(vector.detach().contiguous())
