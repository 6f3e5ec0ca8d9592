"""Finding a table that was exported twice, in whole or in part."""

from collections.abc import Iterator

import numpy as np

from umbel.common.findings import Finding
from umbel.data.tables.checks.grid import Grid, Mask, Numbers
from umbel.data.tables.checks.kinds import finding
from umbel.data.tables.frames import pandas

_FEWEST_PATTERNS = 20  # honest counts of this many different rows are all even once in a million tables
_MOST_TRIED = 20
_MOST_TELLING = 4  # columns from which the chance of equal rows is estimated. More would seldom be independent.


def doubled_rows(grid: Grid, columns: Mask, outcomes: Mask) -> Iterator[Finding]:
    """Yield a finding if more rows are equal in all the `columns` than chance explains.

    Equal rows are honest in a table of a few categories, and so are some equal visits of one patient.
    """
    cells = grid.cells[columns]
    if not cells.size:
        return
    weights = np.random.default_rng(0).integers(2**63, size=len(cells), dtype=np.uint64) * np.uint64(2) + np.uint64(1)
    hashes = weights @ pandas().util.hash_array(np.nan_to_num(cells, nan=1e308).ravel()).reshape(cells.shape)
    _, firsts, patterns, counts = np.unique(hashes, return_index=True, return_inverse=True, return_counts=True)
    if len(counts) == len(hashes):
        return
    times = int(np.gcd.reduce(counts))
    detail = ""
    owners = np.bincount(np.unique(patterns + 1j * grid.patients).real.astype(np.int64))
    are_visits = times > 2 and owners.sum() < len(hashes)  # as when each visit repeats the patient's baseline
    if times > 1 and len(counts) >= _FEWEST_PATTERNS and not are_visits:
        detail = f"each of its rows is there {times} times, or a multiple of that"
    else:
        # Nearly all rows in pairs are a doubled export even if both rows of a pair name the same patient.
        pairs = int((counts == 2).sum()) if (counts == 2).mean() > 0.8 else int(np.isin(owners, (2, 3)).sum())
        telling = np.argsort(-grid.distinct[columns])[:_MOST_TRIED]
        are_too_many = pairs >= max(5, 0.05 * len(firsts), 10 * _pairs_by_chance(cells[telling][:, firsts]))
        if are_too_many or _are_copies(grid, outcomes, int(owners.sum())):
            detail = f"{len(hashes) - len(counts)} of its {len(hashes)} rows repeat another row"
    if detail:
        yield finding("doubled-rows", "", detail, patients=min(int((counts > 1).sum()), len(np.unique(grid.patients))))


def _are_copies(grid: Grid, outcomes: Mask, different: int) -> bool:
    """Return whether some patients have more rows than others, and all are copies, as a join leaves them.

    `different` counts the rows without each patient's copies. True visits would now and then differ in the `outcomes`.
    """
    sizes = np.unique(grid.patients, return_counts=True)[1]
    repeated = int((sizes > 1).sum())
    if different > len(sizes) or sizes.min() == sizes.max() or repeated < 0.05 * len(sizes) or not outcomes.any():
        return False
    counts = np.unique(np.nan_to_num(grid.cells[outcomes], nan=1e308), axis=1, return_counts=True)[1]
    agreement = float(np.square(counts / counts.sum()).sum())
    return repeated >= _FEWEST_PATTERNS and agreement**repeated < 1e-6


def _pairs_by_chance(cells: Numbers) -> float:
    """Return how many pairs of rows would be equal by chance, judged by the first few independent columns.

    A column that the earlier ones all but decide, as the age decides the year of birth, is passed over.
    """
    count = cells.shape[1]
    chances: list[float] = []
    patterns = np.zeros(count, np.int64)
    for column in cells:
        _, codes, sizes = np.unique(column, return_inverse=True, return_counts=True)
        finer = np.unique(patterns * len(sizes) + codes, return_inverse=True)[1]
        before, after = (np.square(np.bincount(each)).sum() - count for each in (patterns, finer))
        chance = np.square(sizes / count).sum()
        if len(chances) < _MOST_TELLING and (not before or after < 0.9 * before):
            chances.append(max(chance, after / before) if before else chance)
            patterns = finer
    return count**2 / 2 * float(np.prod(chances))
