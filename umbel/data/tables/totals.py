"""Column statistics as integers that a secure sum can add, so that the server sees only the totals over all sites."""

from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from umbel.data.tables.dialect import column_key
from umbel.data.tables.profiles import Profile
from umbel.data.tables.summary import Column

# Each number is stored in fixed point and cut into 48-bit pieces, so that a sum over all sites fits in 64 bits.
_PIECE_BITS = 48
_PIECES = 7
_ONE = 2 ** (2 * _PIECE_BITS)
_WHAT_IS_HIDDEN = {"hidden_categories", "has_unnamed", "hides_missing", "hides_moments", "outdated"}


def outline(columns: Sequence[Column]) -> list[Column]:
    """Return a table's column names, kinds and category labels with no real statistics, to lay out a secure sum.

    The labels are those that may be named. What it marks as hidden is what `pack` leaves out of the sum.
    """
    return [
        Column(
            name=each.name,
            kind=each.kind,
            count=int(each.kind != "unknown"),
            categories=dict.fromkeys(each.categories, 1),
            **each.for_masked_total().model_dump(include=_WHAT_IS_HIDDEN),
        )
        for each in columns
    ]


def pack(columns: Sequence[Column], outlines: Sequence[Column]) -> NDArray[np.int64]:
    """Encode one site's column statistics (counts, sums and sums of squares) as integers for secure aggregation.

    `outlines` lists the columns and category labels, in the order that all sites use.
    """
    own = {column_key(each.name): each for each in columns}
    absent = Column(name="", kind="unknown")
    pieces = []
    profiles: list[int] = []
    for wanted in outlines:
        column = own.get(column_key(wanted.name), absent)
        if (unhidden := column.for_masked_total()).kind == wanted.kind:
            column = unhidden
        for number in _sums(column, wanted):
            rest = round(number * _ONE)
            for _ in range(_PIECES - 1):
                rest, piece = divmod(rest, 2**_PIECE_BITS)
                pieces.append(piece)
            pieces.append(rest)
        profiles += column.profile
    return np.array(profiles + pieces, np.int64)


def unpack(total: NDArray[np.int64], outlines: Sequence[Column]) -> list[Column]:
    """Decode the securely aggregated integers from `pack` into each column's statistics over all the sites' rows."""
    profiles, total = np.split(total, [len(outlines) * len(Profile._fields)])
    numbers = (
        Fraction(sum(piece << (_PIECE_BITS * place) for place, piece in enumerate(pieces)), _ONE)
        for pieces in total.reshape(-1, _PIECES).tolist()
    )
    columns = []
    for wanted, profile in zip(outlines, profiles.reshape(-1, len(Profile._fields)).tolist(), strict=True):
        count, missing, first, second = (next(numbers) for _ in range(4))
        mean = first / (count or 1)
        columns.append(
            Column(
                name=wanted.name,
                kind=wanted.kind,
                count=int(count),
                missing=int(missing),
                mean=float(mean),
                squares=max(0.0, float(second - mean * first)),
                profile=Profile(*profile),
                categories={label: int(next(numbers)) for label in wanted.categories},
                **wanted.model_dump(include=_WHAT_IS_HIDDEN),
            )
        )
    return columns


def without_small_counts(column: Column, least: int) -> Column:
    """Hide the counts of a masked total's categories that are under `least`, or that would give such a count away.

    The rows of the small and the unnamed categories may all be one patient's, and their number would follow by
    subtraction. So the smallest of the other counts is hidden with them, and any that equals it, since Table 1 might
    pick another of those.
    """
    if column.hidden_categories or least == 1:
        return column
    common = {label: count for label, count in column.categories.items() if count >= least}
    if sum(common.values()) == column.count:
        return column
    smallest = min(common.values(), default=column.count)
    hidden = tuple(label for label, count in column.categories.items() if count <= smallest)
    counts = column.categories | dict.fromkeys(hidden, 0)
    return column.model_copy(update={"categories": counts, "hidden_categories": hidden})


def _sums(column: Column, wanted: Column) -> Iterator[Fraction]:
    mean = Fraction(column.mean)
    yield from map(Fraction, (column.count, column.missing))
    yield mean * column.count
    yield Fraction(column.squares) + mean**2 * column.count
    yield from (Fraction(column.count_of(label)) for label in wanted.categories)
