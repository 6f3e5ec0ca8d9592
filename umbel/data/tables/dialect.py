"""Finding a table's header, separator and decimal mark. Every reader of tables goes by this."""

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

HEAD_LINES = 100  # within which the header must lie
MINUS = "\u2212"
_SEPARATORS = ",;\t|"
_GROUPING = " '\u2019\u00a0\u202f"  # between thousands, beside the mark that isn't the decimal one


class Header(NamedTuple):
    """A table's header, and how many lines lie above it."""

    above: int
    names: list[str]
    separator: str


def column_key(name: str) -> str:
    """Return what a column is known by, whatever its case and spacing."""
    return "_".join(unicodedata.normalize("NFC", name).lower().replace("-", " ").split())


def find_header(path: Path, lines: Iterable[str], wanted: Collection[str]) -> Header:
    """Return the header among a text file's first `lines`, with the separator that gives it the most columns."""
    head = list(itertools.islice(lines, HEAD_LINES))
    csv.field_size_limit(max(csv.field_size_limit(), *map(len, head), 0))
    splits = {
        mark: [next(csv.reader([line], delimiter=mark, skipinitialspace=True), []) for line in head]
        for mark in _SEPARATORS
    }
    return header_among(path, splits, wanted)


def header_among(path: Path, splits: Mapping[str, Sequence[Sequence[str]]], wanted: Collection[str]) -> Header:
    """Return the first row that holds the `wanted` columns, or with none wanted the first that is about full."""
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
        raise UsageError(f"{path} is empty.")
    fewest = min(rank[0] for rank, _ in found)
    fitting = [each for each in found if each[0][0] == fewest]
    separator = min(fitting)[1].separator
    header = next(header for _, header in fitting if header.separator == separator)
    present = [column_key(name) for name in header.names]
    for name in wanted:
        if present.count(column_key(name)) != 1:
            near = (
                "" if column_key(name) in present else f" {suggest(name, [each for each in header.names if each][:40])}"
            )
            raise UsageError(f"{path}, line {header.above + 1}: the header needs one column named {name!r}.{near}")
    return header


def number_pattern(decimal: str) -> str:
    """Return a regular expression for a number with this decimal mark, with or without marks between thousands."""
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{grouping_marks(decimal)}][0-9]{{3}})+)"
    point = re.escape(decimal)
    return rf"[-+{MINUS}]?(?:{whole}(?:{point}[0-9]*)?|{point}[0-9]+)(?:[eE][-+]?[0-9]+)?"


def grouping_marks(decimal: str) -> str:
    return _GROUPING + ("," if decimal == "." else ".")


def decimal_mark(path: Path, separator: str, *, point: str, comma: str, either: str) -> str:
    """Return a table's decimal mark from three of its cells, each empty if the table has no such cell.

    `point` and `comma` are numbers only with that mark. `either` is one with both, but of two values.
    """
    remedy = "Set task.decimal to '.' or ','."
    if point and comma:
        raise UsageError(f"{path} has both {point!r} and {comma!r}, so its decimal mark is unclear. {remedy}")
    if either and not (point or comma) and ("," in either or separator == ";"):
        raise UsageError(f"{path}: in {either!r} the mark may be a decimal one or stand between thousands. {remedy}")
    return "," if comma else "."
