"""The splits of a table beside the usual draw of test patients: one that a column gives, and cross-validation's."""

from pathlib import Path

import numpy as np

from umbel.common.errors import UsageError
from umbel.common.seeding import derive_key
from umbel.data.tables.frames import pandas
from umbel.tasks.splits.folds import Mask, draws
from umbel.tasks.tabular.rows import Rows


def marked_test_rows(rows: Rows, column: str, path: Path | None) -> Mask:
    """Return a mask of the rows that the split column marks as `test`. Every other row must be marked `train`."""
    if rows.marks is None:
        raise UsageError(f"task.split_column: {path} has no column {column!r}.", code="no-split-column")
    marks = np.char.lower(np.char.strip(rows.marks))
    if len(others := np.flatnonzero(~np.isin(marks, ("train", "test")))):
        raise UsageError(
            f"{path}: {len(others)} row(s) have neither 'train' nor 'test' in the column {column!r}. The first is row "
            f"{rows.frame.index[others[0]]}, with {str(rows.marks[others[0]])!r:.40}. Mark each row, or remove it.",
            code="bad-split-value",
        )
    tested = marks == "test"
    if rows.providers is not None:
        in_both = tested & pandas().Series(rows.providers).isin(rows.providers[~tested]).to_numpy()
        if in_both.any():
            raise UsageError(
                f"{path}: the column {column!r} puts {len(set(rows.providers[in_both]))} patient(s) in both the "
                f"training and the test rows, which would flatter the model. One has row {rows.frame.index[in_both][0]}"
                ". Give all of a patient's rows the same mark.",
                code="patient-in-both-splits",
            )
    return tested


def fold_rows(rows: Rows, fold: int, folds: int, seed: int) -> Mask:
    """Return a mask of the rows in one fold of a simulation's cross-validation. The folds are numbered from 1.

    Each patient is drawn into a fold independently of the others, and of the draw that picks the test patients.
    """
    return np.floor(draws(derive_key(seed, "cross-validation"), rows.patients) * folds) == fold - 1
