"""The queries that describe a study's cohort: its baseline table and survival curves. docs/cohort.md has the method.

A site first says what it can tell, with `CohortOutline`. In a study of survival it then says where its intervals of
time may end, with `CohortCuts`. Only `CohortSums` carries counts and moments. The groups and the grid of times follow
from the plan that the site's operator has approved, so the server can't choose rows.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, ClassVar, TypeVar

import numpy as np
import torch
from pydantic import Field, ValidationError

from umbel.client.records.cohorts import ReleasedSets
from umbel.client.request import AdmittedRun, SiteRequest
from umbel.common.config.schema import Plan
from umbel.common.config.settings import Settings
from umbel.common.errors import WireError
from umbel.common.failures import Failure
from umbel.common.round import (
    Answer,
    AnswerPart,
    Contribution,
    Declined,
    Member,
    PlanQuery,
    Query,
    Question,
    Summands,
    enclosure,
)
from umbel.common.wire.binary import Bytes, Reader
from umbel.common.wire.details import Introduction
from umbel.common.wire.frames import Action, Reply
from umbel.common.wire.tensors import read_tensors
from umbel.data.tables.dialect import column_key
from umbel.data.tables.frames import pandas
from umbel.privacy.ledger import Void
from umbel.privacy.secure_sum.mode import sum_mode
from umbel.queries.join import introduction_of
from umbel.queries.statistics import described_rows, differs_by_a_few
from umbel.statistics.cohort.limits import Limits
from umbel.statistics.cohort.outline import Outline
from umbel.statistics.cohort.rows import CohortRows, HasCohort, Mask
from umbel.statistics.cohort.sums import sums_of, zero_sums
from umbel.statistics.cohort.survival import Floats, public_grid, round_up
from umbel.tasks.context import build_task
from umbel.tasks.splits.folds import Folds
from umbel.tasks.splits.labels import as_array
from umbel.tasks.tables.survey import shares_of, table_task
from umbel.tasks.tables.task import TableTask

_MOST_NUMBERS = 1 << 22  # in a site's sums, so that a server can't make it allocate more
_SUMMABLE_AS = {"number": ("number",), "binary": ("binary", "number"), "category": ("category",)}

Message = TypeVar("Message", bound=Settings)


class SiteOutline(Settings):
    """A site's answer to `CohortOutline`."""

    site: str = Field(max_length=100)
    outline: Outline


class Cuts(Settings):
    """The places in the grid of times at which the curves' intervals end. They are None in a study without curves."""

    cuts: tuple[Annotated[int, Field(ge=0)], ...] | None = Field(None, max_length=1000)


class Wanted(Cuts):
    """What all the sites are asked to sum."""

    outline: Outline


class CohortOutline(PlanQuery):
    """Sends sites the run's settings, and asks for the names of the groups, variables and levels that each can tell."""

    action = Action.COHORT_OUTLINE
    parts: ClassVar[Mapping[str, AnswerPart]] = {
        "introduction": AnswerPart(("settings",), optional=True),
        "outline": AnswerPart(("statistics",)),
    }

    def __init__(self, number: int, plan: bytes) -> None:
        super().__init__(plan)
        self.round = number

    @classmethod
    def answer(cls, request: SiteRequest) -> Answer:
        run = request.host.admit_sent_plan(request)
        outline = SiteOutline(site=request.site, outline=_OwnCohort(run, request.site).outline)
        request.host.keep_sent_plan(request)
        parts = {"introduction": introduction_of(request, run).encode(), "outline": outline.model_dump_json().encode()}
        return Answer(Contribution([request.site], parts), voids=Void.STATISTICS)

    def read(self, site: Member, reply: Reply) -> Contribution:
        raw = super().read(site, reply).parts
        parts = {
            "introduction": Introduction.decode(raw["introduction"]),
            "outline": _read(SiteOutline, raw["outline"]),
        }
        return Contribution([site.name], parts)


class CohortCuts(Query):
    """Asks at which times of the public grid a site's intervals may end, so that none holds only a few patients."""

    action = Action.COHORT_CUTS
    parts: ClassVar[Mapping[str, AnswerPart]] = {"cuts": AnswerPart(("statistics",))}

    def __init__(self, number: int, wanted: Wanted) -> None:
        self.round = number
        self.wanted = wanted
        self._question = enclosure(wanted.model_dump_json().encode())(Question())

    def question(self, site: Member) -> Question:
        return self._question

    @classmethod
    def answer(cls, request: SiteRequest) -> Answer:
        own = _OwnCohort(request.admitted(), request.site)
        cuts = Cuts(cuts=tuple(own.limits.cuts(own.grid(_read(Wanted, request.open_envelope().parts)))))
        return Answer(Contribution([request.site], {"cuts": cuts.model_dump_json().encode()}), voids=Void.STATISTICS)

    def read(self, site: Member, reply: Reply) -> Contribution:
        return Contribution([site.name], {"cuts": _read(Cuts, reply.payload).cuts or ()})


class CohortSums(CohortCuts):
    """Collects each group's counts and moments, its events and censorings by interval, and the log-rank sums."""

    action = Action.COHORT_SUMS
    parts: ClassVar[Mapping[str, AnswerPart]] = {"sums": AnswerPart(("statistics",), adds=True)}
    summed = "all"
    needs_every_site = True

    def summands(self) -> Summands:
        return self._zeros()

    @classmethod
    def answer(cls, request: SiteRequest) -> Answer:
        own = _OwnCohort(request.admitted(), request.site)
        wanted = _read(Wanted, request.open_envelope().parts)
        grid = own.grid(wanted)
        own.require_safe(wanted, grid)
        sums = sums_of(own.limits.rows, wanted.outline, grid, wanted.cuts)
        own.remember(grid[list(wanted.cuts or ())])
        tensors = {name: torch.from_numpy(each) for name, each in sums.items()}
        legend = {
            "groups": wanted.outline.groups,
            "variables": {str(place): each.model_dump(mode="json") for place, each in enumerate(wanted.outline.summed)},
            "times": grid[list(wanted.cuts or ())].tolist(),
        }
        return Answer(Contribution([request.site], {"sums": tensors}), voids=Void.STATISTICS, legend=legend)

    def read(self, site: Member, reply: Reply) -> Contribution:
        return Contribution([site.name], {"sums": read_tensors(Reader(reply.payload), self._zeros())})

    def _zeros(self) -> dict[str, torch.Tensor]:
        return {name: torch.from_numpy(each) for name, each in zero_sums(self.wanted.outline, self.wanted.cuts).items()}


class _OwnCohort:
    """A site's cohort in one run, with what its policy and its earlier answers let it tell.

    A site that can tell nothing declines with a code. A refusal would take it out of the run, and cost it the model.
    """

    def __init__(self, run: AdmittedRun, site: str) -> None:
        plan, settings, disclosure = run.plan, run.settings, run.disclosure
        task = build_task(plan, settings.task)
        is_stored_run = plan.clients.split != "folds" and not settings.pooled  # its approval covered no cohort
        if is_stored_run or not (isinstance(task, HasCohort) and disclosure.allows("statistics")):
            raise Declined(Failure.STATISTICS_WITHHELD)
        design = task.cohort_design()
        if design.by_site and sum_mode(plan).hides_each_site:
            raise Declined(Failure.SITE_UNDER_MASKS)
        rows = task.cohort_rows()
        table = table_task(task)
        data = table.all_rows()
        least = settings.policy.min_cell_size
        if settings.pooled:
            rows = rows.take(np.isin(np.arange(len(data)), shares_of(data, plan).get(site, ())))
        elif len(described_rows(table, data, least)) < len(data):
            rows = rows.take(rows.used)
        groups = pandas().Series(site, rows.frame.index) if design.by_site else rows.groups
        rows = replace(rows, sites=None, groups=groups)

        folds = plan.clients.folds_path if least > 1 else None

        def record(ending: str) -> Path | None:
            return folds and settings.state_path / "cohorts" / f"{folds.stem}{ending}.safetensors"

        ids = np.arange(len(rows.frame), dtype=np.uint64) if rows.ids is None else rows.ids
        self._groups = ReleasedSets(record(".groups"), ids)
        self._periods = ReleasedSets(record(".periods"), ids)
        self.limits = Limits(
            rows=rows,
            design=design,
            least=least,
            least_in_counts=disclosure.least_in_sums,
            earlier_groups=self._groups.released(),
            earlier_periods=self._periods.released(),
            held_out=_held_out_of_fit(table, plan, rows),
            has_changed=differs_by_a_few(run, table),
        )
        self.outline = self.limits.outline()

    def grid(self, wanted: Wanted) -> Floats:
        """Return the grid of times. The server chooses only its end, and only from the round numbers."""
        horizon = wanted.outline.horizon
        if horizon > 1e300 or round_up(horizon) != horizon:
            raise WireError("its grid of times doesn't end at a round number")
        return public_grid(self.limits.design.time_grid, horizon)

    def require_safe(self, wanted: Wanted, grid: Floats) -> None:
        """Raise `WireError` if the server asks for more than the site has offered."""
        asked = wanted.outline
        own = {column_key(each.name): each for each in self.outline.variables}
        columns = {column_key(str(name)) for name in self.limits.rows.frame.columns}
        for variable in asked.summed:
            if (key := column_key(variable.name)) not in columns:
                continue
            if (
                key not in own
                or own[key].withheld
                or variable.kind not in _SUMMABLE_AS.get(own[key].kind, [variable.kind])
            ):
                raise WireError(f"it asks for sums of {variable.name!r} that this site withholds")
        if asked.tells_complete > self.outline.tells_complete or not set(self.outline.groups) <= set(asked.groups):
            raise WireError("it asks for groups or counts that this site has not offered")
        if wanted.cuts is not None and list(wanted.cuts) != sorted(set(wanted.cuts) & set(self.limits.cuts(grid))):
            raise WireError("it asks for intervals of time that this site has not offered")
        width = sum(len(each.levels) + 3 for each in asked.summed) + len(asked.groups) + 3 * len(grid)
        if (len(asked.groups) + 1) * width > _MOST_NUMBERS:
            raise WireError(f"it asks for more than {_MOST_NUMBERS} numbers")

    def remember(self, times: Floats) -> None:
        """Record the groups, and the rows up to each of these times, before their sums leave."""
        self._groups.add([*self.limits.groups, self.limits.rows.used])
        self._periods.add(self.limits.periods(times))


def _held_out_of_fit(task: TableTask, plan: Plan, rows: CohortRows) -> Mask:
    """Return whether a real site keeps each row of its cohort out of the study's exact fit, if the study has one."""
    folds = Folds.of(plan)
    if folds is None or rows.ids is None or not task.outcome_columns() or task.build_solver() is None:
        return np.zeros(len(rows.frame), bool)
    training = task.rows()
    ids = as_array(training.ids)
    is_fitted, _, _ = folds.hold_out(ids if training.providers is None else training.providers, plan.clients.holdout)
    return rows.used & ~np.isin(rows.ids, ids[is_fitted])


def _read(kind: type[Message], raw: Bytes) -> Message:
    try:
        return kind.model_validate_json(bytes(raw))
    except ValidationError:
        raise WireError("its outline of the cohort can't be read") from None
