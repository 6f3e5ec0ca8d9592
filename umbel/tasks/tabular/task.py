"""The `tabular` task."""

import contextlib
import itertools
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from umbel.common.errors import UsageError
from umbel.common.model.memory import require_room
from umbel.common.storage.files import csv_text, write_atomic
from umbel.tables.dialect import column_key
from umbel.tables.frames import Frame, find_column, is_numeric, read_table
from umbel.tables.preprocessing import Encoding
from umbel.tasks.base import Data, Split
from umbel.tasks.labels import as_array
from umbel.tasks.table_task import TableTask
from umbel.tasks.tabular.coefficients import coefficient_rows
from umbel.tasks.tabular.outcomes import Classification, Outcome, Regression, Survival
from umbel.tasks.tabular.rows import Rows, gather, independent_test_rows, stratified_test_rows, without

logger = logging.getLogger(__name__)

_MOST_CLASSES = 100
_HARMLESS_KEYS = ("model", "hidden")  # on which loading doesn't depend


class TabularTask(TableTask):
    """Predict a class, a number or survival from a table's other columns."""

    name: ClassVar[str] = "tabular"
    site_keys: ClassVar[frozenset[str]] = frozenset({"provider_column", "decimal"})
    split_keys: ClassVar[frozenset[str]] = frozenset({"test_share"})
    _unsplit: ClassVar[Mapping[str, Any]] = {"test_share": 0}

    kind: Literal["classification", "regression", "survival"] = Field(
        "classification", description="What is predicted."
    )
    target: str | None = Field(None, description="The column to predict.")
    classes: tuple[str, ...] | None = Field(
        None,
        min_length=2,
        description="The target's classes. Of two, the second is positive. Unset: found, and sorted.",
    )
    time: str | None = Field(None, description="`survival`: the column with the time to the event or to censoring.")
    event: str | None = Field(None, description="`survival`: the column that says whether the event happened.")
    event_value: str | None = Field(None, description="What stands for an event there. Unset: 1, true or yes.")
    site_column: str | None = Field(None, description="The column that names the site. A site's own file needs none.")
    provider_column: str | None = Field(
        None, description="The column that names the patient, whose rows stay together."
    )
    features: tuple[str, ...] | None = Field(None, min_length=1, description="The inputs. Unset: all other columns.")
    ignore: tuple[str, ...] = Field((), description="Columns that are no inputs.")
    categorical: tuple[str, ...] = Field((), description="Columns whose numbers are codes for categories.")
    incomplete: Literal["impute", "drop"] = Field("impute", description="What becomes of a row with a missing input.")
    decimal: Literal[".", ","] | None = Field(None, description="The decimal mark. Unset: found.")
    model: Literal["linear", "mlp"] = Field("linear", description="`linear` is logistic, linear or Cox regression.")
    hidden: tuple[PositiveInt, ...] = Field((64,), description="`mlp`: the widths of its hidden layers.")
    test_share: float = Field(0.2, ge=0, lt=1, description="Share of each site's patients that is kept for testing.")
    split_seed: int | None = Field(None, ge=0, description="Picks those patients. Unset: the run's seed.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        foreign = ("target", "classes") if self.kind == "survival" else ("time", "event", "event_value")
        if given := [key for key in foreign if getattr(self, key) is not None]:
            raise ValueError(f"{given[0]} does nothing with task.kind = {self.kind!r}; set the kind or drop it")
        if leaks := {column_key(name) for name in self.features or ()} & set(map(column_key, self._outcomes())):
            raise ValueError(f"{min(leaks)!r} is the outcome, and can't be among the features")
        return self

    @property
    def headline(self) -> str:  # type: ignore[override]
        return {"classification": "auroc", "regression": "rmse", "survival": "c_index"}[self.kind]

    @classmethod
    def loading_keys(cls, options: Mapping[str, Any]) -> Collection[str]:
        """Return every key that is given, and those whose default would let a server choose for the site."""
        given = [key for key, value in options.items() if value and key not in (*_HARMLESS_KEYS, *cls.own_keys())]
        return list(dict.fromkeys([*given, "test_share", "split_seed"]))

    def rows(self) -> Data:
        rows = self._rows.take(~self._tested)
        return rows.data(rows.frame)

    def build_model(self) -> nn.Module:
        outcome = self._outcome
        if not self.preprocessing.width:
            raise UsageError("The table has no column with values beside the outcome. Check task.features.")
        widths = [self.preprocessing.width, *(self.hidden if self.model == "mlp" else ())]
        require_room([*widths, 1], key="task.hidden")
        last = nn.Linear(widths[-1], outcome.width, bias=outcome.has_intercept)
        if self.model == "linear":
            for parameter in last.parameters():
                nn.init.zeros_(parameter)
            return last
        layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
        return nn.Sequential(*layers, last)

    def load(self, split: Split) -> Data | None:
        rows = self._rows.take(self._tested == (split == "test"))
        if not len(rows.frame):
            return None
        if unused := [name for name in rows.frame.columns if column_key(name) not in self._known] * (split == "train"):
            logger.warning("The model doesn't know the column(s) %s, which are left out.", ", ".join(map(repr, unused)))
        targets = self._outcome.targets([find_column(rows.frame, name) for name in self._outcomes()])
        labels = targets[:, 1].long() if self.kind == "survival" else targets
        return rows.data(TensorDataset(self.preprocessing.apply(rows.frame), targets), labels)

    def made_up_examples(self) -> TensorDataset:
        targets = {"classification": torch.tensor([0, 1]), "survival": torch.tensor([[1.0, 1.0], [2.0, 1.0]])}
        return TensorDataset(torch.eye(2, self.preprocessing.width), targets.get(self.kind, torch.ones(2)))

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        return self._outcome.loss(model(batch[0]), batch[1])

    def evaluate(self, model: nn.Module, batches: Iterable[tuple[Any, int]]) -> dict[str, float]:
        outputs, targets = zip(*((model(batch[0]), batch[1]) for batch, _ in batches), strict=True)
        return self._outcome.metrics(torch.cat(outputs), torch.cat(targets))

    def predict(self, model: nn.Module, source: Path, out: Path) -> Iterator[Path]:
        names = [each.name for each in self.preprocessing.encodings]
        frame = self._read(source, names, others=False)
        outputs = model(self.preprocessing.apply(frame).to(next(model.parameters()).device))
        columns = {"row": frame.index.tolist()}
        if self.provider_column and (patients := find_column(frame, self.provider_column)) is not None:
            columns[self.provider_column] = patients.fillna("").tolist()
        columns |= self._outcome.predictions(outputs)
        write_atomic(
            path := out / "predictions.csv", csv_text([columns, *zip(*columns.values(), strict=True)]).encode()
        )
        yield path

    def export(self, model: nn.Module, folder: Path) -> None:
        super().export(model, folder)
        if isinstance(model, nn.Linear):
            rows = coefficient_rows(model, self.preprocessing, self._outcome)
            write_atomic(folder / "coefficients.csv", csv_text(rows).encode())

    def _all_rows(self) -> Data:
        """Return every row that names its site, with an outcome that is written in numbers as numbers."""
        frame = self._as_read.frame.copy()
        for name in frame.columns:
            if column_key(name) in map(column_key, self._outcomes()):
                with contextlib.suppress(ValueError):
                    frame[name] = frame[name].astype(float)
        return self._as_read.data(frame)

    def _outcomes(self) -> list[str]:
        return [name for name in (self.target, self.time, self.event) if name]

    def _outcome_encodings(self) -> list[Encoding]:
        if self.kind == "survival" or not self.target:
            return []
        if self.classes:
            return [Encoding(name=self.target, categories=self.classes)]
        if (encoding := self._encodings.get(column_key(self.target))) is None:
            raise UsageError(f"Describe the target {self.target!r} in task.classes, or in task.ranges.")
        if self.kind == "classification" and encoding.width > _MOST_CLASSES:
            raise UsageError(f"task.target: {self.target!r} has {encoding.width} classes. Set task.kind=regression.")
        return [encoding]

    def _class_members(self, data: Data) -> Mapping[str, NDArray[np.bool_]]:
        classes = self._outcome_encodings()[0].categories if self.kind == "classification" else None
        return {name: as_array(data.labels) == number for number, name in enumerate(classes or ())}

    def _positive_class(self) -> str:
        classes = self._outcome_encodings()[0].categories if self.kind == "classification" else None
        return classes[1] if classes and len(classes) == 2 else ""

    def _why_units_mix(self) -> str:
        if self.kind == "survival":
            return "Cox's likelihood compares patients, so none has a gradient alone. Set privacy.unit=client."
        return super()._why_units_mix()

    @cached_property
    def _known(self) -> set[str]:
        return {*self._encodings, *map(column_key, self._outcomes())}

    @cached_property
    def _outcome(self) -> Outcome:
        self._require_outcome()
        if self.kind == "survival":
            return Survival(self.event_value)
        return (Classification if self.kind == "classification" else Regression)(*self._outcome_encodings())

    def _require_outcome(self) -> None:
        if len(self._outcomes()) < 1 + (self.kind == "survival"):
            keys = "task.time and task.event" if self.kind == "survival" else "task.target"
            raise UsageError(f"The tabular task needs to know what to predict. Set {keys}.")

    @cached_property
    def _as_read(self) -> Rows:
        if self.path is None:
            raise UsageError("The tabular task needs task.path. Set it to the table, or to a folder with each site's.")
        wanted = [*self._outcomes(), *(self.features or ()), *filter(None, [self.provider_column])]
        columns = {"site_column": self.site_column, "provider_column": self.provider_column}
        rows = gather(self.path, lambda file: self._read(file, wanted, others=not self.features), **columns)
        if self.site_column and rows.sites is None:
            logger.warning("%s has no column %r, so it is taken to be one site's.", self.path, self.site_column)
        return rows

    @cached_property
    def _rows(self) -> Rows:
        """The rows that a model can be trained or tested on, with a class as text."""
        self._require_outcome()
        rows = self._as_read
        assert self.path is not None
        outcomes = set(map(column_key, self._outcomes()))
        needed = [name for name in rows.frame.columns if self.incomplete == "drop" or column_key(name) in outcomes]
        reason = "have a missing cell" if self.incomplete == "drop" else "have no outcome"
        rows = without(rows, rows.frame[needed].isna().any(axis=1).to_numpy(), self.path, reason)
        for name, column in rows.frame.items():
            if is_numeric(column) and len(column) > 20 and (column.diff() == 1).mean() > 0.8:
                logger.warning(
                    "The column %r only counts the rows. If it is no measurement, put it in task.ignore.", name
                )
        return rows

    @cached_property
    def _tested(self) -> NDArray[np.bool_]:
        seed = self._run_seed if self.split_seed is None else self.split_seed
        if self.public:
            return independent_test_rows(self._rows, self.test_share, seed)
        strata = None if self.kind == "regression" else find_column(self._rows.frame, self._outcomes()[-1])
        return stratified_test_rows(self._rows, strata, self.test_share, seed)

    def _read(self, file: Path, wanted: list[str], *, others: bool) -> Frame:
        """Read the `wanted` columns and the identifiers, and with `others` all the rest that aren't ignored."""
        identifiers = [name for name in (self.site_column, self.provider_column) if name]
        labels = [self.event or "", (self.target or "") * (self.kind == "classification")]
        known = [each.name for each in self.statistics or () if each.categories] + [*self.categories] * bool(
            self.public
        )
        only = None if others else [*wanted, *identifiers]
        texts = [*identifiers, *labels, *self.categorical, *known]
        return read_table(file, wanted=wanted, texts=texts, only=only, skipped=self.ignore, decimal=self.decimal)
