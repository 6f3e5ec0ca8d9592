"""The hooks with which a task has its model fitted from exact sums, in place of gradient descent."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from umbel.common.config.catalog import Plugin
from umbel.statistics.solver import Solver


class SolvingHooks(Plugin):
    """Lets the tabular task use Newton's method or boosted trees. A user's own method of that kind is a `Query`."""

    def with_default_solver(self) -> Self:
        """Return the task with the solver that it takes in an experiment which asks nothing of gradient descent."""
        return self

    def build_solver(self) -> Solver | None:
        """Return the solver that fits the model, or None if the sites train it.

        The solver is built before the sites' statistics are known too, so it must not read them until it is used.
        """
        return None

    def solver_defaults(self) -> Mapping[str, Any]:
        """Return the defaults that a run with a solver has for other sections' keys, by dotted key."""
        return {}

    def keeps_test_rows(self) -> bool:
        """Return whether the task keeps rows for testing, on which a run with a solver is then scored by default."""
        return False

    def write_results(self, notes: Mapping[str, str], folder: Path) -> None:
        """Write the files that follow from a solver's notes on a model, such as its table of coefficients.

        Args:
            notes: The metadata of the model's file.
            folder: The run's folder, or that of an export.
        """
