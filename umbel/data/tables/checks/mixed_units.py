"""Finding a column whose rows are in two units within one site, such as a few heights in metres among centimetres."""

import math
from collections.abc import Iterator

import numpy as np

from umbel.common.findings import Finding
from umbel.data.tables.checks.grid import Grid, Mask, places
from umbel.data.tables.checks.kinds import finding

# The metric prefixes, and the factors between the two usual units of glucose, cholesterol and creatinine.
_FACTORS = np.log([10, 100, 1000, 10**6, 18.02, 38.67, 88.4])
_LEAST_STEP = 3  # the factor between the greatest value in the one unit and the least in the other
_FEWEST_VALUES = 10
_NARROW = 0.2  # a deviation of the logarithms at which even one value can't be ten times the others
_WIDE = 0.5  # a deviation of the logarithms beyond which a gap says nothing


def mixed_units(grid: Grid, columns: Mask) -> Iterator[Finding]:
    """Yield a finding for each of the `columns` whose values form two like groups, a conversion factor apart."""
    are_measurements = columns & grid.is_number & (grid.distinct >= _FEWEST_VALUES) & (grid.lowest > 0)
    for place in places(are_measurements & grid.has_step(_LEAST_STEP)):
        values = np.sort(grid.cells[place, grid.filled(place)])
        cut = int((values[1:] / values[:-1]).argmax()) + 1
        rare, usual = sorted((values[:cut], values[cut:]), key=len)
        rare_logs, usual_logs = np.log(rare), np.log(usual)
        spread = usual_logs.std()
        if len(np.unique(usual)) < _FEWEST_VALUES or spread > _WIDE or rare_logs.std() > 3 * spread:
            continue
        # One value that repeats is a floor or a cap, as where half an assay's limit stands for the results below it.
        if len(np.unique(rare)) < 3 and (spread > _NARROW or len(rare) >= 3):
            continue
        gap = abs(rare_logs.mean() - usual_logs.mean())
        if np.abs(gap - _FACTORS).min() <= 0.05 + 3 * spread / math.sqrt(len(rare)):
            detail = (
                f"{len(rare)} cell(s) run from {rare[0]:.6g} to {rare[-1]:.6g}, "
                f"and the others from {usual[0]:.6g} to {usual[-1]:.6g}"
            )
            patients = grid.patients_in(np.isin(grid.cells[place], rare))
            yield finding("mixed-units", grid.names[place], detail, patients=patients)
