"""A cohort's tables as rows of text, with the notes that belong under them, for the terminal, a page or a CSV."""

import math
from collections.abc import Callable, Iterator

from umbel.common.storage.files import csv_text
from umbel.reports.cohort.plot import survival_svg
from umbel.reports.cohort.wording import at_risk_text, log_rank_name, p_text, risk_times, time_text
from umbel.reports.formats.sections import Section, Table, named_sites
from umbel.statistics.cohort.models import Characteristic, Cohort, Summary, Survival

_WITHHELD = "withheld"
_RESOLUTIONS = {
    "exact": "",
    "grid": "Each time is rounded up to a public grid.",
    "merged": (
        "Intervals of time that held only a few patients are merged, alike at all sites. The curves are life-table "
        "estimates at the intervals' ends, and the medians are interpolated between those. A curve ends before an "
        "interval in which too many are censored for such an estimate."
    ),
}


def cohort_sections(cohort: Cohort) -> list[Section]:
    """Return the section with Table 1 and, in a study of survival, those with the curves and the numbers at risk."""
    title = f"Baseline characteristics, by {cohort.by}" if cohort.by else "Baseline characteristics"
    coverage, *notes = baseline_notes(cohort)
    declined, notes = notes[: len(cohort.declined)], notes[len(cohort.declined) :]
    if cohort.problem:
        return [Section(title, warnings=[coverage, *declined])]
    lead = [coverage, "These are all the rows that the study uses, for training and for any testing."]
    header, rows = baseline_table(cohort)
    # A bare code, such as 0 or 1, would read as a count.
    shown = [f"{cohort.by} = {name}" if name.isdigit() else name for name in header]
    sections = [
        Section(title, lead, declined, (shown, rows), notes, file="baseline.csv", csv=csv_text([header, *rows]))
    ]
    if survival := cohort.survival:
        sections.append(
            Section(
                "Survival",
                ["The Kaplan-Meier estimates cover the same rows as the baseline table, and are not adjusted."],
                table=median_table(survival),
                notes=survival_notes(cohort),
                plots={"survival.svg": survival_svg(survival, cohort.by)},
                file="median-survival.csv",
            )
        )
        sections.append(Section("Number at risk", table=at_risk_table(survival), file="number-at-risk.csv"))
    return sections


def baseline_table(cohort: Cohort) -> Table:
    """Return the header and the rows of Table 1. A row that belongs to the variable above it begins with two spaces."""
    names = ["Missing" if each.name is None else each.name for each in cohort.groups]
    header = ["Characteristic", "Overall", *names, "SMD"]
    rows = [["n", str(cohort.rows), *(str(each.rows) for each in cohort.groups), ""]]
    for each in cohort.baseline:
        if each.overall is None:
            rows.append([each.name, *[_WITHHELD] * (len(names) + 1), ""])
        else:
            rows += _variable_rows(each, each.overall)
    if sum(each.name is not None for each in cohort.groups) < 2:
        return header[:-1], [row[:-1] for row in rows]
    return header, rows


def baseline_notes(cohort: Cohort) -> list[str]:
    """Return the sentences that say whose patients the description covers, and what it withholds."""
    declined = [f"{site} is not covered: {reason}." for site, reason in cohort.declined.items()]
    if cohort.problem:
        return [f"The cohort is not described, since {cohort.problem}.", *declined]
    who = (
        f"{cohort.rows} patients"
        if cohort.rows == cohort.patients
        else f"{cohort.rows} rows of {cohort.patients} patients"
    )
    sites = named_sites(cohort.sites)
    notes = [f"The table covers {who} at {sites}." if sites else f"The table covers {who}.", *declined]
    if cohort.left_out:
        notes.append(f"The study leaves out {cohort.left_out} more row(s), which lack the outcome or a required input.")
    if cohort.complete_rows is not None:
        notes.append(f"{cohort.complete_rows} rows have all the inputs.")
    notes.append("Percentages are of the rows in which the variable is filled.")
    if (groups := sum(each.name is not None for each in cohort.groups)) > 1:
        pairs = ", averaged over the pairs of groups" if groups > 2 else ""
        notes.append(f"SMD is the absolute standardised difference{pairs}.")
    for reason in dict.fromkeys(each.withheld for each in cohort.baseline if each.withheld):
        names = ", ".join(each.name for each in cohort.baseline if each.withheld == reason)
        notes.append(f"Withheld, since {reason}: {names}.")
    if any(each.overall and not all(each.overall.levels.values()) for each in cohort.baseline):
        notes.append(
            "A level is withheld if a group has only a few patients with it, or if it would give such a count away."
        )
    return notes


def median_table(survival: Survival) -> Table:
    """Return each group's size, events and median time with its interval."""
    rows = []
    for curve in survival.curves:
        times = (curve.median, curve.median_lower, curve.median_upper)
        # A curve on a grid may end before the follow-up does, so it can't show that the median is never reached.
        later = "not reached" if survival.resolution == "exact" else f"over {time_text(max(curve.times, default=0))}"
        median, lower, upper = (later if time is None else time_text(time) for time in times)
        cell = median if curve.median_lower is None else f"{median} ({lower} to {upper})"
        rows.append([curve.group, str(curve.rows), str(curve.total_events), cell])
    return ["Group", "n", "Events", f"Median {survival.time} (95% CI)"], rows


def at_risk_table(survival: Survival) -> Table:
    """Return each group's number at risk, at the times that the plot marks."""
    times = risk_times(survival)
    rows = [[curve.group, *(at_risk_text(survival, curve, time) for time in times)] for curve in survival.curves]
    return [survival.time, *map(time_text, times)], rows


def survival_notes(cohort: Cohort) -> list[str]:
    """Return the sentences with the log-rank test, and with how the curves were made."""
    if (survival := cohort.survival) is None:
        return []
    notes = []
    if test := survival.log_rank:
        notes.append(
            f"{log_rank_name(test)}: χ² = {test.chi_squared:.2f} on {test.degrees_of_freedom} df, {p_text(test)}."
        )
    elif cohort.rows != cohort.patients:
        notes.append("There are no intervals and no test, since those hold only for one row of each patient.")
    elif len(survival.curves) > 1:
        notes.append("There is no log-rank test, since no site has an event while two groups are at risk.")
    notes.append(_RESOLUTIONS[survival.resolution])
    return list(filter(None, notes))


def _variable_rows(variable: Characteristic, overall: Summary) -> Iterator[list[str]]:
    summaries = [overall, *variable.groups]
    smd = "" if variable.smd is None else f"{variable.smd:.3f}"

    def row(label: str, cell: Callable[[Summary], str], last: str = "") -> list[str]:
        return [label, *map(cell, summaries), last]

    if variable.kind == "number":
        # The deviation gets about three digits, and the other numbers as many decimals as it.
        digits = max(0, 2 - math.floor(math.log10(overall.std or abs(overall.mean or 0) or 1)))
        yield row(f"{variable.name}, mean (SD)", lambda each: _mean(each, digits), smd)
        if overall.quartiles:
            yield row("  median (quartiles)", lambda each: _median(each, digits))
    elif variable.kind == "binary":
        yield row(f"{variable.name} = {variable.counted}, n (%)", lambda each: _share(each, "1"), smd)
    else:
        yield row(f"{variable.name}, n (%)", lambda each: "", smd)
        for level in overall.levels:
            yield [f"  {level}", *(_share(each, level) for each in summaries), ""]
    if overall.missing:
        yield row("  missing", lambda each: str(each.missing))


def _mean(summary: Summary, digits: int) -> str:
    if summary.mean is None:
        return ""
    mean = _decimal(summary.mean, digits)
    return mean if summary.std is None else f"{mean} ({summary.std:.{digits}f})"


def _median(summary: Summary, digits: int) -> str:
    if summary.quartiles is None:
        return ""
    lower, median, upper = (_decimal(each, digits) for each in summary.quartiles)
    return f"{median} ({lower} to {upper})"


def _decimal(number: float, digits: int) -> str:
    """Return a number with a true minus sign, since a spreadsheet takes a cell that begins with "-" for a formula."""
    return f"{number:z.{digits}f}".replace("-", "\N{MINUS SIGN}")


def _share(summary: Summary, level: str) -> str:
    if (share := summary.levels[level]) is None:
        return _WITHHELD
    return str(share.count) if share.percent is None else f"{share.count} ({share.percent:.1f})"
