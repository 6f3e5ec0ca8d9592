"""A site's part in boosted trees: its counts for the bins, and its histograms."""

import numpy as np

from umbel.common.errors import WireError
from umbel.common.failures import Failure
from umbel.statistics.solver import Array, Arrays, Guards, SiteRows, SolverSite, are_few
from umbel.statistics.trees.bins import BINNING_ROUNDS, Cells, count_values, counts_shape
from umbel.statistics.trees.forest import NO_SPLIT, Splits, add_trees
from umbel.statistics.trees.model import LARGEST_STEP, STEP, Boosting, in_steps

_CELLS_AT_ONCE = 1 << 20  # of the table, which bounds the memory that a histogram takes to build
LOSS_STEP = STEP * LARGEST_STEP  # coarser than a gradient's, since a squared error can be larger


class TreesSite(SolverSite):
    """Answers the server's questions from one site's rows.

    An answer depends on its question alone. The site keeps its rows' cells and margins only to save work.
    """

    def __init__(self, boosting: Boosting, rows: SiteRows, guards: Guards | None) -> None:
        self._boosting = boosting
        self._rows = rows
        self._guards = guards
        self._wanted = boosting.loss.wanted(rows.targets)
        self._cells: Cells | None = None
        self._cells_of_rows = np.zeros(0, np.int32)
        self._model: list[Array] = []  # the base and the finished trees that the next three belong to
        self._margins = np.zeros(0)
        self._derivatives: Array = np.zeros(0, np.int64)
        self._loss = 0

    def objection(self) -> Failure | None:
        if self._guards and are_few(self._rows.patients, self._guards.policy.min_cell_size):
            return Failure.TOO_FEW_PATIENTS
        return None

    def answer(self, question: Arrays) -> Arrays:
        return self._counts(question) if "ranges" in question else self._histograms(question)

    def _counts(self, question: Arrays) -> Arrays:
        boosting = self._boosting
        shape = counts_shape(int(boosting.is_number.sum()), boosting.settings.bins)
        stage = int(_checked(question, "stage", np.int64, (), 0, BINNING_ROUNDS - 1))
        ranges = _checked(question, "ranges", np.int64, shape[:2], -1, 1 << 32)
        return {
            "counts": count_values(self._rows.inputs[:, boosting.is_number], ranges, stage),
            "outcomes": in_steps(self._wanted).sum(1),
            "rows": np.array(len(self._rows.inputs)),
        }

    def _histograms(self, question: Arrays) -> Arrays:
        """Return the histograms of one level of the next trees.

        The plan, which the site's policy has admitted, fixes every shape. So no tree can be deeper than it says.
        """
        boosting = self._boosting
        count, outputs, leaves = boosting.forest_shape
        width = len(boosting.columns)
        largest = float(np.finfo(np.float32).max)
        tree = int(_checked(question, "tree", np.int64, (), 0, count - 1))
        level = int(_checked(question, "level", np.int64, (), 0, boosting.settings.depth - 1))
        nodes = tree + 1, outputs, leaves - 1
        splits = Splits(
            _checked(question, "inputs", np.int32, nodes, NO_SPLIT, width - 1),
            _checked(question, "thresholds", np.float32, nodes, -largest, largest),
            _checked(question, "missing_left", np.bool_, nodes, 0, 1),
        )
        base = _checked(question, "base", np.float32, (outputs,), -LARGEST_STEP, LARGEST_STEP)
        values = _checked(question, "values", np.float32, (tree, outputs, leaves), -LARGEST_STEP, LARGEST_STEP)
        cells = self._binned(
            _checked(question, "edges", np.float32, (width, boosting.settings.bins - 1), -largest, largest)
        )
        self._follow(base, splits.of(slice(tree)), values)

        histograms = np.zeros(boosting.histogram_shape(level, cells.count), np.int64)
        for output, (own, derivatives) in enumerate(zip(histograms, self._derivatives, strict=True)):
            places = splits.of(tree, output).places(self._rows.inputs, level)
            rows = np.flatnonzero(places % 2) if level else np.arange(len(places))
            for some in np.array_split(rows, 1 + len(rows) * width // _CELLS_AT_ONCE):
                flat = (self._cells_of_rows[some] + places[some, None] // 2 * cells.count).ravel()
                for sums, terms in zip(own, derivatives, strict=True):
                    np.add.at(sums.reshape(-1), flat, terms[some].repeat(width))
        return {"histograms": histograms, "loss": np.array(self._loss)}

    def _binned(self, edges: Array) -> Cells:
        """Return the cells that these edges give, and sort the site's rows into them if they are new."""
        if self._cells is None or not np.array_equal(edges, self._cells.edges):
            cells = Cells(edges)
            if (edges[:, 1:] < edges[:, :-1]).any() or (cells.sizes[~self._boosting.is_number] > 2).any():
                raise WireError("its edges are not those of bins")
            self._cells_of_rows = cells.of(self._rows.inputs)
            self._cells = cells
        return self._cells

    def _follow(self, base: Array, splits: Splits, values: Array) -> None:
        """Bring the rows' margins and derivatives up to date with the finished trees."""
        known = len(self._model[-1]) if self._model else 0
        if not (
            self._model and all(map(np.array_equal, self._model, [base, *splits.of(slice(known)), values[:known]]))
        ):
            known = 0
            self._margins = np.repeat(base[:, None].astype(np.float64), len(self._rows.inputs), 1)
        elif known == len(values):
            return
        add_trees(self._margins, splits.of(slice(known, None)), values[known:], self._rows.inputs)
        losses, gradients, hessians = self._boosting.loss.terms(self._margins, self._wanted)
        self._derivatives = np.stack([in_steps(gradients), in_steps(hessians), np.ones(gradients.shape, np.int64)], 1)
        self._loss = in_steps(losses * (STEP / LOSS_STEP)).sum()
        self._model = [each.copy() for each in (base, *splits, values)]


def _checked(
    question: Arrays, name: str, dtype: type[np.generic], shape: tuple[int, ...], least: float, most: float
) -> Array:
    """Return one of an untrusted question's arrays, if it has this type and shape and is within these bounds."""
    array = question.get(name)
    if array is None or (array.dtype, array.shape) != (np.dtype(dtype), shape):
        raise WireError(f"its question's {name!r} doesn't have the shape of this run's trees")
    if not ((least <= array) & (array <= most)).all():
        raise WireError(f"its question's {name!r} is out of bounds")
    return array
