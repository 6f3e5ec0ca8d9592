"""A task that brings parts of its own training script."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Literal

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from umbel.tasks.base import Data, Task

_HOOKS = ("build_optimizer", "build_scheduler", "build_loader", "fit")


class ScriptTask(Task):
    """A task with its own optimiser, scheduler, loader or whole training loop. It writes only those that it needs.

    Each is built anew in every round, from nothing but its arguments. docs/own-script.md is the guide.

    Example:
        class MyTask(umbel.ScriptTask):
            def build_optimizer(self, model, lr):
                return torch.optim.RMSprop(model.parameters(), lr)

            def build_loader(self, data, batch_size):
                return DataLoader(data.examples, batch_size, shuffle=True, drop_last=True)

    Attributes:
        scheduler_interval: Whether the scheduler steps after each of the optimiser's steps, or after each epoch.
    """

    scheduler_interval: ClassVar[Literal["step", "epoch"]] = "step"

    def build_optimizer(self, model: nn.Module, lr: float) -> Optimizer:
        """Return an optimiser of the model's parameters. `lr` is `train.lr`, or adaptation's rate."""
        raise NotImplementedError

    def build_scheduler(self, optimizer: Optimizer, steps: int) -> LRScheduler:
        """Return a scheduler that spans the whole run, in which it steps `steps` times."""
        raise NotImplementedError

    def build_loader(self, data: Data, batch_size: int) -> Iterable[Any]:
        """Return a `DataLoader`, or anything else that yields an epoch's batches.

        `data` holds the training examples of one site alone, or under provider-level privacy those of one provider.
        """
        raise NotImplementedError

    def fit(self, model: nn.Module, data: Data, config: Mapping[str, Any]) -> Mapping[str, float] | None:
        """Train `model` in place for one round, and return figures such as {"loss": 0.3}.

        `data` is as in `build_loader`. `config` has "round", "lr", "epochs", "batch_size" and "device".
        """
        raise NotImplementedError


def overridden_hooks(kind: type[Task]) -> frozenset[str]:
    """Return the names of `ScriptTask`'s methods that a task writes. A plain task's members are never among them."""
    if not issubclass(kind, ScriptTask):
        return frozenset()
    return frozenset(name for name in _HOOKS if getattr(kind, name) is not getattr(ScriptTask, name))
