"""Boosted trees as both ends know them: their settings, their loss, their limits and the shapes of the answers."""

from dataclasses import dataclass

import numpy as np
from pydantic import Field

from umbel.common.config.settings import Settings
from umbel.statistics.solver import Array
from umbel.statistics.trees.losses import Loss

MOST_INPUTS = 1000
MOST_LEAVES = 1 << 18  # in all trees. Each question and each checkpoint holds them.
MOST_NUMBERS = 1 << 22  # in one answer
LARGEST_INPUT = 3e38  # within float32, with room for a threshold above it
# A site rounds each row's gradient and Hessian to a multiple of this step, and sends sums of integers. Those are exact,
# so the trees are the same however the rows are dealt to the sites, and with or without masks.
STEP = 2.0**-30
LARGEST_STEP = 4096.0  # of one row's gradient and of a leaf's value, so that no sum overflows
# A histogram's cell has three sums.
GRADIENTS = 0
HESSIANS = 1
ROWS = 2


class TreesSettings(Settings):
    """The `[task.trees]` of an experiment."""

    count: int = Field(50, ge=1, le=2000, description="The number of trees, for each class if there are over two.")
    depth: int = Field(3, ge=1, le=8, description="The most splits from a tree's root to a leaf. Each takes a round.")
    rate: float = Field(0.2, gt=0, le=1, description="The learning rate, by which each leaf's value is multiplied.")
    penalty: float = Field(10.0, ge=0, le=1e12, description="The L2 penalty on the leaves' values, XGBoost's lambda.")
    min_leaf_rows: int = Field(10, ge=1, le=10**9, description="The fewest rows of all sites together in a leaf.")
    bins: int = Field(64, ge=2, le=256, description="The most bins of a numeric column, beside one for missing cells.")


@dataclass(frozen=True)
class Boosting:
    """The trees that a study grows.

    Attributes:
        settings: The experiment's keys.
        loss: What the trees minimise.
        columns: For each input, the name of the table's column that it comes from.
        is_number: Whether each input is a number. Any other marks one category with a 1.
    """

    settings: TreesSettings
    loss: Loss
    columns: tuple[str, ...]
    is_number: Array

    @property
    def forest_shape(self) -> tuple[int, int, int]:
        """The number of trees for each output, the number of outputs, and the leaves of a full tree."""
        return self.settings.count, self.loss.outputs, 2**self.settings.depth

    @property
    def most_cells(self) -> int:
        """The most cells in one node's histogram."""
        return int(np.where(self.is_number, self.settings.bins + 1, 3).sum())

    def histogram_shape(self, level: int, cells: int) -> tuple[int, int, int, int]:
        """Return the shape of a site's histograms for a level, by output, kind of sum, node and cell.

        Below the root a site sends only the right children's. The server subtracts those from their parents'.
        """
        return self.loss.outputs, 3, max(1, 2**level // 2), cells


def in_steps(values: Array) -> Array:
    """Return real numbers as the integers that a site adds up."""
    steps: Array = np.rint(np.clip(values, -LARGEST_STEP, LARGEST_STEP) / STEP).astype(np.int64)
    return steps
