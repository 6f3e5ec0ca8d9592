"""Reading Excel's workbooks, .xlsx and .xls."""

import io
import re
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from umbel.common.config.extras import require
from umbel.common.config.settings import suggest
from umbel.common.errors import UsageError
from umbel.common.findings import Finding
from umbel.data.tables.decoding import require_small
from umbel.data.tables.dialect import HEAD_LINES, Header, column_key, header_among
from umbel.data.tables.formats.layout import table_of_sheet
from umbel.data.tables.formats.raw import RawTable, Request, column_of, require_few_cells, text_of

MAX_SHEET_CELLS = 50_000_000  # from A1 to the last row and column, since the library keeps the empty cells too
_BLOCK_BYTES = 4 << 20
_CELL = re.compile(rb'<(?:\w+:)?c\s[^>]*?\br="([A-Z]+)([0-9]+)"[^>/]*>')
_BARE_FORMULA = re.compile(rb'<c (?![^>]*t="str")[^>]*><f[^>]*(?:/>|>[^<]*</f>)(?:<v ?/>|<v></v>|</c>)')

Grid = list[list[Any]]


def read_workbook(path: Path, request: Request) -> RawTable:
    calamine = require("python_calamine", extra="tabular")
    has_bare_formulas = zipfile.is_zipfile(path) and _inspect_archive(path)
    try:
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(path.read_bytes()))
    except calamine.PasswordError:
        raise UsageError(f"{path} is locked by a password. Save a copy without one.", code="unreadable-file") from None
    name, sheet, header = _chosen_sheet(path, book, request)
    grid = _grid(sheet)
    findings = _bare_formulas(path, name, grid, header, request) if has_bare_formulas else []
    body = grid[header.end :]
    columns = []
    for place, title in enumerate(header.names):
        values = [row[place] for row in body]
        errors = [row for row, each in enumerate(values) if type(each).__name__ == "CellError"]
        if errors and request.reads(title):
            found = (
                f"{len(errors)} cell(s) of {title!r} hold an error such as {values[errors[0]].value}, and are missing."
            )
            where = f"{path}, row {header.end + errors[0] + 1}"
            findings.append(Finding(code="error-cells", where=where, column=title, found=found))
        for row in errors:
            values[row] = None
        columns.append(column_of(title, values))
    table = table_of_sheet(path, header, columns, np.arange(len(body)) + header.end + 1, request)
    return replace(table, findings=[*table.findings, *findings])


def _inspect_archive(path: Path) -> bool:
    """Refuse an .xlsx file that would take too much memory. Return whether it has a formula with no stored value.

    The library ends the process if it runs out of memory, and one cell in a sheet's far corner is enough for that.
    """
    has_bare_formulas = False
    with zipfile.ZipFile(path) as archive:
        require_small(path, sum(each.file_size for each in archive.infolist()))
        for name in archive.namelist():
            if "worksheets/" not in name or not name.endswith(".xml"):
                continue
            height = width = 0
            overlap = b""
            with archive.open(name) as file:
                while block := file.read(_BLOCK_BYTES):
                    block = overlap + block
                    overlap = block[-1000:]
                    has_bare_formulas = has_bare_formulas or (b"<f" in block and bool(_BARE_FORMULA.search(block)))
                    if cells := _CELL.findall(block):
                        height = max(height, *map(int, {row for _, row in cells}))
                        width = max(width, *map(_column_number, {letters for letters, _ in cells}))
                        require_few_cells(path, height * width, MAX_SHEET_CELLS)
    return has_bare_formulas


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters)))


def _chosen_sheet(path: Path, book: Any, request: Request) -> tuple[str, Any, Header]:
    """Return the sheet that `task.sheet` names, or else the only one that has the columns, with its name and header.

    Hidden sheets count only if no visible one has the columns. A workbook's only sheet is read whatever its name, so
    that one setting serves all the files of a folder, and later the file for `umbel predict`.
    """
    calamine = require("python_calamine", extra="tabular")
    sheets = [each for each in book.sheets_metadata if each.typ == calamine.SheetTypeEnum.WorkSheet]
    if request.sheet is not None and len(sheets) > 1:
        sheets = [each for each in sheets if column_key(each.name) == column_key(request.sheet)]
        if not sheets:
            raise UsageError(
                f"task.sheet: {path} has no sheet {request.sheet!r}. {suggest(request.sheet, book.sheet_names)}",
                code="no-such-sheet",
            )
    problems = []
    for visible in (True, False):
        found = []
        for name in [each.name for each in sheets if (each.visible == calamine.SheetVisibleEnum.Visible) == visible]:
            sheet = book.get_sheet_by_name(name, load_merged_cells=True)
            try:
                found.append((name, sheet, _header(path, sheet, request)))
            except UsageError as error:
                problems.append((sheet.height * sheet.width, error))
        if len(found) > 1:
            raise UsageError(
                f"{path} has a table on each of the sheets {sorted(each[0] for each in found)}. Name one in "
                "task.sheet, or save each as a file of its own.",
                code="several-sheets",
            )
        if found:
            return found[0]
    if problems:
        raise max(problems, key=lambda each: each[0])[1]  # the largest sheet is most likely the one that was meant
    raise UsageError(f"{path} is empty.", code="empty-file")


def _header(path: Path, sheet: Any, request: Request) -> Header:
    head = [["" if cell is None else text_of(cell) for cell in row] for row in _grid(sheet, HEAD_LINES)]
    for row in head:
        if len(set(row) - {""}) == 1:  # a title that is merged across the table would pass for a full row
            first = next(place for place, cell in enumerate(row) if cell)
            row[first + 1 :] = [""] * (len(row) - first - 1)
    return header_among(path, {"": head}, request.wanted, named=request.names)


def _grid(sheet: Any, height: int | None = None) -> Grid:
    """Return a sheet's first `height` rows from A1 on, with a merged cell's value in each cell that it covers."""
    if not sheet.height:
        return []
    grid = sheet.to_python(skip_empty_area=False, nrows=height, preserve_errors=True, empty_as_none=True)
    for (top, left), (bottom, right) in sheet.merged_cell_ranges:
        is_heading = top == bottom and right - left + 1 >= sheet.width  # it belongs to no column
        if top < len(grid) and left < len(grid[top]) and not is_heading:
            value = grid[top][left]
            for row in grid[top : bottom + 1]:
                row[left : right + 1] = [value] * len(row[left : right + 1])
    return grid


def _bare_formulas(
    path: Path, sheet: str, grid: Sequence[Sequence[Any]], header: Header, request: Request
) -> list[Finding]:
    """Return a finding for each column with a formula that no spreadsheet has calculated, and that reads as empty."""
    findings: dict[str, Finding] = {}
    with path.open("rb") as file:
        book = require("openpyxl", extra="tabular").load_workbook(file, read_only=True)
        for number, row in enumerate(book[sheet].iter_rows(min_row=header.end + 1), header.end + 1):
            for place, (name, cell) in enumerate(zip(header.names, row, strict=False)):
                is_empty = number > len(grid) or grid[number - 1][place] in (None, "")
                if cell.data_type == "f" and is_empty and name not in findings and request.reads(name):
                    findings[name] = Finding(
                        code="formula-without-value",
                        where=f"{path}, row {number}",
                        column=name,
                        found=f"{name!r} has formulas whose values the file doesn't store, so they would be missing.",
                        remedy="Open the file in a spreadsheet and save it, or list the column in task.ignore.",
                        stops=True,
                    )
    return list(findings.values())
