"""Choosing a simulation's training backend, once for all its workers."""

import logging
from collections.abc import Mapping

from umbel.client.data import ClientData
from umbel.client.policy.rehearsal import with_algorithm_state
from umbel.common.config.schema import Config
from umbel.experiment import make_plan
from umbel.tasks.context import ModelContext
from umbel.training.job import Job
from umbel.training.vectorised import Findings, Unsuited, probe

logger = logging.getLogger(__name__)


def choose_backend(config: Config, context: ModelContext, sites: Mapping[str, int]) -> Findings | None:
    """Return what the vectorised backend needs, or None for the plain loop, and log the choice."""
    at_once = round(context.privacy.divisor) if context.privacy.hides_part_of_site else config.clients.cohort
    try:
        findings = probe(context, lambda: _largest_job(config, context, sites), jobs_at_once=at_once)
    except Unsuited as reason:
        logger.info("Training backend: the plain loop, since %s.", reason)
        return None
    logger.info("Training backend: vectorised.")
    return findings


def _largest_job(config: Config, context: ModelContext, sites: Mapping[str, int]) -> Job:
    client_data = ClientData(context, make_plan(config, "0" * 16), pooled=True)
    return with_algorithm_state(context, client_data.job(max(sites, key=sites.__getitem__), 1, context.initial))
