"""The base of tasks whose inputs are a table's columns, preprocessed alike at every site."""

import json
from abc import abstractmethod
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import Field
from torch import nn

from umbel.common.errors import UsageError
from umbel.common.storage.files import write_atomic
from umbel.data.tables.dialect import column_key
from umbel.data.tables.identifiers import identifier_columns, likely_patient_columns
from umbel.data.tables.preprocessing import Encoding, Preprocessing
from umbel.tasks.base import Data, Task
from umbel.tasks.labels import as_array

_FEWEST_NAMES_AT_A_SITE = 10


class TableTask(Task):
    """A task that gets one shared preprocessing, made before round 1 from the statistics that the sites tell.

    A subclass writes `rows`, and uses `preprocessing` in `build_model` and in `load`. `umbel stats` works for it too.

    Example:
        class MyTask(umbel.TableTask):
            def rows(self):
                return umbel.Data(pandas.read_csv(self.path).drop(columns="outcome"))

            def build_model(self):
                return nn.Linear(self.preprocessing.width, 2)

            def load(self, split):
                frame = pandas.read_csv(self.path)
                return umbel.Data(TensorDataset(self.preprocessing.apply(frame), torch.tensor(frame["outcome"])))
    """

    machine_keys: ClassVar[frozenset[str]] = frozenset({"one_row_per_patient"})  # each real site declares its own

    public: bool | None = Field(
        None, description="Preprocess by `ranges` and `categories`, with no statistics. Unset: only under privacy."
    )
    ranges: dict[str, tuple[float, float]] = Field({}, description="`public`: each number's usual least and most.")
    categories: dict[str, Annotated[tuple[str, ...], Field(min_length=1)]] = Field(
        {}, description="`public`: each other column's categories."
    )
    statistics: tuple[Encoding, ...] | None = Field(
        None, description="Each column's mean and scale, or its categories. Umbel fills it in."
    )
    one_row_per_patient: bool | None = Field(
        None, description="No patient has several rows. A real site needs this, unless its patients are named."
    )
    _run_seed: int = 0
    _split_by_seed: bool = False  # whether the run is split as format 1 did it

    @classmethod
    def own_keys(cls) -> frozenset[str]:
        # It is not in `site_keys`, since a subclass with keys of its own there would hand it to the server.
        return super().own_keys() | {"one_row_per_patient"}

    @abstractmethod
    def rows(self) -> Data:
        """Return the training rows as they were read, with a `pandas.DataFrame` as the examples."""

    @cached_property
    def preprocessing(self) -> Preprocessing:
        """The shared preprocessing. `apply(frame)` gives the inputs, of which a row has `width`."""
        outcomes = set(map(column_key, self.outcome_columns()))
        return Preprocessing(each for key, each in self._encodings.items() if key not in outcomes)

    @property
    def needs_statistics(self) -> bool:
        """Whether the sites have yet to be asked for their statistics."""
        return not self.public and self.statistics is None

    def export(self, model: nn.Module, folder: Path) -> None:
        """Write the weights, and `preprocessing.json` with the inputs in their order."""
        super().export(model, folder)
        parts = {"inputs": self.preprocessing.encodings, "outputs": self._outcome_encodings()}
        table = {"format": 1} | {name: [each.described() for each in own] for name, own in parts.items()}
        write_atomic(folder / "preprocessing.json", json.dumps(table, indent=2, ensure_ascii=False).encode())

    def all_rows(self) -> Data:
        """Return the rows that `umbel stats` tells of, and that a real site describes."""
        return self.rows()

    def identifier_columns(self, data: Data) -> set[str]:
        """Return the columns of these rows that name patients, and so may never be categories."""
        patients = None if data.providers is None else as_array(data.providers)
        # At a small site a true category may look so by chance, and the least cell size hides its values there.
        found = identifier_columns(data.examples, patients, fewest=_FEWEST_NAMES_AT_A_SITE if self._folds else 2)
        if patients is None and not self.one_row_per_patient:
            declared = set(map(column_key, self._declared_categories()))
            skipped = [name for name in map(str, data.examples.columns) if column_key(name) in declared]
            sites = None if data.sites is None else as_array(data.sites)
            found |= likely_patient_columns(data.examples, sites, skipped=skipped)
        return found

    def _declared_categories(self) -> Collection[str]:
        """Return the columns that the experiment itself says are categories or outcomes."""
        return self.outcome_columns()

    def outcome_columns(self) -> Collection[str]:
        """Return the columns of `rows` that are no inputs."""
        return ()

    def _outcome_encodings(self) -> list[Encoding]:
        """Return how the model's outputs stand for those columns."""
        return []

    def why_examples_mix(self) -> str:
        if self.public:
            return ""
        return "The sites' statistics have no noise. Set task.public=true, with task.ranges and task.categories."

    @cached_property
    def _encodings(self) -> dict[str, Encoding]:
        encodings = self._public_encodings() if self.public else self.statistics
        if encodings is None:
            raise UsageError("task.statistics is not filled in yet. Start the run with `umbel simulate` or `submit`.")
        return {column_key(each.name): each for each in encodings}

    def _public_encodings(self) -> list[Encoding]:
        if not (self.ranges or self.categories):
            raise UsageError(
                "Under privacy no statistic leaves a site, so the columns must be described in public. Set "
                'task.ranges, as in {age = [18, 90]}, and task.categories, as in {sex = ["female", "male"]}.'
            )
        if empty := [name for name, (low, high) in self.ranges.items() if not low < high]:
            raise UsageError(f"task.ranges: the first number for {empty[0]!r} must be under the second.")
        ranges = self.ranges.items()
        numbers = [Encoding(name=name, mean=(low + high) / 2, scale=(high - low) / 4) for name, (low, high) in ranges]
        return numbers + [Encoding(name=name, categories=labels) for name, labels in self.categories.items()]
