"""The models of the tabular task: what each takes as inputs, how it is fitted, and what its export adds."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from umbel.common.model.memory import require_room
from umbel.common.storage.files import csv_text, write_atomic
from umbel.data.tables.frames import Frame, Series
from umbel.data.tables.preprocessing import Encoding
from umbel.statistics.regression.design import Design
from umbel.statistics.regression.families import Cox, Family, Linear, Logistic, Poisson
from umbel.statistics.regression.fit import Estimates, coefficient_table, fit_in
from umbel.statistics.regression.model import Regression
from umbel.statistics.regression.newton import Newton
from umbel.statistics.solver import Solver
from umbel.tasks.tabular.coefficients import terms_of

if TYPE_CHECKING:
    from umbel.tasks.tabular.task import TabularTask


class TableModel(ABC):
    """One kind of model for a table, with the way in which it is fitted. `task.model` and `task.solver` pick it."""

    standardises_numbers = True

    def __init__(self, task: "TabularTask") -> None:
        self._task = task

    @abstractmethod
    def build(self) -> nn.Module:
        """Return the model before it is fitted."""

    def solver(self) -> Solver | None:
        """Return the solver that fits the model, or None if the sites train it. This must read no statistics."""
        return None

    def inputs(self, frame: Frame) -> Tensor:
        """Return the inputs of a table's rows, as the examples hold them."""
        return self._task.preprocessing.apply(frame)

    def targets(self, columns: Sequence[Series]) -> Tensor:
        """Return the targets of a table's rows, from its outcome columns."""
        return self._task.outcome.targets(columns)

    def outputs(self, model: nn.Module, inputs: Tensor) -> Tensor:
        return model(inputs)

    def export(self, model: nn.Module, folder: Path) -> None:  # noqa: B027 (most models have only their weights)
        """Write what an export has beside the weights and the preprocessing."""

    def write_results(self, notes: Mapping[str, str], folder: Path) -> None:  # noqa: B027 (only a solver has notes)
        """Write the files that follow from the solver's notes on a model."""


class Perceptron(TableModel):
    """A multi-layer perceptron, which the sites train by gradient descent."""

    def build(self) -> nn.Module:
        task = self._task
        widths = [task.preprocessing.width, *task.hidden]
        require_room([*widths, 1], key="task.hidden")
        last = nn.Linear(widths[-1], task.outcome.width, bias=task.outcome.has_intercept)
        layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
        return nn.Sequential(*layers, last)


class TrainedLinear(TableModel):
    """A linear model that the sites train by gradient descent, as they must under differential privacy."""

    def build(self) -> nn.Module:
        task = self._task
        layer = nn.Linear(task.preprocessing.width, task.outcome.width, bias=task.outcome.has_intercept)
        for parameter in layer.parameters():
            nn.init.zeros_(parameter)
        return layer

    def export(self, model: nn.Module, folder: Path) -> None:
        """Write the coefficients without ratios, since nothing shows that gradient descent has reached the fit."""
        task = self._task
        if isinstance(model, nn.Linear):
            rows = coefficient_table(terms_of(model, task.preprocessing, task.outcome), task.outcome.ratio)
            write_atomic(folder / "coefficients.csv", csv_text(rows).encode())


class ExactLinear(TrainedLinear):
    """A regression that Newton's method fits. Its examples are in float64, and a missing number stays NaN in them."""

    def solver(self) -> Solver:
        task = self._task
        return Newton(self._regression, depends_on_sites=task.kind == "survival" or bool(task.site_intercepts))

    def inputs(self, frame: Frame) -> Tensor:
        return torch.from_numpy(self._task.preprocessing.with_gaps(frame))

    def targets(self, columns: Sequence[Series]) -> Tensor:
        if self._task.kind == "regression":
            return torch.from_numpy(self._target().apply(columns[0])[:, 0])
        return super().targets(columns)

    def outputs(self, model: nn.Module, inputs: Tensor) -> Tensor:
        return model(inputs.nan_to_num().float()).double()

    def write_results(self, notes: Mapping[str, str], folder: Path) -> None:
        if fit := fit_in(notes):
            _write_estimates(folder / "coefficients.csv", fit.estimates, fit.ratio)
            if fit.complete_cases:
                _write_estimates(folder / "coefficients-complete-cases.csv", fit.complete_cases, fit.ratio)

    def _regression(self) -> Regression:
        task = self._task
        width = task.outcome.width
        families: dict[str, Family] = {"regression": Linear(), "count": Poisson(), "survival": Cox()}
        return Regression(
            family=families.get(task.kind) or Logistic(max(2, width)),
            design=Design(task.preprocessing.encodings),
            outcomes=tuple(task.outcome.equations(torch.zeros(width, 1), torch.zeros(width))),
            target=self._target(),
            penalty=task.penalty or 0.0,
            site_intercepts=bool(task.site_intercepts),
        )

    def _target(self) -> Encoding:
        return next(iter(self._task.outcome_encodings()), Encoding(name=""))


def _write_estimates(path: Path, estimates: Estimates, ratio: str) -> None:
    write_atomic(path, csv_text(coefficient_table(estimates.terms, ratio)).encode())
