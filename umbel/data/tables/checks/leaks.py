"""Finding inputs that give the outcome away, such as a discharge status or a count of days to death."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from umbel.common.findings import Finding
from umbel.data.tables.checks.grid import Grid, Mask, Numbers, places
from umbel.data.tables.checks.kinds import finding
from umbel.data.tables.frames import pandas

_MOST_CODES = 12  # a numeric column with no more values than this may be a category
_MOST_CLASSES = 100
_FEWEST_AT_A_SITE = 25  # rows outside the commonest class
_SURPRISE = 14  # a pattern counts if chance would give it in under one table of e**14


def class_leaks(grid: Grid, inputs: Mask, outcome: int, *, one_of_many: bool) -> Iterator[Finding]:
    """Yield a finding for each of the `inputs` whose value, or whose being empty, tells the class in `outcome`.

    If the table is only `one_of_many` sites', it needs more rows: a strong and honest predictor often makes no error
    at some small site.
    """
    if not 2 <= grid.distinct[outcome] <= _MOST_CLASSES or not inputs.any():
        return
    # A patient's further visits with the same class are no further evidence.
    firsts = np.unique(np.nan_to_num(grid.cells[outcome], nan=1e308) + 1j * grid.patients, return_index=True)[1]
    if len(firsts) < len(grid.patients):
        grid = grid.take(firsts)
    known = grid.filled(outcome)
    classes = np.unique(grid.cells[outcome, known], return_inverse=True)[1]
    sizes = np.bincount(classes)
    needed = _SURPRISE + math.log(inputs.sum())
    cells = grid.cells[:, known]
    reasons = {}
    rarer = len(classes) - sizes.max()
    for place in places(inputs & (grid.counts < len(known))):
        if _levels_tell(np.isnan(cells[place]).astype(np.int64), classes, sizes, needed):
            reasons[place] = "whether its cell is empty tells"
    coded = inputs & (grid.distinct > 1) & (~grid.is_number | (grid.distinct <= _MOST_CODES))
    if rarer >= _FEWEST_AT_A_SITE or not one_of_many:
        for place in places(coded):
            if _levels_tell(np.unique(cells[place], return_inverse=True)[1], classes, sizes, needed):
                reasons[place] = "its value tells"
    numbers = places(inputs & grid.is_number & (grid.distinct > 2))
    if one_of_many and rarer < 2 * _FEWEST_AT_A_SITE * (len(sizes) - 1):
        # A number that one class has throughout, as survivors have 0 days to death, is no lucky threshold.
        tied = max(_FEWEST_AT_A_SITE, sizes.min())
        repeats = grid.counts - grid.distinct + 1
        numbers = [place for place in numbers if repeats[place] >= tied and grid.tally(place)[1].max() >= tied]
    for place in places(_ranks_tell(cells[numbers], classes, needed)):
        reasons[numbers[place]] = "a threshold on it tells"
    in_rarer = np.zeros(len(known), bool)
    in_rarer[known] = classes != sizes.argmax()
    for place, reason in sorted(reasons.items()):
        detail = f"{reason} {grid.names[outcome]!r} with hardly an error"
        yield finding("outcome-leak", grid.names[place], detail, patients=grid.patients_in(in_rarer))


def number_leaks(grid: Grid, inputs: Mask, outcome: int) -> Iterator[Finding]:
    """Yield a finding for each of the `inputs` that is the number in `outcome` again, as in another unit."""
    numbers = places(inputs & grid.is_number & (grid.distinct > _MOST_CODES))
    if not (numbers and grid.is_number[outcome] and grid.distinct[outcome] > _MOST_CODES):
        return
    both = ~np.isnan(grid.cells[numbers]) & grid.filled(outcome)
    own, theirs = (_centred_ranks(np.where(both, each, np.nan)) for each in (grid.cells[numbers], grid.cells[outcome]))
    spearman = (own * theirs).sum(1) / np.sqrt(np.maximum(np.square(own).sum(1) * np.square(theirs).sum(1), 1e-9))
    for place in places((np.abs(spearman) >= 0.998) & (both.sum(1) >= 20)):
        detail = f"it puts the rows in the same order as {grid.names[outcome]!r} does"
        yield finding("outcome-leak", grid.names[numbers[place]], detail, patients=grid.patients_in(both[place]))


def _centred_ranks(cells: Numbers) -> Numbers:
    """Return each cell's rank within its column, less the mean rank. A missing cell gets 0."""
    ranks = pandas().DataFrame(cells.T).rank().to_numpy().T
    return np.nan_to_num(ranks - ((~np.isnan(cells)).sum(1, keepdims=True) + 1) / 2)


def _ranks_tell(cells: Numbers, classes: NDArray[np.int64], needed: float) -> Mask:
    """Return whether sorting by each column sorts the classes. With two classes, that is an AUROC of 0.995 or more."""
    members = np.eye(classes.max() + 1)[classes]
    sizes = ~np.isnan(cells) @ members
    total = sizes.sum(1)
    between = (np.square(_centred_ranks(cells) @ members) / np.maximum(sizes, 1)).sum(1)  # Kruskal and Wallis's sum
    if_sorted = (total**3 - (sizes**3).sum(1)) / 12
    tells = between >= (0.98 if members.shape[1] == 2 else 0.995) * if_sorted
    for place in places(tells):
        tells[place] = _log_choices(total[place], sizes[place].max()) >= needed + 4
    return tells


def _levels_tell(
    levels: NDArray[np.int64], classes: NDArray[np.int64], sizes: NDArray[np.int64], needed: float
) -> bool:
    """Return whether a category tells the class of nearly every row, or one level marks most of the rarer class."""
    width = len(sizes)
    table = np.bincount(levels * width + classes, minlength=(levels.max() + 1) * width).reshape(-1, width)
    total = len(classes)
    right = table.max(1)
    errors = total - right[right > 1].sum()  # a level with one row tells nothing of any other row
    if errors <= 0.04 * (total - sizes.max()):
        return _log_choices(total, sizes.max()) - _log_choices(total, errors) - len(table) >= needed
    if width > 2:
        return False
    for rarer in places(sizes == sizes.min()):
        level = table[:, rarer].argmax()
        marked = table[level, rarer]
        if marked >= max(20, 0.7 * sizes[rarer], 0.995 * table[level].sum()):
            return _log_choices(total, marked) - _log_choices(sizes[rarer], marked) >= needed
    return False


def _log_choices(total: float, chosen: float) -> float:
    """Return the logarithm of the number of ways to choose some rows out of `total`."""
    return math.lgamma(total + 1) - math.lgamma(chosen + 1) - math.lgamma(total - chosen + 1)
