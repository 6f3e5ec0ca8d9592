"""Each site's results as tables of text, for the report, the terminal and the model card."""

from collections.abc import Mapping
from typing import Any

from umbel.reports.page import folded, table, tag

Table = tuple[list[str], list[list[str]]]
_FEW_SITES = 30
_SUMMARIES = {
    "overall": "all examples together",
    "weighted_mean": "mean, weighted by n",
    "unweighted_mean": "mean, unweighted",
}


def site_table(results: Mapping[str, Any], names: list[str] | None = None) -> Table:
    """Return a row for each site, and then the labelled summaries. `names` picks among the metrics."""
    summary = results["summary"]
    names = [name for name in summary if names is None or name in names]
    rows = [
        [
            site,
            "" if own.get("n") is None else str(own["n"]),
            *(_cell(own.get("metrics", {}).get(name)) for name in names),
        ]
        for site, own in results["sites"].items()
    ]
    for key, label in _SUMMARIES.items():
        if any(key in summary[name] for name in names):
            rows.append([label, "", *(number(summary[name].get(key)) for name in names)])
    worst = [
        f"{number(own['worst'])} at {own['worst_site']}" if "worst" in (own := summary[name]) else "" for name in names
    ]
    if any(worst):
        rows.append(["worst site", "", *worst])
    return ["Site", "n", *(name.replace("_", " ") for name in names)], rows


def as_seen_by(results: Mapping[str, Any], site: str) -> dict[str, Any]:
    """Return the results that one site may be given: its own, and the totals with no other site's name or number."""
    others = [own for name, own in results["sites"].items() if name != site]
    return {
        "round": results["round"],
        "sites": {name: own for name, own in results["sites"].items() if name == site},
        "summary": {
            name: {key: own[key] for key in _SUMMARIES if key in own} for name, own in results["summary"].items()
        },
        "unheard": results["unheard"],
        "unscored": sum("metrics" not in own for own in others),
    }


def site_notes(results: Mapping[str, Any]) -> list[str]:
    """Return a sentence for each thing that the table lacks."""
    notes = []
    for site, own in results["sites"].items():
        if "note" in own:
            notes.append(f"{site} gave no scores: {own['note']}.")
        for name, each in own.get("metrics", {}).items():
            if "undefined" in each:
                notes.append(f"{name} is undefined at {site}, and not in the means: {each['undefined']}.")
    for name, own in results["summary"].items():
        if lacks := own.get("overall_lacks"):
            notes.append(
                f"The overall {name} lacks {lacks} example(s), whose class is too rare at their site to tell of."
            )
    if results.get("unscored"):
        notes.append(f"{results['unscored']} other site(s) gave no scores, and are not in the totals.")
    if results["unheard"]:
        notes.append(f"{results['unheard']} site(s) were not in the run at its end, and gave no scores.")
    return notes


def site_section(results: Mapping[str, Any]) -> str:
    if not results:
        return ""
    header, rows = site_table(results)
    count = len(results["sites"])
    lead = f"The model of round {results['round']} on each site's own test examples, with 95% intervals."
    notes = "".join(tag("p", note) for note in site_notes(results)[:_FEW_SITES])
    if count <= _FEW_SITES:
        return tag("h2", "Each site's results") + tag("p", lead) + table(header, rows) + notes
    inner = table(header, rows[count:]) + folded(f"{count} sites", table(header, rows[:count]) + notes)
    return tag("h2", "Each site's results") + tag("p", lead) + inner


def number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.3f}" if 0.01 <= abs(value) < 10 or not value else f"{value:.4g}"


def _cell(metric: Mapping[str, Any] | None) -> str:
    if metric is None or metric["value"] is None:
        return "undefined" if metric else ""
    interval = f" ({number(metric['low'])} to {number(metric['high'])})" if "low" in metric else ""
    return number(metric["value"]) + interval
