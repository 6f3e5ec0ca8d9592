"""Telling a sheet's rows of data from the rest: blank rows, rules, repeated headers, totals and footnotes."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from umbel.common.findings import Finding
from umbel.data.folders import some
from umbel.data.tables.dialect import Header, column_key, is_number
from umbel.data.tables.formats.raw import Mask, RawColumn, RawTable, Request, as_mask, for_each_cell, trimmed
from umbel.data.tables.frames import arrow

RULE = r"^[-=+|]*(---|===)[-=+|]*$"  # a line that a report draws between its rows
_TOTAL = (
    r"((grand|sub) ?)?totals?|totale|totaal|total g\w+|sum|summe|somme|suma|somma|gesamt\w*|insgesamt|ergebnis|"
    r"zwischensumme"
)
_SUMMARY = re.compile(
    rf"\W*({_TOTAL}|mean|average|avg|median|mittelwert|durchschnitt|moyenne|media|promedio|gemiddelde|count|anzahl)"
    r"\W*(\(.*\))?:?",
    re.IGNORECASE,
)
# These are also names and codes, so they head a summary only in the company of one that `_SUMMARY` matches.
_FURTHER_SUMMARY = re.compile(r"(n|min(imum)?|max(imum)?|sd|std\.? ?(dev)?|standard ?\w+)\W*", re.IGNORECASE)
_SUBTOTAL = rf"(?i)(^|\s)({_TOTAL})(\s|:|$)"
_PROSE = re.compile(r"[\s=*]|:$")
_MOST_FOOTER_ROWS = 50


def is_summary(cells: Sequence[str]) -> bool:
    """Return whether a row's filled cells are a word such as "Total", and then nothing but numbers."""
    return bool(_SUMMARY.fullmatch(cells[0].strip())) and _are_figures(cells)


def table_of_sheet(
    path: Path, header: Header, columns: Sequence[RawColumn], rows: NDArray[np.int64], request: Request
) -> RawTable:
    """Return the table that the cells below a header hold. `rows` has the number of each row in the file."""
    columns = trimmed(columns)
    kept = _filled_rows(columns, len(rows)) & ~_repeated_headers(header, columns, len(rows))
    findings = []
    if len(header.rows) > 1 and any(each not in header.names for each in header.rows[1] if each):
        found = f"Rows {header.above + 1} and {header.above + 2} are both read as the header."
        findings.append(Finding(code="header-of-two-rows", where=str(path), found=found))
    if not request.are_texts and len(footer := _footer(columns, kept)):
        kept[footer] = False
        findings.append(footer_finding(path, rows[footer].tolist()))
    read = [each for each in columns if request.reads(each.name)]
    if not kept.all():
        read = [each.take(kept) for each in read]
    return RawTable(path, read, rows[kept], findings, header.separator)


def footer_finding(path: Path, rows: Sequence[int]) -> Finding:
    found = f"{len(rows)} row(s) hold totals or notes, and are left out: {some(sorted(rows))}."
    return Finding(code="totals-left-out", where=str(path), found=found)


def _filled_rows(columns: Sequence[RawColumn], height: int) -> Mask:
    """Return which rows have a cell that is neither empty nor part of a rule."""
    filled = np.zeros(height, bool)
    for column in columns:
        if column.texts is None:
            filled |= column.filled()
    texts = [each.texts for each in columns if each.texts is not None]
    compute = arrow().compute
    for cells in for_each_cell(lambda each: as_mask(compute.invert(compute.match_substring_regex(each, RULE))), texts):
        filled |= cells
        if filled.all():
            break
    return filled


def _repeated_headers(header: Header, columns: Sequence[RawColumn], height: int) -> Mask:
    """Return which rows repeat a row of the header, as on each page of a report or where exports were joined."""
    repeated = np.zeros(height, bool)
    for row in header.rows:
        titles = [(column, title.strip()) for column, title in zip(columns, row, strict=False) if title.strip()]
        first = next((each for each in titles if each[0].texts is not None), None)
        if first is None or len(titles) < 2:
            continue
        for place in np.flatnonzero(as_mask(arrow().compute.equal(first[0].texts, first[1]))).tolist():
            repeated[place] |= all(column_key(column.cell(place)) == column_key(title) for column, title in titles)
    return repeated


def _footer(columns: Sequence[RawColumn], kept: Mask) -> NDArray[np.int64]:
    """Return the places of the totals and notes at a table's end, and of the subtotals that go with a total."""
    places = np.flatnonzero(kept)
    footer: list[int] = []
    undecided: list[int] = []
    labelled = None  # the column in which a summary has its word
    for place in places[:0:-1][:_MOST_FOOTER_ROWS].tolist():
        filled = [(column, cell) for column in columns if (cell := column.cell(place))]
        cells = [cell for _, cell in filled]
        if is_summary(cells) and _is_new(*filled[0], place):
            labelled = filled[0][0]
        elif _FURTHER_SUMMARY.fullmatch(cells[0]) and _are_figures(cells) and _is_new(*filled[0], place):
            if labelled is None:
                undecided.append(place)
                continue
        elif not _is_note(filled, place, len(columns)):
            break
        footer += [*undecided, place]
        undecided = []
    if labelled is not None:
        for place in np.flatnonzero(as_mask(arrow().compute.match_substring_regex(labelled.texts, _SUBTOTAL))).tolist():
            cells = [cell for column in columns if (cell := column.cell(place))]
            if len(cells) < len(columns) and _are_figures(cells):
                footer.append(place)
    return np.unique(np.array(footer, np.int64))


def _are_figures(cells: Sequence[str]) -> bool:
    return all(is_number(cell) or cell.startswith("#") or cell in ("-", cells[0]) for cell in cells[1:])


def _is_note(filled: Sequence[tuple[RawColumn, str]], place: int, width: int) -> bool:
    """Return whether a row is prose: it has few cells and no number, and shares no value with the rows above it."""
    cells = {cell for _, cell in filled}
    if len(cells) >= width or any(map(is_number, cells)) or not any(map(_PROSE.search, cells)):
        return False
    return all(_is_new(column, cell, place) for column, cell in filled)


def _is_new(column: RawColumn, cell: str, place: int) -> bool:
    return not as_mask(arrow().compute.equal(column.as_texts()[:place], cell)).any()
