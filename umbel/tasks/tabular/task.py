"""The `tabular` task: classification, regression and survival analysis on the rows of a table."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from umbel.common.errors import UsageError
from umbel.common.storage.files import csv_text, write_atomic
from umbel.data.tables.frames import find_column
from umbel.data.tables.preprocessing import Encoding
from umbel.statistics.solver import Solver
from umbel.statistics.trees.model import TreesSettings
from umbel.tasks.base import Data, Split
from umbel.tasks.script import overridden_hooks
from umbel.tasks.tabular.models import ExactLinear, Perceptron, TableModel, TrainedLinear
from umbel.tasks.tabular.outcomes.base import Outcome
from umbel.tasks.tabular.outcomes.classification import Classification
from umbel.tasks.tabular.outcomes.count import Count
from umbel.tasks.tabular.outcomes.regression import Regression
from umbel.tasks.tabular.outcomes.survival import Survival
from umbel.tasks.tabular.scored import ScoredTable
from umbel.tasks.tabular.trees import Trees

_HARMLESS_KEYS = ("model", "hidden", "solver", "decay_intercept", "threshold")  # keys that can't make loading fail
_HEADLINES = {"classification": "auroc", "regression": "rmse", "count": "loss", "survival": "c_index"}
_OF_TRAINING = ("batch", "loss")  # a solver calls neither
_OF_THE_FIT = ("build_model", "load", *_OF_TRAINING)  # a subclass with its own fits another model than Newton's


class TabularTask(ScoredTable):
    """Predict a class, a number, a count or survival from a table's other columns."""

    name: ClassVar[str] = "tabular"

    model: Literal["linear", "mlp", "trees"] = Field(
        "linear",
        description="`linear` is logistic, linear, Poisson or Cox [regression](regression.md). `trees` are "
        "[boosted](trees.md).",
    )
    hidden: tuple[PositiveInt, ...] = Field((64,), description="`mlp`: the widths of its hidden layers.")
    solver: Literal["newton", "sgd"] | None = Field(
        None, description="`linear`: how it is fitted. Unset: `newton`, or `sgd` with a `[train]` section or privacy."
    )
    penalty: float | None = Field(
        None, ge=0, le=1e12, description="`newton`: the weight of a ridge penalty on the standardised inputs."
    )
    site_intercepts: bool | None = Field(None, description="`newton`: give each site an intercept of its own.")
    decay_intercept: bool | None = Field(
        None, description="`sgd`: let `train.weight_decay` shrink the intercept too, which biases the predicted risks."
    )
    trees: TreesSettings | None = Field(None, description="`trees`: [their number, depth and rate](trees.md#settings).")

    @model_validator(mode="before")
    @classmethod
    def _write_out_trees(cls, keys: Any) -> Any:
        """Give trees their settings, so that a run stores them and a later change of the defaults leaves it alone."""
        if isinstance(keys, dict) and keys.get("model") == "trees" and keys.get("trees") is None:
            return keys | {"trees": {}}
        return keys

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        if self.solver == "newton" and self.model != "linear":
            raise ValueError("solver = 'newton' is for task.model = 'linear'; drop it")
        if self.model == "trees" and self.solver:
            raise ValueError("solver does nothing for trees; drop it")
        if self.model == "trees" and self.kind not in ("classification", "regression"):
            raise ValueError(f"trees predict classes and numbers; for kind = {self.kind!r} take model = 'linear'")
        if self.trees and self.model != "trees":
            raise ValueError("trees does nothing without model = 'trees'; set that, or drop it")
        if self.site_intercepts and self.kind == "survival":
            raise ValueError("site_intercepts does nothing for survival, which is stratified by site anyway; drop it")
        return self

    @property
    def headline(self) -> str:  # type: ignore[override]
        return _HEADLINES[self.kind]

    @classmethod
    def loading_keys(cls, options: Mapping[str, Any]) -> Collection[str]:
        """Return the task settings that could make loading fail, which a site that demands privacy must set itself.

        These are all that the experiment sets, except harmless ones. The test split's share and seed always count, or a
        server could choose which rows a site tests on.
        """
        given = [key for key, value in options.items() if value and key not in (*_HARMLESS_KEYS, *cls.own_keys())]
        return list(dict.fromkeys([*given, "test_share", "split_seed"]))

    def with_default_solver(self) -> Self:
        if self.solver or self.model != "linear" or self._overridden(_OF_THE_FIT):
            return self
        return self.model_copy(update={"solver": "newton"})

    def _overridden(self, methods: Iterable[str]) -> list[str]:
        """Return those of these methods, and of the hooks of training, that a subclass has written itself."""
        own = [method for method in methods if getattr(type(self), method) is not getattr(TabularTask, method)]
        return [*own, *sorted(overridden_hooks(type(self)))]

    def resolved(self) -> Self:
        if (solver := self.build_solver()) and (unused := self._overridden(_OF_TRAINING)):
            raise UsageError(
                f"{type(self).__name__} has its own {unused[0]}, which {solver.title} would not use. Drop that method, "
                "or take a linear model or an MLP with task.solver=sgd.",
                code="solver-with-own-training",
            )
        for key in ("penalty", "site_intercepts"):
            if getattr(self, key) and self.solver != "newton":
                raise UsageError(
                    f"task.{key} is for Newton's method, and this model is trained otherwise. Drop the key, or take "
                    "task.model=linear with no [train] section and no privacy.",
                    code="idle-key",
                )
        return super().resolved()

    def build_solver(self) -> Solver | None:
        return self._model.solver()

    def solver_defaults(self) -> dict[str, Any]:
        """An exact fit is scored once. Its sites are the table's own, since made-up ones would change Cox's strata."""
        defaults: dict[str, Any] = {"evaluate.every": 0, "evaluate.central": bool(self.path and self.keeps_test_rows())}
        if self.path is None:
            return defaults
        if self.site_column or self.path.is_dir():
            return defaults | {"clients.partition": "natural"}
        return defaults | {"clients.count": 1}

    def build_model(self) -> nn.Module:
        self._require_outcome()
        if not self.preprocessing.width:
            raise UsageError(
                "The table has no column with values beside the outcome. Check task.features.", code="no-features"
            )
        return self._model.build()

    def without_weight_decay(self, model: nn.Module) -> list[str]:
        """Leave the output's bias alone. Shrinking it pulls the predicted risk of a rare outcome towards a half."""
        biases = [name for name, _ in model.named_parameters() if name.endswith("bias")]
        return [] if self.decay_intercept or not self.outcome.has_intercept else biases[-1:]

    def load(self, split: Split) -> Data | None:
        rows = self.rows_of(split)
        if not len(rows.frame):
            return None
        targets = self._model.targets([find_column(rows.frame, name) for name in self.outcome_columns()])
        labels = targets
        if self.kind in ("survival", "count"):
            labels = targets[:, 1].long() if self.kind == "survival" else targets[:, 0]
        return rows.data(TensorDataset(self._model.inputs(rows.frame), targets), labels)

    def made_up_examples(self) -> TensorDataset:
        targets = {"classification": torch.tensor([0, 1]), "regression": torch.ones(2)}
        pairs = torch.tensor([[1.0, 1.0], [2.0, 1.0]])  # times and events, or counts and exposures
        return TensorDataset(torch.eye(2, self.preprocessing.width), targets.get(self.kind, pairs))

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        return self.outcome.loss(self._model.outputs(model, batch[0]), batch[1])

    def evaluate(self, model: nn.Module, batches: Iterable[tuple[Any, int]]) -> dict[str, float]:
        outputs, targets = zip(*((self._model.outputs(model, batch[0]), batch[1]) for batch, _ in batches), strict=True)
        return self.outcome.metrics(torch.cat(outputs), torch.cat(targets))

    def predict(self, model: nn.Module, source: Path, out: Path) -> Iterator[Path]:
        frame = self.rows_to_predict(source)
        outputs = self._model.outputs(model, self._model.inputs(frame).to(next(model.parameters()).device))
        columns = {"row": frame.index.tolist()}
        if self.provider_column and (patients := find_column(frame, self.provider_column)) is not None:
            columns[self.provider_column] = patients.fillna("").tolist()
        columns |= self.outcome.predictions(outputs)
        write_atomic(
            path := out / "predictions.csv", csv_text([columns, *zip(*columns.values(), strict=True)]).encode()
        )
        yield path

    def export(self, model: nn.Module, folder: Path) -> None:
        super().export(model, folder)
        self._model.export(model, folder)

    @property
    def standardises_numbers(self) -> bool:
        return self._model.standardises_numbers

    def write_results(self, notes: Mapping[str, str], folder: Path) -> None:
        self._model.write_results(notes, folder)

    def outcome_encodings(self) -> list[Encoding]:
        return [] if self.kind == "count" else super().outcome_encodings()

    @property
    def _model(self) -> TableModel:
        if self.model == "mlp":
            return Perceptron(self)
        if self.model == "trees":
            return Trees(self)
        return ExactLinear(self) if self.solver == "newton" else TrainedLinear(self)

    @cached_property
    def outcome(self) -> Outcome:
        """The kind of thing that the model predicts, which decides its loss and its metrics."""
        self._require_outcome()
        if self.kind == "survival":
            return Survival(self.event_value)
        if self.kind == "count":
            return Count(self.outcome_columns()[0])
        if self.kind == "classification":
            return Classification(self.outcome_encodings()[0], self.threshold_in_use)
        return Regression(*self.outcome_encodings())
