"""Small-cell suppression: keeping statistics of only a few patients out of what a site sends the server unmasked."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from umbel.data.tables.cells import Cells

_MOST_CELLS = 100


@dataclass(frozen=True)
class CellRule:
    """A privacy rule that any statistic which leaves a site must describe at least a minimum number of patients.

    Attributes:
        patients: The patient of each row.
        least: The fewest patients in a group that isn't empty.
    """

    patients: NDArray[np.int64]
    least: int

    def among(self, rows: NDArray[Any]) -> "CellRule":
        """Return the same minimum-group-size rule for a subset of the examples, picked by a mask or by indices."""
        return CellRule(self.patients[rows], self.least)

    def has_small_cell(self, cells: NDArray[Any]) -> bool:
        """Return whether any group of examples has fewer than `least` patients. `cells` gives each example's group."""
        pairs = np.unique(np.stack([cells, self.patients]), axis=1)
        return bool((np.unique(pairs[0], return_counts=True)[1] < self.least).any())

    def few_stand_out(self, values: NDArray[Any]) -> bool:
        """Return whether most rows share a value and only a few patients differ, whom a mean would then expose."""
        distinct, counts = np.unique(values, return_counts=True)
        differing = self.patients[values != distinct[counts.argmax()]]
        return 2 * counts.max() > len(values) and 0 < len(np.unique(differing)) < self.least

    def stand_ins(self, values: NDArray[Any]) -> NDArray[Any] | None:
        """Return synthetic values that are distributed like `values` but hide any one patient's, or None if none can.

        Neighbouring values are grouped into cells with enough patients. A cell's values are replaced, in their order,
        by quantiles of a normal distribution with the cell's mean and standard deviation. So the result reveals only
        those two and the count. Putting them all at the mean would inflate an AUROC.
        """
        from scipy.special import ndtri

        if not len(values):
            return values
        values = values.round(6)  # equal inputs can give outputs that differ in their last bits
        if len(np.unique(self.patients)) < self.least or self.few_stand_out(values):
            return None
        cells = Cells.of(
            values,
            patients=self.patients,
            least=self.least,
            most=_MOST_CELLS,
            is_safe=lambda own, patients: not CellRule(patients, self.least).few_stand_out(own),
        )
        replaced = np.empty_like(values)
        for rows in np.split(values.argsort(kind="stable"), np.cumsum(cells.counts)[:-1]):
            quantiles = ndtri((np.arange(len(rows)) + 0.5) / len(rows))
            replaced[rows] = (values[rows].mean() + values[rows].std() * quantiles / quantiles.std()).round(6)
        return replaced
