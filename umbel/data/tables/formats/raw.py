"""What every format's reader returns: a table's columns, with their cells as the file has them."""

import datetime
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from umbel.common.errors import UsageError
from umbel.common.findings import Finding
from umbel.data.tables.dialect import column_key
from umbel.data.tables.frames import arrow

Texts = Any  # a `pyarrow` array of large strings, with null for an empty cell
Mask = NDArray[np.bool_]
MAX_CELLS = 1_000_000_000
_CELLS_AT_ONCE = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Request:
    """Which columns to read from a file, and the user's keys that say how.

    Attributes:
        wanted: The columns that must be there.
        only: The columns to read if they are there, or None for all.
        skipped: Columns that are never read.
        named: Further names that the user has for columns, which choose among the titles of a header of two rows.
        are_texts: Whether the rows are free texts, so that none is taken for a row of units or for a footnote.
        skips_twins: Whether columns that share a name are left out, where they would otherwise be refused.
    """

    wanted: Collection[str]
    only: Collection[str] | None = None
    skipped: Collection[str] = ()
    named: Collection[str] = ()
    encoding: str | None = None
    sheet: str | None = None
    are_texts: bool = False
    skips_twins: bool = False

    def reads(self, name: str) -> bool:
        key = column_key(name)
        return key not in self._skipped_keys and (self.only is None or key in self._only_keys)

    @property
    def names(self) -> list[str] | None:
        """The names by which a header of two rows is read, or None if the header has one row."""
        return None if self.are_texts else [*(self.only or ()), *self.skipped, *self.named]

    @cached_property
    def _only_keys(self) -> set[str]:
        return set(map(column_key, self.only or ()))

    @cached_property
    def _skipped_keys(self) -> set[str]:
        return set(map(column_key, self.skipped))


@dataclass(frozen=True)
class RawColumn:
    """One column of a file.

    Attributes:
        name: The column's name.
        texts: All its cells as text, or None if the file stores them all as numbers.
        numbers: The cells that the file stores as numbers, with NaN for the others, or None if there are none.
        labels: The value labels of a statistics package, by code.
        declared_missing: The cells that have one of the file's own missing codes.
    """

    name: str
    texts: Texts | None = None
    numbers: NDArray[np.float64] | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    declared_missing: Mask | None = None

    def as_texts(self) -> Texts:
        if self.texts is not None:
            return self.texts
        assert self.numbers is not None
        distinct, codes = np.unique(self.numbers, return_inverse=True)
        return texts_of([None if np.isnan(each) else text_of(each) for each in distinct.tolist()]).take(codes)

    def filled(self) -> Mask:
        return ~np.isnan(self.numbers) if self.texts is None else as_mask(self.texts.is_valid())  # type: ignore[arg-type]

    def cell(self, place: int) -> str:
        """Return one cell as text, which is "" if the cell is empty."""
        if self.texts is not None:
            return self.texts[place].as_py() or ""
        assert self.numbers is not None
        return "" if np.isnan(self.numbers[place]) else text_of(float(self.numbers[place]))

    def take(self, chosen: Mask) -> Self:
        return replace(
            self,
            texts=None if self.texts is None else self.texts.filter(chosen),
            numbers=None if self.numbers is None else self.numbers[chosen],
            declared_missing=None if self.declared_missing is None else self.declared_missing[chosen],
        )


@dataclass(frozen=True)
class RawTable:
    """The columns that were read from a file.

    Attributes:
        rows: Each row's number in the file.
        separator: What stands between the cells of a text file, or "" for any other format.
        is_western: Whether the file was inferred to be cp1252.
    """

    path: Path
    columns: Sequence[RawColumn]
    rows: NDArray[np.int64]
    findings: Sequence[Finding] = ()
    separator: str = ""
    is_western: bool = False


def require_few_cells(path: Path, cells: int, most: int = MAX_CELLS) -> None:
    if cells > most:
        raise UsageError(f"{path} spans {cells:,} cells, and the limit is {most:,}. Split it.", code="too-large")


def texts_of(cells: Sequence[str | None]) -> Texts:
    return arrow().array(cells, arrow().large_string())


def as_mask(flags: Any) -> Mask:
    """Convert a `pyarrow` array of booleans, in which null counts as false."""
    return (flags.fill_null(False) if flags.null_count else flags).to_numpy(zero_copy_only=False)


def text_of(value: object) -> str:
    """Return a stored value as text. A whole number has no decimals, and a date is in ISO 8601's order."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def column_of(name: str, values: Sequence[Any]) -> RawColumn:
    """Return a column of Python values of any types, in which None or NaN is an empty cell."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds <= {int, float}:
        return RawColumn(name, numbers=np.array(values, np.float64))
    numbers = None
    if kinds & {int, float}:
        numbers = np.array([each if type(each) in (int, float) else None for each in values], np.float64)
    moments = [each for each in values if isinstance(each, datetime.datetime) and each == each]
    if any(each.time() != datetime.time() for each in moments):  # one column has one form, with times or without
        values = [f"{each} 00:00:00" if type(each) is datetime.date else each for each in values]
    elif moments:
        values = [each.date() if isinstance(each, datetime.datetime) else each for each in values]
    return RawColumn(
        name, texts_of([None if each is None or each != each else text_of(each) for each in values]), numbers
    )


def for_each_cell(function: Callable[[Texts], Any], columns: Sequence[Texts]) -> Iterator[Any]:
    """Apply a function from texts to an array to each of a table's columns, and yield the results.

    The function gets each distinct text once, and many short columns at a time, because a call costs more than a
    thousand cells do. So a table of 100,000 columns is as quick as a long one with the same number of cells.
    """
    height = len(columns[0]) if columns else 0
    step = max(1, _CELLS_AT_ONCE // max(1, height))
    for first in range(0, len(columns), step):
        block = columns[first : first + step]
        encoded = arrow().concat_arrays(block).dictionary_encode(null_encoding="encode")
        results = function(encoded.dictionary)
        results = results.take(encoded.indices.to_numpy() if isinstance(results, np.ndarray) else encoded.indices)
        yield from (results[place * height : (place + 1) * height] for place in range(len(block)))


def trimmed(columns: Sequence[RawColumn]) -> list[RawColumn]:
    """Return the columns with no space around a text, with accents composed (NFC), and with null for empty text."""
    texts = for_each_cell(_trimmed, [each.texts for each in columns if each.texts is not None])
    return [each if each.texts is None else replace(each, texts=next(texts)) for each in columns]


def _trimmed(texts: Texts) -> Texts:
    compute = arrow().compute
    texts = compute.utf8_trim_whitespace(compute.utf8_rtrim(texts, "\0"))  # a field of fixed width may end in NULs
    accented = compute.invert(compute.string_is_ascii(texts)).fill_null(False)
    composed = [unicodedata.normalize("NFC", each).lstrip("\ufeff") for each in texts.filter(accented).to_pylist()]
    if composed:
        texts = compute.replace_with_mask(texts, accented, texts_of(composed))
    return compute.if_else(compute.equal(texts, ""), None, texts)
