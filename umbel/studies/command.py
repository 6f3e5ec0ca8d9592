"""`umbel study`: running a study, from its file to its table."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from umbel.api.arguments import Overrides, PathLike
from umbel.api.result import OnRound
from umbel.api.runs import showing_cause
from umbel.common.config.settings import parse
from umbel.common.errors import UsageError
from umbel.experiment import Source
from umbel.studies.file import StudyFile, folder_name, read_study
from umbel.studies.jobs import Job
from umbel.studies.plan import Line, plan_lines, require_rows
from umbel.studies.runner import open_runner
from umbel.studies.table.files import write_tables
from umbel.studies.table.lines import best_by_folds
from umbel.studies.table.outcomes import warn_of_missing_metric
from umbel.studies.table.page import write_parts_page, write_study_page
from umbel.studies.table.results import Results, tabulate


class _Part(NamedTuple):
    """One table of a study, with the folder that its runs and files go into. Most studies have only one."""

    settings: StudyFile
    folder: Path
    lines: list[Line]


def study(
    file: Source,
    *,
    out: PathLike,
    overrides: Overrides = None,
    data: PathLike | None = None,
    rows: Sequence[str] = (),
    seeds: int | Sequence[int] | None = None,
    workers: int | None = None,
    ray: str | None = None,
    on_round: OnRound | None = None,
) -> list[dict[str, Any]]:
    """Run a set of experiments that compares methods, write its tables and charts, and return the lines of table.csv.

    Each named variant (a row) is run with each combination of settings and each seed. A run that fails is noted in its
    row, and the other runs go on. A line has `best` set if it is bold in the table. If the study has several parts,
    each line names its own under `part`. docs/studies.md describes the file and the tables.

    Args:
        file: A study file, the name of a study that ships with Umbel, or a mapping of the same keys.
        out: The study's folder. Give the same folder again to go on: finished runs are kept, and a run whose settings,
            code or data have changed is moved to outdated/ and made again.
        overrides: Settings to change for every run, under dotted keys. They take precedence over the study's `set`.
        data: A folder in which to look for the experiment's `task.path`, by its name.
        rows: Run only the rows with these names.
        seeds: A number of seeds from 0, or a list of seeds, in place of the file's.
        workers: The number of runs side by side. Default: one for each GPU, or else for each core.
        ray: The address of a Ray cluster to run on, or "local" to start one here.
        on_round: Called after each round with that round's line of metrics.jsonl and the number of rounds planned. The
            runs then go one after another in this process.

    Example:
        rows = {"FedAvg": {}, "FedProx": {"algorithm.name": "fedprox"}}
        lines = umbel.study({"experiment": "digits", "seeds": 3, "rows": rows}, out="results")
        print([(line["row"], line["test_accuracy"]) for line in lines])
    """
    chosen: dict[str, Any] = {"overrides": overrides, "data": data, "rows": rows, "seeds": seeds}
    tables = run_study(file, out=out, **chosen, workers=workers, ray=ray, on_round=on_round)
    return [{"part": name, **line} if name else line for name, results in tables.items() for line in results.rows]


@showing_cause()
def run_study(
    file: Source,
    *,
    out: PathLike,
    overrides: Overrides,
    data: PathLike | None,
    rows: Sequence[str],
    seeds: int | Sequence[int] | None,
    workers: int | None,
    ray: str | None,
    on_round: OnRound | None = None,
) -> dict[str, Results]:
    """Do the work of `study`, and return each part's results by its name. The name is "" if there are no parts."""
    root = Path(out).resolve()
    if (on_round and (ray or (workers or 1) > 1)) or (ray and workers):
        raise UsageError("Give only one of workers, ray and on_round.", code="bad-arguments")
    whole, base = read_study(file)
    parts = whole.parts or {"": whole}
    require_rows(rows, [name for part in parts.values() for name in part.rows or ["all"]])
    planned = {}
    for name, part in parts.items():
        own_rows = [row for row in rows if row in (part.rows or ["all"])]
        if rows and not own_rows:
            continue
        if seeds is not None:
            part = part.model_copy(update={"seeds": parse(StudyFile, {"seeds": seeds}).seeds})
        folder = root / folder_name(name) if whole.parts else root
        lines = plan_lines(part, base, folder, dict(overrides or {}), own_rows, None if data is None else Path(data))
        planned[name] = _Part(part, folder, lines)
    with open_runner(root, on_round) as runner:
        run = partial(runner.run, workers=1 if on_round else workers, ray=ray)
        _make_runs(list(planned.values()), run)
        tables = {name: _write_results(part) for name, part in planned.items()}
        if whole.parts:
            write_parts_page(tables, root)
    return tables


def _make_runs(parts: Sequence[_Part], run: Callable[..., None]) -> None:
    """Make a study's runs. Of the settings that cross-validation tries, only the best is scored on the test split."""

    def check(job: Job) -> None:
        part = next(part for part in parts if job.path.is_relative_to(part.folder))
        warn_of_missing_metric(job, part.settings.report)

    candidates = [candidate for part in parts for line in part.lines for candidate in line.candidates]
    run([job for candidate in candidates for job in candidate.folds or candidate.jobs], on_done=check)
    best = [
        line.candidates[best_by_folds(line, part.settings.report)]
        for part in parts
        for line in part.lines
        if line.candidates[0].folds
    ]
    run([job for candidate in best for job in candidate.jobs], on_done=check)


def _write_results(part: _Part) -> Results:
    """Read the runs of one part of a study, and write its tables and its page."""
    results = tabulate(part.lines, part.settings)
    write_tables(results, part.folder)
    write_study_page(results, part.folder)
    return results
