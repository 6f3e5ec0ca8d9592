"""Comparing a site's numeric columns with the totals over all sites, to find another unit or another coding.

A site needs only its own `Profile` and the sum of all the sites', so the comparison works under masks too.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

from umbel.common.findings import Finding
from umbel.data.tables.checks.kinds import finding
from umbel.data.tables.checks.missing_codes import is_duration, may_be_none
from umbel.data.tables.dialect import column_key
from umbel.data.tables.profiles import STEP, Profile
from umbel.data.tables.summary import Column

_LEAST_FACTOR = 1.45  # haemoglobin's two units differ by 1.61
_LEAST_FACTOR_OF_TIME = 3.3  # the closest units of time, weeks and months, differ by 4.3
_ANY_SHAPE_FACTOR = 20  # no mix of patients explains this, whatever the spread does
_APART = 2.3  # standard deviations between two sites' values. Sicker patients overlap more than that with the others.
_FAR_APART = 8  # as between Celsius and Fahrenheit, which differ by more than a factor
_STANDARD_ERRORS = 6  # chance gives this in one of 500 million comparisons


def unit_findings(own: Sequence[Column], totals: Mapping[str, Profile]) -> Iterator[Finding]:
    """Yield a finding for each of a site's columns that is on another scale than at most other sites.

    `totals` has the sum of all the sites' profiles, this site's included, by column key.
    """
    for column in own:
        total = totals.get(column_key(column.name))
        if column.kind != "number" or total is None or total.weight <= 0:
            continue
        profile = column.profile
        if not profile.weight:
            is_all_zero = column.count >= 10 and column.mean == column.squares == 0
            keeps_from_zero = (total.spread - total.size) / total.weight * STEP < math.log(0.35)
            if is_all_zero and keeps_from_zero and 2 * total.coded < total.weight and not may_be_none(column.name):
                detail = "it is 0 throughout, and far from 0 at the other sites"
                yield finding("likely-missing-code", column.name, detail, values=(0.0,))
        elif shift := _code_shift(profile, total):
            low, high = profile.low // profile.coded, profile.high // profile.coded
            detail = f"it runs from {low} to {high} here, and from {low - shift} to {high - shift} elsewhere"
            spellings = tuple((str(code), "") for code in range(low, high + 1))
            yield finding("other-coding", column.name, detail, spellings=spellings)
        elif factor := _unit_factor(profile, total):
            if is_duration(column.name) and 1 / _LEAST_FACTOR_OF_TIME < factor < _LEAST_FACTOR_OF_TIME:
                continue
            rounded = float(f"{factor:.2g}")
            yield finding("other-unit", column.name, f"its values here are about {rounded:g} times the others'")


def _stretch(own: float, total: float, squares: float, weight: float) -> float:
    """Return the factor that turns a site's distance from the mean of all sites into its distance from the others.

    The sites are taken to form two groups. The factor is 0 for a site in the larger group, which is the reference.
    """
    distance = own - total / weight
    variance = max(0.0, squares / weight - (total / weight) ** 2)
    if not distance or distance**2 < 0.8 * variance:
        return 0.0
    return 1 + variance / distance**2


def _code_shift(own: Profile, total: Profile) -> int:
    """Return by how much both ends of a site's codes are above the other sites', as 1/2 is above 0/1, or else 0."""
    is_enough = own.coded >= 30 or (own.coded >= 8 and total.coded >= 100)
    if not is_enough or total.coded < 0.5 * total.weight:
        return 0
    stretch = _stretch(own.low / own.coded, total.low, total.low_squared, total.coded)
    low = stretch * (own.low / own.coded - total.low / total.coded)
    high = stretch * (own.high / own.coded - total.high / total.coded)
    starts = {own.low // own.coded, own.low // own.coded - round(low)}  # codes start at 0 or at 1
    return round(low) if starts == {0, 1} and abs(low) > 0.9 and abs(high - low) < 0.15 else 0


def _unit_factor(own: Profile, total: Profile) -> float:
    """Return the factor by which a site's unit seems to differ from the other sites', or 0 if it seems the same."""
    stretch = _stretch(own.size / own.weight, total.size, total.size_squared, total.weight)
    if total.weight < 16 or not stretch or (own.coded and total.coded >= 0.6 * total.weight):
        return 0.0
    size, spread, lean = (STEP * each / own.weight for each in (own.size, own.spread, own.lean))
    size_gap = stretch * (size - STEP * total.size / total.weight)
    spread_gap = stretch * (spread - STEP * total.spread / total.weight)
    gap = abs(size_gap)
    if not math.log(_LEAST_FACTOR) <= gap < 200 or abs(spread_gap) > 200:
        return 0.0
    # In units of the site's own size, the others have the size `other` and the deviation `other_deviation`.
    other = math.exp(-size_gap)
    deviation, other_deviation = math.exp(spread - size), math.exp(spread - size - spread_gap)
    other_lean = lean - stretch * (lean - STEP * total.lean / total.weight)
    count = own.weight * max(0.45, 1 - own.weight / total.weight)
    if abs(lean - other_lean * other) * math.sqrt(count) < _STANDARD_ERRORS * max(deviation, other_deviation):
        return 0.0
    apart = gap / max(deviation, other_deviation / other)
    tolerance = max(min(0.4 * gap, 0.5), 0.25 * gap) + 1.5 / math.sqrt(2 * count)
    scales_alike = abs(spread_gap - size_gap) <= tolerance
    is_affine = apart >= _FAR_APART and 0.4 <= spread_gap / size_gap <= 1.6
    if is_affine or (apart >= _APART and (scales_alike or gap >= math.log(_ANY_SHAPE_FACTOR))):
        return math.exp(size_gap)
    return 0.0
