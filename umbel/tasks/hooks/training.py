"""The hooks with which a task changes local training. docs/own-script.md is the guide."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from umbel.common.config.catalog import Plugin
from umbel.common.errors import UsageError

if TYPE_CHECKING:
    from umbel.tasks.base import Data


class TrainingHooks(Plugin):
    """Lets a task bring its own optimiser, scheduler, loader or whole training loop. Umbel supplies the others.

    Each is built anew in every round, from nothing but the hook's arguments.

    Attributes:
        scheduler_interval: Whether the scheduler steps after each of the optimiser's steps, or after each epoch.
        seeds_each_batch: Whether the global generators are seeded anew for each call of `batch` in training, so that
            `train.workers` changes no result. Otherwise augmentation and dropout share one stream of random numbers,
            unless the task has its own optimiser or loader, or `train.workers` is set.
        fork_safe: Whether the task and its data keep no file open and no thread running. `engine = "auto"` may then
            fork worker processes, which share the loaded data.
    """

    scheduler_interval: ClassVar[Literal["step", "epoch"]] = "step"
    seeds_each_batch: ClassVar[bool] = False
    fork_safe: ClassVar[bool] = False

    def build_optimizer(self, model: nn.Module, lr: float) -> Optimizer:
        """Return a torch optimiser to use in place of the one that `train.optimizer` names.

        Args:
            model: The model whose parameters are to be trained.
            lr: `train.lr`, or the learning rate of `umbel adapt`.
        """
        raise NotImplementedError

    def build_scheduler(self, optimizer: Optimizer, steps: int) -> LRScheduler:
        """Return a learning-rate scheduler that spans all the rounds of the run.

        Args:
            optimizer: What `build_optimizer` returned.
            steps: How often the scheduler steps in the whole run.
        """
        raise NotImplementedError

    def build_loader(self, data: "Data", batch_size: int) -> Iterable[Any]:
        """Return a `DataLoader`, or anything else that yields one epoch's training batches.

        Args:
            data: The training examples of one site alone, or under provider-level privacy those of one provider.
            batch_size: `train.batch_size`.
        """
        raise NotImplementedError

    def fit(self, model: nn.Module, data: "Data", config: Mapping[str, Any]) -> Mapping[str, float] | None:
        """Train for one round with the task's own loop, and return metrics such as {"loss": 0.3}, or None.

        Args:
            model: The model to train in place. It holds the round's global weights.
            data: The training examples of one site alone, or under provider-level privacy those of one provider.
            config: The values of "round", "lr", "epochs", "batch_size" and "device", the name of the "site", and a
                "seed" that differs for each site and round and follows from the run's seed.

        Example:
            def fit(self, model, data, config):
                loader = DataLoader(data.examples, config["batch_size"], shuffle=True)
                return {"loss": my_training_loop(model, loader, config["epochs"], config["lr"])}
        """
        raise NotImplementedError

    def stackable(self) -> bool:
        """Return whether a simulation may build many sites' batches in one call of `batch`, which is faster.

        That is safe if `batch` draws nothing at random, and gives each example a row that no other example changes.
        """
        return False

    def generated_examples(self, count: int) -> Any:
        """Return invented examples on which the server pretrains the model before round 1, for `[warm_start]`.

        The global generators are seeded. Nothing in the examples may come from the sites' data.

        Args:
            count: How many examples to return.
        """
        raise UsageError(
            f"{type(self).__name__} has no generated_examples method. Write one, or drop [warm_start].",
            code="missing-method",
        )
