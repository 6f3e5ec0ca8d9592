"""Federated statistics of a table: each column described at each site and overall."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from umbel.api.arguments import Overrides, PathLike, require_page_name
from umbel.common.config.schema import Config
from umbel.common.config.settings import Settings
from umbel.common.errors import UsageError, as_run_error
from umbel.data.tables.checks.draft import draft_keys
from umbel.data.tables.dialect import column_key
from umbel.data.tables.disagreements import disagreements
from umbel.data.tables.frames import ENDINGS
from umbel.defaults import Surveyor
from umbel.experiment import Source, read_experiment
from umbel.privacy.units import privacy_of
from umbel.reports.cohort import write_cohort_tables
from umbel.reports.statistics import write_statistics
from umbel.server.cohort import simulated_cohort
from umbel.statistics.cohort.models import Cohort
from umbel.statistics.cohort.rows import HasCohort
from umbel.tasks.context import build_task
from umbel.tasks.tables.survey import simulated_survey, table_task

_OF_A_FINDING = ("code", "column", "where", "found", "remedy", "stops")


def stats(
    config: Source,
    *,
    by: str | None = None,
    overrides: Overrides = None,
    coordinator: PathLike | None = None,
    out: PathLike | None = None,
) -> dict[str, Any]:
    """Describe each column of a table at each site and overall, and list the problems that Umbel finds in it.

    Call this before training. A problem (a finding) that would stop a run, such as an id among the inputs, is only
    listed here.

    The result has the keys `columns` (over all sites), `sites` (each site's rows and columns), `findings`,
    `disagreements` (how the sites differ) and `draft` (lines of TOML that declare the columns, to confirm).
    With `by`, or for a study of survival, it also has `cohort`: the baseline table and any survival curves.

    Args:
        config: An experiment whose task reads a table, or the path of the table itself.
        by: The column by which the cohort is described. It takes the place of `task.by`.
        overrides: Settings to change, under dotted keys as `--set` has them, such as `{"train.lr": 0.1}`.
        coordinator: The coordinator's folder, to ask the real sites. Without it the sites are simulated.
        out: An HTML file to write the tables and charts to. The cohort's CSV and SVG files are written beside it.

    Example:
        found = umbel.stats("heart.csv", by="disease", out="statistics.html")
        print(found["findings"], found["draft"])
    """
    if out is not None:
        require_page_name(out)
    if not isinstance(config, Mapping | None) and str(config).lower().endswith(ENDINGS):
        config = {"task": {"name": "tabular", "path": str(config)}, "clients": {"count": 1}}
    if by is not None:
        overrides = {**(overrides or {}), "task.by": by}
    settings = read_experiment(config, overrides).config
    if not privacy_of(settings).lets_leave("statistics"):
        raise UsageError(
            "Statistics have no noise, so a private run goes by the public task.ranges in their place. To see them "
            "outside any guarantee, set privacy.unit=none.",
            code="statistics-under-privacy",
        )
    survey: Surveyor = simulated_survey
    if coordinator is not None:
        from umbel.deployment.coordinator import CoordinatorFolder
        from umbel.deployment.submission import real_survey

        survey = partial(real_survey, CoordinatorFolder(Path(coordinator)))
    with as_run_error():
        task = table_task(build_task(settings))
        summaries = survey(settings, task, False)
    accept = task.accept or ()
    names = {column_key(each.name): each.name for each in summaries.overall}
    found = {
        "columns": {each.name: each.described() for each in summaries.overall},
        "sites": {
            site: {
                "rows": columns[0].count + columns[0].missing if columns else None,
                "columns": {names[column_key(each.name)]: each.described() for each in columns},
            }
            for site, columns in summaries.sites.items()
        },
        "findings": [
            {key: getattr(each, key) for key in _OF_A_FINDING} | {"accepted": each.stops and each.is_accepted(accept)}
            for each in summaries.findings
        ],
        "disagreements": [
            each._asdict() for each in disagreements(summaries.overall, summaries.sites, summaries.findings)
        ],
        "draft": draft_keys(summaries.overall, summaries.findings, Settings.table(task)),
    }
    is_event_unclear = any(each.code in ("unknown-event-code", "event-or-censoring") for each in summaries.findings)
    if not is_event_unclear and (cohort := _cohort(settings, coordinator)) is not None:
        found["cohort"] = cohort.model_dump(mode="json")
        if out is not None:
            write_cohort_tables(cohort, Path(out).parent, prefix=f"{Path(out).stem}-")
    if out is not None:
        write_statistics(found, Path(out))
        if coordinator is not None:
            from umbel.deployment.records.statistics_pages import keep_page

            keep_page(CoordinatorFolder(Path(coordinator)).state, Path(out), found)
    return found


def _cohort(settings: Config, coordinator: PathLike | None) -> Cohort | None:
    """Return the study's cohort if the user has named its groups or the study is of survival, and otherwise None."""
    task = build_task(settings)
    if not (isinstance(task, HasCohort) and task.cohort_design().is_requested):
        return None
    with as_run_error():
        if coordinator is None:
            return simulated_cohort(settings, task)
        from umbel.deployment.coordinator import CoordinatorFolder
        from umbel.deployment.submission import real_cohort

        return real_cohort(CoordinatorFolder(Path(coordinator)), settings)
