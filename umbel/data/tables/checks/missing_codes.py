"""Finding numbers that stand for "unknown", such as an age of 999 or a cholesterol of 0."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from umbel.common.findings import Finding
from umbel.data.tables.checks.grid import Grid, Mask, Numbers, places, words_of
from umbel.data.tables.checks.kinds import finding
from umbel.data.tables.formats.raw import RawColumn
from umbel.data.tables.values.recoding import UNKNOWN_LABEL, distinct_cells, number_in

_NINES = [10**digits - 1 for digits in range(2, 10)]
_LONG_CODES = [
    *(nines - less for nines in _NINES for less in (0, 1, 2)),
    *(nines // 9 * digit for nines in _NINES for digit in (7, 8)),
    *(666, 6666, 9.99, 99.9, 99.99, 999.9, 999.99, 9999.9, 9999.99, 888.8),
]
_HIGH_CODES = frozenset([7, 8, 9, *_LONG_CODES])
_LOW_CODES = frozenset([*range(1, 10), *_LONG_CODES])  # without their minus sign
# Cancer registries give each reason for an unknown value a number just below 99 or 999. Alone, these are no codes.
_BESIDE_NINES = frozenset([95, 96, *(nines - less for nines in _NINES[1:] for less in range(3, 12))])
_MOST_CODES = 12  # at one end of a column
_NEAR = 5  # neighbouring values, which show how densely a column is filled near a code
# The shape of a column can't tell "not measured" from "none was given", so the column's name helps to decide.
_AMOUNT = re.compile(
    r".*dos(e|es|is|age)|mg|gy|ml|amount|units|pack.*|cig.*|duration|days|hours|minutes|months|years|time|cost.*|count"
)
_DURATION = re.compile("duration|dauer|time|los|stay|seconds|mins|minutes|hours|days|weeks|months|years")
_REFUSAL = re.compile("refused|declined", re.IGNORECASE)
_NEVER_ZERO = re.compile(
    r".*chol.*|[hl]dl|.*bp|.*bps|pressure|height|weight|bmi|gluc.*|hb|hgb|ha?emoglobin|hba|creat.*|sodium|potassium"
    r"|albumin|pulse|temp.*|age"
)


def missing_codes(grid: Grid, columns: Mask) -> Iterator[Finding]:
    """Yield a finding for each of the numeric `columns` with values that seem to be codes and no measurements."""
    # Among thousands of skewed columns, some have one extreme value that is a code by chance.
    fewest = max(1, math.ceil(math.log10(max(1, columns.sum()) / 20)))
    suspect = np.isin(grid.highest, list(_HIGH_CODES)) | np.isin(-grid.lowest, [0, *_LOW_CODES])
    suspect |= np.isin(grid.cells, _NINES[:4]).sum(1) > _NEAR
    for place in places(columns & grid.is_number & suspect):
        name = grid.names[place]
        values, counts = grid.tally(place)
        codes = _set_apart(values, counts, _HIGH_CODES, fewest)
        codes += [-code for code in _set_apart(-values[::-1], counts[::-1], _LOW_CODES, fewest)]
        others = ~np.isin(values, codes)
        if others.sum() > _NEAR:
            codes += _spikes(values[others], counts[others]) + _negative(values[others], counts[others], fewest)
        others = ~np.isin(values, codes)
        if _has_impossible_zeros(name, values[others], counts[others]):
            codes.append(0.0)
        if codes:
            rows = np.isin(grid.cells[place], codes)
            rest = values[~np.isin(values, codes)]
            detail = f"{rows.sum()} cell(s) have {' or '.join(f'{code:.10g}' for code in sorted(codes))}"
            if len(rest):
                detail += f", and the others run from {rest[0]:.6g} to {rest[-1]:.6g}"
            patients = grid.patients_in(rows)
            yield finding("likely-missing-code", name, detail, values=tuple(sorted(codes)), patients=patients)


def missing_classes(grid: Grid, outcomes: Mask) -> Iterator[Finding]:
    """Yield a finding for each of the `outcomes` with a class that seems to stand for "unknown", such as 9."""
    for place in places(outcomes & ~grid.is_number & (grid.distinct > 2)):
        name = grid.names[place]
        codes, counts = grid.tally(place)
        labels = [grid.labels[place][int(code)] for code in codes]
        numbers = np.array([number_in(label) for label in labels], np.float64)
        if np.isnan(numbers).any():
            # Among many classes, such as causes of death, "unknown" may be one. A refusal may be an outcome too.
            is_code = np.array([bool(UNKNOWN_LABEL.match(each)) and not _REFUSAL.match(each) for each in labels])
            is_code &= (~is_code).sum() == 2
            values = []
        else:
            values = _codes_among_classes(numbers, counts)
            is_code = np.isin(numbers, values)
        if is_code.any():
            rows = np.isin(grid.cells[place], codes[is_code])
            detail = f"{rows.sum()} row(s) would be a class of their own"
            found = finding("likely-missing-code", name, detail, values=tuple(values), patients=grid.patients_in(rows))
            yield replace(found, remedy=_class_remedy(name, [labels[each] for each in places(is_code)]))


def labelled_missing_classes(raw: RawColumn, labelled: RawColumn) -> Iterator[Finding]:
    """Yield a finding if an outcome's value labels hide a code such as 9, whatever its label says.

    `raw` is the column as the file has it, and `labelled` the same with its labels, and without what is missing.
    """
    classes = set(distinct_cells(labelled))
    cells = Counter(raw.as_texts().drop_null().to_pylist())
    codes = [code for code in cells if raw.labels.get(code) in classes and number_in(code) is not None]
    if len(codes) <= 2:
        return
    values = _codes_among_classes(np.array(codes, np.float64), np.array([cells[code] for code in codes]))
    if apart := [code for code in codes if float(code) in values]:
        shown = " or ".join(f"{code} ({raw.labels[code]!r})" for code in apart)
        detail = f"the rows with {shown} would be a class of their own"
        # The rows' patients are not known here, so a real site treats the finding as resting on a single one.
        found = finding("likely-missing-code", raw.name, detail, values=tuple(values), patients=1)
        yield replace(found, remedy=_class_remedy(raw.name, [raw.labels[code] for code in apart]))


def _codes_among_classes(numbers: Numbers, counts: NDArray[np.int64]) -> list[float]:
    order = numbers.argsort()
    high = _set_apart(numbers[order], counts[order], _HIGH_CODES, 1)
    return high + [-each for each in _set_apart(-numbers[order[::-1]], counts[order[::-1]], _LOW_CODES, 1)]


def _class_remedy(name: str, labels: list[str]) -> str:
    column, listed = (json.dumps(each, ensure_ascii=False) for each in (name, labels))
    return (
        f"Set task.missing = {{ {column} = {listed} }}, which leaves those rows out. If it is a class to predict, "
        "list all the classes in task.classes."
    )


def may_be_none(name: str) -> bool:
    """Return whether a column is named like an amount, such as a dose, in which 0 is an honest value."""
    words = words_of(name)
    return any(map(_AMOUNT.fullmatch, words)) and not (words and _NEVER_ZERO.fullmatch(words[0]))


def is_duration(name: str) -> bool:
    """Return whether a column is named like a length of time, which a timed measurement (`hb_24_hours`) is not."""
    words = words_of(name)
    if any(map(str.isdigit, name)) or any(map(_NEVER_ZERO.fullmatch, words)) or "per" in words:
        return False
    return any(map(_DURATION.fullmatch, words))


def _set_apart(values: Numbers, counts: NDArray[np.int64], known: frozenset[float], fewest: int) -> list[float]:
    """Return the greatest few `values`, if they are `known` codes and a gap parts them from all the other values."""
    if len(values) == 1:
        return values.tolist() if values[0] in known and values[0] >= 99 and counts[0] >= _NEAR else []
    possible = known | _BESIDE_NINES if values[-1] in _NINES else known
    for size in range(_MOST_CODES, 0, -1):
        codes, rest = values[-size:].tolist(), values[:-size]
        if not (len(rest) and possible.issuperset(codes)):
            continue
        if known is _HIGH_CODES and codes[-1] < 99 and codes[-1] not in (9, 9.99) and (codes[-1] < 9 or rest[-1] > 20):
            continue  # 8 or 98 is a code only beside 9 or 99, or far above a short scale
        count, gap = counts[-size:].sum(), codes[0] - rest[-1]
        if len(rest) == 1:  # two values, such as -1 and 1, are a coding
            is_apart = codes[-1] >= 99 and codes[-1] in _NINES and abs(rest[0]) <= 2 and count >= fewest
        else:
            needed = fewest if codes[-1] in _NINES or codes[-1] >= 888 else fewest + 1
            is_far = codes[-1] > 9 and gap > 2 * np.ptp(rest) and count >= needed and counts[:-size].sum() >= 8
            # A value that repeats beyond a densely filled edge is no part of the column's tail.
            is_island = gap >= 4 * np.diff(rest[-_NEAR:]).max() and count >= fewest + 2 and counts[:-size].sum() >= 15
            # An age of 96 is commoner than such a code, so it takes a wide gap.
            is_apart = is_far or (is_island and (known.issuperset(codes) or gap > np.ptp(rest) / 2))
        if is_apart:
            return codes
    return []


def _spikes(values: Numbers, counts: NDArray[np.int64]) -> list[float]:
    """Return the values such as 99 that lie among real ones, and are many times as common as their neighbours."""
    if values[-1] <= 100 and np.average(values, weights=counts * (values != 99)) >= 90:
        return []  # a percentage near its ceiling, such as an oxygen saturation, is honestly 99 most often
    found = []
    for place in places(np.isin(values, _NINES)):
        distances = np.abs(values - values[place])
        # People round, so the next whole numbers count as neighbours even if many fractions lie between.
        neighbours = counts[(distances > 0) & (distances <= max(_NEAR, np.sort(distances)[_NEAR]))]
        if counts[place] >= 3 * neighbours.max() + _NEAR:
            found.append(float(values[place]))
    return found


def _negative(values: Numbers, counts: NDArray[np.int64], fewest: int) -> list[float]:
    """Return a column's only negative value, if it is a usual code and doesn't continue the column's lower tail."""
    if not (-values[0] in _LOW_CODES and values[1] >= 0):
        return []
    typical_step = np.median(np.diff(values[1 : 2 + 2 * _NEAR]))
    is_cut_at_zero = values[1] == 0 and counts[1] >= max(20, counts[2]) and counts[0] >= fewest + 2
    is_spike = counts[0] >= 2 * counts[1 : 1 + _NEAR].max() + _NEAR
    is_far = values[1] - values[0] >= 8 * typical_step and counts[0] >= fewest + 2
    mean = np.average(values[1:], weights=counts[1:])
    deviation = math.sqrt(np.average(np.square(values[1:] - mean), weights=counts[1:]))
    is_impossible = mean - values[0] > 4.5 * deviation and values[0] in (-1, -9) and counts[0] >= fewest
    return [float(values[0])] if is_cut_at_zero or is_spike or is_far or is_impossible else []


def _has_impossible_zeros(name: str, values: Numbers, counts: NDArray[np.int64]) -> bool:
    """Return whether a column has enough zeros to move a fit, although its other values keep well away from zero."""
    if len(values) < 15 or values[0] != 0:
        return False
    share = counts[0] / counts.sum()
    low, median = values[1:][np.searchsorted(counts[1:].cumsum(), np.array([0.02, 0.5]) * counts[1:].sum())]
    if low < 0.35 * median or low < 8 * np.median(np.diff(values[1:])) or may_be_none(name):
        return False
    is_never_zero = any(map(_NEVER_ZERO.fullmatch, words_of(name)))
    if counts[0] < 3 or share < 0.01:
        # A few zeros shrink a coefficient by about their share of the column's variance.
        squares = counts * np.square(values - np.average(values, weights=counts))
        return is_never_zero and bool(squares[0] / squares.sum() >= (0.1 if counts[0] > 1 else 0.5))
    is_a_minority = share <= 0.25 and counts[0] >= _NEAR and counts.sum() >= 100
    return is_a_minority or is_never_zero
