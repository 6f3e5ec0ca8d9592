"""Finding inputs that belong to a hospital's bookkeeping and not to the patient: record numbers and dates."""

import re
from collections.abc import Iterator

import numpy as np

from umbel.common.findings import Finding
from umbel.data.tables.checks.grid import Grid, Mask, Numbers, places, words_of
from umbel.data.tables.checks.kinds import finding

_MONTH = r"(?:jan|feb|m[aä]r|apr|ma[yi]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-z]*\.?"
_DATE = re.compile(
    rf"""(?:
        (?:1[89]|20)\d\d [-/.] \d\d? [-/.] \d\d?
        | (?:19|20)\d\d [-/] (?:0[1-9]|1[0-2])
        | [0-3]?\d ([-/]) [0-3]?\d \1 (?:19|20)?\d\d
        | [0-3]?\d \.\ ? [01]?\d \.\ ? (?:19|20)\d\d
        | [0-3]\d \. [01]\d \. \d\d
        | [01]?\d / (?:19|20)\d\d
        | (?:[0-3]?\d\.? [-/\ ]?)? {_MONTH} [-/\ ]? (?:19|20)?\d\d
        | {_MONTH} \ [0-3]?\d,? \ (?:19|20)\d\d
    ) (?:[T\ :,]+ \d\d?:\d\d .*)?""",
    re.VERBOSE | re.IGNORECASE,
)
_CLOCK = re.compile(r"\d{1,3}:[0-5]\d(:[0-5]\d(\.\d+)?)?( ?([ap]m|h))?", re.IGNORECASE)
_DATE_WORD = re.compile(r"date|.*datum|(birth|death|start|end|visit|adm|admit)date|dt|dob|dod|timestamp|datetime|fecha")
_ID_WORD = re.compile(
    r"(p|pt|pat|patient|subj|subject|usubj|case|record|study|row|s|e|u)?id|mrn|ssn|(fall|patienten)n.*r"
)
_ID_NAMES = ("patient", "subject", "participant", "case", "record")
_NUMBER_WORDS = ("no", "nr", "num", "number", "nummer", "index", "row", "rownames", "key", "unnamed", "serial", "seq")
_MOST_SHIFTS = 10
_FEWEST = 15  # distinct values of an id
_SURPRISING_REPEATS = 20  # a measurement that should repeat this often does so, but for a chance of e**-20


def dates(grid: Grid, inputs: Mask) -> Iterator[Finding]:
    """Yield a finding for each of the `inputs` that holds dates, as text or as numbers such as 20210315."""
    for place in places(inputs & (grid.counts > 0) & (~grid.is_number | (grid.lowest >= 3000))):
        name = grid.names[place]
        values = grid.tally(place)[0]
        if place in grid.labels:
            texts = [grid.labels[place][int(code)] for code in values[:100]]
            found = [text for text in texts if _DATE.fullmatch(text)]
            example = found[0] if len(found) >= 0.8 * len(texts) else ""
        else:
            is_named = grid.lowest[place] < 1e14 and any(map(_DATE_WORD.fullmatch, words_of(name)))
            example = f"{values[0]:.0f}" if is_named or (grid.is_whole[place] and _spell_dates(values)) else ""
        if example:
            patients = grid.patients_in(grid.filled(place))
            yield finding("date-as-input", name, f"one is {example!r}", patients=patients)


def clock_times(grid: Grid, inputs: Mask) -> Iterator[Finding]:
    """Yield a finding for each of the `inputs` that holds many times such as 1:45. A few may be shifts or titres."""
    for place in places(inputs & ~grid.is_number & (grid.distinct > _MOST_SHIFTS)):
        texts = [grid.labels[place][int(code)] for code in grid.tally(place)[0][:100]]
        found = [text for text in texts if _CLOCK.fullmatch(text)]
        if len(found) >= 0.8 * len(texts):
            patients = grid.patients_in(grid.filled(place))
            yield finding("clock-as-input", grid.names[place], f"one is {found[0]!r}", patients=patients)


def record_numbers(grid: Grid, inputs: Mask) -> Iterator[Finding]:
    """Yield a finding for each of the `inputs` whose whole numbers count or name the patients or the rows."""
    patients = len(np.unique(grid.patients))
    for place in places(inputs & grid.is_whole & (grid.distinct >= _FEWEST) & (grid.lowest >= 0)):
        name = grid.names[place]
        words = words_of(name) or [""]
        reason = ""
        if _ID_WORD.fullmatch(words[-1]) or words[0] == "id" or name.lower() in _ID_NAMES:
            reason = f"it is named like an id, and has {grid.distinct[place]} different whole numbers"
        elif grid.distinct[place] >= 0.9 * min(patients, grid.counts[place]):
            is_named = words[-1] in _NUMBER_WORDS and (words == ["unnamed"] or not name[-1].isdigit())
            reason = _why_an_id(grid, place, is_named=is_named)
        if reason:
            yield finding("id-as-input", name, reason, patients=grid.patients_in(grid.filled(place)))


def _spell_dates(values: Numbers) -> bool:
    """Return whether all the whole numbers read as YYYYMMDD, as YYYYMM or as DDMMYYYY, and are too many for chance."""

    def within(part: Numbers, low: int, high: int) -> bool:
        return bool(((low <= part) & (part <= high)).all())

    year_first = within(values // 10**4, 1900, 2100) and within(values // 100 % 100, 1, 12)
    months = within(values // 100, 1900, 2100) and within(values % 100, 1, 12)
    year_last = within(values % 10**4, 1900, 2100) and within(values // 10**4 % 100, 1, 31)
    return len(values) >= 5 and (
        (year_first and within(values % 100, 1, 31)) or months or (year_last and within(values // 10**6, 1, 31))
    )


def _why_an_id(grid: Grid, place: int, *, is_named: bool) -> str:
    """Say why a column of nearly unique whole numbers is no measurement, or return "" if it may well be one."""
    filled = grid.filled(place)
    column = grid.cells[place, filled]
    values = grid.tally(place)[0]
    count = len(values)
    if count < 0.98 * len(np.unique(column + 1j * grid.patients[filled])):  # several patients share a value
        return ""
    if is_named and count >= 30:
        return "it is named like a running number, and no two patients share a value"
    steps = np.diff(column)
    if (steps == 1).sum() >= 0.8 * count or (count >= 30 and (steps < 0).sum() <= 0.05 * count):
        return "no two patients share a value, and the values rise from row to row"
    # A measurement whose neighbouring values are `gap` apart repeats about count / (2 * gap) times by chance.
    gap = np.diff(values)[count // 4 : -(count // 4)].mean()
    repeats = len(column) - count if len(column) < 1.02 * count else 0
    if values[-1] - values[0] == count - 1 or count / (2 * gap) >= _SURPRISING_REPEATS + 10 * repeats:
        return "no two patients share a value, although the values lie so close that a measurement's would repeat"
    evenness = np.abs((values - values[0]) / np.ptp(values) - np.linspace(0, 1, count)).max()
    if count >= 100 and values[-1] >= 10**6 and values[0] >= 10**5 and evenness < 0.08:
        return "no two patients share a value, and the values are long numbers that are spread evenly"
    return ""
