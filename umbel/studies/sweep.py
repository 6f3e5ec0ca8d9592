"""`umbel sweep`: run every combination of some settings, and report all the last round's metrics for each."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from umbel.api.arguments import Overrides, PathLike
from umbel.api.result import OnRound
from umbel.common.errors import UsageError
from umbel.experiment import Source
from umbel.reports import compare, write_comparison
from umbel.reports.comparison import last_metrics, spread
from umbel.reports.troubles import counted
from umbel.studies.file import folder_name, label
from umbel.studies.jobs import Job
from umbel.studies.plan import combinations, require_run_count
from umbel.studies.probes import Probes
from umbel.studies.runner import open_runner
from umbel.studies.table.files import write_records
from umbel.studies.unrecorded import require_same_run


def sweep(
    config: Source = None,
    *,
    grid: Mapping[str, Sequence[Any]] | None = None,
    seeds: int | Sequence[int] = 1,
    overrides: Overrides = None,
    out: PathLike,
    on_round: OnRound | None = None,
) -> list[dict[str, Any]]:
    """Run every combination of some settings with each seed, and return a summary row for each combination.

    A row has the mean and the standard deviation (`NAME_sd`) of the last round's metrics. The rows also go into
    summary.csv, and charts into report.html. A run that fails is noted in its row, and the other runs go on.

    Args:
        config: The experiment: a recipe's name, a TOML file or a mapping. None is the recipe `digits`.
        grid: The values to try for each dotted key. A value may be a table of keys that go together.
        seeds: A number of seeds from 0, or a list of seeds.
        overrides: Settings to change for every run, under dotted keys.
        out: The sweep's folder. Give the same folder again to go on, as with `study`.
        on_round: Called after each round with that round's line of metrics.jsonl and the number of rounds planned.

    Example:
        rows = umbel.sweep("digits", grid={"train.lr": [0.01, 0.1]}, seeds=3, out="sweep")
        print([(row["train.lr"], row["test_accuracy"]) for row in rows])
    """
    grid = dict(grid or {})
    root = Path(out).resolve()
    seeds = range(seeds) if isinstance(seeds, int) else seeds
    if "seed" in grid or "seed" in (overrides or {}):
        raise UsageError("A sweep's seeds go in --seeds.", code="seed-as-setting")
    require_run_count(len(seeds) * math.prod(map(len, grid.values())))
    settings = {folder_name(label(setting) or "all"): setting for setting in combinations(grid)}
    jobs = {
        name: [
            Job(root / name / f"seed={seed}", config, {**(overrides or {}), **setting, "seed": seed}) for seed in seeds
        ]
        for name, setting in settings.items()
    }
    every_job = [job for own in jobs.values() for job in own]
    with open_runner(root, on_round) as runner:
        for job in every_job:
            require_same_run(job)
        runner.run(every_job)
        probes = Probes()
        notes = {
            name: counted(job.notes() for job in own) + _notes_on(own[0], settings[name], probes)
            for name, own in jobs.items()
        }
        if made := [job.run for job in every_job if job.has_begun()]:
            write_comparison(compare(made), root / "report.html", notes)
        unset = {key: "" for setting in settings.values() for key in setting}
        rows = [
            unset | setting | _summary(jobs[name]) | {"notes": ". ".join(notes[name])}
            for name, setting in settings.items()
        ]
        write_records(root / "summary.csv", rows)
    return rows


def _notes_on(job: Job, setting: Mapping[str, Any], probes: Probes) -> list[str]:
    """Return what a reader should know of a setting's scores: which keys did nothing, and which model they are of."""
    if not job.is_done():
        return []
    notes = [f"{key} has no effect, since nothing reads it" for key in sorted(probes.unread(job, setting))]
    if probes.has_own_models(job):
        notes.append(
            "each site has a model of its own, which only the site_* metrics score. Any test_* metric is the global "
            "model's"
        )
    return notes


def _summary(jobs: list[Job]) -> dict[str, Any]:
    """Return the counts of finished and failed runs of one setting, and each metric's mean and deviation."""
    runs = [job.run for job in jobs if job.is_done()]
    row: dict[str, Any] = {"runs": len(runs), "failed": len(jobs) - len(runs)}
    for name, values in last_metrics(runs).items():
        row[name], row[f"{name}_sd"] = spread(values)
    return row
