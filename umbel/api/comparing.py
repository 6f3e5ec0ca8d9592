"""Reports of finished runs, and sweeps that end in one."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from umbel.api.arguments import Overrides, PathLike
from umbel.api.result import OnRound
from umbel.common.config.overrides import dotted
from umbel.common.errors import UsageError
from umbel.common.storage.files import csv_text, write_atomic
from umbel.experiment import Source, load_experiment
from umbel.reports import compare, write_comparison, write_report
from umbel.reports.comparison import last_metrics, spread
from umbel.reports.troubles import counted
from umbel.server.folder import RunFolder
from umbel.studies.file import combinations, folder_name, label
from umbel.studies.fingerprints import DataDigests
from umbel.studies.jobs import Job, set_outdated_aside
from umbel.studies.running import run_jobs

MAX_SWEEP_RUNS = 10_000


def report(*folders: PathLike, out: PathLike | None = None) -> Path:
    """Write one run's page, or with several a comparison, and return its path. A sweep stands for its runs."""
    paths = (each for folder in folders for each in _swept(Path(folder)) or [Path(folder)])
    runs = [RunFolder.open(path) for path in dict.fromkeys(path.resolve() for path in paths)]
    if not runs:
        raise UsageError("Name at least one run folder.")
    path = Path(out or (runs[0].path / "report.html" if len(runs) == 1 else "comparison.html")).resolve()
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise UsageError(f"--out {out}: name a file that ends in .html.")
    if len(runs) == 1:
        write_report(runs[0], runs[0].config(), runs[0].status(), path)
    else:
        write_comparison(compare(runs), path)
    return path


def sweep(
    config: Source = None,
    *,
    grid: Mapping[str, Sequence[Any]] | None = None,
    seeds: int | Sequence[int] = 1,
    overrides: Overrides = None,
    out: PathLike,
    on_round: OnRound | None = None,
) -> list[dict[str, Any]]:
    """Run each combination in `grid` with each seed, and return a row for each with means and deviations.

    `seeds` is a number of them, or a list. A grid's value may be a table of keys that go together.
    A run that is in `out` already is skipped or resumed, or made again if its code or data has changed. One that
    fails leaves the others to go on.
    """
    grid = dict(grid or {})
    root = Path(out)
    seeds = range(seeds) if isinstance(seeds, int) else seeds
    if "seed" in grid or "seed" in (overrides or {}):
        raise UsageError("A sweep's seeds go in --seeds.")
    if (root / "config.toml").exists() or root.is_file():
        raise UsageError(f"{root} is a run or a file. Choose another --out.")
    if not 0 < (count := len(seeds) * math.prod(map(len, grid.values()))) <= MAX_SWEEP_RUNS:
        raise UsageError(f"This sweep has {count:,} runs. It takes from 1 to {MAX_SWEEP_RUNS:,}.")
    settings = {folder_name(label(setting) or "all"): setting for setting in combinations(grid)}
    jobs = {
        name: [
            Job(root / name / f"seed={seed}", config, {**(overrides or {}), **setting, "seed": seed}) for seed in seeds
        ]
        for name, setting in settings.items()
    }
    for name, own in jobs.items():  # so that a mistake shows now, not hours in
        for job in (job for job in own if job is own[0] or job.path.exists()):
            try:
                table = load_experiment(config, job.changes).config.table()
            except UsageError as error:
                raise UsageError(f"With {name}: {error}" if grid else str(error)) from None
            _require_free_or_same(job.path, table)
    every_job = [job for own in jobs.values() for job in own]
    data = DataDigests(root)
    set_outdated_aside(every_job, root, data)
    run_jobs(every_job, root, data, on_round=on_round)
    notes = {name: counted(job.notes() for job in own) for name, own in jobs.items()}
    if made := [job.run for job in every_job if job.has_begun()]:
        write_comparison(compare(made), root / "report.html", notes)
    unset = {key: "" for setting in settings.values() for key in setting}
    rows = [
        unset | setting | _summary(jobs[name]) | {"notes": ". ".join(notes[name])} for name, setting in settings.items()
    ]
    columns = list(dict.fromkeys(key for row in rows for key in row))
    write_atomic(
        root / "summary.csv", csv_text([columns, *([row.get(key) for key in columns] for row in rows)]).encode()
    )
    return rows


def _swept(folder: Path) -> list[Path]:
    return sorted(path.parent for path in folder.glob("*/seed=*/config.toml"))


def _require_free_or_same(path: Path, table: Mapping[str, Any]) -> None:
    if not (path / "config.toml").exists():
        RunFolder.require_free(path)
        return
    before = dotted(RunFolder(path).config().table())
    now = dotted(table)
    filled_in = {"from_data", "site_keys", *({"clients.bins", "task.test_share"} - set(now))}
    if before["clients.split"] == "by-seed":  # a migration has written these, and the run goes on with them
        filled_in |= {"clients.split", "task.subfolders", "task.other_classes"}
    if changed := [key for key in sorted({*before, *now} - filled_in) if before.get(key) != now.get(key)]:
        raise UsageError(f"{path} was run with another {changed[0]}. Choose another --out.")


def _summary(jobs: list[Job]) -> dict[str, Any]:
    runs = [job.run for job in jobs if job.is_done()]
    row: dict[str, Any] = {"runs": len(runs), "failed": len(jobs) - len(runs)}
    for name, values in last_metrics(runs).items():
        row[name], row[f"{name}_sd"] = spread(values)
    return row
