"""The task interface."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, cast

from numpy.typing import NDArray
from PIL import Image
from pydantic import Field
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset, TensorDataset, default_collate

from umbel.common.codecs import SyntheticShape
from umbel.common.config.overrides import is_path_key
from umbel.common.config.settings import Settings
from umbel.common.errors import UsageError
from umbel.common.storage.files import write_atomic
from umbel.common.storage.state import dump_tensors
from umbel.common.storage.streams import StoredStream
from umbel.tasks.folds import Folds
from umbel.tasks.pretrained import is_from_transformers
from umbel.tasks.scoring import Scoring

Split = Literal["train", "test"]
Column = Sequence[Any] | NDArray[Any] | Tensor


@dataclass(frozen=True)
class Data:
    """The examples that `Task.load` returns, and what is known of each.

    Only `examples` is always needed. `labels`, `sites` and `providers` each have one entry for each example. Partitions
    use them to deal the examples to sites, and provider-level privacy needs `providers`.

    Example:
        umbel.Data(TensorDataset(inputs, labels), labels=labels, providers=patients)
    """

    examples: Any  # anything with len() and indexing, such as a torch Dataset; or a stream, which is read onto the disk
    labels: Column | None = None  # for the dirichlet and shards partitions
    sites: Column | None = None  # for the natural partition
    providers: Column | None = None  # for provider-level privacy; no partition splits a provider
    lacks_provider: str = ""  # where an example is whose provider is unknown, which rules out that privacy
    random_providers: bool = False  # whether they are random groups of examples, which protect nobody
    ids: Column | None = None  # names that outlast other examples' coming and going, by which a real site splits them

    def __post_init__(self) -> None:
        if _is_stream(self.examples):
            object.__setattr__(self, "examples", StoredStream(self.examples))
        for name in ("labels", "sites", "providers", "ids"):
            column = getattr(self, name)
            if column is not None and len(column) != len(self):
                raise UsageError(f"The task's data has {len(self)} examples and {len(column)} {name}. Give one each.")

    def __len__(self) -> int:
        return len(self.examples)


def _is_stream(examples: Any) -> bool:
    if isinstance(examples, IterableDataset) and type(examples).__getitem__ is Dataset.__getitem__:
        return True
    return isinstance(examples, Iterable) and not isinstance(examples, Sized)


class Task(Scoring):
    """A model, its data and its loss. A subclass's fields are its keys under `[task]`.

    A subclass must write `build_model`, `load` and `loss`. The other methods have defaults. `headline` names the metric
    that picks the best model. Its highest value wins, unless `costs` lists it.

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

    # Whether the model is a classifier of continuous inputs, as synthetic codecs need. See `synthetic_shape`.
    continuous_inputs: ClassVar[bool] = False
    # Whether it and its data keep no file open and no thread running. `engine = "auto"` may then fork the process.
    fork_safe: ClassVar[bool] = False
    # Keys that a site takes from its own file and never from the server, as it does `path` and every `*_path`.
    site_keys: ClassVar[frozenset[str]] = frozenset()
    # Those of them that change no result, so that a site needn't set them just because the experiment does.
    machine_keys: ClassVar[frozenset[str]] = frozenset()
    # Values that can flatter a result, which a real site takes only if its own file has them too.
    values_needing_consent: ClassVar[Mapping[str, Any]] = {}
    # Keys that name pretrained models, which a site's file must allow.
    pretrained_keys: ClassVar[frozenset[str]] = frozenset()
    # Keys that say how this data is split, and so don't apply when a model is scored on other data.
    split_keys: ClassVar[frozenset[str]] = frozenset()
    # The values that those take then, where the default would still split.
    unsplit_values: ClassVar[Mapping[str, Any]] = {}
    # Keys that `resolved` fills in and that `leak` speaks for. A guarantee names every other one as from the data.
    keys_covered_by_leak: ClassVar[frozenset[str]] = frozenset()
    # Keys that multiply the time that `load` takes, which a site with a fixed reply time must set itself.
    slow_loading_keys: ClassVar[frozenset[str]] = frozenset()
    # Keys that `for_new_run` finds, which a server with no data must be told by the sites' operators.
    reading_keys: ClassVar[tuple[str, ...]] = ()
    # Whether adapters are float32 on a model of any dtype. Otherwise they take their layer's.
    float32_adapters: ClassVar[bool] = False

    path: Path | None = Field(None, description="Where the data is.")
    _folds: Folds | None = None  # at a real site, the secret deal of its patients

    @classmethod
    def own_keys(cls) -> frozenset[str]:
        """Return the keys that a site takes from its own file: `site_keys`, and every key that holds a path."""
        return cls.site_keys | set(filter(cls.holds_path, cls.model_fields))

    @classmethod
    def holds_path(cls, key: str) -> bool:
        return is_path_key(key) or "Path" in str(cls.model_fields[key].annotation)

    @classmethod
    def loading_keys(cls, options: Mapping[str, Any]) -> Collection[str]:
        """Return the task keys that can make `load` fail, such as a column's name.

        A site that demands provider privacy must fix these itself. Otherwise a server could vary them and learn of the
        data from which plans fail.
        """
        return ()

    @classmethod
    def recognise(cls, path: Path) -> dict[str, Any]:
        """Return the task keys with which the files in `path` can be read, so that a site can check its own data."""
        return {}

    @abstractmethod
    def build_model(self) -> nn.Module:
        """Build a new model without reading data. The global generators are seeded, so every site builds the same."""

    @abstractmethod
    def load(self, split: Split) -> Data | None:
        """Return the examples of a split, or None where there is no such split."""

    def batch(self, examples: Any, indices: Tensor, *, training: bool) -> Any:
        """Gather examples into a batch. Augmentation goes here; the global generators are seeded.

        In a simulation `examples` holds every site's data, so read only those at `indices`. A sampler or a mixup that
        drew from the others would train across sites. `ScriptTask.build_loader` is given one site's alone.
        """
        if type(examples) is TensorDataset:
            return [tensor.index_select(0, indices) for tensor in examples.tensors]
        return default_collate([examples[index] for index in indices.tolist()])

    def resolved(self) -> Self:
        """Return a copy with the settings that come from the data filled in. Only the server calls it, once a run."""
        return self

    @classmethod
    def leak(cls, options: Mapping[str, Any]) -> str:
        """Say in words what `resolved` took from the sites' data that no real site would give away. Usually ""."""
        return ""

    def made_up_examples(self) -> Any:
        """Return a few invented examples that take as long to train on as any real one can, or None.

        A site with `policy.max_providers` times each plan on them. They must not be taken from the data.
        """
        return None

    def generated_examples(self, count: int) -> Any:
        """Return `count` invented examples that teach the model its task, for `[warm_start]`.

        The global generators are seeded. Nothing in them may come from the sites' data.
        """
        raise UsageError(f"{type(self).__name__} has no generated_examples method. Write one, or drop [warm_start].")

    def site_only(self, model: nn.Module) -> Collection[str]:
        """Return the names in the model's `state_dict` that each site trains for itself and never sends."""
        return ()

    def lora_targets(self, model: nn.Module) -> Collection[str]:
        """Return the name endings of the layers that get adapters unless `lora.targets` is set. Empty means all."""
        return ()

    def beside_lora(self, model: nn.Module) -> Collection[str]:
        """Return the modules and parameters that train whole beside the adapters, unless `lora.train` is set."""
        return ()

    def stackable(self) -> bool:
        """Return whether `batch` draws nothing at random, and gives each example a row that no other one changes.

        One call then gathers the batches of many sites, which is faster.
        """
        return False

    def logits(self, model: nn.Module, batch: Any) -> Tensor:
        """Return a row of class scores for each thing that a training batch predicts. `distil` needs this method."""
        raise NotImplementedError

    def has_logits(self) -> bool:
        return type(self).logits is not Task.logits

    def head(self, model: nn.Module) -> Collection[str]:
        """Return the names of the modules that freeze-base trains: by default, the last with a weight that trains."""
        names = [name.rpartition(".")[0] for name, parameter in model.named_parameters() if parameter.requires_grad]
        return [names[-1].partition(".lora_")[0]]

    def overlays(self, model: nn.Module, examples: Any) -> Mapping[str, Image.Image]:
        """Return a few named pictures of the model's work on test examples, for the run folder."""
        return {}

    def predict(self, model: nn.Module, source: Path, out: Path) -> Iterable[Path]:
        """Apply the model to `source` for `umbel predict`. Write into the empty folder `out`, and return the files."""
        raise UsageError(f"{type(self).__name__} has no predict method. Write one, or use `umbel export`.")

    def export(self, model: nn.Module, folder: Path) -> None:
        """Write the model into `folder` for `umbel export`. The model has no adapters by then."""
        tensors = model.state_dict()
        if others := [name for name, value in tensors.items() if not isinstance(value, Tensor)]:
            raise UsageError(
                f"The model's {others[0]} is no tensor, so safetensors can't hold it. Return a tensor from "
                f"get_extra_state, or write {type(self).__name__}.export with torch.save."
            )
        write_atomic(folder / "model.safetensors", dump_tensors(tensors))
        if is_from_transformers(model):
            cast(Any, model).config.save_pretrained(folder)

    def synthetic_shape(self) -> SyntheticShape | None:
        """Return the shape of one input and the number of classes. A task with `continuous_inputs` must write this."""
        return None

    def for_new_run(self) -> Self:
        """Return a copy that reads the data at hand without loss. A stored run keeps the keys that it began with."""
        return self

    def for_simulation(self) -> Self:
        """Return a copy of a resolved task, with what a new run needs if it both trains and tests on `path`."""
        return self

    def folded_test_share(self) -> float:
        """Return the share of the patients that `load` takes for the test split from a real site's folds."""
        return 0.0

    def missing_declarations(self) -> str:
        """Return what a real site's own file has yet to declare for this study, if anything. It reads no data."""
        return ""

    @classmethod
    def draft_declarations(cls, own: Mapping[str, Any], section: str) -> str:
        """Return the lines that a site with these keys under `section` has yet to write, for its operator to edit."""
        return ""

    def columns_read(self) -> list[str] | None:
        """Return the columns of a site's table that this study reads, if the site has declared any."""
        return None

    def layout_advice(self) -> str:
        """Return where the data should lie and what is there, for an error that has found none."""
        return ""

    def class_members(self, data: Data) -> Mapping[str, NDArray[Any]]:
        """Return for each class of a user's own files whether each example has it."""
        return {}

    def positive_class_name(self) -> str:
        """Return the class that a two-class task's sensitivity and F1 are for, if it has one."""
        return ""

    def example_thumbnail(self, example: Any) -> Image.Image | None:
        """Return an example of a user's own files as the model sees it."""
        return None

    def why_examples_mix(self) -> str:
        """Return how one provider's or example's data would reach the work on another, if it would."""
        return ""

    def published_base(self) -> str:
        """Return where `transformers` finds the very model that `build_model` gives, if there is such a place."""
        return ""


def keys_to_fix(kind: type[Task], options: Mapping[str, Any], *, timed: bool) -> list[str]:
    """Return the keys that a strict site's own file must set. `timed` says whether it fixes its reply time."""
    return [*kind.loading_keys(options), *sorted(kind.slow_loading_keys if timed else ())]


def unvouched_keys(kind: type[Task]) -> list[str]:
    """Return the keys of which the task doesn't say whether they can make `load` fail.

    A class's `loading_keys` speaks for the keys that it has, unless a subclass writes another `load`.
    """
    vouched: Collection[str] = ()
    for each in kind.__mro__:
        if each is not Task and "loading_keys" in vars(each):
            vouched = each.model_fields if issubclass(each, Task) else ()
        if "loading_keys" in vars(each) or "load" in vars(each):
            break
    return [key for key in kind.model_fields if key not in vouched and key not in kind.own_keys()]


def keys_from_data(task: Task, resolved: Task) -> list[str]:
    """Return the keys that `resolved` has filled in, apart from paths and from those that `leak` speaks for."""
    before = Settings.table(task)
    after = Settings.table(resolved)
    silent = task.own_keys() | task.keys_covered_by_leak
    return [f"task.{key}" for key in after if after[key] != before.get(key) and key not in silent]
