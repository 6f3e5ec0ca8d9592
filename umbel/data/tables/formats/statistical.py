"""Reading the files of SPSS, Stata and SAS, with their value labels and their missing codes."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from umbel.common.config.extras import require
from umbel.data.tables.dialect import header_among
from umbel.data.tables.formats.raw import RawColumn, RawTable, Request, column_of, require_few_cells, text_of, trimmed

_READERS = {".sav": "sav", ".zsav": "sav", ".por": "por", ".dta": "dta", ".sas7bdat": "sas7bdat", ".xpt": "xport"}
_TRANSPORT_RECORD_BYTES = 80


def read_statistical(path: Path, request: Request) -> RawTable:
    library = require("pyreadstat", extra="tabular")
    kind = _READERS[path.suffix.lower()]
    if kind == "xport" and path.stat().st_size % _TRANSPORT_RECORD_BYTES:  # the file doesn't say how many rows it has
        raise ValueError("it ends in the middle of a record")
    read = getattr(library, f"read_{kind}")
    options: dict[str, Any] = {"output_format": "dict"}
    if request.encoding and kind != "por" and not _says_utf_8(path, read, kind):
        options["encoding"] = request.encoding
    _, about = read(str(path), metadataonly=True, **options)
    header_among(path, {"": [about.column_names]}, request.wanted)
    names = [name for name in about.column_names if request.reads(name)]
    require_few_cells(path, (about.number_rows or 0) * len(names))
    if kind == "sav":  # SPSS's missing codes are ordinary values, which a study may list as its own
        options["user_missing"] = True
    values, about = read(str(path), usecols=names, **options)
    labels = _catalogued_labels(path, about) if kind in ("sas7bdat", "xport") else about.variable_value_labels
    columns = [_column(name, list(values[name]), about, labels.get(name, {})) for name in names]
    return RawTable(path, trimmed(columns), np.arange(len(values[names[0]]) if names else 0) + 1)


def _says_utf_8(path: Path, read: Any, kind: str) -> bool:
    """Return whether a file declares itself to be UTF-8, in which case `task.encoding` is meant for other files."""
    if kind == "dta":
        with path.open("rb") as file:
            return file.read(31).endswith((b"<release>118", b"<release>119"))
    return kind != "xport" and (read(str(path), metadataonly=True)[1].file_encoding or "").upper() == "UTF-8"


def _catalogued_labels(path: Path, about: Any) -> dict[str, dict[Any, str]]:
    """Return a SAS table's value labels, which SAS keeps in a catalogue beside it."""
    for catalogue in (path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat")):
        if catalogue.is_file():
            formats = require("pyreadstat", extra="tabular").read_sas7bcat(str(catalogue))[1].value_labels
            return {name: formats.get(each, {}) for name, each in about.variable_to_label.items()}
    return {}


def _column(name: str, values: list[Any], about: Any, labels: dict[Any, str]) -> RawColumn:
    column = column_of(name, values)
    if column.numbers is not None and about.readstat_variable_types[name] == "float":
        # Stata's default type has 7 digits. The number that was typed is the shortest one that rounds to it.
        typed = column.numbers.astype(np.float32).astype(str).astype(np.float64)
        column = replace(column, numbers=np.where(column.numbers % 1 == 0, column.numbers, typed))
    missing = None
    if ranges := about.missing_ranges.get(name):
        missing = np.array([any(_is_within(value, each) for each in ranges) for value in values], bool)
    labels = {text_of(code).strip(): label.strip() for code, label in labels.items() if label.strip()}
    return replace(column, labels=labels, declared_missing=missing)


def _is_within(value: Any, bounds: dict[str, Any]) -> bool:
    return isinstance(value, type(bounds["lo"])) and bounds["lo"] <= value <= bounds["hi"]
