"""Choosing each node's best split from the total of the sites' histograms."""

from typing import NamedTuple

import numpy as np

from umbel.statistics.solver import Array
from umbel.statistics.trees.bins import NO_EDGE, Cells
from umbel.statistics.trees.forest import NO_SPLIT, Splits
from umbel.statistics.trees.model import GRADIENTS, HESSIANS, LARGEST_STEP, ROWS, STEP, TreesSettings

_ROUNDING = 1e-12  # a gain under this share of the node's own score is only rounding


class Choice(NamedTuple):
    """The splits of one level of one tree, with their gains, and the three sums of each of the next level's nodes."""

    splits: Splits
    gains: Array
    children: Array


def best_splits(histograms: Array, cells: Cells, settings: TreesSettings) -> Choice:
    """Return the split with the largest gain for each node. `histograms` is by kind of sum, node and cell.

    The sums are exact integers, so equal splits tie exactly. The first input then wins, and its lowest edge.
    """
    inputs = np.repeat(np.arange(len(cells.sizes)), cells.sizes + 1)  # of each cell
    running = histograms.cumsum(2)
    whole = running[:, :, cells.missing[:1]]
    below = running - whole * inputs  # each input's cells add up to the whole node
    missing = histograms[:, :, cells.missing[inputs]]
    # Each bin gives two candidates, which send it and all lower bins left: without the missing values, and with them.
    left = np.stack([below, below + missing], 3)
    right = whole[..., None] - left
    own_score = _score(whole, settings)
    gains = _score(left, settings) + _score(right, settings) - own_score[..., None]
    gains[np.minimum(left[ROWS], right[ROWS]) < settings.min_leaf_rows] = 0
    gains[:, cells.missing] = 0

    nodes = np.arange(len(gains))
    cell, with_missing = np.divmod(gains.reshape(len(nodes), -1).argmax(1), 2)
    gain = gains[nodes, cell, with_missing]
    is_split = gain > _ROUNDING * own_score[:, 0]
    left = np.where(is_split, left[:, nodes, cell, with_missing], whole[..., 0])
    right = whole[..., 0] - left
    # Where no training row lacks the value, a later row that does follows the majority.
    missing_left = np.where(missing[ROWS, nodes, cell] > 0, with_missing == 1, left[ROWS] >= right[ROWS])
    edges = np.pad(cells.edges, [(0, 0), (0, 2)], constant_values=NO_EDGE)
    thresholds = edges[inputs[cell], cell - cells.starts[inputs[cell]]]
    splits = Splits(np.where(is_split, inputs[cell], NO_SPLIT), np.where(is_split, thresholds, 0), missing_left)
    return Choice(splits, np.where(is_split, gain, 0), np.stack([left, right], 2).reshape(3, -1))


def leaf_values(sums: Array, settings: TreesSettings) -> Array:
    """Return the value of each leaf, from its three sums."""
    values = -settings.rate * sums[GRADIENTS] * STEP / _curvature(sums, settings)
    return np.clip(values, -LARGEST_STEP, LARGEST_STEP)


def _score(sums: Array, settings: TreesSettings) -> Array:
    score: Array = np.square(sums[GRADIENTS] * STEP) / _curvature(sums, settings)
    return score


def _curvature(sums: Array, settings: TreesSettings) -> Array:
    curvature: Array = np.maximum(sums[HESSIANS] * STEP + settings.penalty, STEP)
    return curvature
