"""Running a study from its file to its table."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from umbel.api.arguments import Overrides, PathLike
from umbel.api.result import OnRound
from umbel.api.runs import showing_cause
from umbel.common.config.settings import parse
from umbel.common.errors import UsageError, as_run_error
from umbel.common.storage.files import exclusive
from umbel.experiment import Source, load_experiment
from umbel.server.folder import RunFolder
from umbel.studies.file import StudyFile, plan_lines, read_study
from umbel.studies.fingerprints import DataDigests
from umbel.studies.jobs import Job, set_outdated_aside
from umbel.studies.page import write_study_page
from umbel.studies.results import judge, note_twins, warn_of_missing_metric
from umbel.studies.running import run_jobs, usual_workers
from umbel.studies.tables import write_tables

logger = logging.getLogger(__name__)


@showing_cause()
def study(
    file: Source,
    *,
    out: PathLike,
    overrides: Overrides = None,
    rows: Sequence[str] = (),
    seeds: int | Sequence[int] | None = None,
    workers: int | None = None,
    ray: str | None = None,
    on_round: OnRound | None = None,
) -> list[dict[str, Any]]:
    """Run a study, write its tables and charts into `out`, and return the lines of table.csv.

    `file` is a study file, the name of one that ships with Umbel, or a mapping. `overrides` go over its `set`, and
    `rows` and `seeds` narrow it. `workers` is the number of runs side by side, by default one for each GPU or core.
    `ray` runs them on a Ray cluster at that address, or with "local" on one that is started here. With `on_round` they
    run one after another in this process.

    Give `out` again to go on. A run whose settings, code or data have changed is moved aside and made again.
    """
    root = Path(out).resolve()
    if (root / "config.toml").exists() or root.is_file():
        raise UsageError(f"{root} is a run or a file. Choose another --out.")
    if (on_round and (ray or (workers or 1) > 1)) or (ray and workers):
        raise UsageError("Give only one of workers, ray and on_round.")
    settings, base = read_study(file)
    if seeds is not None:
        settings = settings.model_copy(update={"seeds": parse(StudyFile, {"seeds": seeds}).seeds})
    lines = plan_lines(settings, base, root, dict(overrides or {}), rows)
    candidates = [candidate for line in lines for candidate in line.candidates]
    for candidate in candidates:
        _try(candidate.jobs[0], root)
    jobs = [job for candidate in candidates for job in candidate.jobs]
    for job in jobs:
        if not job.has_begun():
            RunFolder.require_free(job.path)
    with exclusive(root, "Another study"):
        data = DataDigests(root)
        set_outdated_aside(jobs, root, data)
        workers = 1 if on_round else workers or usual_workers([job for job in jobs if not job.is_done()])
        check = partial(warn_of_missing_metric, metric=settings.report.metric)
        run_jobs(jobs, root, data, workers=workers, ray=ray, on_round=on_round, on_done=check)
        judged = [judge(line, settings.report) for line in lines]
        note_twins(judged)
        for criterion in dict.fromkeys(each.criterion for each in judged):
            logger.info("%s", criterion)
        write_tables(judged, root)
        write_study_page(judged, settings.report, root)
    return [each.cells for each in judged]


def _try(job: Job, root: Path) -> None:
    """Resolve a job's experiment, so that a mistake shows now and not hours in."""
    try:
        with as_run_error():
            load_experiment(job.source, job.changes)
    except UsageError as error:
        raise UsageError(f"With {job.path.parent.relative_to(root)}: {error}") from None
