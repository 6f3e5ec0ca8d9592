"""The queries for the findings of the sites' tables. A site sends codes and columns' names, and logs the details."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import ClassVar

import numpy as np
from pydantic import TypeAdapter, ValidationError

from umbel.client.policy import least_sizes
from umbel.client.records.comparisons import LabelQuestions
from umbel.client.request import AdmittedRun, SiteRequest
from umbel.common.errors import WireError
from umbel.common.findings import Finding
from umbel.common.model.layout import digest
from umbel.common.round import Answer, AnswerPart, Contribution, Member, PlanQuery, Query, Question
from umbel.common.wire.frames import Action, Reply, printable
from umbel.data.tables.checks.declared import unlisted
from umbel.data.tables.checks.kinds import AT_SITE, FINDING_KINDS, finding
from umbel.data.tables.checks.units import unit_findings
from umbel.data.tables.dialect import column_key
from umbel.data.tables.frames import Frame
from umbel.data.tables.summary import Column, Description
from umbel.metrics import patients_of
from umbel.privacy.ledger import Void
from umbel.queries.statistics import own_columns, own_table, read_description
from umbel.tasks.tables.checks import own_findings, used_columns
from umbel.tasks.tables.task import TableTask

logger = logging.getLogger(__name__)

_CODES_AND_COLUMNS = TypeAdapter(list[tuple[str, str]])
_OF_VALUES = ("unknown-category", "unknown-class", "unknown-event-code", "outside-limits", "outcome-leak")
_MOST_LOGGED = 100
_DETAILS = "`umbel site --check` or the log at the site has the details"


class _TableFindings(Query):
    """A query whose answer lists findings, each as a code from a fixed list and the name of a column or ""."""

    def read(self, site: Member, reply: Reply) -> Contribution:
        try:
            pairs = _CODES_AND_COLUMNS.validate_json(bytes(super().read(site, reply).parts["findings"]))
            found = [finding(code, printable(column), _DETAILS) for code, column in pairs]
        except (ValidationError, KeyError):
            raise WireError("its list of findings can't be read") from None
        return Contribution([site.name], {"findings": found})


class CheckTable(PlanQuery, _TableFindings):
    """Sends sites the run's settings, and asks each for the findings that its own rows raise."""

    action = Action.CHECK_TABLE
    parts: ClassVar[Mapping[str, AnswerPart]] = {"findings": AnswerPart(("errors",))}

    @classmethod
    def answer(cls, request: SiteRequest) -> Answer:
        run = request.host.admit_sent_plan(request)
        task, data, rows = own_table(run, request.site, for_statistics=False)
        request.host.keep_sent_plan(request)
        if least_sizes.count(patients_of(data, rows)) < run.settings.policy.min_cell_size:
            return _answer(request, task, [], [])
        # A finding about the values of an identifier would let the server test for a patient's name.
        identifiers = task.identifier_columns(data)
        found = [
            finding("identifier", each.column) if each.column in identifiers and each.code in _OF_VALUES else each
            for each in own_findings(task, data, {request.site: rows})
        ]
        names = used_columns(task, map(str, data.examples.columns))
        if not task.needs_statistics:
            names += [each.name for each in task.column_encodings.values()]
        return _answer(request, task, found, [*names, *(task.limits or ())])


class CompareTable(_TableFindings):
    """Sends sites the totals of their columns' profiles and labels, and asks each where its own table differs.

    The server could send any totals. So a site compares only its rounded profiles, and limits how often it says
    whether its rare labels are in a list.
    """

    action = Action.COMPARE_TABLE
    parts: ClassVar[Mapping[str, AnswerPart]] = {"findings": AnswerPart(("errors", "statistics"))}

    def __init__(self, overall: Sequence[Column]) -> None:
        shared = [
            Column(name=each.name, kind=each.kind, profile=each.profile, categories=dict.fromkeys(each.categories, 1))
            for each in overall
        ]
        self._totals = Description(columns=shared).model_dump_json(exclude_defaults=True).encode()

    def question(self, site: Member) -> Question:
        return Question(self._totals, digest([self._totals]))

    @classmethod
    def answer(cls, request: SiteRequest) -> Answer:
        run = request.admitted()
        task, data, rows = own_table(run, request.site)
        own = own_columns(run, task, data, rows)
        shared = {column_key(each.name): each for each in read_description(request.body).columns}
        found = list(unit_findings(own, {key: each.profile for key, each in shared.items()}))
        found += _unseen_categories(run, task, data.examples.iloc[rows], own, shared)
        return _answer(request, task, found, [each.name for each in own])


def _unseen_categories(
    run: AdmittedRun, task: TableTask, frame: Frame, own: Sequence[Column], shared: Mapping[str, Column]
) -> Iterator[Finding]:
    """Yield a finding for each column with a label that this site has withheld as rare, and no other site has named."""
    skipped = {*task.declared().categories, task.declared().event}
    questions = LabelQuestions(run.settings.state_path, run.plan.site_data)
    for place, column in enumerate(own):
        key = column_key(column.name)
        if column.kind != "category" or key in skipped or key not in shared:
            continue
        cells = frame.iloc[:, place]
        named = list(column.categories)
        if not any(unlisted("unseen-category", column.name, cells, named, np.arange(len(cells)))):
            continue
        others = sorted(shared[key].categories.keys() - named)
        known = named + others if questions.may_answer(key, others) else named
        for each in unlisted("unseen-category", column.name, cells, known, np.arange(len(cells))):
            logger.warning("%s", each, extra={"code": each.code})
            yield finding("unseen-category", column.name)  # which names neither the category nor its count


def _answer(request: SiteRequest, task: TableTask, found: Sequence[Finding], names: Iterable[str]) -> Answer:
    """Log the findings in full, and return those that stop a run as codes, with a column only if it is in `names`."""
    for each in found[:_MOST_LOGGED]:
        logger.warning("%s", each, extra={"code": each.code})
    least = request.admitted().settings.policy.min_cell_size
    allowed = {"", *names}
    pairs = set()
    for each in found:
        is_tellable = each.code in FINDING_KINDS and each.column in allowed and (each.patients or least) >= least
        if each.stops and is_tellable:
            pairs.add((each.code, each.column))
        elif each.stops and not each.is_accepted(task.accept or ()):
            pairs.add((AT_SITE, ""))
    parts = {"findings": _CODES_AND_COLUMNS.dump_json(sorted(pairs))}
    return Answer(Contribution([request.site], parts), voids=Void.STATISTICS)
