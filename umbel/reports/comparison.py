"""The report that compares runs. Runs that differ only in their seed are one group, with a mean and a spread."""

import json
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from umbel.common.config.overrides import dotted
from umbel.common.storage.metrics import EPSILONS, OF_PLUGINS, SCORED_ON, is_user_detail, spread_text
from umbel.common.storage.run_status import Record
from umbel.reports import charts
from umbel.reports.formats.page import write_template
from umbel.reports.single import quality_of, shown_settings
from umbel.reports.troubles import counted, troubles, unsound_notes
from umbel.server.folder import RunFolder


@dataclass(frozen=True)
class Group:
    """Runs that differ only in their seed, with their settings and metrics."""

    name: str
    settings: dict[str, Any]  # those in which the groups differ
    runs: list[RunFolder]
    metrics: dict[str, list[float]]  # of each run's last round, and its totals


def compare(runs: Sequence[RunFolder]) -> list[Group]:
    """Group the runs that differ only in their seed, and find the settings in which the groups differ."""
    alike: dict[str, tuple[Record, list[RunFolder]]] = {}
    for run in runs:
        settings = {key: value for key, value in dotted(shown_settings(run.config())).items() if key != "seed"}
        alike.setdefault(json.dumps(settings, sort_keys=True), (settings, []))[1].append(run)
    tables = [settings for settings, _ in alike.values()]
    keys = [
        key
        for key in dict.fromkeys(key for each in tables for key in each)
        if any(each.get(key) != tables[0].get(key) for each in tables)
    ]
    names = [_name(own) for _, own in alike.values()]
    names = [name if names.count(name) == 1 else f"{name} ({number})" for number, name in enumerate(names, 1)]
    return [
        Group(name, {key: settings.get(key) for key in keys}, own, last_metrics(own))
        for name, (settings, own) in zip(names, alike.values(), strict=True)
    ]


def write_comparison(groups: Sequence[Group], path: Path, notes: Mapping[str, list[str]] | None = None) -> None:
    """Write the page that compares groups of runs.

    `notes` has caveats by group name. A sweep gives them, since it also knows of runs that failed without a folder.
    """
    runs = [run for group in groups for run in group.runs]
    qualities = [quality_of(run.metrics(), run.status()) for run in runs]
    metrics = list(dict.fromkeys(metric for group in groups for metric in group.metrics))
    results = [
        [
            group.name,
            sum(run.ended_well() for run in group.runs),
            *(spread_text(*spread(group.metrics.get(each, []))) for each in metrics),
            ". ".join((notes or {}).get(group.name) or counted(map(troubles, group.runs))),
        ]
        for group in groups
    ]
    named = {group.name for group in groups}
    results += [
        [name, 0, *[""] * len(metrics), ". ".join(own)] for name, own in (notes or {}).items() if name not in named
    ]
    differing = [
        [key, *("" if (value := group.settings[key]) is None else value for group in groups)]
        for key in groups[0].settings
    ]
    states = [
        (
            f"{run.path.parent.name}/{run.path.name}",
            run.config().seed,
            ", ".join([run.status().get("state", ""), *unsound_notes(run.status())]),
            len(run.metrics()),
            " ".join(run.status().get("guarantee", [])[:1]),
        )
        for run in runs
    ]
    write_template(
        path,
        "runs.html",
        title=f"{len(runs)} runs compared",
        results=(["", "Runs", *(metric.replace("_", " ") for metric in metrics), "Notes"], results),
        curves=charts.curves({group.name: group.runs for group in groups}, statistics.mode(qualities)),
        names=[group.name for group in groups],
        differing=differing,
        states=states,
        unfinished=not all(run.ended_well() for run in runs),
    )


def spread(values: Sequence[float]) -> tuple[float | None, float | None]:
    """Return the mean and the standard deviation of `values`, each None if there are too few values for it."""
    return statistics.mean(values) if values else None, statistics.stdev(values) if len(values) > 1 else None


def _name(runs: Sequence[RunFolder]) -> str:
    """Name a group after its first run's folder, or after the folder in which a sweep keeps one setting's seeds."""
    return runs[0].path.parent.name if runs[0].path.name.startswith("seed=") else runs[0].path.name


def last_metrics(runs: Sequence[RunFolder]) -> dict[str, list[float]]:
    """Collect, by name, the last round's metrics and the total time and traffic of the runs that ended well."""
    found: dict[str, list[float]] = {}
    for run in runs:
        if not (run.ended_well() and (rounds := run.metrics())):
            continue
        shown = (*SCORED_ON, *OF_PLUGINS, *EPSILONS)
        own = {name: value for name, value in rounds[-1].items() if name.startswith(shown)}
        # A table has room for the users' mean and percentiles of one metric: that which picked the best model.
        headline = run.status().get("best", {}).get("figure", "").rpartition("_")[2]
        own = {name: value for name, value in own.items() if not is_user_detail(name) or name.endswith(headline)}
        own["virtual_seconds" if run.on_virtual_clock() else "seconds"] = rounds[-1]["clock"]
        if "bytes_up" in rounds[0]:
            own |= {f"MB_{way}": sum(line[f"bytes_{way}"] for line in rounds) / 1e6 for way in ("up", "down")}
        for name, value in own.items():
            found.setdefault(name, []).extend([] if value is None else [value])
    return found
