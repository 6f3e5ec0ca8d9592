"""The table, the CSV file and the page of a cross-validation, or of a validation that leaves out each site in turn."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from umbel.common.storage.files import csv_text, write_atomic
from umbel.reports.formats.page import write_template
from umbel.reports.scores.site_results import Table, metric_text

_MEAN = "mean, weighted by n"
_LEADING = 3  # the metrics that the first table has room for
_SHOWN_FIRST = ("auroc", "calibration_intercept", "calibration_slope", "rmse", "mae", "r2")
_DESIGNS = {
    "cross-validation": (
        "Cross-validation",
        "Each row tests, on one fold of the patients, a model that was trained on the other folds. A patient's rows "
        "are all in one fold.",
        "The mean's interval is for the average result of these models on new patients of the same sites. It leaves "
        "out how much a model would change with other training patients, which matters in a small study.",
    ),
    "leave-one-out": (
        "Each site left out",
        "Each row tests, on all of one site's patients, a model that was trained at the other sites.",
        "The mean's interval is for the average result at these sites. A further site may differ from the mean by as "
        "much as these sites do.",
    ),
}


def validation_table(found: Mapping[str, Any], *, every_metric: bool = False) -> Table:
    """Return a row for each test set and one for their mean, with the leading metrics and their 95% intervals."""
    names = _metric_names(found)[: None if every_metric else _LEADING]
    counts = ["n", "events"] if any(own.get("events") is not None for own in found["tests"].values()) else ["n"]
    rows = []
    for label, own in _results(found):
        sizes = ["" if own.get(key) is None else str(own[key]) for key in counts]
        cells = [metric_text(own["metrics"].get(name)) if "metrics" in own else failure_word(own) for name in names]
        rows.append([label, *sizes, *cells])
    return ["tested on", *counts, *(name.replace("_", " ") for name in names)], rows


def validation_notes(found: Mapping[str, Any]) -> list[str]:
    """Return the footnotes of the table: what is missing from it and why, and which threshold was used."""
    tests = found["tests"]
    labels: dict[str, list[str]] = {}
    for label, own in tests.items():
        notes = [f"{failure_word(own)}: {own['failed']}"] if "failed" in own else list(own["notes"])
        undefined = [name for name, each in own.get("metrics", {}).items() if each["value"] is None]
        if undefined:
            notes.append(f"undefined here, and so not in the mean: {', '.join(undefined)}")
        for note in notes:
            labels.setdefault(f"{note.rstrip('.')}.", []).append(label)
    lines = [f"{'Every row' if len(own) == len(tests) else ', '.join(own)}: {note}" for note, own in labels.items()]
    if "mean" not in found:
        lines.append("There is no mean, since a row has no results or no count of its examples.")
    return lines


def failure_word(results: Mapping[str, Any]) -> str:
    """Return what stands in a table's cell for a model that doesn't exist."""
    return "no fit" if results.get("no_fit") else "failed"


def write_validation(found: Mapping[str, Any], folder: Path) -> None:
    """Write the CSV file and the page, which are named after the design."""
    design = found["design"]
    lines: list[list[Any]] = [["tested_on", "n", "events", "metric", "value", "lower", "upper", "note"]]
    for label, own in _results(found):
        if "failed" in own:
            lines.append([label, *[None] * 6, f"{failure_word(own)}: {own['failed']}"])
        for name, each in own.get("metrics", {}).items():
            cells = [each.get(key) for key in ("value", "low", "high", "undefined")]
            lines.append([label, own["n"], own["events"], name, *cells])
    write_atomic(folder / f"{design}.csv", csv_text(lines).encode(errors="replace"))
    title, lead, meaning = _DESIGNS[design]
    write_template(
        folder / f"{design}.html",
        "validation.html",
        title=title,
        lead=lead,
        leading=validation_table(found),
        notes=[meaning, *validation_notes(found)],
        whole=validation_table(found, every_metric=True),
    )


def _results(found: Mapping[str, Any]) -> list[tuple[str, Mapping[str, Any]]]:
    return [*found["tests"].items(), *([(_MEAN, found["mean"])] if "mean" in found else [])]


def _metric_names(found: Mapping[str, Any]) -> list[str]:
    """Return the names of all the metrics, with the task's headline first, and then those that a paper reports."""
    names = dict.fromkeys(name for own in found["tests"].values() for name in own.get("metrics", ()))
    headline = [name for name in names if name.startswith(found["figure"])]
    return list(dict.fromkeys([*headline, *(name for name in _SHOWN_FIRST if name in names), *names])) or [
        found["figure"]
    ]
