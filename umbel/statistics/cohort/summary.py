"""The description of a cohort, from the total of the sites' sums or, in a simulation, from the rows themselves."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from umbel.data.tables.dialect import column_key
from umbel.data.tables.frames import is_numeric
from umbel.data.tables.preprocessing import Encoding
from umbel.statistics.cohort.baseline import characteristic
from umbel.statistics.cohort.models import Characteristic, Cohort, Group, Survival
from umbel.statistics.cohort.outline import Outline, combined, outline_of
from umbel.statistics.cohort.rows import CohortRows, Design
from umbel.statistics.cohort.sums import Sums, sums_of
from umbel.statistics.cohort.survival import Floats, kaplan_meier, log_rank, merged_counts, public_grid, safe_cuts

EVERYONE = "All"  # the name of the one curve of a cohort without groups


def cohort_from(
    total: Sums, outline: Outline, design: Design, sites: Sequence[str], grid: Floats, cuts: Sequence[int] | None
) -> Cohort:
    """Return the cohort that the `total` of these sites' `sums_of` describes."""
    rows = total["rows"]
    places = {each.name: str(place) for place, each in enumerate(outline.summed)}
    baseline = [
        Characteristic(name=each.name, kind="number" if each.kind == "empty" else each.kind, withheld=each.withheld)
        if each.withheld
        else characteristic(each, total[places[each.name]], rows, outline.least)
        for each in outline.variables
    ]
    for each in baseline:
        if design.event and column_key(each.name) == column_key(design.event):
            each.counted = design.event_value
    groups = [
        Group(name=name, rows=int(size)) for name, size in zip([*outline.groups, None], rows, strict=True) if size
    ]
    patients, left_out, complete = total["sizes"].tolist()
    cohort = Cohort(
        sites=list(sites),
        rows=int(rows.sum()),
        patients=patients,
        left_out=left_out,
        complete_rows=complete if outline.tells_complete else None,
        by=design.by,
        by_site=design.by_site,
        least=outline.least,
        groups=groups if outline.groups else [],
        baseline=baseline,
    )
    if cuts is not None:
        cohort.survival = _survival(total, outline, design, max(1, len(sites)), grid, cuts)
        events, censored = total["intervals"][:, :2].sum((0, 2)).tolist()
        cohort.outcomes = {"event": events, "censored": censored}
    elif design.classes:
        cohort.outcomes = _class_counts(cohort, design.classes)
    return cohort


def pooled_cohort(rows: CohortRows, design: Design, *, exact: bool) -> Cohort:
    """Return the cohort of a simulation, which has all the sites' rows and applies no least sizes.

    With `exact` it also has what no sum gives: quartiles, and curves at the rows' own times unless a grid is set.
    """
    means = {
        column_key(str(name)): Encoding(name=str(name), mean=float(column.mean()))
        for name, column in rows.frame.items()
        if is_numeric(column) and column.notna().any()
    }
    design = replace(design, encodings={**means, **design.encodings})
    outline = combined({"": outline_of(rows, design)}, design)
    used = rows.take(rows.used)
    grid = public_grid(design.time_grid, outline.horizon)
    at_own_times = exact and not design.time_grid
    if at_own_times and used.times is not None:
        grid = np.unique(used.times)
    cuts = None if rows.times is None else range(len(grid))
    sites = [] if used.sites is None else np.unique(used.sites).tolist()
    cohort = cohort_from(sums_of(rows, outline, grid, cuts), outline, design, sites, grid, cuts)
    if at_own_times and cohort.survival:
        cohort.survival.resolution = "exact"
    if exact:
        _add_quartiles(cohort, used, outline)
    return cohort


def _survival(
    total: Sums, outline: Outline, design: Design, strata: int, grid: Floats, cuts: Sequence[int]
) -> Survival:
    counts = total["intervals"]
    if outline.least > 1 and len(cuts) == len(grid):  # a secure sum's total can have small counts still
        fine = counts[:, :2]

        def can_split(first: int, cut: int, end: int) -> bool:
            halves = np.array([fine[:, :, first : cut + 1].sum(2), fine[:, :, cut + 1 : end].sum(2)])
            return not ((halves > 0) & (halves < outline.least)).any()

        cuts = safe_cuts(len(grid), can_split)
        counts = merged_counts(fine, grid, cuts)
    resolution: Literal["grid", "merged"] = "grid" if len(cuts) == len(grid) else "merged"
    curves = [
        kaplan_meier(name, grid[list(cuts)], own, merged=resolution == "merged")
        for name, own in zip(outline.groups or [EVERYONE], counts, strict=False)
    ]
    if total["sizes"][0] < total["rows"].sum():  # the bands and the test hold only for one row of each patient
        no_band: dict[str, object] = {"lower": [], "upper": [], "median_lower": None, "median_upper": None}
        curves = [each.model_copy(update=no_band) for each in curves]
        return Survival(time=design.time or "", resolution=resolution, curves=curves, log_rank=None)
    test = log_rank(total["log_rank"], strata) if "log_rank" in total else None
    return Survival(time=design.time or "", resolution=resolution, curves=curves, log_rank=test)


def _class_counts(cohort: Cohort, target: str) -> dict[str, int]:
    if column_key(cohort.by or "") == column_key(target):
        return {each.name: each.rows for each in cohort.groups if each.name is not None}
    for each in cohort.baseline:
        if column_key(each.name) == column_key(target) and each.overall and all(each.overall.levels.values()):
            return {label: share.count for label, share in each.overall.levels.items() if share}
    return {}


def _add_quartiles(cohort: Cohort, rows: CohortRows, outline: Outline) -> None:
    codes = rows.group_codes(outline.groups)
    for each in cohort.baseline:
        if each.kind == "number" and each.overall and each.overall.count:
            numbers = rows.frame[each.name].to_numpy(np.float64, na_value=np.nan)
            parts = [numbers, *(numbers[codes == code] for code in range(len(each.groups)))]
            for summary, part in zip([each.overall, *each.groups], parts, strict=True):
                if summary.count:
                    summary.quartiles = tuple(np.nanquantile(part, [0.25, 0.5, 0.75]).tolist())
