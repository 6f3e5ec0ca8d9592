"""The page of `umbel compare`: where a model was trained, against where it was tested."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from umbel.reports.page import folded, table, tag, write_page
from umbel.reports.site_results import Table, number, site_notes, site_table

_SUMMARIES = {"overall": "all together", "weighted_mean": "weighted mean", "unweighted_mean": "unweighted mean"}


def baseline_table(found: Mapping[str, Any], name: str | None = None) -> Table:
    """Return one metric, by default the task's headline, with a row for each model and a column for each site."""
    federated = found["federated"]
    name = name or federated["figure"]
    summaries = [key for key in _SUMMARIES if key in federated["summary"].get(name, {})]
    rows = []
    for label, results in _models(found).items():
        own = [results.get("sites", {}).get(site, {}).get("metrics", {}).get(name) for site in federated["sites"]]
        cells = [number(each["value"]) or "undefined" if each else "failed" * ("failed" in results) for each in own]
        rows.append([label, *cells, *(number(results.get("summary", {}).get(name, {}).get(key)) for key in summaries)])
    return [f"{name}: trained, tested at", *federated["sites"], *map(_SUMMARIES.__getitem__, summaries)], rows


def write_baselines(found: Mapping[str, Any], path: Path) -> None:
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
        *(folded(label, table(*site_table(own))) for label, own in _models(found).items() if "failed" not in own),
    ]
    write_page(path, "Federated, alone and pooled", parts)


def _models(found: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    alone = {f"{site} alone": results for site, results in found["alone"].items()}
    return {name: found[name] for name in ("federated", "pooled") if name in found} | alone
