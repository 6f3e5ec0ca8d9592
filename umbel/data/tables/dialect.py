"""Finding a table's header and separator, and recognising its numbers. All table readers share these rules."""

import csv
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from umbel.common.config.settings import suggest
from umbel.common.errors import UsageError

HEAD_LINES = 100  # the header must be among this many lines at the top of a file
MINUS = "\u2212"
_SEPARATORS = ",;\t|"
_GROUPING = " '\u2019\u00a0\u202f"  # thousands separators, apart from the comma and the point


class Header(NamedTuple):
    """A table's column names, the separator between them, and the number of lines above the header row."""

    above: int
    names: list[str]
    separator: str


def column_key(name: str) -> str:
    """Return a column name's normal form, so that "Blood Pressure" and "blood-pressure" name the same column."""
    return "_".join(unicodedata.normalize("NFC", name).lower().replace("-", " ").split())


def find_header(path: Path, lines: Iterable[str], wanted: Collection[str]) -> Header:
    """Return the header of a delimited text file, by trying each usual separator on the file's first `lines`."""
    head = list(itertools.islice(lines, HEAD_LINES))
    csv.field_size_limit(max(csv.field_size_limit(), *map(len, head), 0))
    splits = {
        mark: [next(csv.reader([line], delimiter=mark, skipinitialspace=True), []) for line in head]
        for mark in _SEPARATORS
    }
    return header_among(path, splits, wanted)


def header_among(path: Path, splits: Mapping[str, Sequence[Sequence[str]]], wanted: Collection[str]) -> Header:
    """Find the header among a table's first rows, which may begin with a title or with blank lines.

    `splits` has those rows as split by each candidate separator. The header is the first row that is over half as full
    as the usual row and has all the `wanted` columns, under the separator that gives the most columns. A wanted column
    that is absent or repeated raises `UsageError`.
    """
    keys = {column_key(name) for name in wanted}
    found = []
    for mark, rows in splits.items():
        widths = [sum(bool(cell.strip()) for cell in row) for row in rows]
        usual = Counter(filter(None, widths)).most_common(1)
        for above, (row, width) in enumerate(zip(rows, widths, strict=True)):
            if usual and 2 * width > usual[0][0]:
                lacks = len(keys - set(map(column_key, row)))
                found.append(((lacks, -min(width, usual[0][0]), above), Header(above, list(row), mark)))
    if not found:
        raise UsageError(f"{path} is empty.", code="empty-file")
    fewest = min(rank[0] for rank, _ in found)
    fitting = [each for each in found if each[0][0] == fewest]
    separator = min(fitting)[1].separator
    header = next(header for _, header in fitting if header.separator == separator)
    present = [column_key(name) for name in header.names]
    for name in wanted:
        if present.count(column_key(name)) != 1:
            names = [each for each in header.names if each][:40]
            near = "" if column_key(name) in present else f" {suggest(name, names)}"
            raise UsageError(
                f"{path}, line {header.above + 1}: the header needs one column named {name!r}.{near}",
                code="column-not-in-header",
            )
    return header


def number_pattern(decimal: str) -> str:
    """Return a regular expression for a number with this decimal mark, with or without thousands separators."""
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{grouping_marks(decimal)}][0-9]{{3}})+)"
    point = re.escape(decimal)
    return rf"[-+{MINUS}]?(?:{whole}(?:{point}[0-9]*)?|{point}[0-9]+)(?:[eE][-+]?[0-9]+)?"


def grouping_marks(decimal: str) -> str:
    return _GROUPING + ("," if decimal == "." else ".")
