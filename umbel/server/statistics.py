"""Asking real sites for their tables' statistics and findings. The server needs no data and no model for it."""

import secrets
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from umbel import assembly
from umbel.common.config.schema import Config
from umbel.common.errors import RunError
from umbel.common.failures import Failure
from umbel.common.findings import Finding
from umbel.common.model.layout import digest
from umbel.common.round import Gathered, Member, Query, Total
from umbel.common.storage.files import write_atomic
from umbel.common.wire.frames import printable
from umbel.data.tables import totals
from umbel.data.tables.checks.labels import label_findings
from umbel.data.tables.summary import Column, merged
from umbel.experiment import before_statistics, make_plan
from umbel.privacy.secure_sum.log import SumLog
from umbel.privacy.units import privacy_of
from umbel.queries.findings import CheckTable, CompareTable
from umbel.queries.statistics import Describe, TableTotals
from umbel.server.demands import as_sites_demand
from umbel.server.folder import RunFolder
from umbel.server.sites.asker import Asker, Outcome
from umbel.server.sites.attendance import connected
from umbel.server.sites.exchange import listed
from umbel.server.sites.recorder import Event, RoundRecorder, log_event
from umbel.server.sites.roster import Membership
from umbel.tasks.base import Task
from umbel.tasks.context import build_task
from umbel.tasks.tables.checks import by_column, distinct
from umbel.tasks.tables.survey import Survey, table_task
from umbel.transport.base import Transport

WANTS_STATISTICS = "wants_statistics"  # in a survey's run.json: `umbel stats` asks for them even for a public study
_FILE = "survey.json"
_APPROVAL_SECONDS = 3  # between questions to a site whose operator has yet to approve
_SURVEY = TypeAdapter(Survey)


def survey_into(run: RunFolder, transport: Transport) -> None:
    """Ask the sites for the table statistics of the experiment in a run folder, and store them there."""
    with run.job("survey"):
        notify = partial(run.log_event, secret=False)
        found = _survey(as_sites_demand(run.config(), transport, notify), run, transport, notify)
        write_atomic(run.path / _FILE, _SURVEY.dump_json(found))


def survey_sites(transport: Transport, config: Config, task: Task, training: bool) -> Survey:
    """Ask the sites for their tables' column statistics, for an experiment that has no run folder yet.

    The arguments after `transport` are those that `load_experiment` passes to its `survey`. `task` is not used.
    """
    if not privacy_of(config).lets_leave("statistics"):  # a private study learns nothing of the tables
        return Survey([], {})
    with tempfile.TemporaryDirectory() as folder:  # for the study's id and the count of its secure sums
        scratch = RunFolder(Path(folder))
        scratch.set_status(id=secrets.token_hex(8), **{WANTS_STATISTICS: not training})
        return _survey(as_sites_demand(before_statistics(config), transport), scratch, transport, log_event)


def read_survey(run: RunFolder) -> Survey:
    """Return the column statistics of the sites' tables, which `survey_into` has stored in a run folder."""
    return _SURVEY.validate_json((run.path / _FILE).read_bytes())


def _survey(config: Config, run: RunFolder, transport: Transport, notify: Callable[[Event], None]) -> Survey:
    """Return the statistics of all the sites' tables. A missing site is an error, since it would skew the totals."""
    run_id = run.status()["id"]
    plan = make_plan(config, run_id).model_dump_json().encode()
    membership = Membership(digest([plan]))
    asker = assembly.open_asker(config, transport, RoundRecorder(), membership, run=run_id, sums=SumLog(run))
    nodes = connected(transport, config, notify)
    task = table_task(build_task(config))
    timeout = config.strategy.join_timeout
    if not (task.needs_statistics or run.status().get(WANTS_STATISTICS)):
        # A site that fails here fails again when it joins, and the run then says why.
        checks, outcome = _ask_with_approval(asker, CheckTable(plan), nodes, timeout)
        if any(reply.failure is Failure.AWAITS_APPROVAL for reply in outcome.replies.values()):
            _require_all(outcome)
        return Survey([], {}, distinct(_findings_in(checks), task.accept or ()))
    answers, outcome = _ask_with_approval(asker, Describe(plan), nodes, timeout)
    _require_all(outcome)
    members: dict[str, Member] = {}
    described = {}
    for node in nodes:
        parts = answers[node.name].parts
        site = printable(parts["outline"].site)
        if site in members or node.name not in (site, f"node {node.node}"):
            raise RunError(f"{node.name} calls itself {site!r}, which is not its name or is taken.", code="wrong-name")
        members[site] = replace(node, name=site, introduction=parts["introduction"])
        described[site] = parts
    sites = sorted(name for name in members if name in (config.clients.sites or members))
    chosen = [members[site] for site in sites]
    outlines = {site: described[site]["outline"].columns for site in sites}
    own = {site: described[site]["columns"].columns for site in sites if described[site]["columns"]}
    is_masked = len(own) < len(sites)
    overall = _masked_totals(asker, chosen, outlines) if is_masked else merged(own.values())
    findings = []
    for query in (CheckTable(plan), CompareTable(overall)):
        _require_all(asker.ask(query, chosen, checks := Gathered()))
        findings += _findings_in(checks)
    findings += label_findings(overall, outlines, task.declared())
    if is_masked:  # only now, because the findings need every count
        least = max(described[site]["outline"].least for site in sites)
        overall = [totals.without_small_counts(each, least) for each in overall]
    return Survey(overall, {} if is_masked else own, distinct(findings, task.accept or ()))


def _findings_in(answers: Gathered) -> list[Finding]:
    return by_column({site: answer.parts["findings"] for site, answer in answers.items()})


def _masked_totals(asker: Asker, sites: Sequence[Member], outlines: Mapping[str, Sequence[Column]]) -> list[Column]:
    """Return the statistics of all the sites' rows, from a secure sum over the columns in their `outlines`."""
    if len({site.introduction.roster for site in sites}) > 1:
        problem = "The sites have not all pinned the same roster. `umbel site --check` shows each one's."
        raise RunError(problem, code="rosters-differ")
    outline = totals.outline(merged(outlines.values()))
    total = Total()
    _require_all(asker.ask(TableTotals(outline), sites, total))
    try:
        return totals.unpack(total.tensors["totals"].numpy(), outline)
    except (KeyError, ValidationError):
        raise RunError("The secure sum of the statistics gives no valid totals.", code="no-statistics") from None


def _ask_with_approval(
    asker: Asker, query: Query, members: Sequence[Member], timeout: float
) -> tuple[Gathered, Outcome]:
    """Return the sites' answers and the last outcome, retrying for up to `timeout` seconds while approval is due."""
    answers = Gathered()
    end = time.monotonic() + timeout
    while True:
        outcome = asker.ask(query, [member for member in members if member.name not in answers], answers)
        is_undecided = any(reply.failure is Failure.AWAITS_APPROVAL for reply in outcome.replies.values())
        if not is_undecided or time.monotonic() >= end:
            return answers, outcome
        time.sleep(_APPROVAL_SECONDS)


def _require_all(outcome: Outcome) -> None:
    """Raise `RunError` if any site gave no statistics, or if their secure sum has failed."""
    for reason in outcome.missing.values():
        sites = listed(site for site, own in outcome.missing.items() if own == reason)
        raise RunError(f"{sites} gave no statistics: {reason}", code="no-statistics")
    if outcome.problem:
        raise RunError(f"The secure sum of the statistics failed: {outcome.problem}", code="no-statistics")
