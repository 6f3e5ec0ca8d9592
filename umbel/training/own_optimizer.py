"""An adapter that gives a task's own optimiser and scheduler the interface of Umbel's built-in optimiser."""

import copy
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from umbel.common.errors import Unsupported
from umbel.common.storage.state import State
from umbel.tasks.base import Task

_NOT_SETTINGS = ("params", "param_names")


class OwnOptimizer:
    """Steps the optimiser from `Task.build_optimizer`, and sets its learning rates.

    A scheduler is built anew in each round and advanced to that round's place in the run, so a site that misses rounds
    stays on schedule.
    """

    def __init__(self, task: Task, model: nn.Module, lr: float, *, state: State | None) -> None:
        self._task = task
        self._name = type(task).__name__
        self._inner = task.build_optimizer(model, lr)
        if not isinstance(self._inner, torch.optim.Optimizer):
            raise Unsupported(
                f"{self._name}.build_optimizer must return one torch.optim.Optimizer.", code="wrong-return-type"
            )
        known = set(map(id, model.parameters()))
        if any(id(tensor) not in known for group in self.param_groups for tensor in group["params"]):
            raise Unsupported(
                f"{self._name}.build_optimizer trains a tensor that is not the model's, so it would never reach the "
                "server. Make it a parameter of the model.",
                code="optimizer-of-other-tensors",
            )
        self._lr = lr
        self._first_rates = [copy.copy(group.get("lr")) for group in self.param_groups]
        self._saved = state
        self._scheduler: Any = None
        self._scheduled = 0  # the scheduler's steps so far
        self._span = 0
        self.steps = 0
        closure = inspect.signature(self._inner.step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty  # as L-BFGS does

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._inner.param_groups

    def schedule(self, span: int) -> None:
        """Build the user's learning-rate scheduler, for a run in which it steps `span` times in all."""
        self._span = span
        self._scheduler = self._task.build_scheduler(self._inner, span)
        if isinstance(self._scheduler, ReduceLROnPlateau) or not hasattr(self._scheduler, "step"):
            raise Unsupported(
                f"{self._name}.build_scheduler must return a scheduler that follows from the step alone. "
                f"{type(self._scheduler).__name__} doesn't.",
                code="scheduler-needs-metric",
            )

    def prepare(self, lr: float, place: int) -> float:
        """Set the learning rates for the next step, and return the first parameter group's.

        With a scheduler the rates are those after `place` of its steps. Without one, every group's initial rate is
        scaled by the ratio of `lr` to `train.lr`.
        """
        unscheduled = self._settings() if self._saved else []
        if self._scheduler:
            self._advance(min(place, self._span - 1))
        if self._saved:
            self._restore(unscheduled)
        for group, first in zip(self.param_groups, self._first_rates, strict=True):
            if not self._scheduler and first is not None:
                group["lr"] = first if lr == self._lr else first * (lr / self._lr)
        return float(self.param_groups[0].get("lr") or lr)

    def step(self, lr: float, closure: Callable[[], Tensor] | None = None) -> None:
        if self.needs_closure and closure is None:
            raise Unsupported(
                f"{type(self._inner).__name__} computes its own gradients, so it can't be combined with "
                "train.precision = 'float16' or an algorithm that has steps of its own.",
                code="optimizer-computes-gradients",
            )
        self.steps += 1
        if closure:
            self._inner.step(closure)  # type: ignore[arg-type]
        else:
            self._inner.step()

    def state(self) -> State:
        saved = self._inner.state_dict()
        return {"own": list(saved["state"].items()), "groups": saved["param_groups"]}  # JSON has no integer keys

    def _advance(self, place: int) -> None:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # of steps that no optimiser has taken
            while self._scheduled < place:
                self._scheduler.step()
                self._scheduled += 1

    def _restore(self, unscheduled: list[dict[str, Any]]) -> None:
        """Load the optimiser state from the last round, but keep the rates and settings that the scheduler has set."""
        scheduled = [
            {key: value for key, value in now.items() if key in ("lr", "initial_lr") or value != before.get(key)}
            for now, before in zip(self._settings(), unscheduled, strict=True)
        ]
        saved = copy.deepcopy(self._saved) or {}
        self._saved = None
        self._inner.load_state_dict({"state": dict(saved["own"]), "param_groups": saved["groups"]})
        for group, settings in zip(self.param_groups, scheduled, strict=True):
            group.update(settings)

    def _settings(self) -> list[dict[str, Any]]:
        return [{key: group[key] for key in group.keys() - _NOT_SETTINGS} for group in self.param_groups]
