"""Boosted trees as a solver, with the limits on their size and what a real site demands of them."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from umbel.statistics.solver import Arrays, Guards, SiteRows, Solver
from umbel.statistics.trees.bins import BINNING_ROUNDS, Cells, counts_shape
from umbel.statistics.trees.model import MOST_INPUTS, MOST_LEAVES, MOST_NUMBERS, Boosting, TreesSettings
from umbel.statistics.trees.server import TreesServer
from umbel.statistics.trees.site import TreesSite

if TYPE_CHECKING:
    from umbel.client.settings import Policy


class BoostedTrees(Solver):
    """Grows gradient-boosted trees. The totals of the sites' histograms are those of the pooled rows."""

    title = "tree boosting"
    sends = (
        "histograms of its training rows, whose cells can hold one patient: fine counts of each numeric column, and "
        "then for each node of a tree the rows and their prediction errors in each bin of each column"
    )
    if_too_large = "Take fewer task.features, or lower task.trees.count, task.trees.depth or task.trees.bins."
    has_gradients = False

    def __init__(self, settings: TreesSettings, build_boosting: Callable[[], Boosting]) -> None:
        self._settings = settings
        self._build_boosting = build_boosting

    @cached_property
    def _boosting(self) -> Boosting:
        return self._build_boosting()

    @property
    def most_rounds(self) -> int:
        return BINNING_ROUNDS + self._settings.count * self._settings.depth

    def why_refused(self, policy: "Policy", *, masked: bool) -> str:
        if not (policy.clear_histograms or (masked and policy.secure_aggregation and policy.roster_path)):
            return (
                "policy.clear_histograms: a cell of a tree's histogram can hold one patient, so this site sends those "
                "only into a secure sum among the sites of its own roster"
            )
        if (depth := self._settings.depth) > policy.max_tree_depth:
            return f"policy.max_tree_depth: the run has task.trees.depth = {depth}, over {policy.max_tree_depth}"
        if self.most_rounds > policy.max_tree_rounds:
            return (
                f"policy.max_tree_rounds: these trees take up to {self.most_rounds} rounds, over "
                f"{policy.max_tree_rounds}; lower task.trees.count"
            )
        return ""

    def why_too_large(self) -> str:
        boosting = self._boosting
        if (inputs := len(boosting.columns)) > MOST_INPUTS:
            return f"This table has {inputs:,} numeric columns and categories, and trees take {MOST_INPUTS:,}."
        if (leaves := math.prod(boosting.forest_shape)) > MOST_LEAVES:
            return f"These trees could have {leaves:,} leaves in all, and the limit is {MOST_LEAVES:,}."
        shapes = (
            counts_shape(int(boosting.is_number.sum()), self._settings.bins),
            boosting.histogram_shape(self._settings.depth - 1, boosting.most_cells),
        )
        if (numbers := max(map(math.prod, shapes))) > MOST_NUMBERS:
            return f"A site's histograms could have {numbers:,} numbers in a round, and the limit is {MOST_NUMBERS:,}."
        return ""

    def parts(self, question: Arrays) -> Arrays:
        boosting = self._boosting
        shapes: dict[str, tuple[int, ...]]
        if "ranges" in question:
            counts = counts_shape(len(question["ranges"]), self._settings.bins)
            shapes = {"counts": counts, "outcomes": (boosting.loss.outputs,), "rows": ()}
        else:
            histograms = boosting.histogram_shape(int(question["level"]), Cells(question["edges"]).count)
            shapes = {"histograms": histograms, "loss": ()}
        return {name: np.zeros(shape, np.int64) for name, shape in shapes.items()}

    def at_site(self, rows: SiteRows, guards: Guards | None) -> TreesSite:
        return TreesSite(self._boosting, rows, guards)

    def at_server(self) -> TreesServer:
        return TreesServer(self._boosting)
