"""The data frames that tables are read into. A column holds float64 numbers or texts, and marks its missing cells."""

import weakref
from functools import cache
from typing import Any

from umbel.common.config.extras import require
from umbel.data.tables.dialect import column_key

Frame = Any  # a `pandas.DataFrame`, which is an optional dependency
Series = Any
DELIMITED_ENDINGS = (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz")
WORKBOOK_ENDINGS = (".xlsx", ".xlsm", ".xls")
PARQUET_ENDINGS = (".parquet", ".pq")
STATISTICAL_ENDINGS = (".sav", ".zsav", ".por", ".dta", ".sas7bdat", ".xpt")
ENDINGS = DELIMITED_ENDINGS + WORKBOOK_ENDINGS + PARQUET_ENDINGS + STATISTICAL_ENDINGS
WHOLE_NUMBER = r"^(-?[0-9]+)[.,]0{1,2}$"  # with decimals that a category's label does without
TEXT = "string[pyarrow]"

_names_by_key: dict[int, dict[str, Any]] = {}  # for each living index of columns, by its id


@cache
def pandas() -> Any:
    arrow()
    return require("pandas", extra="tabular")


@cache
def arrow() -> Any:
    """Return `pyarrow`, with its `compute` module loaded."""
    require("pyarrow.compute", extra="tabular")
    return require("pyarrow", extra="tabular")


def find_column(frame: Frame, name: str) -> Series | None:
    """Return the frame's column with this name, ignoring case and spacing, or None if there is none.

    A frame's names are indexed at the first call, so that looking up all its columns takes linear time.
    """
    columns = frame.columns
    if id(columns) not in _names_by_key:
        _names_by_key[id(columns)] = {column_key(str(each)): each for each in reversed(columns.tolist())}
        weakref.finalize(columns, _names_by_key.pop, id(columns), None)
    found = _names_by_key[id(columns)].get(column_key(name))
    return None if found is None else frame[found]


def is_numeric(column: Series) -> bool:
    return column.dtype.kind in "iuf"


def as_categories(column: Series) -> Series:
    """Return a column's cells as category labels. Whole numbers lose their decimals, so 1.0 and "1" are one label."""
    return column.astype(TEXT).str.replace(WHOLE_NUMBER, r"\1", regex=True)
