"""The sets of rows over which a real site has described a cohort, so that no later set differs by a few patients.

Otherwise the sums of one group, less those of a nearly equal group, would be the record of the patient in between.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from umbel.client.records.store import storage_errors
from umbel.common.storage.files import PRIVATE
from umbel.common.storage.state import load_state, save_state
from umbel.statistics.cohort.limits import Released
from umbel.statistics.cohort.rows import Mask

COHORTS_FORMAT = 1


class ReleasedSets:
    """A file with the ids of all the rows that the site has had, and a bit for each of them in each released set.

    Args:
        path: The file, or None for a site that has no least size and so keeps no record.
        ids: The id of each row that the table has now.
    """

    def __init__(self, path: Path | None, ids: NDArray[np.uint64]) -> None:
        self._path = path
        known = np.zeros(0, np.uint64)
        members = np.zeros((0, 0), bool)
        with storage_errors():
            if path and path.exists():
                stored = load_state(path, version=COHORTS_FORMAT)
                known = stored["ids"].numpy().view(np.uint64)
                members = np.unpackbits(stored["members"].numpy(), axis=1, count=len(known)).astype(bool)
        self._ids = np.union1d(known, ids)
        self._present = self._ids.searchsorted(ids)
        self._members = np.zeros((len(members), len(self._ids)), bool)
        self._members[:, self._ids.searchsorted(known)] = members

    def released(self) -> Released:
        present = self._members[:, self._present]
        return Released(present, self._members.sum(1) - present.sum(1))

    def add(self, sets: Sequence[Mask]) -> None:
        """Store these sets of the table's rows. The site calls this before their sums leave."""
        if self._path is None or not sets:
            return
        added = np.zeros((len(sets), len(self._ids)), bool)
        added[:, self._present] = sets
        distinct = {bits.tobytes(): bits for bits in np.packbits(np.vstack([self._members, added]), axis=1)}
        members = torch.from_numpy(np.stack(list(distinct.values())))
        state = {"ids": torch.from_numpy(self._ids.view(np.int64)), "members": members}
        with storage_errors():
            save_state(self._path, state, version=COHORTS_FORMAT, mode=PRIVATE)
