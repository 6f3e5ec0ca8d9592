"""The base of tasks whose inputs are a table's columns, preprocessed alike at every site."""

import json
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field, field_validator
from torch import nn

from umbel.common.errors import UsageError
from umbel.common.findings import Finding
from umbel.common.storage.files import write_atomic
from umbel.data.tables.checks.declared import Declared
from umbel.data.tables.dialect import column_key
from umbel.data.tables.identifiers import identifier_columns, likely_patient_columns
from umbel.data.tables.preprocessing import Encoding, Preprocessing
from umbel.data.tables.summary import Column
from umbel.tasks.base import Data, Task
from umbel.tasks.splits.labels import as_array

_FEWEST_NAMES_AT_A_SITE = 10


class TableTask(Task):
    """A task that gets one shared preprocessing, made before round 1 from the sites' column statistics.

    A subclass writes `rows`, and uses `preprocessing` in `build_model` and in `load`. `umbel stats` works for it too.

    Attributes:
        public: Whether to preprocess by `ranges` and `categories`, so that no statistic leaves a site.
        ranges: Each numeric column's usual least and greatest value, if `public`.
        categories: The values that a column may have, the reference level first. If `public`, each other column's.
        limits: A numeric column's least and greatest possible value. A table with any other is refused.
        accept: The findings that the user has judged harmless. It is None only in a run that began without checks.
        accepted_findings: The findings that `accept` has let pass, for the model card. Umbel fills this key in.
        statistics: Each column's mean and scale, or its categories. Umbel fills this key in.
        one_row_per_patient: Whether no patient has several rows. A real site must say so, or name its patients.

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
        {}, description="The values that a column may have, the reference level first. `public` needs them."
    )
    limits: dict[str, tuple[float, float]] | None = Field(
        None, description="A number's possible least and most, as in `{ age = [18, 110] }`. Any other is refused."
    )
    accept: tuple[str, ...] | None = Field(
        None, description="The [findings](findings.md) that you have judged harmless, as `CODE` or `CODE:COLUMN`."
    )
    accepted_findings: tuple[str, ...] | None = Field(
        None, description="The findings that `accept` has let pass. Umbel fills it in."
    )
    statistics: tuple[Encoding, ...] | None = Field(
        None, description="Each column's mean and scale, or its categories. Umbel fills it in."
    )
    one_row_per_patient: bool | None = Field(
        None, description="No patient has several rows. A real site needs this, unless its patients are named."
    )
    _run_seed: int = 0
    _split_by_seed: bool = False
    _training_sites: tuple[str, ...] | None = None

    @field_validator("limits")
    @classmethod
    def _check_limits(cls, limits: dict[str, tuple[float, float]] | None) -> dict[str, tuple[float, float]] | None:
        for name, (low, high) in (limits or {}).items():
            if low > high:
                raise ValueError(f"the first number for {name!r} can't be over the second")
        return limits

    @property
    def run_seed(self) -> int:
        """The experiment's `seed`, from which `load` can draw a test split that is the same in every process."""
        return self._run_seed

    @property
    def training_sites(self) -> tuple[str, ...] | None:
        """The sites that take part in the run, if those are only some of the ones that the table names."""
        return self._training_sites

    @property
    def split_by_seed(self) -> bool:
        """Whether the test rows come from one seeded shuffle (`clients.split = "by-seed"`), not a draw per patient."""
        return self._split_by_seed

    @classmethod
    def own_keys(cls) -> frozenset[str]:
        # This key is not in `site_keys`, because a subclass that set `site_keys` would then let the server choose it.
        return super().own_keys() | {"one_row_per_patient"}

    @abstractmethod
    def rows(self) -> Data:
        """Return the training rows as they were read, with a `pandas.DataFrame` as the examples."""

    @cached_property
    def preprocessing(self) -> Preprocessing:
        """The column scaling and encoding that all sites share. `apply(frame)` gives `width` model inputs per row."""
        others = set(map(column_key, self.non_input_columns()))
        inputs = (each for key, each in self._encodings.items() if key not in others)
        return Preprocessing(inputs, self.declared() if self.is_checked else None)

    @classmethod
    def takes_accept(cls, options: Mapping[str, Any]) -> bool:
        """Return True, since findings can stop any new run on a table.

        Args:
            options: The keys under `[task]`.
        """
        return True

    @property
    def is_checked(self) -> bool:
        """Whether tables are held to what the study declares. A stored run that began without that goes on without."""
        return self.accept is not None

    def declared(self) -> Declared:
        """Return what the study says about its columns, which the checks go by."""
        if twice := [name for name, labels in self.categories.items() if len(set(labels)) < len(labels)]:
            raise UsageError(f"task.categories lists a value of {twice[0]!r} twice. Drop one.", code="invalid-setting")
        outcomes = set(map(column_key, self.outcome_columns()))
        return Declared(
            categories={column_key(name): labels for name, labels in self.categories.items()},
            limits={column_key(name): ends for name, ends in (self.limits or {}).items()},
            classes=outcomes,
            numbers=outcomes,
        )

    def reading_findings(self) -> Sequence[Finding]:
        """Return what was noticed while the table was read, beyond what its rows show."""
        return ()

    def with_remedies(self, findings: Sequence[Finding], sites: Mapping[str, Sequence[Column]]) -> list[Finding]:
        """Return a simulation's findings, with their remedies put in terms of this task's own keys.

        Args:
            findings: What the checks have found.
            sites: Each site's column statistics.
        """
        return list(findings)

    def has_table(self) -> bool:
        """Return whether this machine has rows to check. A coordinator has none."""
        return True

    def reads_column(self, name: str) -> bool:
        """Return whether `rows` would have this column if the table had it.

        Args:
            name: The column's name.
        """
        return True

    @property
    def needs_statistics(self) -> bool:
        """Whether the server has yet to collect the sites' column statistics, from which preprocessing is built."""
        return not self.public and self.statistics is None

    def export(self, model: nn.Module, folder: Path) -> None:
        """Write the weights, and `preprocessing.json`, which says how columns become the model's inputs and outputs.

        Args:
            model: The trained model.
            folder: The folder to write into.
        """
        super().export(model, folder)
        inputs = self.preprocessing.encodings
        if not self.standardises_numbers:
            inputs = [Encoding(name=each.name, categories=each.categories) for each in inputs]
        parts = {"inputs": inputs, "outputs": self.outcome_encodings()}
        table = {"format": 1} | {name: [each.described() for each in own] for name, own in parts.items()}
        write_atomic(folder / "preprocessing.json", json.dumps(table, indent=2, ensure_ascii=False).encode())

    @property
    def standardises_numbers(self) -> bool:
        """Whether the model takes numbers as `preprocessing` gives them. Trees take their own units, with gaps."""
        return True

    def all_rows(self) -> Data:
        """Return the rows that `umbel stats` and a real site's check describe: by default, the training rows."""
        return self.rows()

    def identifier_columns(self, data: Data) -> set[str]:
        """Return the columns that seem to identify patients, whose values must never leave a site as categories.

        Args:
            data: What `rows` or `all_rows` returned.
        """
        patients = None if data.providers is None else as_array(data.providers)
        # At a small real site a true category may look like an identifier by chance. The minimum cell size hides its
        # values there anyway.
        found = identifier_columns(data.examples, patients, fewest=_FEWEST_NAMES_AT_A_SITE if self._folds else 2)
        if patients is None and not self.one_row_per_patient:
            declared = set(map(column_key, self.declared_categories()))
            skipped = [name for name in map(str, data.examples.columns) if column_key(name) in declared]
            sites = None if data.sites is None else as_array(data.sites)
            found |= likely_patient_columns(data.examples, sites, skipped=skipped)
        return found

    def declared_categories(self) -> Collection[str]:
        """Return the columns declared as categories or outcomes, which the search for a patient-id column skips."""
        return [*self.categories, *self.outcome_columns()]

    def outcome_columns(self) -> Collection[str]:
        """Return the columns of `rows` that the model predicts, which are therefore left out of its inputs."""
        return ()

    def non_input_columns(self) -> Collection[str]:
        """Return the columns of `rows` that are not the model's inputs: by default, the outcome's."""
        return self.outcome_columns()

    def outcome_encodings(self) -> list[Encoding]:
        """Return the scale or the categories of each outcome column that the model predicts, for `export` to record."""
        return []

    def why_examples_mix(self) -> str:
        """Rule out provider-level and example-level privacy if preprocessing uses the sites' un-noised statistics."""
        if self.public:
            return ""
        return "The sites' statistics have no noise. Set task.public=true, with task.ranges and task.categories."

    @property
    def column_encodings(self) -> dict[str, Encoding]:
        """The shared mean and scale, or categories, of every input and outcome column, by its normalised name."""
        return self._encodings

    @cached_property
    def _encodings(self) -> dict[str, Encoding]:
        encodings = self._public_encodings() if self.public else self.statistics
        if encodings is None:
            raise UsageError(
                "task.statistics is not filled in yet. Start the run with `umbel simulate` or `submit`.",
                code="no-statistics",
            )
        return {column_key(each.name): each for each in encodings}

    def _public_encodings(self) -> list[Encoding]:
        if not (self.ranges or self.categories):
            raise UsageError(
                "Under privacy no statistic leaves a site, so the columns must be described in public. Set "
                'task.ranges, as in {age = [18, 90]}, and task.categories, as in {sex = ["female", "male"]}.',
                code="no-public-columns",
            )
        if empty := [name for name, (low, high) in self.ranges.items() if not low < high]:
            raise UsageError(
                f"task.ranges: the first number for {empty[0]!r} must be under the second.", code="empty-range"
            )
        ranges = self.ranges.items()
        numbers = [Encoding(name=name, mean=(low + high) / 2, scale=(high - low) / 4) for name, (low, high) in ranges]
        return numbers + [Encoding(name=name, categories=labels) for name, labels in self.categories.items()]
