"""Writing table files of each format, and reading them as a study does."""

from pathlib import Path

import openpyxl
import xlwt

from umbel.tasks.tabular.offer import Offered
from umbel.tasks.tabular.reader import TableReader

_NOTHING_DECLARED = {
    **dict.fromkeys(["wanted", "skipped", "texts", "hashed"], ()),
    **dict.fromkeys(["site_column", "provider_column", "split_column", "decimal", "encoding", "sheet", "folds"]),
    **{"others": True, "missing": {}, "listed": {}},
}


def reader(offer=None, **keys):
    offer = offer and {name: Offered(**entry) for name, entry in offer.items()}
    return TableReader(**_NOTHING_DECLARED | keys, offer=offer)


def read(path, **keys):
    """Return a file's columns as lists, with None for a missing cell, and the findings by their codes."""
    frame, _, findings = reader(**keys).table(Path(path))
    columns = {name: column.astype(object).where(column.notna(), None).tolist() for name, column in frame.items()}
    return columns, {each.code: each for each in findings}


def read_text(content, *, name="table.csv", written_as="utf-8", **keys):
    Path(name).write_bytes(content.encode(written_as))
    return read(name, **keys)


def read_column(cells, **keys):
    """Read a column `x` with these cells. Return its values, and the codes of the findings that stop a run."""
    columns, findings = read_text("x;y\n" + "".join(f"{cell};{row % 2}\n" for row, cell in enumerate(cells)), **keys)
    return columns["x"], [code for code, each in findings.items() if each.stops]


def write_xlsx(path, rows, merged=(), **sheets):
    book = openpyxl.Workbook()
    for name, content in {"Sheet": rows, **sheets}.items():
        sheet = book[name] if name in book else book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in content:
            sheet.append(row)
    for cells in merged:
        book["Sheet"].merge_cells(cells)
    book.save(path)
    return path


def write_xls(path, rows, merged=()):
    book = xlwt.Workbook()
    sheet = book.add_sheet("Sheet")
    for number, row in enumerate(rows):
        for place, cell in enumerate(row):
            if cell is not None:
                sheet.write(number, place, cell)
    for cells in merged:
        left, top, right, bottom = openpyxl.utils.range_boundaries(cells)
        sheet.merged_ranges.append((top - 1, bottom - 1, left - 1, right - 1))
    book.save(path)
    return path
