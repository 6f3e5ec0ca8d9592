"""Boosted trees as a model of the tabular task."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from umbel.common.storage.files import csv_text, write_atomic
from umbel.data.tables.frames import Frame, find_column
from umbel.data.tables.preprocessing import Encoding
from umbel.statistics.solver import Solver
from umbel.statistics.trees.forest import Forest, TreeEnsemble
from umbel.statistics.trees.importances import IMPORTANCES_NOTE, importances
from umbel.statistics.trees.losses import Logistic, Loss, Softmax, SquaredError
from umbel.statistics.trees.model import LARGEST_INPUT, Boosting, TreesSettings
from umbel.statistics.trees.solver import BoostedTrees
from umbel.statistics.trees.xgboost_format import xgboost_model
from umbel.tasks.tabular.models import TableModel


class Trees(TableModel):
    """Boosted trees. They take numbers in their own units, so that a threshold means the same in the export."""

    standardises_numbers = False

    def build(self) -> nn.Module:
        return TreeEnsemble(Forest.empty(*self._boosting().forest_shape), self._task.preprocessing.width)

    def solver(self) -> Solver:
        return BoostedTrees(self._settings, self._boosting)

    def inputs(self, frame: Frame) -> Tensor:
        """Return the usual inputs, but with each number as XGBoost reads it: unscaled, in float32, NaN if missing."""
        preprocessing = self._task.preprocessing
        with np.errstate(over="ignore"):
            inputs = preprocessing.with_gaps(frame, np.float32)
        for place, encoding in enumerate(self._encoding_of_inputs()):
            if encoding.categories is None and (column := find_column(frame, encoding.name)) is not None:
                inputs[:, place] = column.to_numpy(np.float64, na_value=np.nan).clip(-LARGEST_INPUT, LARGEST_INPUT)
        return torch.from_numpy(inputs)

    def export(self, model: nn.Module, folder: Path) -> None:
        assert isinstance(model, TreeEnsemble)
        names = []
        for encoding in self._task.preprocessing.encodings:
            levels = encoding.categories
            names += [encoding.name] if levels is None else [f"{encoding.name}_{level}" for level in levels]
        table = xgboost_model(model.forest(), names, self._task.outcome_encodings()[0])
        write_atomic(folder / "xgboost.json", json.dumps(table, ensure_ascii=False).encode())
        _write_importances(importances(model.forest(), self._boosting().columns), folder)

    def write_results(self, notes: Mapping[str, str], folder: Path) -> None:
        if IMPORTANCES_NOTE in notes:
            _write_importances(json.loads(notes[IMPORTANCES_NOTE]), folder)

    @property
    def _settings(self) -> TreesSettings:
        return self._task.trees or TreesSettings()

    def _boosting(self) -> Boosting:
        encodings = self._encoding_of_inputs()
        is_number = np.array([each.categories is None for each in encodings], bool)
        return Boosting(self._settings, self._loss(), tuple(each.name for each in encodings), is_number)

    def _loss(self) -> Loss:
        outputs = self._task.outcome.width
        if self._task.kind == "regression":
            return SquaredError()
        return Logistic() if outputs == 1 else Softmax(outputs)

    def _encoding_of_inputs(self) -> list[Encoding]:
        return [each for each in self._task.preprocessing.encodings for _ in range(each.width)]


def _write_importances(table: list[list[object]], folder: Path) -> None:
    write_atomic(folder / "importances.csv", csv_text(table).encode())
