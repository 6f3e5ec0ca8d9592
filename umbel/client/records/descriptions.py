"""What a real site has told of its table before, so that two descriptions never differ by a few patients.

Otherwise the totals of Monday, less those of Tuesday, would be the record of the one patient who came in between.
"""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from umbel.client.records.store import storage_errors
from umbel.common.storage.files import PRIVATE
from umbel.common.storage.state import State, load_state, save_state
from umbel.data.tables.dialect import column_key
from umbel.data.tables.frames import is_numeric
from umbel.data.tables.row_ids import patient_hashes
from umbel.data.tables.summary import Column
from umbel.tasks.base import Data
from umbel.tasks.splits.labels import as_array

logger = logging.getLogger(__name__)

DESCRIPTIONS_FORMAT = 1


def without_small_changes(path: Path, columns: list[Column], data: Data, least: int) -> list[Column]:
    """Return the statistics of a table's columns, repeating the old ones where under `least` patients have changed.

    The difference of old and new would reveal those patients. The file at `path` keeps each column's last statistics,
    with a hash of each patient's values.
    """
    with storage_errors():
        stored = load_state(path, version=DESCRIPTIONS_FORMAT) if path.exists() else {}
    told = []
    fresh = {}
    for column, (key, now, changed) in zip(columns, _compared(stored, data, least), strict=True):
        if 0 < changed < least:
            column = _stored_column(stored[key]).model_copy(update={"name": column.name, "outdated": True})
        elif changed or (column.unhidden and "unhidden" not in stored[key]):
            fresh[key] = {"column": column.model_dump_json(), "patients": torch.from_numpy(now)}
            if column.unhidden:
                fresh[key]["unhidden"] = column.unhidden.model_dump_json()
        told.append(column)
    if fresh:
        with storage_errors():
            save_state(path, stored | fresh, version=DESCRIPTIONS_FORMAT, mode=PRIVATE)
    if outdated := [column.name for column in told if column.outdated]:
        logger.info(
            "Fewer than %d patients have changed in %s, so the site repeats its earlier statistics. To send new ones, "
            "whose difference from those would show these patients, delete %s.",
            least,
            ", ".join(outdated),
            path,
        )
    return told


def has_small_changes(path: Path, data: Data, least: int) -> bool:
    """Return whether under `least` patients have changed in some column since the statistics that `path` keeps."""
    with storage_errors():
        stored = load_state(path, version=DESCRIPTIONS_FORMAT) if path.exists() else {}
    return any(0 < changed < least for _, _, changed in _compared(stored, data, least))


def _stored_column(entry: State) -> Column:
    column = Column.model_validate_json(entry["column"])
    if "unhidden" not in entry:
        return column
    return column.model_copy(update={"unhidden": Column.model_validate_json(entry["unhidden"])})


def _compared(stored: State, data: Data, least: int) -> Iterator[tuple[str, np.ndarray, int]]:
    """Yield for each column its key in `stored`, its patients' hashes now, and how many patients have changed."""
    # A row's own name follows from all its cells, so one new column would pass for a change of every patient.
    are_rows = data.providers is None or data.providers is data.ids
    patients = None if are_rows else as_array(data.providers)
    for name, cells in data.examples.items():
        key = f"{least} {'numbers' if is_numeric(cells) else 'text'} {column_key(str(name))}"
        now = patient_hashes(cells, patients).view(np.int64)
        yield key, now, _changes(stored[key]["patients"].numpy(), now) if key in stored else least


def _changes(before: np.ndarray, now: np.ndarray) -> int:
    """Return a lower bound on the number of patients added, removed or changed between two sets of patient hashes."""
    return max(len(np.setdiff1d(before, now)), len(np.setdiff1d(now, before)))
