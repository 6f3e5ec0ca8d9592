"""Recognising and parsing the numbers that a file has as text, with either decimal mark."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from umbel.common.errors import UsageError
from umbel.data.tables import dialect
from umbel.data.tables.formats.raw import Mask, RawColumn, Texts, as_mask, for_each_cell, texts_of
from umbel.data.tables.frames import arrow
from umbel.data.tables.values.recoding import distinct_cells, relabelled
from umbel.data.tables.values.words import MISSING

# What a cell can be. Its kind is the sum of those that hold.
PRESENT = 1  # neither empty nor a mark for a missing value
POINT = 2  # a number, if the decimal mark is a point
COMMA = 4
MARKED = 8  # a number with a point or a comma in it
PADDED = 16  # digits that begin with a zero
WITH_UNIT = 32
STORED = 64  # a number that the file stores as one
NUMBER = POINT | COMMA | STORED
MANY_VALUES = 10  # more different numbers than this are measurements, not the levels of a category

_EITHER = f"(?:{dialect.number_pattern('.')}|{dialect.number_pattern(',')})"
_CURRENCY = "[$\u20ac\xa3]"
# A unit that may touch its number. Any other word must stand apart, since "2a" is a stage and no measurement.
_UNIT = f"%|{_CURRENCY}|\xb0 ?[CF]?|kg|g|mg|ml|mL|cm|mm|mmHg|bpm|h|min|[a-zA-Z\xb5\u03bc]*/[a-zA-Z\xb5\u03bc]+"
_WORD = "\\pL[\\pL/\xb2\xb32.]{0,9}"
_PAIR = "[1-9][0-9]{1,2} ?/ ?[0-9]{2,3}"  # as a blood pressure, which is two measurements
_WITH_UNIT = f"^(?:{_EITHER}(?:[ \xa0]?(?:{_UNIT})|[ \xa0]{_WORD})|{_CURRENCY} ?{_EITHER}|{_PAIR})$"
_NUMBER_AND_UNIT = re.compile(rf"(?P<before>{_CURRENCY}?) ?(?P<number>{_EITHER})\s?(?P<after>([^\d\s.,'\u2019].*)?)")


@dataclass(frozen=True)
class Classified:
    """A column with the kind of each of its cells."""

    column: RawColumn
    kinds: NDArray[np.uint8]

    @classmethod
    def each_of(cls, columns: list[RawColumn]) -> list[Self]:
        of_texts = for_each_cell(_kinds, [each.texts for each in columns if each.texts is not None])
        classified = []
        for column in columns:
            kinds: Any = np.uint8(0) if column.texts is None else next(of_texts)
            if column.numbers is not None:
                kinds = np.where(np.isnan(column.numbers), kinds, np.uint8(PRESENT | STORED))
            classified.append(cls(column, kinds))
        return classified

    def where(self, kind: int) -> Mask:
        return self.kinds & kind != 0

    @cached_property
    def counts(self) -> tuple[int, int]:
        """The number of cells that are present, and of those that are numbers with either decimal mark."""
        return int(np.count_nonzero(self.kinds & PRESENT)), int(np.count_nonzero(self.kinds & NUMBER))

    def rewritten(self, changes: Mapping[str, str]) -> Self:
        texts = relabelled(self.column, lambda cell: changes.get(cell, cell)).texts
        return self.each_of([replace(self.column, texts=texts)])[0]

    def first(self, cells: Mask) -> str:
        return self.column.cell(int(cells.argmax())) if cells.any() else ""


def _kinds(texts: Texts) -> NDArray[np.uint8]:
    compute = arrow().compute

    def match(cells: Texts, pattern: str) -> Mask:
        return as_mask(compute.match_substring_regex(cells, pattern))

    point = match(texts, f"^{dialect.number_pattern('.')}$")
    comma = match(texts, f"^{dialect.number_pattern(',')}$")
    kinds = (PRESENT + POINT * point + COMMA * comma).astype(np.uint8)
    both = texts.filter(point & comma)
    kinds[point & comma] += (MARKED * match(both, "[.,]") + PADDED * match(both, "^0[0-9]+$")).astype(np.uint8)
    words = texts.filter(~(point | comma))
    is_missing = as_mask(compute.is_in(compute.utf8_lower(words), texts_of([None, *MISSING])))
    kinds[~(point | comma)] = np.where(is_missing, 0, PRESENT + WITH_UNIT * match(words, _WITH_UNIT))
    return kinds


def without_unit(cells: Classified, *, is_number: bool) -> tuple[Classified, str]:
    """Return a column such as "70 kg" as bare numbers, with the unit that all share. Any other comes back with "".

    A percentage becomes a fraction, which is what a workbook stores for it. A few levels such as "5 mg" and "10 mg"
    stay categories, unless the model takes the column as a number.
    """
    column = cells.column
    if not cells.where(WITH_UNIT).any() or set(distinct_cells(column, cells.where(POINT | COMMA))) - {"0"}:
        return cells, ""
    parts = {text: _NUMBER_AND_UNIT.fullmatch(text) for text in distinct_cells(column, cells.where(WITH_UNIT))}
    units = {match["before"] + match["after"] for match in parts.values() if match}
    others = distinct_cells(column, cells.where(PRESENT) & ~cells.where(WITH_UNIT | NUMBER))
    if len(units) != 1 or len(others) >= len(parts):
        return cells, ""
    unit = units.pop()
    if unit != "%" and not is_number and len(parts) <= MANY_VALUES:
        return cells, ""
    bare = {text: match["number"] + ("e-2" if unit == "%" else "") for text, match in parts.items() if match}
    return cells.rewritten(bare), unit


def with_leading_minus(cells: Classified) -> Classified:
    """Return a column of measurements in which "12,50-", as SAP writes a negative number, has become "-12,50"."""
    present, numeric = cells.counts
    if numeric in (0, present):
        return cells
    words = distinct_cells(cells.column, cells.where(PRESENT) & ~cells.where(NUMBER))
    signed = {word: f"-{word[:-1]}" for word in words if word.endswith("-") and dialect.is_number(word[:-1])}
    if any(len(word) > len("2-") for word in signed):  # a grade may have a minus too
        return cells.rewritten(signed)
    return cells


def decimal_mark(path: Path, columns: Iterable[Classified], separator: str) -> str:
    """Infer a table's decimal mark from its columns of numbers, or raise `UsageError` if the mark is unclear."""
    point = comma = either = ""  # the first cell like "1.5", like "1,5", and like "1,250", which fits both marks
    for cells in columns:
        marks = cells.kinds & (POINT | COMMA)
        point = point or cells.first(marks == POINT)
        comma = comma or cells.first(marks == COMMA)
        either = either or cells.first(cells.where(MARKED))
    remedy = "Set task.decimal to '.' or ','."
    if point and comma:
        problem = f"{path} has both {point!r} and {comma!r}, so its decimal mark is unclear"
        raise UsageError(f"{problem}. {remedy}", code="mixed-decimal-marks")
    if either and not (point or comma) and ("," in either or separator == ";"):
        problem = f"{path}: in {either!r} the mark may be a decimal one or stand between thousands"
        raise UsageError(f"{problem}. {remedy}", code="ambiguous-decimal-mark")
    return "," if comma else "."


def parsed(texts: Texts, decimal: str) -> NDArray[np.float64]:
    """Return the number that each text is under this decimal mark, or NaN if it is none."""
    compute = arrow().compute
    plain = compute.if_else(compute.match_substring_regex(texts, f"^{dialect.number_pattern(decimal)}$"), texts, None)
    plain = compute.replace_substring_regex(plain, f"[+{dialect.grouping_marks(decimal)}]", "")
    plain = compute.replace_substring(compute.replace_substring(plain, decimal, "."), dialect.MINUS, "-")
    return plain.cast(arrow().float64()).to_numpy(zero_copy_only=False)
