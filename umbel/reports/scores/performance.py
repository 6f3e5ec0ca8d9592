"""A model's pooled results as sentences, rows of text and files, for the terminal, the report and the model card."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from umbel.common.config.schema import Config
from umbel.common.storage.files import csv_text, write_atomic
from umbel.metrics.differences import Differences
from umbel.metrics.performance import PERFORMANCE_NAME, Performance, Subgroup, read_performance
from umbel.reports.formats.sections import Table
from umbel.reports.scores.curves import calibration_svg, roc_svg
from umbel.reports.scores.site_results import metric_text, number
from umbel.tasks.base import Task
from umbel.tasks.scored import ScoredTask, decision_for

if TYPE_CHECKING:
    from umbel.server.folder import RunFolder

FILES = ("roc.svg", "calibration.svg", "subgroups.csv")
_MISSING = "(missing)"


def write_performance(folder: Path, performance: Performance | None) -> None:
    """Store the results with their plots and their table of subgroups, and remove any such file of earlier results."""
    texts = ["", "", "", ""]
    if performance:
        subgroups = subgroups_csv(performance) if performance.subgroups else ""
        texts = [roc_svg(performance), calibration_svg(performance), subgroups, performance.model_dump_json() + "\n"]
    for name, text in zip((*FILES, PERFORMANCE_NAME), texts, strict=True):
        if text:
            write_atomic(folder / name, text.encode(errors="replace"))
        else:
            (folder / name).unlink(missing_ok=True)


def metric_table(performance: Performance) -> Table:
    """Return a header, and a row for each metric with its interval."""
    rows = [[_label(name), metric_text(each.entry())] for name, each in performance.metrics.items()]
    return ["Metric", "Value (95% interval)"], rows


def without_repeats(scores: Mapping[str, float | None], run: "RunFolder", number: int) -> dict[str, float | None]:
    """Return the scores of the round `number`, but for those that the pooled results have with intervals."""
    performance = read_performance(run.path)
    if performance is None or performance.round != number:
        return dict(scores)

    def is_repeated(name: str, value: float | None) -> bool:
        if (pooled := performance.metrics.get(name.removeprefix("site_").removeprefix("test_"))) is None:
            return False
        if name.startswith("site_test_" if performance.sites else "test_"):
            return True
        # The server may hold the same test examples as the sites, or others.
        if value is None or pooled.value is None:
            return value is pooled.value
        return name.startswith("test_") and math.isclose(value, pooled.value, rel_tol=2e-3, abs_tol=1e-3)

    return {name: value for name, value in scores.items() if not is_repeated(name, value)}


def subgroup_table(performance: Performance, names: Sequence[str] | None = None) -> Table:
    """Return a header, and a row for each subgroup with the named metrics, or else with all."""
    names = [name for name in performance.metrics if names is None or name in names]
    rows = []
    for each in performance.subgroups:
        cells = [metric_text(each.metrics[name].entry()) if name in each.metrics else "" for name in names]
        rows.append([each.column, _level(each), "withheld" if each.n is None else str(each.n), *cells])
    return ["Column", "Subgroup", "n", *map(_label, names)], rows


def subgroup_notes(performance: Performance) -> list[str]:
    """Return the footnotes to the table of subgroups, which say what is missing from it and why."""
    notes = [f"{each.column} = {_level(each)} {note}." for each in performance.subgroups if (note := _note(each))]
    undefined: dict[tuple[str, str], dict[str, None]] = {}
    for each in performance.subgroups:
        for name, metric in each.metrics.items():
            if metric.undefined:
                undefined.setdefault((each.column, metric.undefined), {})[name] = None
    return notes + [
        f"Where {', '.join(names)} by {column} is undefined, {why}." for (column, why), names in undefined.items()
    ]


def subgroups_csv(performance: Performance) -> str:
    """Return subgroups.csv, which has a row for each subgroup and metric."""
    rows: list[Sequence[object]] = [("column", "subgroup", "n", "metric", "value", "low", "high", "note")]
    for each in performance.subgroups:
        first = (each.column, _level(each), each.n)
        for name, metric in each.metrics.items():
            rows.append([*first, name, metric.value, metric.low, metric.high, metric.undefined or _note(each)])
        if not each.metrics:
            rows.append([*first, "", None, None, None, _note(each)])
    return csv_text(rows)


def difference_table(differences: Differences) -> Table:
    """Return a header, and a row for each metric with both models' values and their difference."""
    rows = []
    for name, each in differences.metrics.items():
        gap = metric_text({"value": each.difference, "low": each.low, "high": each.high})
        p_value = "" if each.p_value is None else "<0.001" if each.p_value < 0.001 else f"{each.p_value:.3f}"
        rows.append([_label(name), number(each.first), number(each.second), gap, p_value])
    return ["Metric", "This model", "The other", "Difference (95% interval)", "p"], rows


def difference_notes(differences: Differences) -> list[str]:
    """Return the footnotes to the table of differences: the thresholds, and what is missing."""
    pairs = zip(("This model", "The other"), differences.thresholds, strict=True)
    notes = [f"{whose}: {threshold.sentence()}" for whose, threshold in pairs if threshold]
    notes += [f"{site} is left out: {reason}." for site, reason in differences.left_out.items()]
    if differences.withheld:
        notes.append(f"Left out, since a site keeps their sums back: {', '.join(differences.withheld)}.")
    return notes


def threshold_sentences(run: "RunFolder", config: Config, task: Task, number_of_round: int | None) -> list[str]:
    """Return what a model card says of the threshold of `task`, and of the run's own if an export has changed it."""
    if not isinstance(task, ScoredTask):
        stored = read_performance(run.path)
        return [stored.threshold.sentence()] if stored and stored.threshold else []
    if (used := task.decision()) is None:
        return []
    of_run = decision_for(config.task.options.get("threshold"), run.picked_threshold(number_of_round), used.positive)
    if of_run.value in (None, used.value):
        return [used.sentence()]
    return [used.sentence(), f"The results below are at the run's own threshold, {of_run.value}."]


def _note(subgroup: Subgroup) -> str:
    if subgroup.note:
        return f"is withheld: {subgroup.note}"
    if subgroup.left_out:
        return f"lacks the patients of {', '.join(subgroup.left_out)}, kept back for policy.min_cell_size"
    return ""


def _level(subgroup: Subgroup) -> str:
    return _MISSING if subgroup.level is None else subgroup.level


def _label(name: str) -> str:
    return name.replace("_", " ")
