"""The page of `umbel stats`."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from umbel.reports.cohort import cohort_sections
from umbel.reports.distributions import distribution
from umbel.reports.formats.page import write_template
from umbel.reports.formats.rendering import SHOWN_ROWS
from umbel.reports.formats.sections import Table
from umbel.reports.scores.site_results import number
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
    columns = []
    for place, (name, overall) in enumerate(itertools.islice(found["columns"].items(), SHOWN_ROWS)):
        own = {site: each["columns"][name] for site, each in found["sites"].items() if name in each["columns"]}
        chart = distribution(name, overall, own) if place < _CHARTS else ""
        columns.append((name, chart, column_table(own, "Site")))
    write_template(
        path,
        "statistics.html",
        title="Statistics",
        found=found,
        findings=finding_table(found["findings"]),
        cohort=cohort_sections(Cohort.model_validate(found["cohort"])) if "cohort" in found else [],
        disagreements=[(each["column"], ", ".join(each["sites"]), each["detail"]) for each in found["disagreements"]],
        overall=column_table(found["columns"]),
        columns=columns,
    )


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
