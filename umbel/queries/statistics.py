"""The queries for the statistics of the sites' tables, which the server needs before it can build a model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from pydantic import ValidationError

from umbel.client.policy import least_sizes
from umbel.client.policy.refusal import Refusal
from umbel.client.policy.site_sets import remember_sites, require_hidden_peers
from umbel.client.records.descriptions import has_small_changes, without_small_changes
from umbel.client.records.store import storage_errors
from umbel.client.request import AdmittedRun, SiteRequest
from umbel.common.errors import WireError
from umbel.common.failures import DataError, Failure
from umbel.common.round import Answer, AnswerPart, Contribution, Member, PlanQuery, Query, Summands
from umbel.common.wire.binary import Bytes
from umbel.common.wire.details import Introduction
from umbel.common.wire.frames import Action, Reply
from umbel.data.tables import totals
from umbel.data.tables.summary import Column, Description, summarise
from umbel.metrics import patients_of
from umbel.privacy.ledger import Void
from umbel.privacy.units import privacy_of
from umbel.queries.join import introduction_of
from umbel.statistics.cohort.rows import HasCohort
from umbel.tasks.base import Data
from umbel.tasks.context import build_task
from umbel.tasks.splits.partition import Indices
from umbel.tasks.splits.subset import subset
from umbel.tasks.tables.survey import checked_rows, shares_of, table_task
from umbel.tasks.tables.task import TableTask

_MOST_CELLS = 200  # of a column's histogram


class Describe(PlanQuery):
    """Sends sites the run's settings, and asks each for the counts, moments and histograms of its table's columns.

    A site describes its whole table, so the server can't choose rows. Under secure aggregation it sends only the
    columns' names, kinds and categories, and the server then asks for the statistics' sum with `TableTotals`.
    """

    action = Action.SURVEY
    parts: ClassVar[Mapping[str, AnswerPart]] = {
        "introduction": AnswerPart(("settings",), optional=True),
        "outline": AnswerPart(("statistics",), optional=True),
        "columns": AnswerPart(("statistics",), adds=True, optional=True),
    }

    @classmethod
    def answer(cls, request: SiteRequest) -> Answer:
        site = request.site
        run = request.host.admit_sent_plan(request)
        table = own_table(run, site)
        require_hidden_peers(run.plan, run.settings)
        columns = own_columns(run, *table)
        request.host.keep_sent_plan(request)
        outline = Description(site=site, columns=totals.outline(columns), least=run.settings.policy.min_cell_size)
        parts = {
            "introduction": introduction_of(request, run).encode(),
            "outline": outline.model_dump_json().encode(),
            "columns": Description(site=site, columns=columns).model_dump_json().encode(),
        }
        return Answer(Contribution([site], parts), voids=Void.STATISTICS)

    def read(self, site: Member, reply: Reply) -> Contribution:
        raw = super().read(site, reply).parts
        parts = {
            "introduction": Introduction.decode(raw["introduction"]),
            "outline": read_description(raw["outline"]),
            "columns": read_description(raw["columns"]) if raw["columns"] else None,
        }
        return Contribution([site.name], parts)


class TableTotals(Query):
    """Collects the counts and moments of the sites' tables by secure aggregation, for the columns in `outline`."""

    action = Action.TABLE_TOTALS
    parts: ClassVar[Mapping[str, AnswerPart]] = {"totals": AnswerPart(("statistics",), adds=True)}
    summed = "all"

    def __init__(self, outline: Sequence[Column]) -> None:
        self._outline = outline

    def summands(self) -> Summands:
        return {"totals": torch.from_numpy(totals.pack([], self._outline))}

    def sum_parameters(self) -> bytes:
        return Description(columns=list(self._outline)).model_dump_json().encode()

    @classmethod
    def answer(cls, request: SiteRequest) -> Answer:
        outline = read_description(request.sum_parameters).columns
        run = request.admitted()
        integers = totals.pack(own_columns(run, *own_table(run, request.site)), outline)
        with storage_errors():
            remember_sites(run.plan, run.settings)
        contribution = Contribution([request.site], {"totals": {"totals": torch.from_numpy(integers)}})
        decoded = [
            column.model_dump(mode="json", exclude={"cells", "exact"}) for column in totals.unpack(integers, outline)
        ]
        return Answer(contribution, voids=Void.STATISTICS, legend={"columns": decoded})


def read_description(raw: Bytes) -> Description:
    try:
        return Description.model_validate_json(bytes(raw))
    except ValidationError:
        raise WireError("its list of columns can't be read") from None


def own_table(run: AdmittedRun, site: str, *, for_statistics: bool = True) -> tuple[TableTask, Data, Indices]:
    """Return the run's task, its table and the site's rows in it, or refuse if nothing about them may leave.

    The rows are all of the site's, or for its statistics the `described_rows`. If the server could choose rows, it
    could subtract one answer from another and get a patient's record.
    """
    plan = run.plan
    settings = run.settings
    if not privacy_of(plan).lets_leave("statistics"):
        raise Refusal("privacy.unit: statistics have no noise, so a private study gets none; set task.ranges")
    if plan.clients.split != "folds" and not settings.pooled:
        raise Refusal("clients.split: a stored run has its statistics already")
    task = table_task(build_task(plan, settings.task))
    if (for_statistics or task.needs_statistics) and not settings.policy.allows("statistics"):
        raise Refusal("policy.figures: this site tells no statistics; set task.public=true, with task.ranges")
    data = checked_rows(task, task.all_rows())
    if not settings.pooled and data.providers is None and not task.one_row_per_patient:
        raise DataError(
            f"{type(task).__name__}.rows names no patients, so the least sizes would count rows. Give Data.providers, "
            "or set task.one_row_per_patient = true in site.toml.",
            Failure.PATIENTS_UNKNOWN,
        )
    if settings.pooled:
        return task, data, shares_of(data, plan).get(site, np.arange(0))
    if for_statistics:
        data = described_rows(task, data, settings.policy.min_cell_size)
    return task, data, np.arange(len(data))


def described_rows(task: TableTask, data: Data, least: int) -> Data:
    """Return a real site's table, less the rows that the study leaves out if those belong to under `least` patients.

    The statistics of all the rows, less the sums of a fit or of the cohort, would otherwise be those patients' records.
    """
    if not isinstance(task, HasCohort):
        return data
    used = task.used_rows()
    if not 0 < least_sizes.count(patients_of(data, np.flatnonzero(~used))) < least:
        return data
    kept = subset(data, np.flatnonzero(used))
    return replace(kept, providers=kept.ids) if data.providers is data.ids else kept


def own_columns(run: AdmittedRun, task: TableTask, data: Data, rows: Indices) -> list[Column]:
    """Return the statistics of the columns of what `own_table` has returned, within the site's least sizes."""
    patients = patients_of(data, rows)
    least = run.settings.policy.min_cell_size
    if least_sizes.count(patients) < least:
        return []
    identifiers = task.identifier_columns(data)
    frame = data.examples.iloc[rows]
    columns = summarise(frame, identifiers, patients=patients, least=least, most=_MOST_CELLS, for_masked_total=True)
    if path := _descriptions_path(run):
        columns = without_small_changes(path, columns, data, least)
    # Among pinned peers the site adds exact counts, as it does to Table 1. If one of those two totals lacked a few of
    # its patients, their difference would be the count that the site has hidden.
    if run.disclosure.least_in_sums == 1:
        return columns
    return [column.model_copy(update={"unhidden": None}) for column in columns]


def differs_by_a_few(run: AdmittedRun, task: TableTask) -> bool:
    """Return whether the study's rows at a real site differ by a few patients from those that it has described."""
    if (path := _descriptions_path(run)) is None:
        return False
    least = run.settings.policy.min_cell_size
    return has_small_changes(path, described_rows(task, task.all_rows(), least), least)


def _descriptions_path(run: AdmittedRun) -> Path | None:
    """Return the file with the site's earlier statistics, or None if the site keeps no such record."""
    folds = run.plan.clients.folds_path
    if folds is None or run.settings.policy.min_cell_size == 1:
        return None
    return run.settings.state_path / "described" / folds.with_suffix(".safetensors").name
