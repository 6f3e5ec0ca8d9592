"""Scoring a run's model at real sites that have not trained it, on all their patients."""

from collections.abc import Sequence

from umbel import assembly
from umbel.common.config.schema import Config
from umbel.common.errors import UsageError
from umbel.common.model.layout import Weights
from umbel.experiment import make_plan
from umbel.privacy.budget import Budget
from umbel.privacy.secure_sum.log import SumLog
from umbel.privacy.secure_sum.mode import sum_mode
from umbel.privacy.secure_sum.thresholds import LEAST_SITES
from umbel.server.assessment import Absent, Assessment, assess_members
from umbel.server.demands import as_sites_demand
from umbel.server.evaluator import CentralEvaluator
from umbel.server.folder import RunFolder
from umbel.server.scoring.threshold import restore_threshold
from umbel.server.sites.recorder import RoundRecorder
from umbel.transport.base import Transport


def require_external(run: RunFolder, sites: Sequence[str]) -> None:
    """Raise an error if one of these sites may have trained the run's model, and so is no external test of it."""
    clients = run.config().clients
    trainers = run.trainers() or clients.sites or sites  # client-level privacy keeps the first secret
    if run.status().get("sites") != "real":
        # A simulation's statistics and validation data come from all the sites that it names, and made-up sites hold
        # rows of every hospital in the data.
        is_natural = clients.partition == "natural" and clients.count > 1
        trainers = (clients.sites or sites) if is_natural else sites
    if trained := [site for site in sites if site in trainers]:
        raise UsageError(
            f"{trained[0]!r} took part in this run, or may have, so it is no external test. Name a site outside "
            "clients.sites, in a simulation with clients.partition=natural. Or give other data with --set task.path.",
            code="site-has-trained",
        )


def assess_external(
    run: RunFolder, evaluator: CentralEvaluator, transport: Transport, sites: Sequence[str], out: RunFolder
) -> Assessment:
    """Have these sites score the run's last model on all their data, as a study of its own that can train nothing.

    `out` keeps that study's id and its count of secure sums.
    """
    checkpoint = run.trained_checkpoint()
    task = evaluator.context.task
    restore_threshold(run, task, checkpoint["round"])
    absent = Absent()
    unsplit = {key: task.unsplit_values.get(key) for key in task.split_keys}
    planned = _with_clients(evaluator.config, holdout=0.0)
    planned = planned.model_copy(update={"task": planned.task.model_copy(update=unsplit)})
    config = _with_clients(planned, sites=tuple(sites), count=len(sites), per_round=None)
    # One or two sites can form no secure sum. They get the run's own settings for one, which a site that demands it
    # admits, and then tell only their own rounded metrics.
    if len(sites) >= LEAST_SITES:
        unset = config.secure_aggregation.model_copy(update={"threshold": None, "colluders": None})
        config = config.model_copy(update={"secure_aggregation": unset})
        planned = config = as_sites_demand(sum_mode(config).resolved(config), transport)
    plan = make_plan(planned, out.set_status()["id"]).model_copy(update={"external": True})
    weights = Weights(**checkpoint["weights"]).to(evaluator.context.device)
    federation = assembly.open_federation(
        config,
        plan.model_dump_json().encode(),
        evaluator.components,
        weights,
        transport,
        RoundRecorder(absent.note),
        sums=SumLog(out),
        budget=Budget(),
    )
    federation.trainers = run.trainers()
    members = federation.gather_after_rounds(checkpoint["round"], timeout=config.strategy.join_timeout)
    joined = {member.name for member in members}
    for site in set(sites) - joined:
        absent.setdefault(site, "it has not connected, or its operator has yet to approve this study")
    return assess_members(federation, members, checkpoint, weights, absent).as_external()


def _with_clients(config: Config, **keys: object) -> Config:
    return config.model_copy(update={"clients": config.clients.model_copy(update=keys)})
