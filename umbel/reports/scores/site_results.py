"""Each site's results as tables of text, for the report, the terminal and the model card."""

from collections.abc import Mapping
from typing import Any

from umbel.metrics.performance import Decision
from umbel.reports.formats.sections import Section
from umbel.reports.formats.sections import Table as Table

# The metrics that a table of several sites or subgroups has room for.
MAIN_METRICS = ("auroc", "sensitivity", "specificity", "rmse", "r2", "c_index", "c_index_within_sites")
_NAMES = {
    "auroc": "AUROC",
    "brier": "Brier score",
    "c index": "C-index",
    "c index within sites": "C-index within sites",
    "mae": "Mean absolute error",
    "n": "n",
    "npv": "Negative predictive value",
    "ppv": "Positive predictive value",
    "r2": "R²",
    "rmse": "Root mean squared error",
}
_FEW_SITES = 30
_SUMMARIES = {
    "overall": "all examples together",
    "weighted_mean": "mean, weighted by n",
    "unweighted_mean": "mean, unweighted",
}


def site_table(results: Mapping[str, Any], names: list[str] | None = None) -> Table:
    """Return a header and rows: one for each site, then the pooled metrics, the sites' means and the worst site.

    Args:
        results: The contents of sites.json.
        names: The metrics to show. By default, all.
    """
    summary = results["summary"]
    pooled = _pooled(results)
    names = [name for name in summary | pooled["metrics"] if names is None or name in names]
    summaries = [summary.get(name, {}) for name in names]
    rows = [_row(site, own, names) for site, own in results["sites"].items()]
    if any(name in pooled["metrics"] for name in names):
        rows.append(_row(_SUMMARIES["overall"], pooled, names))
    for key, label in _SUMMARIES.items():
        if key != "overall" and any(key in each for each in summaries):
            rows.append([label, "", *(number(each.get(key)) for each in summaries)])
    worst = [f"{number(each['worst'])} at {each['worst_site']}" if "worst" in each else "" for each in summaries]
    if any(worst):
        rows.append(["worst site", "", *worst])
    return ["Site", "n", *(name.replace("_", " ") for name in names)], rows


def _pooled(results: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the metrics over all sites' examples together from sites.json: its `overall`, or else summary values."""
    values = {name: {"value": own["overall"]} for name, own in results["summary"].items() if "overall" in own}
    return results.get("overall") or {"metrics": values}


def _row(label: str, scored: Mapping[str, Any], names: list[str]) -> list[str]:
    count = "" if scored.get("n") is None else str(scored["n"])
    return [label, count, *(metric_text(scored.get("metrics", {}).get(name)) for name in names)]


def as_seen_by(results: Mapping[str, Any], site: str) -> dict[str, Any]:
    """Return the part of sites.json that `site` may read: its own results and the totals, and no other site's name."""
    covered = _pooled(results).get("sites", ())
    others = {name: own for name, own in results["sites"].items() if name != site}
    seen = {
        "round": results["round"],
        "sites": {name: own for name, own in results["sites"].items() if name == site},
        "summary": {
            name: {key: own[key] for key in _SUMMARIES if key in own} for name, own in results["summary"].items()
        },
        "unheard": results["unheard"],
        "unscored": sum("metrics" not in own and name not in covered for name, own in others.items()),
    }
    if "threshold" in results:
        seen["threshold"] = results["threshold"]
    if overall := results.get("overall"):
        seen["overall"] = {
            **overall,
            "sites": [name for name in covered if name == site],
            "other_sites": sum(name != site for name in covered),
            "other_sites_missing": len(others.keys() - set(covered)),
        }
    return seen


def site_notes(results: Mapping[str, Any]) -> list[str]:
    """Return the footnotes to the table of each site's test scores, which say what is missing from it and why."""
    notes = _pooled_notes(results)
    covered = _pooled(results).get("sites", ())
    told = {name for own in results["sites"].values() for name in own.get("metrics", {})}
    if told and "sensitivity" in _pooled(results)["metrics"].keys() - told:
        notes.append(
            "With secure aggregation each site rounds its own metrics to two digits. It gives no sensitivity, "
            "specificity, predictive value or F1 of its own, since those would show its counts."
        )
    for site, own in results["sites"].items():
        if "note" in own and site in covered:
            notes.append(f"{site} is in the totals, and has no scores of its own here: {own['note']}.")
        elif "note" in own:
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


def _pooled_notes(results: Mapping[str, Any]) -> list[str]:
    """Return sentences on which sites the pooled metrics cover, if not all, and on those that are undefined."""
    if not (overall := results.get("overall")):
        return []
    notes = []
    if results["sites"].keys() - set(overall["sites"]) or results["unheard"] or overall.get("other_sites_missing"):
        covered = list(overall["sites"][:_FEW_SITES])
        if unnamed := len(overall["sites"]) - len(covered) + overall.get("other_sites", 0):
            covered.append(f"{unnamed} other site(s)")
        notes.append(
            f'The row "{_SUMMARIES["overall"]}" covers only the patients of {", ".join(covered) or "no site"}.'
        )
    for name, each in overall["metrics"].items():
        if "undefined" in each:
            notes.append(f"{name} is undefined for all examples together: {each['undefined']}.")
    return notes


def site_sections(results: Mapping[str, Any], *, main_only: bool = False) -> tuple[list[Section], list[Section]]:
    """Return a report's section on each site's results, and a section to fold away if that one is not the whole table.

    The first has only the summaries if the sites are many, and only the `MAIN_METRICS` with `main_only`.
    """
    if not results:
        return [], []
    header, rows = whole = site_table(results)
    if main_only and (
        main := [name for name in MAIN_METRICS if name in results["summary"] | _pooled(results)["metrics"]]
    ):
        header, rows = site_table(results, main)
    lead = [f"The model of round {results['round']} on each site's own test examples, with 95% intervals."]
    if "threshold" in results:
        lead.append(Decision(**results["threshold"]).sentence())
    notes = site_notes(results)[:_FEW_SITES]
    shown_notes = notes
    if (count := len(results["sites"])) > _FEW_SITES:
        rows, shown_notes = rows[count:], _pooled_notes(results)
    table = list(map(metric_name, header)), rows
    shown = Section("Each site's results", lead, table=table, notes=shown_notes, file="site-results.csv")
    if (header, rows) == whole:
        return [shown], []
    table = list(map(metric_name, whole[0])), whole[1]
    title = f"Every metric at {count} sites"
    return [shown], [Section(title, table=table, notes=notes[len(shown_notes) :], file="site-results-all.csv")]


def metric_name(name: str) -> str:
    """Return a metric's name as a paper has it, such as "AUROC"."""
    name = name.replace("_", " ")
    return _NAMES.get(name) or name[:1].upper() + name[1:]


def number(value: float | None) -> str:
    """Return a metric's value as text for a table, with three decimals or four significant digits."""
    if value is None:
        return ""
    return f"{value:.3f}" if 0.01 <= abs(value) < 10 or not value else f"{value:.4g}"


def metric_text(metric: Mapping[str, Any] | None) -> str:
    """Return a metric of sites.json with its interval, as in "0.814 (0.790 to 0.836)"."""
    if metric is None or metric["value"] is None:
        return "undefined" if metric else ""
    interval = f" ({number(metric['low'])} to {number(metric['high'])})" if metric.get("low") is not None else ""
    return number(metric["value"]) + interval
