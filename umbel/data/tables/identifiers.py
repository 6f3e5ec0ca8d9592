"""Finding the columns of text that name patients. As categories, their values would be written into the model."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from umbel.common.failures import DataError, Failure
from umbel.data.tables.frames import Frame, Series, is_numeric, pandas

_PATIENTS_FOR_A_VALUE = 1.5  # on average, since two patients may share a name
_FEW_VALUES = 5
# Where the patients are unknown, an id with several visits looks like a category with many values that are all rare.
_MANY_VALUES = 15
_MOST_VISITS = 12  # on average


def identifier_columns(frame: Frame, patients: NDArray[Any] | None, *, fewest: int = 2) -> set[str]:
    """Return the columns of at least `fewest` texts, each of which belongs to about one of the `patients`.

    Without `patients`, each row is taken for one.
    """
    owners = np.arange(len(frame)) if patients is None else patients
    found = set()
    for name, column in _texts(frame):
        values, pairs = _values_and_pairs(column, owners)
        is_unique = pairs == values or (values >= _FEW_VALUES and pairs < _PATIENTS_FOR_A_VALUE * values)
        if values >= fewest and is_unique:
            found.add(name)
    return found


def likely_patient_columns(frame: Frame, sites: NDArray[Any] | None, *, skipped: Collection[str]) -> set[str]:
    """Return the columns of many texts that each have a patient's few rows, or that each occur at one site alone."""
    has_sites = sites is not None and len(np.unique(sites)) > 1
    found = set()
    for name, column in _texts(frame):
        if name in skipped or (values := column.nunique()) < _MANY_VALUES:
            continue
        within_sites = has_sites and _values_and_pairs(column, sites)[1] == values
        if within_sites or column.count() <= _MOST_VISITS * values:
            found.add(name)
    return found


def identifier_error(name: str) -> DataError:
    return DataError(
        f"The column {name!r} seems to name patients, since its values each belong to about one, so it is no category. "
        "If it is the patient's id, set task.provider_column. Otherwise list it in task.ignore. If many patients do "
        "share each value, and the table has a row for each patient, set task.one_row_per_patient=true.",
        Failure.IDENTIFIER,
    )


def _texts(frame: Frame) -> list[tuple[str, Series]]:
    return [(str(name), column) for name, column in frame.items() if not is_numeric(column)]


def _values_and_pairs(column: Series, owners: Any) -> tuple[int, int]:
    """Return the number of different values in the column, and of different pairs of a value and an owner."""
    codes, values = pandas().factorize(column)
    owner_codes, names = pandas().factorize(owners)
    return len(values), len(np.unique((codes * len(names) + owner_codes)[codes >= 0]))
