"""The HTML report of `umbel compare`, which scores the federated, pooled and single-site models at every site."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from umbel.reports.page import folded, table, tag, write_page
from umbel.reports.site_results import Table, number, site_notes, site_table
from umbel.reports.troubles import unsound_notes

_SUMMARIES = {"overall": "all together", "weighted_mean": "weighted mean", "unweighted_mean": "unweighted mean"}


def baseline_table(found: Mapping[str, Any], name: str | None = None) -> Table:
    """Return one metric of a comparison as a table, with a row for each model and a column for each site.

    `found` is the result of `umbel.compare`. `name` defaults to the task's headline metric.
    """
    federated = found["federated"]
    name = name or federated["figure"]
    summaries = [key for key in _SUMMARIES if key in federated["summary"].get(name, {})]
    header = [f"{name}: trained, tested at", *federated["sites"], *map(_SUMMARIES.__getitem__, summaries)]
    rows = []
    for label, results in _models(found).items():
        own = [results.get("sites", {}).get(site, {}).get("metrics", {}).get(name) for site in federated["sites"]]
        absent = "failed" if "failed" in results else ""
        cells = [number(each["value"]) or "undefined" if each else absent for each in own]
        rows.append([label, *cells, *(number(results.get("summary", {}).get(name, {}).get(key)) for key in summaries)])
    notes = [". ".join(unsound_notes(results)) for results in _models(found).values()]
    if any(notes):
        return [*header, "notes"], [[*row, note] for row, note in zip(rows, notes, strict=True)]
    return header, rows


def write_baselines(found: Mapping[str, Any], path: Path) -> None:
    """Write the HTML page that compares the federated model with pooled and single-site ones, from `umbel.compare`."""
    federated = found["federated"]
    headline = federated["figure"]
    parts = [
        tag("p", "Every model has the same preprocessing and settings, and is tested on the same patients."),
        table(*baseline_table(found)),
        *(tag("p", note) for note in site_notes(federated)),
        *(tag("p", f"{label} failed: {own['failed']}") for label, own in _models(found).items() if "failed" in own),
        tag("h2", "Other metrics"),
        *(folded(name, table(*baseline_table(found, name))) for name in federated["summary"] if name != headline),
        tag("h2", "With 95% intervals"),
    ]
    for label, own in _models(found).items():
        if "failed" not in own:
            parts.append(folded(", ".join([label, *unsound_notes(own)]), table(*site_table(own))))
    write_page(path, "Federated, alone and pooled", parts)


def _models(found: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """Return the results of `umbel.compare` by model: "federated", "pooled", and "SITE alone" for each site."""
    alone = {f"{site} alone": results for site, results in found["alone"].items()}
    return {name: found[name] for name in ("federated", "pooled") if name in found} | alone
