"""The trees themselves, as arrays and as a PyTorch module.

Every tree is stored as a full binary tree, level by level, so the children of node i are 2i + 1 and 2i + 2. A node that
isn't split sends all its rows to the left, and its value is that of the leftmost leaf below it.
"""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from umbel.common.errors import UsageError
from umbel.statistics.solver import Array
from umbel.statistics.trees.model import LARGEST_INPUT

NO_SPLIT = -1


class Splits(NamedTuple):
    """The splits of some trees. Each array's last dimension is the nodes above the leaves.

    Attributes:
        inputs: The input that a node looks at, or `NO_SPLIT`.
        thresholds: A row goes left if its value is under this one.
        missing_left: Whether a row without a value goes left.
    """

    inputs: Array
    thresholds: Array
    missing_left: Array

    def of(self, *index: int | slice) -> "Splits":
        """Return a view of the splits of some of the trees."""
        return Splits(*(each[index] for each in self))

    def places(self, values: Array, levels: int) -> Array:
        """Return where each row of `values` is in one tree after so many levels, counted from that level's left."""
        rows = np.arange(len(values))
        nodes = np.zeros(len(values), np.intp)
        for _ in range(levels):
            inputs = self.inputs[nodes]
            own = values[rows, inputs]
            left = np.where(np.isnan(own), self.missing_left[nodes], own < self.thresholds[nodes])
            nodes = 2 * nodes + 2 - (left | (inputs == NO_SPLIT))
        return nodes - ((1 << levels) - 1)


class Forest(NamedTuple):
    """All of a model's trees. The first two dimensions of each array but `base` are the tree and the output.

    Attributes:
        base: Each output's margin before any tree.
        inputs: As in `Splits`, like `thresholds` and `missing_left`.
        values: What each leaf adds to the margin.
        covers: The sum of the Hessians in each leaf, by which SHAP values weigh it.
        gains: How much each split lowers the loss, by the second-order estimate that chose it.
    """

    base: Array
    inputs: Array
    thresholds: Array
    missing_left: Array
    values: Array
    covers: Array
    gains: Array

    @classmethod
    def empty(cls, count: int, outputs: int, leaves: int) -> Self:
        nodes = count, outputs, leaves - 1
        return cls(
            base=np.zeros(outputs, np.float32),
            inputs=np.full(nodes, NO_SPLIT, np.int32),
            thresholds=np.zeros(nodes, np.float32),
            missing_left=np.zeros(nodes, bool),
            values=np.zeros((count, outputs, leaves), np.float32),
            covers=np.zeros((count, outputs, leaves), np.float32),
            gains=np.zeros(nodes, np.float32),
        )

    @property
    def splits(self) -> Splits:
        return Splits(self.inputs, self.thresholds, self.missing_left)


def add_trees(margins: Array, splits: Splits, leaves: Array, values: Array) -> None:
    """Add what some finished trees, whose leaves have the values `leaves`, give each row of `values` to its margins."""
    depth = leaves.shape[-1].bit_length() - 1
    for tree, output in np.ndindex(leaves.shape[:2]):
        margins[output] += leaves[tree, output, splits.of(tree, output).places(values, depth)]


class TreeEnsemble(nn.Module):
    """Boosted trees as a model. It takes numbers in their own units, with NaN for a missing one, and gives margins."""

    def __init__(self, forest: Forest, width: int) -> None:
        super().__init__()
        self.width = width
        for name, array in forest._asdict().items():
            if name == "values":
                self.values = nn.Parameter(torch.from_numpy(array))
            else:
                self.register_buffer(name, torch.from_numpy(array))

    def forest(self) -> Forest:
        return Forest(**{name: tensor.numpy(force=True) for name, tensor in self.state_dict().items()})

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.shape[1:] != (self.width,):
            raise UsageError(f"These trees take rows of {self.width} inputs. Give them so.", code="bad-arguments")
        forest = self.forest()
        values = inputs.float().clamp(-LARGEST_INPUT, LARGEST_INPUT).numpy(force=True)
        margins = np.repeat(forest.base[:, None].astype(np.float64), len(values), 1)
        add_trees(margins, forest.splits, forest.values, values)
        return torch.from_numpy(margins.T.copy()).to(inputs.device)
