"""Finding the bins of the numeric columns from summed counts alone, so that it works under masks.

Each float32 has a 32-bit key, in the same order as the numbers. A range is all the keys that share their first bits.
The sites count their values in the parts of some ranges, and in the next round the server asks about the parts that are
crowded. That needs no mean and no deviation, so an outlier or a skewed column costs the other values no resolution.
"""

from bisect import bisect_left, bisect_right
from functools import partial

import numpy as np

from umbel.statistics.solver import Array

_BITS = 5  # of the keys, which each round resolves
_PARTS = 1 << _BITS
_FIRST_RANGES = 128  # which cover all the keys, and resolve their first seven bits
_SIGN = 1 << 31
BINNING_ROUNDS = 5  # after these, a part is a single number
LEAST_ROWS = 5  # in a bin, and in a part that the server asks about
NO_RANGE = -1
NO_EDGE = np.finfo(np.float32).max  # it fills up a column's row of edges, and is above every input


def counts_shape(columns: int, bins: int) -> tuple[int, int, int]:
    """Return the shape of a site's counts, by column, range and part."""
    return columns, max(_FIRST_RANGES, bins), _PARTS


def count_values(values: Array, ranges: Array, stage: int) -> Array:
    """Return how many of a site's values lie in each part of each range, in the binning round `stage`.

    `values` has a column for each row of `ranges`. A range is given by its first bits, and each row is sorted.
    """
    counts = np.zeros((*ranges.shape, _PARTS), np.int64)
    for column, own_ranges, own_counts in zip(values.T, ranges, counts, strict=True):
        parts = _keys(column[~np.isnan(column)]) >> _unresolved_bits(stage)
        places = np.searchsorted(own_ranges, parts >> _BITS).clip(max=len(own_ranges) - 1)
        asked = own_ranges[places] == parts >> _BITS
        np.add.at(own_counts, (places[asked], parts[asked] % _PARTS), 1)
    return counts


class BinSearch:
    """The server's side of the search for the bins.

    Attributes:
        stage: The number of binning rounds so far.
        ranges: What the next round asks about, by column.
        settled: A row for each part that is fine enough: its column, its first and last key, and its count.
    """

    def __init__(self, columns: int, bins: int) -> None:
        self._bins = bins
        self.stage = 0
        self.ranges = np.full(counts_shape(columns, bins)[:2], NO_RANGE)
        self.ranges[:, -_FIRST_RANGES:] = np.arange(_FIRST_RANGES)
        self.settled = np.zeros((0, 4), np.int64)

    @property
    def is_done(self) -> bool:
        return self.stage > 0 and bool((self.ranges == NO_RANGE).all())

    def advance(self, counts: Array) -> None:
        """Take the total of the sites' counts, and choose the parts that the next round divides."""
        width = 1 << _unresolved_bits(self.stage)
        self.stage += 1
        settled = [self.settled]
        for column, (ranges, own_counts) in enumerate(zip(self.ranges, counts, strict=True)):
            places, parts = np.nonzero((own_counts > 0) & (ranges != NO_RANGE)[:, None])
            found = ranges[places] * _PARTS + parts
            rows = own_counts[places, parts]
            crowded = self._crowded(column, rows)
            ranges[:] = np.append(np.full(len(ranges) - crowded.sum(), NO_RANGE), found[crowded])
            described = np.stack([np.full_like(found, column), found * width, (found + 1) * width - 1, rows], 1)
            settled.append(described[~crowded])
        self.settled = np.concatenate(settled)

    def _crowded(self, column: int, rows: Array) -> Array:
        """Return which of a column's new parts, which have these counts, are to be divided.

        While a column has few parts, even the small ones are divided, so that a rare integer gets a bin of its own.
        """
        crowded = np.zeros(len(rows), bool)
        if self.stage < BINNING_ROUNDS:
            every = np.append(self.settled[self.settled[:, 0] == column, 3], rows)
            least = every.sum() / (4 * self._bins) if len(every) > 2 * self._bins else 0
            crowded[np.argsort(-rows, kind="stable")[: self.ranges.shape[1]]] = True
            crowded &= rows >= max(least, LEAST_ROWS)
        return crowded

    def edges(self) -> Array:
        """Return each column's edges, filled up with `NO_EDGE`. A value on an edge belongs to the bin above it."""
        edges = np.full((len(self.ranges), self._bins - 1), NO_EDGE, np.float32)
        for column, own_edges in enumerate(edges):
            parts = self.settled[self.settled[:, 0] == column]
            _, first_keys, last_keys, rows = parts[parts[:, 1].argsort()].T
            starts = _starts_of_bins(rows, self._bins)
            below = _numbers(last_keys[starts - 1])
            above = _numbers(first_keys[starts])
            own_edges[: len(starts)] = list(map(_short_number_between, below.tolist(), above.tolist()))
        return edges


def _starts_of_bins(rows: Array, bins: int) -> Array:
    """Join neighbouring parts into bins, and return the part at which each bin but the first starts.

    The bins are as even as the parts allow. A part that is larger than a bin, such as a commonest value, stays alone.
    """
    before = [0, *np.cumsum(rows).tolist()]
    starts_for = partial(_fill_bins, before, bins)
    size = bisect_left(range(before[-1]), True, key=lambda size: len(starts_for(size)) < bins)
    kept = [0]
    for start in starts_for(size):
        if min(before[start] - before[kept[-1]], before[-1] - before[start]) >= LEAST_ROWS:
            kept.append(start)
    return np.array(kept[1:], np.int64)


def _fill_bins(before: list[int], bins: int, size: int) -> list[int]:
    """Return the parts that start a new bin if each bin is filled up to `size` rows. Give up past `bins` bins."""
    starts = [0]
    while len(starts) <= bins:
        start = max(starts[-1] + 1, bisect_right(before, before[starts[-1]] + size) - 1)
        if start >= len(before) - 1:
            break
        starts.append(start)
    return starts[1:]


def _short_number_between(below: float, above: float) -> float:
    """Return an edge with few digits near the middle of the gap between two bins, such as 0.5 between 0 and 1."""
    middle = (below + above) / 2
    for digits in range(9):
        edge = float(f"{middle:.{digits}e}")
        if abs(edge - middle) <= (above - below) / 4 and np.float32(edge) > below:
            return edge
    return above


def _unresolved_bits(stage: int) -> int:
    return _BITS * (BINNING_ROUNDS - 1 - stage)


def _keys(values: Array) -> Array:
    magnitudes = np.abs(values).view(np.int32).astype(np.int64)
    return _SIGN + np.where(values < 0, -magnitudes, magnitudes)


def _numbers(keys: Array) -> Array:
    magnitudes = np.abs(keys - _SIGN).clip(max=NO_EDGE.view(np.int32)).astype(np.int32).view(np.float32)
    return np.where(keys < _SIGN, -magnitudes, magnitudes)


class Cells:
    """The cells of one node's histogram. Each input has its bins in order, and then a cell for its missing values.

    Attributes:
        sizes: Each input's number of bins.
        starts: Each input's first cell.
        missing: Each input's cell for missing values.
        count: The number of all cells.
    """

    def __init__(self, edges: Array) -> None:
        self.edges = edges
        self.sizes = (edges < NO_EDGE).sum(1) + 1
        self.missing = np.cumsum(self.sizes + 1) - 1
        self.starts = self.missing - self.sizes
        self.count = int(self.missing[-1]) + 1

    def of(self, inputs: Array) -> Array:
        """Return the cell of each row's each input."""
        cells = np.empty(inputs.shape, np.int32)
        for place, (column, edges, size) in enumerate(zip(inputs.T, self.edges, self.sizes, strict=True)):
            bins = np.searchsorted(edges[: size - 1], column, side="right")
            cells[:, place] = self.starts[place] + np.where(np.isnan(column), size, bins)
        return cells
