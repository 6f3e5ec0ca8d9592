"""What a spreadsheet can do to the column that names the patient or the site."""

import numpy as np

from umbel.common.findings import Finding
from umbel.data.tables.formats.raw import RawTable
from umbel.data.tables.frames import arrow
from umbel.data.tables.values.numbers import Classified

_EXCEL_DIGITS = 15
_FEW_BLANKS = 5  # so many rows, or a tenth of all, may simply lack their id


def rounded_ids(cells: Classified, table: RawTable) -> list[Finding]:
    """Return a finding if a spreadsheet has rounded a column's long ids, which can make several patients one."""
    column = cells.column
    if column.texts is None:
        assert column.numbers is not None
        long = np.abs(column.numbers) >= 10**_EXCEL_DIGITS
        is_exact = (np.abs(column.numbers[long]) < 2**53).all() and (column.numbers[long] % 10 != 0).any()
        rounded = long & ~is_exact
    else:
        matches = arrow().compute.match_substring_regex(column.texts, r"^[1-9]([.,][0-9]+)?[eE]\+[0-9]{2}$")
        rounded = matches.fill_null(False).to_numpy(zero_copy_only=False)
    if not rounded.any():
        return []
    finding = Finding(
        code="rounded-ids",
        where=f"{table.path}, row {table.rows[rounded][0]}",
        column=column.name,
        found=f"{column.name!r} has ids that have lost their last digits, such as {cells.first(rounded)}, so several "
        "patients may count as one.",
        remedy="Export the table again, with that column as text.",
        stops=True,
    )
    return [finding]


def ids_on_first_rows(cells: Classified, table: RawTable) -> list[Finding]:
    """Return a finding if each id seems to stand for the empty cells below it, as merged cells do in a CSV file.

    Each of those rows would count as a patient of its own, and could be tested on while the others are trained on.
    """
    column = cells.column
    filled = column.filled()
    blanks = int((~filled).sum())
    if blanks <= max(_FEW_BLANKS, len(filled) / 10) or not filled[0]:
        return []
    ids = column.as_texts().drop_null()
    if len(ids.unique()) < len(ids):
        return []
    finding = Finding(
        code="id-on-first-row",
        where=f"{table.path}, row {table.rows[~filled][0]}",
        column=column.name,
        found=f"{column.name!r} is empty in {blanks} rows and never repeats, as if each id held for the rows below it.",
        remedy="Export the table with the id in every row, or give Umbel the workbook with its merged cells.",
        stops=True,
    )
    return [finding]
