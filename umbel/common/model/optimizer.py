"""SGD and AdamW with state that can be saved, for the sites and the server alike.

These call torch's functional optimisers. Its classes import the whole compiler, which costs every process seconds.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from umbel.common.storage.state import State


class Optimizer:
    """SGD or AdamW on a list of tensors, with state that can be saved. A tensor without a `.grad` is skipped."""

    def __init__(
        self,
        tensors: Sequence[Tensor],
        *,
        adam: bool,
        momentum: float | None,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        undecayed: Sequence[Tensor] = (),
        beta2: float = 0.999,
        eps: float = 1e-8,
        state: State | None = None,
    ) -> None:
        self.param_groups = [{"params": list(tensors)}]  # named as GradScaler expects
        self.steps = 0  # so far; a GradScaler skips those whose gradients overflow
        self._adam = adam
        self._nesterov = nesterov
        self._weight_decay = weight_decay
        self._undecayed = set(map(id, undecayed))
        self._beta2 = beta2
        self._eps = eps
        self._momentum = momentum if momentum is not None else 0.9 if adam else 0.0
        self._slots: list[dict[str, Any]] = [{} for _ in tensors]
        for tensor, slot, saved in zip(tensors, self._slots, state["slots"] if state else [], strict=False):
            slot.update(
                {key: value.to("cpu" if key == "step" else tensor.device, copy=True) for key, value in saved.items()}
            )

    def state(self) -> State:
        return {"slots": self._slots}

    @torch.no_grad()
    def step(self, lr: float) -> None:
        groups: dict[float, list[tuple[Tensor, Tensor, dict[str, Any]]]] = defaultdict(list)  # by weight decay
        for tensor, slot in zip(self.param_groups[0]["params"], self._slots, strict=True):
            if tensor.grad is not None:
                decay = 0.0 if id(tensor) in self._undecayed else self._weight_decay
                groups[decay].append((tensor, tensor.grad.to_dense(), slot))
        if groups:
            self.steps += 1
        for decay, group in groups.items():
            tensors, gradients, slots = map(list, zip(*group, strict=True))
            (self._adamw if self._adam else self._sgd)(tensors, gradients, slots, lr, decay)

    def _sgd(
        self, tensors: list[Tensor], gradients: list[Tensor], slots: list[dict[str, Any]], lr: float, decay: float
    ) -> None:
        velocities = [slot.get("velocity") for slot in slots]
        sgd(
            tensors,
            gradients,
            velocities,
            weight_decay=decay,
            momentum=self._momentum,
            lr=lr,
            dampening=0.0,
            nesterov=self._nesterov,
            maximize=False,
        )
        if self._momentum:
            for slot, velocity in zip(slots, velocities, strict=True):
                slot["velocity"] = velocity

    def _adamw(
        self, tensors: list[Tensor], gradients: list[Tensor], slots: list[dict[str, Any]], lr: float, decay: float
    ) -> None:
        for tensor, slot in zip(tensors, slots, strict=True):
            if not slot:
                slot.update(mean=torch.zeros_like(tensor), square=torch.zeros_like(tensor), step=torch.zeros(()))
        adamw(
            tensors,
            gradients,
            [slot["mean"] for slot in slots],
            [slot["square"] for slot in slots],
            [],
            [slot["step"] for slot in slots],
            amsgrad=False,
            beta1=self._momentum,
            beta2=self._beta2,
            lr=lr,
            weight_decay=decay,
            eps=self._eps,
            maximize=False,
        )
