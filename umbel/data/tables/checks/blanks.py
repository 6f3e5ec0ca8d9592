"""Finding empty cells that don't mean "unknown", and so must be neither filled with the mean nor left out."""

from collections.abc import Iterator

import numpy as np

from umbel.common.findings import Finding
from umbel.data.tables.checks.grid import Grid, Mask, places
from umbel.data.tables.checks.kinds import finding

_FEWEST = 5  # filled cells, and empty ones
_BLANK_SHARE = 0.2  # fewer empty cells than this may be the gaps of a column that happens to be 1 throughout
_FEWEST_PATIENTS = 20


def ticks(grid: Grid, columns: Mask) -> Iterator[Finding]:
    """Yield a finding for each of the `columns` that has a 1 for "yes", and leaves the cell empty for "no"."""
    blanks = len(grid.patients) - grid.counts
    is_enough = (grid.counts >= _FEWEST) & (blanks >= max(_FEWEST, _BLANK_SHARE * len(grid.patients)))
    for place in places(columns & is_enough & (grid.lowest == 1) & (grid.highest == 1)):
        filled = grid.filled(place)
        detail = f"{grid.counts[place]} cells say yes, none says no, and {blanks[place]} are empty"
        patients = min(grid.patients_in(filled), grid.patients_in(~filled))
        yield finding("blank-for-no", grid.names[place], detail, patients=patients)


def inputs_on_other_rows(grid: Grid, inputs: Mask, outcomes: Mask) -> Iterator[Finding]:
    """Yield a finding for each of the `inputs` that is not on the rows with the outcome, as REDCap exports its events.

    Either no row has both, or the input is on each patient's first row alone, and the outcome is on later rows too.
    """
    if not outcomes.any():
        return
    is_used = np.asarray(~np.isnan(grid.cells[outcomes]).any(0))
    is_first = np.zeros(len(is_used), bool)
    is_first[np.unique(grid.patients, return_index=True)[1]] = True
    filled = ~np.isnan(grid.cells)
    is_apart = (grid.counts >= _FEWEST) & is_used.any() & ~filled[:, is_used].any(1)
    is_on_first_rows = (is_used & ~is_first).any() & ~filled[:, ~is_first].any(1)
    for place in places(inputs & (is_apart | is_on_first_rows)):
        lacking = is_used & ~filled[place] & np.isin(grid.patients, grid.patients[filled[place]])
        # A column that only the few patients without an outcome have, such as why they left, loses nothing.
        if is_apart[place] and (lacking.sum() >= _FEWEST or 2 * grid.counts[place] >= is_used.sum()):
            detail = f"none of its {grid.counts[place]} filled cells is in a row with the outcome"
            yield finding("input-on-other-row", grid.names[place], detail, patients=grid.patients_in(filled[place]))
        elif (patients := grid.patients_in(lacking)) >= _FEWEST_PATIENTS:
            detail = f"only a patient's first row has it, and {lacking.sum()} later rows have the outcome"
            yield finding("input-on-other-row", grid.names[place], detail, patients=patients)
