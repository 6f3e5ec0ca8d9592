"""The task interface: the three methods that every task writes, and the data that it returns."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset, TensorDataset, default_collate

from umbel.common.config.settings import Settings
from umbel.common.errors import UsageError
from umbel.common.storage.streams import StoredStream
from umbel.tasks.hooks.model import ModelHooks
from umbel.tasks.hooks.outputs import OutputHooks
from umbel.tasks.hooks.privacy import PrivacyHooks
from umbel.tasks.hooks.reading import ReadingHooks
from umbel.tasks.hooks.sites import SiteHooks
from umbel.tasks.hooks.solving import SolvingHooks
from umbel.tasks.hooks.training import TrainingHooks
from umbel.tasks.scoring import Scoring

Split = Literal["train", "test"]
Column = Sequence[Any] | NDArray[Any] | Tensor


@dataclass(frozen=True)
class Data:
    """The examples that `Task.load` returns, and what is known of each.

    Only `examples` is always needed. The others that are columns have one entry for each example.

    Args:
        examples: Anything with `len()` and indexing, such as a torch `Dataset`. A stream is first read onto the disk.
        labels: Each example's class or value, for the partitions that skew the sites by label.
        sites: The name of the site that holds each example, for the natural partition.
        providers: Whom each example comes from, such as a patient. Provider-level privacy protects a provider's
            examples together, and no partition or holdout separates them.
        lacks_provider: The location of an example whose provider is unknown, if there is one. Provider-level privacy is
            then refused, with this text in the error.
        random_providers: Whether the providers are only random groups of examples, and so stand for no real person.
        ids: A stable name for each example. A real site without providers splits by these names, so that adding an
            example moves no other between training and testing.
        weights: How many terms each example adds to the mean that `Task.loss` takes, such as its learned tokens.
            Accumulated batches and sites then count by their totals, as in pooled training. Under differential privacy
            the protected units still count equally. Unset, every example weighs 1.

    Example:
        umbel.Data(TensorDataset(inputs, labels), labels=labels, providers=patients)
    """

    examples: Any
    labels: Column | None = None
    sites: Column | None = None
    providers: Column | None = None
    lacks_provider: str = ""
    random_providers: bool = False
    ids: Column | None = None
    weights: Column | None = None

    def __post_init__(self) -> None:
        if _is_stream(self.examples):
            object.__setattr__(self, "examples", StoredStream(self.examples))
        for name in ("labels", "sites", "providers", "ids", "weights"):
            column = getattr(self, name)
            if column is not None and len(column) != len(self):
                raise UsageError(
                    f"The task's data has {len(self)} examples and {len(column)} {name}. Give one each.",
                    code="unequal-lengths",
                )
        if self.weights is not None:
            object.__setattr__(self, "weights", _whole_weights(self.weights))

    def __len__(self) -> int:
        return len(self.examples)

    def weight_of(self, indices: NDArray[Any] | Tensor) -> int:
        """Return the total weight of some examples, which is their number unless the data has `weights`.

        Args:
            indices: The examples' positions.
        """
        return len(indices) if self.weights is None else int(np.asarray(self.weights)[np.asarray(indices)].sum())


def _whole_weights(column: Column) -> NDArray[np.int64]:
    """Return the examples' weights as whole numbers, which a secure sum adds up exactly."""
    weights = np.asarray(column)
    is_numeric = weights.ndim == 1 and weights.dtype.kind in "iuf"
    if not (is_numeric and ((weights >= 1) & (weights < 2**31) & (weights == weights.round())).all()):
        raise UsageError(
            "The weights of the task's data must be whole numbers from 1, such as counts of tokens. Scale and round "
            "them, and leave out the examples that weigh nothing.",
            code="bad-weights",
        )
    return weights.astype(np.int64)


def _is_stream(examples: Any) -> bool:
    if isinstance(examples, IterableDataset) and type(examples).__getitem__ is Dataset.__getitem__:
        return True
    return isinstance(examples, Iterable) and not isinstance(examples, Sized)


class Task(Scoring, TrainingHooks, ModelHooks, OutputHooks, ReadingHooks, SiteHooks, PrivacyHooks, SolvingHooks):
    """A model, its data and its loss. A subclass's fields are its keys under `[task]`.

    A subclass must write `build_model`, `load` and `loss`. Every other method is optional, and most tasks need at most
    `batch` and `score`. docs/own-task.md is the guide, and docs/task-hooks.md groups the hooks by purpose.

    Attributes:
        headline: The name of the metric that picks the best model. By default it is "loss".
        costs: The names of the metrics of which less is better. Usual errors, such as `mse`, needn't be listed.
        path: Where the data is. A real site takes the path from its own file.

    Example, in my_task.py:
        class MyTask(umbel.Task):
            features: int = 10

            def build_model(self):
                return nn.Linear(self.features, 1)

            def load(self, split):
                inputs = torch.randn(200, self.features)
                return umbel.Data(TensorDataset(inputs, inputs.sum(1, keepdim=True)))

            def loss(self, model, batch):
                return nn.functional.mse_loss(model(batch[0]), batch[1])

    Then, from the same folder:
        umbel.simulate({"rounds": 3, "task": {"name": "my_task:MyTask"}})
    """

    path: Path | None = Field(None, description="Where the data is.")

    @abstractmethod
    def build_model(self) -> nn.Module:
        """Build a new model without reading data. The global generators are seeded, so every site builds the same."""

    @abstractmethod
    def load(self, split: Split) -> Data | None:
        """Return the examples of a split, or None if there is no such split.

        A simulation loads all the sites' examples and partitions them. A real site loads only its own.

        Args:
            split: "train" or "test".
        """

    def load_site(self, index: int) -> Data | None:
        """Return one simulated site's examples, or None if it has none. `clients.partition = "on-demand"` needs this.

        It is called whenever the site is sampled, in any process, and must give the same examples each time. The global
        generators are seeded for the site. `load` is then asked only for the test split.

        Args:
            index: The site's number, from 0 to one below `clients.count`.
        """
        raise UsageError(
            f"clients.partition = 'on-demand' needs a task with the method load_site, and {type(self).__name__} has "
            "none. Write it, or take another partition.",
            code="no-load-site",
        )

    def batch(self, examples: Any, indices: Tensor, *, training: bool) -> Any:
        """Gather examples into the batch that `loss` is given. Augmentation goes here.

        The global generators are seeded.

        Args:
            examples: `Data.examples`. In a simulation they are every site's, so read only those at `indices`: a mixup
                that drew from the others would train across sites.
            indices: The positions of the batch's examples.
            training: Whether the batch is for training, as opposed to evaluation.
        """
        if type(examples) is TensorDataset:
            return [tensor.index_select(0, indices) for tensor in examples.tensors]
        return default_collate([examples[index] for index in indices.tolist()])


def keys_to_fix(kind: type[Task], options: Mapping[str, Any], *, timed: bool) -> list[str]:
    """Return the task settings that a site demanding differential privacy must set itself, not take from the server.

    These can make `load` fail or, if the site's reply time is fixed (`timed`), slow it. By varying them a server could
    learn about the data.
    """
    return [*kind.loading_keys(options), *sorted(kind.slow_loading_keys if timed else ())]


def unvouched_keys(kind: type[Task]) -> list[str]:
    """Return the task settings for which the task's author hasn't declared whether they can make `load` fail.

    Such failures could tell a server about a site's data. A class declares this for its own fields by writing
    `loading_keys`, and a subclass that overrides `load` must declare it anew.
    """
    vouched: Collection[str] = ()
    for each in kind.__mro__:
        if "loading_keys" in vars(each):
            vouched = each.model_fields if issubclass(each, Task) else ()
        if "loading_keys" in vars(each) or "load" in vars(each):
            break
    return [key for key in kind.model_fields if key not in vouched and key not in kind.own_keys()]


def keys_from_data(task: Task, resolved: Task) -> list[str]:
    """Return the task settings that were inferred from the data, for the run's privacy statement to list.

    Those that stay at a site, such as paths, and those that `Task.leak` already reports on are left out.
    """
    before = Settings.table(task)
    after = Settings.table(resolved)
    silent = task.own_keys() | task.keys_covered_by_leak
    return [f"task.{key}" for key in after if after[key] != before.get(key) and key not in silent]
