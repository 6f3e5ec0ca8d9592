"""All the checks that need a table's rows, and nothing from any other site."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from umbel.common.findings import Finding
from umbel.data.folders import some
from umbel.data.tables.checks.blanks import inputs_on_other_rows, ticks
from umbel.data.tables.checks.bookkeeping import clock_times, dates, record_numbers
from umbel.data.tables.checks.declared import Declared, event_code
from umbel.data.tables.checks.duplicates import doubled_rows
from umbel.data.tables.checks.grid import Grid, Mask, places, words_of
from umbel.data.tables.checks.kinds import finding
from umbel.data.tables.checks.leaks import class_leaks, number_leaks
from umbel.data.tables.checks.missing_codes import missing_classes, missing_codes
from umbel.data.tables.checks.mixed_units import mixed_units
from umbel.data.tables.dialect import column_key

_FEWEST_ROWS = 15  # of a site whose rows are checked apart from the others'
# Tables use "cens" and "censor" for the event just as often, so those names say nothing.
_CENSORED = frozenset({"cnsr", "censored", "zensiert", "censuré", "censurado"})


def row_findings(
    grid: Grid, declared: Declared, inputs: Collection[str], sites: Mapping[str, NDArray[np.int64]], *, is_real: bool
) -> list[Finding]:
    """Return what the rows show, all together and then at each of the `sites`, where a fault may be easier to see.

    Args:
        grid: The table.
        declared: What the study says about its columns.
        inputs: The keys of the columns that are the model's inputs.
        sites: Each site's rows, if the table has several sites'.
        is_real: Whether this is a real site's table, and so only a part of the study's rows.
    """
    keys = list(map(column_key, grid.names))

    def among(chosen: Collection[str]) -> Mask:
        return np.array([key in chosen for key in keys], bool)

    if declared.event in keys and (place := keys.index(declared.event)) in grid.labels:
        event = event_code(declared.event_value or "1")
        happened = np.array([*(event_code(label) == event for label in grid.labels[place]), np.nan])
        grid.cells[place] = happened[np.nan_to_num(grid.cells[place], nan=-1).astype(np.int64)]
    roles = (among(inputs), among(declared.categories), among(declared.classes), among(declared.numbers))
    flags = (among(inputs) & grid.is_number) | among([declared.event])
    overall = [
        *_check(grid, *roles, flags, one_of_many=is_real, is_one_site=len(sites) == 1),
        *missing_classes(grid, among(declared.classes) & ~among([*declared.categories, declared.event])),
        *inputs_on_other_rows(grid, among(inputs), among([*declared.classes, *declared.numbers])),
    ]
    if declared.event in keys and declared.event_value is None:
        name = grid.names[keys.index(declared.event)]
        if _CENSORED.intersection(words := words_of(name)) and "not" not in words:
            overall.append(finding("event-or-censoring", name))
    found = {each.key: each for each in overall}
    at_sites: dict[str, dict[str, Finding]] = {}
    for site, rows in sites.items():
        if len(sites) > 1 and len(rows) >= _FEWEST_ROWS:
            for each in _check(grid.take(rows), *roles, flags, one_of_many=True, is_one_site=True):
                at_sites.setdefault(each.key, {})[site] = each
    for key, own in at_sites.items():
        values = sorted({value for each in (*own.values(), *filter(None, [found.get(key)])) for value in each.values})
        if key not in found or key == "doubled-rows":
            found[key] = replace(next(iter(own.values())), where=some(list(own)))
        found[key] = replace(found[key], values=tuple(values))
    return list(found.values())


def _check(
    grid: Grid,
    inputs: Mask,
    listed: Mask,
    classes: Mask,
    numbers: Mask,
    flags: Mask,
    *,
    one_of_many: bool,
    is_one_site: bool,
) -> Iterator[Finding]:
    def without(columns: Mask, findings: list[Finding]) -> Mask:
        names = {each.column for each in findings}
        return columns & np.array([name not in names for name in grid.names], bool)

    dated = [*dates(grid, inputs & ~listed), *clock_times(grid, inputs & ~listed)]
    numbered = list(record_numbers(grid, without(inputs, dated)))
    yield from dated + numbered
    measured = without(inputs, dated + numbered)
    coded = list(missing_codes(grid, measured | numbers))
    yield from coded
    yield from ticks(grid, flags)
    if is_one_site:  # units that differ between sites have a check of their own
        yield from mixed_units(grid, without(measured | numbers, coded))
    for outcome in places(classes):
        yield from class_leaks(grid, measured, outcome, one_of_many=one_of_many)
    for outcome in places(numbers):
        yield from number_leaks(grid, measured, outcome)
    # One input and an outcome say too little of a patient to show that two sites have the same ones.
    if is_one_site or len(grid.names) > 2:
        yield from doubled_rows(grid, without(np.ones_like(inputs), numbered), classes | numbers)
