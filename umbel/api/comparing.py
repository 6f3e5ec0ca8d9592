"""Reports of finished runs, and sweeps that end in one."""

import itertools
import logging
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from umbel.api.arguments import Overrides, PathLike
from umbel.api.result import OnRound
from umbel.api.runs import resume, simulate
from umbel.common.config.overrides import dotted
from umbel.common.errors import RunError, UsageError
from umbel.common.storage.files import csv_text, safe_name, write_atomic
from umbel.experiment import Source, load_experiment
from umbel.server.folder import RunFolder
from umbel.server.report import compare, write_comparison, write_report
from umbel.server.report.comparison import last_metrics, spread

logger = logging.getLogger(__name__)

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
    A run that is in `out` already is skipped or resumed. One that fails leaves the others to go on.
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
    plans: dict[Path, dict[str, Any]] = {}
    settings = {}
    for values in itertools.product(*grid.values()):
        setting = dotted(dict(zip(grid, values, strict=True)))
        settings[name := _folder_name(setting)] = setting
        plans |= {root / name / f"seed={seed}": {**(overrides or {}), **setting, "seed": seed} for seed in seeds}
    for path, changes in plans.items():  # so that a mistake shows now, not hours in
        if changes["seed"] == seeds[0] or path.exists():
            try:
                table = load_experiment(config, changes).config.table()
            except UsageError as error:
                raise UsageError(f"With {path.parent.name}: {error}" if grid else str(error)) from None
            _require_free_or_same(path, table)
    for number, (path, changes) in enumerate(plans.items(), 1):
        started = (path / "config.toml").exists()
        done = started and RunFolder(path).ended_well()
        logger.info("%d/%d  %s%s", number, len(plans), path.relative_to(root), ": finished before" * done)
        try:
            if not started:
                simulate(config, overrides=changes, out=path, on_round=on_round)
            elif not done:
                resume(path, on_round=on_round)
        except RunError as error:
            logger.warning("It failed, and the sweep goes on: %s", error)
    if made := [RunFolder(path) for path in plans if path.exists()]:
        write_comparison(compare(made), root / "report.html")
    unset = {key: "" for setting in settings.values() for key in setting}
    rows = [
        unset | setting | _summary([path for path in plans if path.parent.name == name])
        for name, setting in settings.items()
    ]
    columns = list(dict.fromkeys(key for row in rows for key in row))
    write_atomic(
        root / "summary.csv", csv_text([columns, *([row.get(key) for key in columns] for row in rows)]).encode()
    )
    return rows


def _swept(folder: Path) -> list[Path]:
    return sorted(path.parent for path in folder.glob("*/seed=*/config.toml"))


def _folder_name(setting: Mapping[str, Any]) -> str:
    name = ",".join(f"{key}={value}" for key, value in setting.items()) or "all"
    return name if re.fullmatch(r"\w[\w.,=+-]{,150}", name, re.ASCII) else safe_name(name)


def _require_free_or_same(path: Path, table: Mapping[str, Any]) -> None:
    if not (path / "config.toml").exists():
        RunFolder.require_free(path)
        return
    before = dotted(RunFolder(path).config().table())
    now = dotted(table)
    filled_in = {"from_data", *({"clients.bins", "task.test_share"} - set(now))}
    if changed := [key for key in sorted({*before, *now} - filled_in) if before.get(key) != now.get(key)]:
        raise UsageError(f"{path} was run with another {changed[0]}. Choose another --out.")


def _summary(paths: list[Path]) -> dict[str, Any]:
    runs = [run for run in map(RunFolder, paths) if run.ended_well()]
    row: dict[str, Any] = {"runs": len(runs), "failed": len(paths) - len(runs)}
    for name, values in last_metrics(runs).items():
        row[name], row[f"{name}_sd"] = spread(values)
    return row
