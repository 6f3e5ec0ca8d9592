"""Columns that hold both numbers and text. Some are honest categories, and the others are measurements with gaps."""

import json
import re

import numpy as np
from numpy.typing import NDArray

from umbel.common.findings import Finding
from umbel.data.folders import some
from umbel.data.tables.formats.raw import Mask
from umbel.data.tables.values.numbers import MANY_VALUES, NUMBER, PRESENT, WITH_UNIT, Classified
from umbel.data.tables.values.recoding import distinct_cells
from umbel.data.tables.values.words import label_of

_BOUND = re.compile(r"([<>\u2264\u2265])=?\s*(-?[0-9]*[.,]?[0-9]+)\s*\S*")
_TOP = re.compile(r"([0-9]+) ?(\+|(or|and) (older|over|above|more))", re.IGNORECASE)  # as an age that is cut at 90
_RANGE = re.compile(r"[0-9]+([.,][0-9]+)?\s*(-|\u2013|to|bis)\s*[0-9]+([.,][0-9]+)?\s*\S*")
_GRADE = re.compile(r"[0-9]{1,2}( ?\+|[a-zA-Z]{1,2}[0-9]?| (or|and|oder|und|ou|et) \w+)|([>\u2265]=?\s*[0-9]|<\s*[12])")
_HIGHEST_LEVEL = 10
_MOST_SHOWN = 5


def holds_numbers(cells: Classified) -> bool:
    """Return whether a column about which nothing is declared holds measurements, even if some cells are text.

    The share of text says little, since most values of a troponin can be "<0.01". What tells a category is that its
    numbers are a few levels, as in "1", "2", "3+", or that it has more different texts than numbers, as diagnoses do.
    """
    present, numeric = cells.counts
    if numeric == present:
        return True
    if not numeric and not cells.where(WITH_UNIT).any():
        return False
    numbers = distinct_cells(cells.column, cells.where(NUMBER))
    measured = distinct_cells(cells.column, cells.where(WITH_UNIT))
    words = distinct_cells(cells.column, cells.where(PRESENT) & ~cells.where(NUMBER))
    if len(measured) > MANY_VALUES and 2 * len(measured) > len(words):
        return True  # as "70 kg" beside "154 lb"
    if not numbers:
        return False
    are_levels = all(
        re.fullmatch(r"[0-9]{1,2}", each) and int(each) <= _HIGHEST_LEVEL for each in map(label_of, numbers)
    )
    if are_levels and all(_GRADE.fullmatch(word) or _RANGE.fullmatch(word) for word in words):
        return False
    if len(numbers) <= len(words) and any(map(_RANGE.fullmatch, words)):
        return False  # bands, of which one is a single number
    if 2 * numeric >= present or any(map(_BOUND.fullmatch, words)):
        return True
    return not are_levels and len(words) <= max(len(numbers), _MOST_SHOWN)


def text_among_numbers(cells: Classified, strange: Mask, path: str, rows: NDArray[np.int64]) -> Finding:
    """Return the finding for the `strange` cells of a column of numbers, with the lines that would settle it."""
    name = cells.column.name
    words = [word[:40] for word in distinct_cells(cells.column, strange)]
    bounds = {word: _stand_in(match) for word in words[:_MOST_SHOWN] if (match := _BOUND.fullmatch(word))}
    bounds |= {word: match[1] for word in words[:_MOST_SHOWN] if (match := _TOP.fullmatch(word))}
    remedies = []
    if bounds:
        pairs = ", ".join(f"{_quoted(word)} = {_quoted(number)}" for word, number in bounds.items())
        remedies.append(
            "Give a number for each limit under [task.offer], beside the other columns that are read: "
            f"{_quoted(name)} = {{ values = {{ {pairs} }} }}."
        )
    if unknown := [word for word in words[:_MOST_SHOWN] if word not in bounds]:
        codes = ", ".join(map(_quoted, unknown))
        remedies.append(f"If the value is unknown there, set task.missing = {{ {_quoted(name)} = [{codes}] }}.")
    remedies.append("If the numbers are codes, list the column in task.categorical.")
    return Finding(
        code="not-a-number",
        where=f"{path}, row {rows[strange][0]}",
        column=name,
        found=f"{name!r} holds numbers, and {strange.sum()} cell(s) are none: {some(list(map(repr, words)))}.",
        remedy=" ".join(remedies),
        stops=True,
    )


def _stand_in(bound: re.Match[str]) -> str:
    """Return the customary number for a result beyond an assay's range: half of a lower limit, or the upper limit."""
    limit = float(bound[2].replace(",", "."))
    is_lower = bound[1] in "<\u2264" and limit > 0
    return f"{limit / 2 if is_lower else limit:g}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
