"""`umbel study`: running a study, from its file to its table."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from umbel.api.arguments import Overrides, PathLike
from umbel.api.result import OnRound
from umbel.api.runs import showing_cause
from umbel.common.config.settings import parse
from umbel.common.errors import UsageError
from umbel.experiment import Source
from umbel.studies.file import StudyFile, plan_lines, read_study
from umbel.studies.page import write_study_page
from umbel.studies.results import judge, note_identical_runs, warn_of_missing_metric
from umbel.studies.runner import open_runner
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
    """Run a set of experiments that compares methods, write its tables and charts, and return the lines of table.csv.

    Each named variant (a row) is run with each combination of settings and each seed. A run that fails is noted in its
    row, and the other runs go on.

    Args:
        file: A study file, the name of a study that ships with Umbel, or a mapping of the same keys.
        out: The study's folder. Give the same folder again to go on: finished runs are kept, and a run whose settings,
            code or data have changed is moved to outdated/ and made again.
        overrides: Settings to change for every run, under dotted keys. They take precedence over the study's `set`.
        rows: Run only the rows with these names.
        seeds: A number of seeds from 0, or a list of seeds, in place of the file's.
        workers: The number of runs side by side. Default: one for each GPU, or else for each core.
        ray: The address of a Ray cluster to run on, or "local" to start one here.
        on_round: Called after each round with that round's line of metrics.jsonl and the number of rounds planned. The
            runs then go one after another in this process.
    """
    root = Path(out).resolve()
    if (on_round and (ray or (workers or 1) > 1)) or (ray and workers):
        raise UsageError("Give only one of workers, ray and on_round.", code="bad-arguments")
    settings, base = read_study(file)
    if seeds is not None:
        settings = settings.model_copy(update={"seeds": parse(StudyFile, {"seeds": seeds}).seeds})
    lines = plan_lines(settings, base, root, dict(overrides or {}), rows)
    jobs = [job for line in lines for candidate in line.candidates for job in candidate.jobs]
    with open_runner(root, on_round) as runner:
        check = partial(warn_of_missing_metric, metric=settings.report.metric)
        runner.run(jobs, workers=1 if on_round else workers, ray=ray, on_done=check)
        judged = [judge(line, settings.report) for line in lines]
        note_identical_runs(judged)
        for criterion in dict.fromkeys(each.criterion for each in judged):
            logger.info("%s", criterion)
        write_tables(judged, root)
        write_study_page(judged, settings.report, root)
    return [each.cells for each in judged]
