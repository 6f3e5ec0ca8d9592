"""Finding a table's header and separator, and recognising its numbers. All table readers share these rules."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from umbel.common.config.settings import suggest
from umbel.common.errors import UsageError

HEAD_LINES = 100  # the header must be among this many lines at the top of a file
MAX_LINE_BYTES = 16 << 20
MINUS = "\u2212"
_SEPARATORS = ",;\t|"
_GROUPING = " '\u2019\u00a0\u202f"  # thousands separators, apart from the comma and the point
_LONG_LINE = 10_000  # characters. No title is this long, so a few such lines are enough to find the header.
_ENOUGH_LONG_LINES = 8
_DETECTION_LIMIT = re.compile(r"[<>\u2264\u2265]=?\s*[0-9.,]+")

Row = Sequence[str]


class Header(NamedTuple):
    """A table's header.

    Attributes:
        above: The number of rows above it.
        names: The name of each column, which is "" for a column that has none.
        separator: What stands between the cells of a text file, or "" for any other format.
        rows: The header's one or two rows, as the file has them.
        end: The number of lines above the first row of data. A row of a text file can take several lines.
    """

    above: int
    names: list[str]
    separator: str
    rows: Sequence[Row]
    end: int


def column_key(name: str) -> str:
    """Return a column name's normal form, so that "Blood Pressure" and "blood-pressure" name the same column."""
    return "_".join(unicodedata.normalize("NFC", name).lower().replace("-", " ").split())


def number_pattern(decimal: str) -> str:
    """Return a regular expression for a number with this decimal mark, with or without thousands separators."""
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{grouping_marks(decimal)}][0-9]{{3}})+)"
    point = re.escape(decimal)
    return rf"[-+{MINUS}]?(?:{whole}(?:{point}[0-9]*)?|{point}[0-9]+)(?:[eE][-+]?[0-9]+)?"


def grouping_marks(decimal: str) -> str:
    return _GROUPING + ("," if decimal == "." else ".")


_NUMBER = re.compile(f"(?:{number_pattern('.')}|{number_pattern(',')}) ?%?")


def is_number(cell: str) -> bool:
    """Return whether a cell is a number or a percentage, with either decimal mark."""
    return _NUMBER.fullmatch(cell.strip()) is not None


def find_header(
    path: Path, lines: Iterable[str], wanted: Collection[str], *, named: Collection[str] | None = None
) -> Header:
    """Return the header of a delimited text file, by trying each usual separator on the file's first `lines`."""
    head: list[str] = []
    for line in lines:
        head.append(line)
        if len(head) == HEAD_LINES or sum(len(each) > _LONG_LINE for each in head) == _ENOUGH_LONG_LINES:
            break
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    splits = {mark: _rows_by_last_line(head, mark) for mark in _SEPARATORS}
    header = header_among(path, {mark: list(rows.values()) for mark, rows in splits.items()}, wanted, named=named)
    return header._replace(end=list(splits[header.separator])[header.end - 1])


def _rows_by_last_line(lines: Sequence[str], separator: str) -> dict[int, list[str]]:
    """Split lines into rows. A well-formed quote may span lines, and a stray one, as in a title, ends with its line."""
    rows = {}
    done = 0
    while done < len(lines):
        reader = csv.reader(lines[done:], delimiter=separator, skipinitialspace=True, strict=True)
        try:
            row = next(reader)
            done += reader.line_num
        except csv.Error:
            row = next(csv.reader([lines[done]], delimiter=separator, skipinitialspace=True))
            done += 1
        rows[done] = row
    return rows


def header_among(
    path: Path, splits: Mapping[str, Sequence[Row]], wanted: Collection[str], *, named: Collection[str] | None = None
) -> Header:
    """Find the header among a table's first rows, which may begin with a title or with blank lines.

    `splits` has those rows as split by each candidate separator. The header is the first row that is over half as full
    as the usual row and has all the `wanted` columns, under the separator that gives the most columns. A wanted column
    that is absent or repeated raises `UsageError`.

    If `named` is given, the header may have two rows. A column then has several possible names, and it gets the one
    that is among `wanted` or `named`.
    """
    keys = {column_key(name) for name in wanted}
    found = []
    for mark, rows in splits.items():
        widths = [sum(bool(cell.strip()) for cell in row) for row in rows]
        usual = Counter(filter(None, widths)).most_common(1)
        for above, (row, width) in enumerate(zip(rows, widths, strict=True)):
            if usual and 2 * width > usual[0][0]:
                found.append((len(keys - set(map(column_key, row))), -min(width, usual[0][0]), above, mark))
    if not found:
        raise UsageError(f"{path} is empty.", code="empty-file")
    fewest, _, _, separator = min(found, key=lambda each: each[:3])
    above = next(above for lacks, _, above, mark in found if (lacks, mark) == (fewest, separator))
    rows = splits[separator]
    header = Header(above, list(rows[above]), separator, [rows[above]], above + 1)
    if named is not None:
        used = keys | set(map(column_key, named))
        header = _with_second_row(header, rows, used)
        if not keys <= set(map(column_key, header.names)):
            header = _two_rows_with(keys, used, rows, separator) or header
    _require_columns(path, header, wanted)
    return header


def _require_columns(path: Path, header: Header, wanted: Collection[str]) -> None:
    present = Counter(map(column_key, header.names))
    for name in wanted:
        if present[column_key(name)] != 1:
            names = [" ".join(each.split()) for each in header.names if each][:40]
            near = "" if present[column_key(name)] else f" {suggest(name, names)}"
            raise UsageError(
                f"{path}, line {header.above + 1}: the header needs one column named {name!r}.{near}",
                code="column-not-in-header",
            )


def _with_second_row(header: Header, rows: Sequence[Row], used: Collection[str]) -> Header:
    """Extend a header by the row below it, if that has units or subtitles, or else by a row of groups above it."""
    first = header.above
    if _is_subtitle_row(rows, first + 1):
        return _of_two_rows(rows, first, header.separator, used, lower_first=False)
    above = rows[first - 1] if first else []
    if len(above) == len(rows[first]) and len({cell.strip() for cell in above} - {""}) > 1:
        return _of_two_rows(rows, first - 1, header.separator, used, lower_first=True)
    return header


def _two_rows_with(keys: set[str], used: Collection[str], rows: Sequence[Row], separator: str) -> Header | None:
    """Return the first header of two rows that has the wanted `keys`, where no single row has them all."""
    for first in range(len(rows) - 1):
        if not any(map(is_number, rows[first])) and not _recurs(rows, first + 1):
            header = _of_two_rows(rows, first, separator, used, lower_first=False)
            if keys <= set(map(column_key, header.names)):
                return header
    return None


def _is_subtitle_row(rows: Sequence[Row], place: int) -> bool:
    """Return whether a row is no patient's: it has only words, none recurs below, and one of them heads numbers."""
    if place + 2 >= len(rows) or _recurs(rows, place):
        return False
    row = [cell.strip() for cell in rows[place]]
    if any(is_number(cell) or _DETECTION_LIMIT.fullmatch(cell) for cell in row):
        return False
    if sum(bool(cell) and cell == title.strip() for cell, title in zip(row, rows[place - 1], strict=False)):
        return True  # a title that is merged over both rows
    for column, cell in enumerate(row):
        below = [each[column] for each in rows[place + 1 :] if column < len(each) and each[column].strip()]
        is_word = cell.lower() not in ("", "na", "n/a", "nan", "null", "?", ".", "-")
        if is_word and len(below) > 1 and 2 * sum(map(is_number, below)) > len(below):
            return True
    return False


def _recurs(rows: Sequence[Row], place: int) -> bool:
    """Return whether a cell of a row occurs again in its column, other than in a repetition of the whole row."""
    row = rows[place]
    others = (each for each in rows[place + 1 :] if each != row)
    return any(
        own == other and own.strip() not in ("", "-") for each in others for own, other in zip(row, each, strict=False)
    )


def _of_two_rows(
    rows: Sequence[Row], first: int, separator: str, used: Collection[str], *, lower_first: bool
) -> Header:
    """Name the columns by two rows. A title that several columns share is joined to each one's other title."""
    width = max(len(rows[first]), len(rows[first + 1]))
    upper, lower = ([cell.strip() for cell in row] + [""] * (width - len(row)) for row in rows[first : first + 2])
    for place in range(1, width):
        if not upper[place] and lower[place] and lower[place - 1]:  # a group's title stands over its first column
            upper[place] = upper[place - 1]
    main, other = (lower, upper) if lower_first else (upper, lower)
    counts = Counter(map(column_key, main))
    other_counts = Counter(map(column_key, other))
    names = []
    for place, title in enumerate(main):
        joined = " ".join(dict.fromkeys(filter(None, (upper[place], lower[place]))))
        is_unique = bool(title) and counts[column_key(title)] == 1
        choices = [title, joined] if is_unique else [joined]
        if other_counts[column_key(other[place])] == 1 and not counts[column_key(other[place])]:
            choices.append(other[place])
        names.append(next((each for each in choices if column_key(each) in used), choices[0]))
    return Header(first, names, separator, rows[first : first + 2], first + 2)
