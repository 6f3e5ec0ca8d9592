"""Reading Parquet files."""

from pathlib import Path
from typing import Any

import numpy as np

from umbel.common.config.extras import require
from umbel.data.tables.dialect import header_among
from umbel.data.tables.formats.raw import RawColumn, RawTable, Request, column_of, require_few_cells, trimmed
from umbel.data.tables.frames import TEXT, arrow


def read_parquet(path: Path, request: Request) -> RawTable:
    with require("pyarrow.parquet", extra="tabular").ParquetFile(path) as file:
        schema = file.schema_arrow
        height = file.metadata.num_rows
        stored = [name for name in schema.names if not name.startswith("__index_level_")]  # pandas' unnamed index
        counted = _counting_indices(schema)
        header_among(path, {"": [[*counted, *stored]]}, request.wanted)
        names = [name for name in dict.fromkeys(stored) if request.reads(name)]
        require_few_cells(path, height * max(1, len(names)))
        table = file.read(names, use_threads=False)
    table.validate(full=True)
    columns = [
        RawColumn(name, numbers=np.array(values, np.float64))
        for name, values in counted.items()
        if request.reads(name) and len(values) == height
    ]
    columns += [
        _column(name, cells.combine_chunks()) for name, cells in zip(table.column_names, table.columns, strict=True)
    ]
    return RawTable(path, trimmed(columns), np.arange(height) + 1)


def _counting_indices(schema: Any) -> dict[str, range]:
    """Return the named indices that pandas stores as a start and a step, in place of a column."""
    indices = (schema.pandas_metadata or {}).get("index_columns", [])
    ranges = [each for each in indices if isinstance(each, dict) and each["name"]]
    return {str(each["name"]): range(each["start"], each["stop"], each["step"]) for each in ranges}


def _column(name: str, cells: Any) -> RawColumn:
    types = arrow().types
    if types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if types.is_string(cells.type) or types.is_large_string(cells.type):
        return RawColumn(name, cells.cast(arrow().large_string()))
    if types.is_integer(cells.type) or types.is_floating(cells.type):
        numbers = cells.to_numpy(zero_copy_only=False).astype(np.float64)
        is_rounded = types.is_integer(cells.type) and (np.abs(numbers) >= 2**53).any()  # as a long id would be
        return RawColumn(name, cells.cast(arrow().large_string()) if is_rounded else None, numbers)
    if types.is_decimal(cells.type):
        texts = cells.cast(arrow().large_string())
        return RawColumn(name, texts, texts.cast(arrow().float64()).to_numpy(zero_copy_only=False))
    if types.is_timestamp(cells.type) or types.is_duration(cells.type):
        return RawColumn(name, arrow().array(cells.to_pandas().astype(TEXT)).cast(arrow().large_string()))
    return column_of(name, cells.to_pylist())
