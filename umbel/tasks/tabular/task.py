"""The `tabular` task: classification, regression and survival analysis on the rows of a table."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from umbel.common.errors import UsageError
from umbel.common.model.memory import require_room
from umbel.common.storage.files import csv_text, write_atomic
from umbel.data.tables.frames import find_column
from umbel.tasks.base import Data, Split
from umbel.tasks.tabular.coefficients import coefficient_rows
from umbel.tasks.tabular.outcomes.base import Outcome
from umbel.tasks.tabular.outcomes.classification import Classification
from umbel.tasks.tabular.outcomes.regression import Regression
from umbel.tasks.tabular.outcomes.survival import Survival
from umbel.tasks.tabular.study import TableStudy

_HARMLESS_KEYS = ("model", "hidden")  # keys that can't make loading fail


class TabularTask(TableStudy):
    """Predict a class, a number or survival from a table's other columns."""

    name: ClassVar[str] = "tabular"

    model: Literal["linear", "mlp"] = Field("linear", description="`linear` is logistic, linear or Cox regression.")
    hidden: tuple[PositiveInt, ...] = Field((64,), description="`mlp`: the widths of its hidden layers.")

    @property
    def headline(self) -> str:  # type: ignore[override]
        return {"classification": "auroc", "regression": "rmse", "survival": "c_index"}[self.kind]

    @classmethod
    def loading_keys(cls, options: Mapping[str, Any]) -> Collection[str]:
        """Return the task settings that could make loading fail, which a site that demands privacy must set itself.

        These are all that the experiment sets, except harmless ones. The test split's share and seed always count, or a
        server could choose which rows a site tests on.
        """
        given = [key for key, value in options.items() if value and key not in (*_HARMLESS_KEYS, *cls.own_keys())]
        return list(dict.fromkeys([*given, "test_share", "split_seed"]))

    def build_model(self) -> nn.Module:
        outcome = self._outcome
        if not self.preprocessing.width:
            raise UsageError(
                "The table has no column with values beside the outcome. Check task.features.", code="no-features"
            )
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
        rows = self.rows_of(split)
        if not len(rows.frame):
            return None
        targets = self._outcome.targets([find_column(rows.frame, name) for name in self.outcome_columns()])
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
        frame = self.rows_to_predict(source)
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

    @cached_property
    def _outcome(self) -> Outcome:
        self._require_outcome()
        if self.kind == "survival":
            return Survival(self.event_value)
        return (Classification if self.kind == "classification" else Regression)(*self.outcome_encodings())
