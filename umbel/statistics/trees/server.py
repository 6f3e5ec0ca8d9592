"""The server's part in boosted trees. It finds the bins, and then grows one level of each output's tree in a round."""

import json
import logging

import numpy as np
import torch
from torch import nn

from umbel.common.storage.state import State
from umbel.statistics.solver import Array, Arrays, Coverage, SolverServer
from umbel.statistics.trees.bins import NO_EDGE, BinSearch, Cells
from umbel.statistics.trees.forest import NO_SPLIT, Forest
from umbel.statistics.trees.importances import IMPORTANCES_NOTE, importances
from umbel.statistics.trees.model import HESSIANS, LARGEST_STEP, STEP, Boosting
from umbel.statistics.trees.site import LOSS_STEP
from umbel.statistics.trees.splitting import best_splits, leaf_values

logger = logging.getLogger(__name__)


class TreesServer(SolverServer):
    """Grows the trees from the totals of the sites' answers."""

    def __init__(self, boosting: Boosting) -> None:
        self._boosting = boosting
        self._settings = boosting.settings
        self._search = BinSearch(int(boosting.is_number.sum()), boosting.settings.bins)
        self._edges = np.full((len(boosting.columns), boosting.settings.bins - 1), NO_EDGE, np.float32)
        self._forest = Forest.empty(*boosting.forest_shape)
        self._rows = 0
        self._tree = 0  # the one that is growing
        self._level = 0
        self._parents = np.zeros(0, np.int64)  # the histograms of the level above

    @property
    def is_done(self) -> bool:
        return self._tree == self._settings.count

    def question(self) -> Arrays:
        """Return the ranges to count in, or else the bins and the trees so far, without their gains and covers."""
        if not self._search.is_done:
            return {"stage": np.array(self._search.stage), "ranges": self._search.ranges}
        forest = self._forest
        return {
            "tree": np.array(self._tree),
            "level": np.array(self._level),
            "edges": self._edges,
            "base": forest.base,
            "values": forest.values[: self._tree],
            **forest.splits.of(slice(self._tree + 1))._asdict(),
        }

    def advance(self, total: Arrays) -> dict[str, float]:
        if not self._search.is_done:
            self._find_bins(total)
            return {}
        self._grow(total["histograms"])
        if self.is_done and (self._forest.inputs == NO_SPLIT).all():
            logger.warning(
                "No tree has a split, so the model predicts the same for everyone. The sites have %d rows to train on, "
                "and a leaf needs task.trees.min_leaf_rows = %d.",
                self._rows,
                self._settings.min_leaf_rows,
                extra={"code": "no-splits"},
            )
        return {"train_loss": float(f"{total['loss'] * LOSS_STEP / self._rows:.7g}")}

    def _find_bins(self, total: Arrays) -> None:
        search = self._search
        self._rows = max(1, int(total["rows"]))
        base = self._boosting.loss.base(total["outcomes"] * STEP, self._rows)
        self._forest.base[:] = base.clip(-LARGEST_STEP, LARGEST_STEP)
        search.advance(total["counts"])
        if search.is_done:
            self._edges[self._boosting.is_number] = search.edges()
            self._edges[~self._boosting.is_number, 0] = 0.5
            search.settled = search.settled[:0]  # no checkpoint needs the fine counts from here on

    def _grow(self, received: Array) -> None:
        """Split the nodes of one level. The trees end at their full depth, or once none of them has a new split."""
        forest = self._forest
        tree = self._tree
        histograms = received
        if self._level:
            outputs, kinds, _, cells = received.shape
            histograms = np.stack([self._parents - received, received], 3).reshape(outputs, kinds, -1, cells)
        nodes = slice(2**self._level - 1, 2 ** (self._level + 1) - 1)
        layout = Cells(self._edges)
        choices = [best_splits(own, layout, self._settings) for own in histograms]
        for output, choice in enumerate(choices):
            for stored, chosen in zip((*forest.splits, forest.gains), (*choice.splits, choice.gains), strict=True):
                stored[tree, output, nodes] = chosen
        self._level += 1
        self._parents = histograms
        if self._level < self._settings.depth and (forest.inputs[tree, :, nodes] != NO_SPLIT).any():
            return
        leftmost_leaves = slice(None, None, 2 ** (self._settings.depth - self._level))
        for output, choice in enumerate(choices):
            forest.values[tree, output, leftmost_leaves] = leaf_values(choice.children, self._settings)
            forest.covers[tree, output, leftmost_leaves] = choice.children[HESSIANS] * STEP
        self._tree += 1
        self._level = 0
        self._parents = np.zeros(0, np.int64)

    def _finished(self) -> Forest:
        """Return the forest without the trees that are still growing."""
        finished = Forest.empty(*self._boosting.forest_shape)._replace(base=self._forest.base)
        for own, grown in zip(finished[1:], self._forest[1:], strict=True):
            own[: self._tree] = grown[: self._tree]
        return finished

    def write_into(self, model: nn.Module) -> None:
        model.load_state_dict({name: torch.from_numpy(each) for name, each in self._finished()._asdict().items()})

    def notes(self, coverage: Coverage) -> dict[str, str]:
        if not self.is_done:
            return {}
        return {IMPORTANCES_NOTE: json.dumps(importances(self._forest, self._boosting.columns))}

    def state(self) -> State:
        search = self._search
        arrays = {"ranges": search.ranges, "settled": search.settled, "edges": self._edges, "parents": self._parents}
        return {
            "arrays": {name: torch.tensor(each) for name, each in (arrays | self._forest._asdict()).items()},
            "progress": [search.stage, self._rows, self._tree, self._level],
        }

    def restore(self, state: State) -> None:
        arrays = {name: each.numpy().copy() for name, each in state["arrays"].items()}
        self._search.ranges = arrays.pop("ranges")
        self._search.settled = arrays.pop("settled")
        self._edges = arrays.pop("edges")
        self._parents = arrays.pop("parents")
        self._forest = Forest(**arrays)
        self._search.stage, self._rows, self._tree, self._level = state["progress"]
