"""The page of `umbel stats`."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from umbel.reports.cohort import cohort_html
from umbel.reports.distributions import distribution
from umbel.reports.page import SHOWN_ROWS, folded, table, tag, write_page
from umbel.reports.site_results import Table, number
from umbel.statistics.cohort.models import Cohort

_CHARTS = 60  # the most columns that get a chart
_SHOWN_CATEGORIES = 12


def column_table(columns: Mapping[str, Mapping[str, Any]], first: str = "Column") -> Table:
    """Return a header and a row of summary statistics for each named data column. `first` is the first heading."""
    rows = [
        [
            f"{name} (before a few patients changed)" if own.get("outdated") else name,
            "withheld" if own["count"] is None else str(own["count"]),
            f"over {own['missing_over']} cells" if "missing_over" in own else f"{own['missing_share'] or 0:.0%}",
            number(own["mean"]),
            number(own["std"]),
            _values(own),
        ]
        for name, own in columns.items()
    ]
    return [first, "Count", "Missing", "Mean", "Deviation", "Median (quartiles), or categories"], rows


def finding_table(findings: Sequence[Mapping[str, Any]]) -> Table:
    """Return a header and a row for each finding in the result of `umbel.stats`."""
    rows = []
    for each in findings:
        effect = "Accepted" if each["accepted"] else "Stops a run" if each["stops"] else "Note"
        place = f"{each['where']}: " if each["where"] else ""
        rows.append([each["code"], effect, f"{place}{each['found']} {each['remedy']}".strip()])
    return ["Code", "Effect", "What"], rows


def write_statistics(found: Mapping[str, Any], path: Path) -> None:
    """Write the page of tables and charts from the result of `umbel.stats`."""
    sites = found["sites"]
    problems = [(each["column"], ", ".join(each["sites"]), each["detail"]) for each in found["disagreements"]]
    lead = f"{len(found['columns'])} columns at {len(sites)} sites." if sites else "Totals from a secure sum."
    parts = [
        tag("p", lead),
        tag("h2", "Findings"),
        table(*finding_table(found["findings"])) if found["findings"] else tag("p", "None."),
        folded("A draft of the keys that declare the columns", tag("pre", found["draft"])),
        cohort_html(Cohort.model_validate(found["cohort"])) if "cohort" in found else "",
        tag("h2", "Where sites disagree") if sites else "",
        table(["Column", "Sites", "What"], problems) if problems else "",
        tag("p", "Nowhere that shows.") if sites and not problems else "",
        tag("h2", "All sites"),
        table(*column_table(found["columns"])),
    ]
    for place, (name, overall) in enumerate(itertools.islice(found["columns"].items(), SHOWN_ROWS)):
        own = {site: each["columns"][name] for site, each in sites.items() if name in each["columns"]}
        chart = distribution(name, overall, own) if place < _CHARTS else ""
        each_site = folded("Each site", table(*column_table(own, "Site")), is_open=len(own) <= 6) if own else ""
        parts.append(tag("h2", name) + chart + each_site if chart or each_site else "")
    write_page(path, "Statistics", parts)


def _values(column: Mapping[str, Any]) -> str:
    """Describe a column's values in one cell: its quartiles, its commonest categories, or why neither is shown."""
    if "median" in column:
        quartiles = f"{column['median']:.4g} ({column['p25']:.4g} to {column['p75']:.4g})"
        return quartiles if column["exact"] else f"about {quartiles}"
    if column["kind"] != "category":
        if column["kind"] == "number" and column["mean"] is None:
            return "withheld: at some site, all but a few patients have one value"
        return {"text": "free text", "identifier": "names patients", "mixed": "numbers and text"}.get(
            column["kind"], ""
        )
    commonest = sorted(column["categories"].items(), key=lambda pair: -pair[1])
    shown = [f"{label} {count}" for label, count in commonest[:_SHOWN_CATEGORIES]]
    rest = column["withheld"] + sum(count for _, count in commonest[_SHOWN_CATEGORIES:])
    return ", ".join([*shown, f"others {rest}"] if rest else shown)
