"""The sums over a site's rows from which its cohort is described. Every one of them adds up over the sites."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from umbel.data.tables.dialect import column_key
from umbel.data.tables.frames import Series, as_categories
from umbel.statistics.cohort.outline import Outline, Variable
from umbel.statistics.cohort.rows import CohortRows, codes_of
from umbel.statistics.cohort.survival import Counts, Floats, interval_counts, log_rank_sums, merged_counts

Sums = dict[str, NDArray[Any]]


def zero_sums(outline: Outline, cuts: Sequence[int] | None) -> Sums:
    """Return the sums of no rows. `cuts` are the places in the grid where the curves' intervals end, if there are any.

    The sums by group have one more row than there are groups, for the rows that have no group.

    - `sizes`: the patients, the rows that are left out, and the complete rows.
    - `rows`: each group's rows.
    - A variable's place in `outline.summed`: for a number, each group's filled cells, their sum and their sum of
      squares. For a category, each group's count of each level, and then that of all the unnamed levels.
    - `intervals`: each group's `merged_counts`.
    - `log_rank`: the `log_rank_sums` of the named groups.
    """
    named = len(outline.groups)
    sums: Sums = {"sizes": np.zeros(3, np.int64), "rows": np.zeros(named + 1, np.int64)}
    for place, variable in enumerate(outline.summed):
        if variable.kind == "category":
            sums[str(place)] = np.zeros((named + 1, len(variable.levels) + 1), np.int64)
        else:
            sums[str(place)] = np.zeros((named + 1, 3))
    if cuts is not None:
        sums["intervals"] = np.zeros((named + 1, 3, len(cuts) + 1), np.int64)
        if named > 1:
            sums["log_rank"] = np.zeros((named + 1, named))
    return sums


def sums_of(everyone: CohortRows, outline: Outline, grid: Floats, cuts: Sequence[int] | None) -> Sums:
    """Return the sums that `zero_sums` describes. If the rows are of several sites, each is a stratum of the test."""
    rows = everyone.take(everyone.used)
    sums = zero_sums(outline, cuts)
    named = len(outline.groups)
    groups = rows.group_codes(outline.groups)
    complete = rows.complete.sum() if outline.tells_complete else 0
    sums["sizes"] += [len(np.unique(rows.patients)), (~everyone.used).sum(), complete]
    sums["rows"] += np.bincount(groups, minlength=named + 1)
    columns = {column_key(str(name)): column for name, column in rows.frame.items()}
    for place, variable in enumerate(outline.summed):
        if (column := columns.get(column_key(variable.name))) is not None:
            _add_column(sums[str(place)], variable, column, groups)
    if rows.times is None or rows.events is None or cuts is None:
        return sums
    sums["intervals"] += merged_counts(interval_counts(rows.times, rows.events, groups, named + 1, grid), grid, cuts)
    if "log_rank" in sums:
        strata = np.zeros(len(groups)) if rows.sites is None else np.unique(rows.sites, return_inverse=True)[1]
        for stratum in np.unique(strata[groups < named]):
            own = (strata == stratum) & (groups < named)
            sums["log_rank"] += log_rank_sums(rows.times[own], rows.events[own], groups[own], named)
    return sums


def _add_column(total: NDArray[Any], variable: Variable, column: Series, groups: Counts) -> None:
    filled = column.notna().to_numpy()
    if variable.kind == "category":
        codes, distinct = column[filled].factorize()
        levels = codes_of(as_categories(distinct.to_series()), variable.levels)[codes]
        np.add.at(total, (groups[filled], levels), 1)
        return
    numbers = column[filled].to_numpy(np.float64) - variable.centre
    for power in range(3):
        total[:, power] += np.bincount(groups[filled], numbers**power, len(total))
