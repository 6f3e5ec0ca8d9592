"""Describing a study's cohort at the server: from the real sites' sums, or from a simulation's rows."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from umbel import assembly
from umbel.common.config.schema import Config
from umbel.common.errors import UsageError, describe
from umbel.common.failures import Failure
from umbel.common.model.layout import digest
from umbel.common.round import Gathered, Member, Total
from umbel.common.wire.frames import printable
from umbel.experiment import make_plan
from umbel.privacy.secure_sum.log import SumLog
from umbel.privacy.secure_sum.mode import sum_mode
from umbel.privacy.units import privacy_of
from umbel.queries.cohort import CohortCuts, CohortOutline, CohortSums, Wanted
from umbel.reports.cohort import read_cohort, write_cohort
from umbel.server.demands import as_sites_demand
from umbel.server.folder import RunFolder
from umbel.server.sites.asker import Asker
from umbel.server.sites.attendance import connected
from umbel.server.sites.recorder import RoundRecorder
from umbel.server.sites.roster import Membership
from umbel.statistics.cohort.models import Cohort
from umbel.statistics.cohort.outline import combined
from umbel.statistics.cohort.rows import Design, HasCohort
from umbel.statistics.cohort.summary import cohort_from, pooled_cohort
from umbel.statistics.cohort.survival import public_grid
from umbel.tasks.context import build_task
from umbel.transport.base import Transport

if TYPE_CHECKING:
    from umbel.server.loop import Coordinator

logger = logging.getLogger(__name__)

# A site that declines for one of these reasons adds nothing to the plain statistics either.
_WITHOUT_STATISTICS = (Failure.TOO_FEW_PATIENTS, Failure.STATISTICS_WITHHELD)


def store_cohort(run: "Coordinator") -> None:
    """Write a finished run's cohort to its folder, unless it is there already or the run's privacy forbids statistics.

    The model is finished by now, so an error here is only logged.
    """
    task = run.evaluator.context.task
    config = run.config
    # A site that trains alone is part of a comparison, whose federated run has the cohort.
    if not isinstance(task, HasCohort) or not privacy_of(config).lets_leave("statistics") or config.strategy.only_site:
        return
    try:
        if (stored := read_cohort(run.folder.path)) and not stored.problem:
            return
        if run.folder.status().get("sites") == "real":
            number = run.progress.round
            members = run.federation.gather_after_rounds(number)
            plan = run.folder.plan(config)
            cohort = ask_cohort(run.federation.asker, config, plan, task.cohort_design(), members, number)
            absent = run.federation.trainers - {*cohort.sites, *cohort.declined, *(each.name for each in members)}
            cohort.declined |= dict.fromkeys(sorted(absent), "it was no longer connected")
        else:
            cohort = simulated_cohort(config, task)
        write_cohort(cohort, run.folder.path)
    except Exception as error:
        if run.folder.interrupt_noted():
            raise
        logger.warning("The cohort can't be described: %s", describe(error), extra={"code": "no-cohort"})


def simulated_cohort(config: Config, task: HasCohort) -> Cohort:
    """Return a simulation's cohort. With secure aggregation it has only what a total of the sites' sums would give."""
    design = task.cohort_design()
    rows = task.cohort_rows()
    is_masked = sum_mode(config).hides_each_site
    if design.by_site and (is_masked or rows.sites is None):
        reason = "the secure sum hides each site's own sums" if is_masked else "the table names no sites"
        raise UsageError(
            f"task.by: there is no table by site, since {reason}. Choose another column.", code="bad-groups"
        )
    if config.clients.sites and rows.sites is not None and config.clients.partition == "natural":
        rows = rows.take(np.isin(rows.sites, config.clients.sites))
    if not rows.used.any():
        raise UsageError("The study leaves out all the rows. Check the outcome's column.", code="no-data")
    return pooled_cohort(rows, design, exact=not is_masked)


def cohort_into(run: RunFolder, transport: Transport) -> None:
    """Ask the real sites for the cohort of the experiment in a run folder that has no model, and store it there."""
    with run.job("cohort"):
        notify = partial(run.log_event, secret=False)
        config = as_sites_demand(run.config(), transport, notify)
        task = build_task(config)
        assert isinstance(task, HasCohort)
        run_id = run.status()["id"]
        plan = make_plan(config, run_id).model_dump_json().encode()
        membership = Membership(digest([plan]))
        asker = assembly.open_asker(config, transport, RoundRecorder(), membership, run=run_id, sums=SumLog(run))
        members = connected(transport, config, notify)
        write_cohort(ask_cohort(asker, config, plan, task.cohort_design(), members, 0), run.path)


def ask_cohort(
    asker: Asker, config: Config, plan: bytes, design: Design, members: Sequence[Member], number: int
) -> Cohort:
    """Return the cohort of those of these sites that can describe theirs. `number` is the run's last round, or 0."""
    answers = Gathered()
    outcome = asker.ask(CohortOutline(number, plan), members, answers)
    declined = dict(outcome.missing)
    willing: dict[str, Member] = {}
    outlines = {}
    for member in members:
        if member.name in answers:
            parts = answers[member.name].parts
            site = printable(parts["outline"].site)
            if reason := member.introduction.why_declined:  # a run's cohort is that of its model
                declined[site] = reason
            elif site in willing or member.name not in (site, f"node {member.node}"):
                declined[member.name] = f"it calls itself {site!r}, which is not its name or is taken"
            elif site in (config.clients.sites or [site]):
                willing[site] = replace(member, name=site, introduction=parts["introduction"])
                outlines[site] = parts["outline"].outline

    def nothing(problem: str) -> Cohort:
        return Cohort(by=design.by, declined=dict(sorted(declined.items())), problem=problem)

    if not willing:
        return nothing("no site can describe its patients")
    silent = [reply for reply in outcome.replies.values() if reply.failure in _WITHOUT_STATISTICS]
    if sum_mode(config).hides_each_site and len(willing) + len(silent) < config.clients.taking_part:
        return nothing("the plain statistics, less a total of only some sites, would unmask the other sites")
    asked = [willing[site] for site in sorted(willing)]
    outline = combined(dict(sorted(outlines.items())), design)
    grid = public_grid(design.time_grid, outline.horizon)
    cuts = None
    if design.time:
        offers = Gathered()
        declined |= asker.ask(CohortCuts(number, Wanted(outline=outline)), asked, offers).missing
        if len(offers) < len(asked):
            return nothing("a site that had begun to answer has stopped")
        cuts = tuple(sorted(set(range(len(grid))).intersection(*(each.parts["cuts"] for each in offers.values()))))
    total = Total()
    outcome = asker.ask(CohortSums(number, Wanted(outline=outline, cuts=cuts)), asked, total)
    declined |= outcome.missing
    if outcome.problem or len(total.sites) < len(asked):
        return nothing(outcome.problem or "a site that had begun to answer has stopped")
    sums = {name: each.numpy() for name, each in total.tensors.items()}
    if not all(np.isfinite(each).all() for each in sums.values()):
        return nothing("a site's sums are not finite")
    cohort = cohort_from(sums, outline, design, sorted(total.sites), grid, cuts)
    cohort.declined = dict(sorted(declined.items()))
    return cohort
