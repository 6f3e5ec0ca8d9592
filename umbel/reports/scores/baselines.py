"""The HTML report of `umbel compare`, which scores the federated, pooled and single-site models at every site."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from umbel.reports.formats.page import write_template
from umbel.reports.scores.site_results import Table, metric_text, number, site_notes, site_table
from umbel.reports.scores.validation import failure_word
from umbel.reports.troubles import unsound_notes

RIDGE_PENALTY = 1.0  # for a site whose own rows have no plain regression
_SUMMARIES = {"overall": "all together", "weighted_mean": "weighted mean", "unweighted_mean": "unweighted mean"}


def baseline_table(found: Mapping[str, Any], name: str | None = None) -> Table:
    """Return one metric of a comparison as a table, with a row for each model and a column for each site.

    `found` is the result of `umbel.compare`. `name` defaults to the task's headline metric.
    """
    federated = found["federated"]
    name = name or federated["figure"]
    summaries = [key for key in _SUMMARIES if key in federated["summary"].get(name, {})]
    header = [f"{name}: trained, tested at", *federated["sites"], *map(_SUMMARIES.__getitem__, summaries)]
    paired = _paired_name(found, name)
    needs_own_column = paired not in ("", name)  # or the differences would be of a metric that the table lacks
    if needs_own_column:
        header.append(paired)
    if paired:
        header.append(f"federated minus this{'' if paired == name else f', in {paired}'} (95% interval)")
    rows = []
    for label, results in _models(found).items():
        own = [results.get("sites", {}).get(site, {}).get("metrics", {}).get(name) for site in federated["sites"]]
        absent = failure_word(results) if "failed" in results else ""
        cells = [number(each["value"]) or "undefined" if each else absent for each in own]
        rows.append([label, *cells, *(number(results.get("summary", {}).get(name, {}).get(key)) for key in summaries)])
        if needs_own_column:
            rows[-1].append(number(results.get("overall", {}).get("metrics", {}).get(paired, {}).get("value")))
        if paired:
            gap = results.get("difference", {}).get("metrics", {}).get(paired)
            rows[-1].append(metric_text(gap and gap | {"value": gap["difference"]}))
    notes = [". ".join(unsound_notes(results)) for results in _models(found).values()]
    if any(notes):
        return [*header, "notes"], [[*row, note] for row, note in zip(rows, notes, strict=True)]
    return header, rows


def baseline_notes(found: Mapping[str, Any]) -> list[str]:
    """Return the footnotes that say why a model or its difference from the federated one is missing, or is partial."""
    notes = []
    for label, own in _models(found).items():
        if "ridge" in own:
            cause = own["ridge"].partition(". ")[0]
            notes.append(f"{label} has task.penalty = {RIDGE_PENALTY:g}, since it has no fit without. {cause}.")
        if "failed" in own:
            notes.append(f"{label}: {failure_word(own)}: {own['failed']}")
        elif "no_difference" in own:
            notes.append(f"{label} has no paired difference: {own['no_difference']}")
        elif left_out := own.get("difference", {}).get("left_out"):
            notes.append(f"The difference from {label} lacks the patients of {', '.join(left_out)}.")
    return notes


def write_baselines(found: Mapping[str, Any], path: Path) -> None:
    """Write the HTML page that compares the federated model with pooled and single-site ones, from `umbel.compare`."""
    federated = found["federated"]
    headline = federated["figure"]
    fitted = {label: own for label, own in _models(found).items() if "failed" not in own}
    write_template(
        path,
        "baselines.html",
        title="Federated, alone and pooled",
        headline=baseline_table(found),
        notes=[*site_notes(federated), *baseline_notes(found)],
        others={name: baseline_table(found, name) for name in federated["summary"] if name != headline},
        intervals={", ".join([label, *unsound_notes(own)]): site_table(own) for label, own in fitted.items()},
    )


def _paired_name(found: Mapping[str, Any], name: str) -> str:
    """Return the name under which a metric has paired differences, or "". A C-index has them only within sites."""
    known = {each for own in _models(found).values() for each in own.get("difference", {}).get("metrics", ())}
    return next((each for each in (name, f"{name}_within_sites") if each in known), "")


def _models(found: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """Return the results of `umbel.compare` by model: "federated", "pooled", and "SITE alone" for each site."""
    alone = {
        f"{site} alone, with a ridge" if "ridge" in results else f"{site} alone": results
        for site, results in found["alone"].items()
    }
    return {name: found[name] for name in ("federated", "pooled") if name in found} | alone
