"""Reading CSV, TSV, Excel and Parquet into a data frame of numbers and texts, with missing cells as NaN or None."""

import logging
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from umbel.common.config.extras import require
from umbel.common.errors import UsageError
from umbel.data.folders import unreadable
from umbel.data.tables import dialect
from umbel.data.tables.dialect import column_key
from umbel.data.tables.lines import read_lines

logger = logging.getLogger(__name__)

Frame = Any  # a `pandas.DataFrame`, which is an optional dependency
Series = Any
ENDINGS = (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz", ".xlsx", ".xlsm", ".parquet", ".pq")
_MISSING = ("", "?", "na", "n/a", "#n/a", "<na>", "nan", "null", ".", "-", "--", "\u2013", "\u2014")
_TEXT = "string[pyarrow]"
_BLOCK_BYTES = 16 << 20


def pandas() -> Any:
    require("pyarrow", extra="tabular")
    return require("pandas", extra="tabular")


def read_cells(
    path: Path, *, wanted: Collection[str], only: Collection[str] | None, skipped: Collection[str] = ()
) -> tuple[Frame, str]:
    """Read a table without parsing its numbers. Return the cells, and the separator ("" unless the file is text).

    The frame is indexed by row number in the file, and cells such as "NA" are marked as missing. The `wanted` columns
    must exist. The result has the columns in `only` (all, if that is None), less the `skipped` ones.
    """
    try:
        frame, separator = _read_by_format(path, wanted)
    except (OSError, ValueError, KeyError, zipfile.BadZipFile) as error:
        raise unreadable(path, error) from None
    cells = {name: _cleaned(column) for name, column in _named_columns(path, frame).items()}
    filled = np.logical_or.reduce([column.notna().to_numpy() for column in cells.values()])
    kept = set(map(column_key, cells if only is None else only)) - set(map(column_key, skipped))
    columns = {name: column[filled] for name, column in cells.items() if column_key(name) in kept}
    return pandas().DataFrame(columns), separator


def typed_table(path: Path, cells: Frame, separator: str, *, texts: Collection[str], decimal: str | None) -> Frame:
    """Convert a data frame of raw cells to floats where a column holds numbers, except the columns in `texts`."""
    as_text = set(map(column_key, texts))
    unread = [each for name, each in cells.items() if not is_numeric(each) and column_key(name) not in as_text]
    mark = decimal or _decimal_mark(path, unread, separator)
    return pandas().DataFrame(
        {
            name: as_categories(column) if column_key(name) in as_text else _parsed_column(path, name, column, mark)
            for name, column in cells.items()
        }
    )


def find_column(frame: Frame, name: str) -> Series | None:
    """Return the frame's column with this name, ignoring case and spacing, or None if there is none."""
    return next((frame[each] for each in frame.columns if column_key(str(each)) == column_key(name)), None)


def is_numeric(column: Series) -> bool:
    return column.dtype.kind in "iuf"


def as_categories(column: Series) -> Series:
    """Return a column's cells as category labels. Whole numbers lose their decimals, so 1.0 and "1" are one label."""
    return column.astype(_TEXT).str.replace(r"^(-?[0-9]+)[.,]0{1,2}$", r"\1", regex=True)


def _read_by_format(path: Path, wanted: Collection[str]) -> tuple[Frame, str]:
    """Read the rows below a table's header, as the file's ending demands. Return them and the separator, or ""."""
    suffix = path.suffix.lower()
    if suffix in (".xls", ".ods", ".numbers"):
        raise UsageError(
            f"{path} has a format that Umbel doesn't read. Save it as .xlsx or as CSV.", code="unknown-format"
        )
    if suffix in (".parquet", ".pq"):
        frame = pandas().read_parquet(path)
        frame = frame.reset_index(drop=not any(frame.index.names)).rename(columns=str)
        dialect.header_among(path, {"": [list(frame.columns)]}, wanted)
        return frame.set_axis(frame.index + 1), ""
    if suffix in (".xlsx", ".xlsm"):
        return _read_workbook(path, wanted), ""
    header = dialect.find_header(path, read_lines(path), wanted)
    return _read_delimited(path, header), header.separator


def _read_workbook(path: Path, wanted: Collection[str]) -> Frame:
    require("openpyxl", extra="tabular")
    sheets = pandas().read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False)
    found = {}
    problem = UsageError(f"{path} is empty.", code="empty-file")
    for name, sheet in reversed(sheets.items()):
        head = sheet.head(dialect.HEAD_LINES).astype(str).to_numpy().tolist()
        try:
            found[name] = dialect.header_among(path, {"": head}, wanted)
        except UsageError as error:
            problem = error
    if not found:
        raise problem
    if len(found) > 1:
        raise UsageError(
            f"{path} has a table on each of the sheets {sorted(found)}. Save each as a file of its own.",
            code="several-sheets",
        )
    ((name, header),) = found.items()
    rows = sheets[name].iloc[header.above + 1 :]
    rows = rows.set_axis(rows.index + 1).mask(lambda cells: cells.eq("")).infer_objects()
    return rows.set_axis(header.names, axis=1)


def _read_delimited(path: Path, header: dialect.Header) -> Frame:
    arrow = require("pyarrow", extra="tabular")
    reader = require("pyarrow.csv", extra="tabular")
    bad = []

    def uneven(row: Any) -> str:
        if row.text.strip(header.separator + " \t"):
            bad.append(row)
        return "error" if bad else "skip"

    names = [str(place) for place in range(len(header.names))]
    try:
        table = reader.read_csv(
            path,
            reader.ReadOptions(
                use_threads=False, block_size=_BLOCK_BYTES, skip_rows=header.above + 1, column_names=names
            ),
            reader.ParseOptions(
                delimiter=header.separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=uneven,
            ),
            reader.ConvertOptions(column_types=dict.fromkeys(names, arrow.string())),
        )
    except arrow.ArrowInvalid as error:
        if bad:
            raise UsageError(
                f"{path}, row {bad[0].number}: it has {bad[0].actual_columns} cells, and the header has {len(names)}. "
                "Check its separators and quotes.",
                code="ragged-row",
            ) from None
        if "UTF8" in str(error):
            raise UsageError(f"Can't read {path}: {error}. Save the file as UTF-8.", code="not-utf-8") from None
        raise unreadable(path, error) from None
    frame = table.to_pandas(types_mapper=lambda _: pandas().StringDtype("pyarrow"))
    return frame.set_axis(frame.index + header.above + 2).set_axis(header.names, axis=1)


def _named_columns(path: Path, frame: Frame) -> dict[str, Series]:
    columns: dict[str, Series] = {}
    keys = set()
    for place, (title, column) in enumerate(frame.items(), 1):
        if not (name := " ".join(str(title).split())):
            if _cleaned(column).notna().any():
                logger.warning("%s: column %d has no name, and is left out.", path, place)
        elif column_key(name) in keys:
            raise UsageError(f"{path} has two columns named {name!r}. Rename one.", code="repeated-column")
        else:
            keys.add(column_key(name))
            columns[name] = column
    return columns


def _cleaned(column: Series) -> Series:
    if is_numeric(column):
        return column
    codes, distinct = pandas().factorize(column.astype(_TEXT))
    texts = pandas().Series(distinct).str.strip().str.normalize("NFC").astype(_TEXT)
    texts = texts.mask(texts.str.lower().isin(_MISSING))
    return pandas().Series(texts.array.take(codes, allow_fill=True), column.index)


def _decimal_mark(path: Path, columns: list[Series], separator: str) -> str:
    """Infer a table's decimal mark from its columns of numbers, or raise `UsageError` if the mark is unclear."""
    point = comma = either = ""  # the first cell like "1.5", like "1,5", and like "1,250", which fits both marks
    for column in columns:
        cells = column.dropna().drop_duplicates()
        fits_point, fits_comma = (cells.str.fullmatch(dialect.number_pattern(mark)) for mark in ".,")
        if 2 * (fits_point | fits_comma).sum() >= len(cells):
            point = point or next(iter(cells[fits_point & ~fits_comma].head(1)), "")
            comma = comma or next(iter(cells[fits_comma & ~fits_point].head(1)), "")
            either = either or next(iter(cells[fits_point & fits_comma & cells.str.contains("[.,]")].head(1)), "")
    remedy = "Set task.decimal to '.' or ','."
    if point and comma:
        problem = f"{path} has both {point!r} and {comma!r}, so its decimal mark is unclear"
        raise UsageError(f"{problem}. {remedy}", code="mixed-decimal-marks")
    if either and not (point or comma) and ("," in either or separator == ";"):
        problem = f"{path}: in {either!r} the mark may be a decimal one or stand between thousands"
        raise UsageError(f"{problem}. {remedy}", code="ambiguous-decimal-mark")
    return "," if comma else "."


def _parsed_column(path: Path, name: str, column: Series, decimal: str) -> Series:
    if not is_numeric(column):
        present = column.dropna()
        fits = present.str.fullmatch(dialect.number_pattern(decimal))
        if 2 * fits.sum() < len(present):
            return column
        if not fits.all():
            row = fits.index[~fits.to_numpy(bool)][0]
            raise UsageError(
                f"{path}, row {row}: {name!r} holds numbers, and {present[row][:40]!r} is none. Mend that cell, or "
                "list the column in task.categorical.",
                code="not-a-number",
            )
        plain = column.str.replace(f"[{dialect.grouping_marks(decimal)}]", "", regex=True)
        column = plain.str.replace(decimal, ".").str.replace(dialect.MINUS, "-").astype("float64[pyarrow]")
    numbers = pandas().Series(column.to_numpy(np.float64, na_value=np.nan), column.index)
    if len(huge := numbers[numbers.abs() > 1e30]):
        raise UsageError(
            f"{path}, row {huge.index[0]}: {name!r} is {huge.iloc[0]:g}, which is too large to train on.",
            code="too-large",
        )
    return numbers
