"""Finding text columns that identify patients. Used as categories, their values would be stored with the model."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from umbel.common.failures import DataError, Failure
from umbel.data.tables.checks.grid import numeric_columns
from umbel.data.tables.checks.kinds import finding
from umbel.data.tables.frames import Frame, Series, pandas

_PATIENTS_FOR_A_VALUE = 1.5  # an identifier has fewer on average. It is over 1 as patients may share a name.
_FEW_VALUES = 5  # with fewer distinct values, a column is an identifier only if no value is shared
# Where the patients are unknown, an id with several visits looks like a category with many values that are all rare.
_MANY_VALUES = 15
_MOST_VISITS = 12  # rows for each value, on average


def identifier_columns(frame: Frame, patients: NDArray[Any] | None, *, fewest: int = 2) -> set[str]:
    """Return the names of the text columns in which each value belongs to about one patient, as a name or an id does.

    `patients` has each row's patient, or is None if each row is a patient. A column with under `fewest` distinct values
    is never returned.
    """
    owners = np.arange(len(frame)) if patients is None else patients
    found = set()
    for name, column in _text_columns(frame):
        values, pairs = _values_and_pairs(column, owners)
        is_unique = pairs == values or (values >= _FEW_VALUES and pairs < _PATIENTS_FOR_A_VALUE * values)
        if values >= fewest and is_unique:
            found.add(name)
    return found


def likely_patient_columns(frame: Frame, sites: NDArray[Any] | None, *, skipped: Collection[str]) -> set[str]:
    """Return the names of the text columns that look like a patient's id, for a table that declares no such column.

    Such a column has many distinct values, and either few rows for each value or no value that occurs at two `sites`.
    """
    has_sites = sites is not None and len(np.unique(sites)) > 1
    found = set()
    for name, column in _text_columns(frame):
        if name in skipped or (values := column.nunique()) < _MANY_VALUES:
            continue
        within_sites = has_sites and _values_and_pairs(column, sites)[1] == values
        if within_sites or column.count() <= _MOST_VISITS * values:
            found.add(name)
    return found


def identifier_error(name: str) -> DataError:
    return DataError(str(finding("identifier", name)), Failure.IDENTIFIER)


def _text_columns(frame: Frame) -> list[tuple[str, Series]]:
    return [(str(name), column) for name, column in frame.iloc[:, ~numeric_columns(frame)].items()]


def _values_and_pairs(column: Series, owners: Any) -> tuple[int, int]:
    """Count a column's distinct values and distinct (value, owner) pairs, the owner being a row's patient or site."""
    codes, values = pandas().factorize(column)
    owner_codes, names = pandas().factorize(owners)
    return len(values), len(np.unique((codes * len(names) + owner_codes)[codes >= 0]))
