"""Choosing a simulation's training backend, once for all its workers."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from umbel.client.data import ClientData
from umbel.client.policy.rehearsal import with_algorithm_state
from umbel.common.config.schema import Config
from umbel.experiment import make_plan
from umbel.tasks.context import ModelContext
from umbel.training.job import Job
from umbel.training.vectorised import Findings, Unsuited, probe

logger = logging.getLogger(__name__)


@dataclass
class _Probes:
    """Tries the vectorised backend for each kind of unit, on jobs like the one that `example` gives."""

    context: ModelContext
    example: Callable[[], Job]

    def of_sites(self, count: int) -> Findings:
        return probe(self.context, self.example, jobs_at_once=count)

    def of_providers(self, count: int) -> Findings:
        return probe(self.context, self.example, jobs_at_once=count, within_site=True)

    def of_examples(self, count: int) -> Findings:
        return probe(self.context, self.example, jobs_at_once=count, within_site=True, for_gradients=True)


def choose_backend(config: Config, context: ModelContext, sites: Mapping[str, int]) -> Findings | None:
    """Return the settings of the vectorised backend if the run can use it, or None for the plain loop."""
    try:
        findings = context.privacy.choose_batching(_Probes(context, lambda: _largest_job(config, context, sites)))
    except Unsuited as reason:
        logger.info("Training backend: the plain loop, since %s.", reason)
        return None
    logger.info("Training backend: vectorised.")
    return findings


def _largest_job(config: Config, context: ModelContext, sites: Mapping[str, int]) -> Job:
    client_data = ClientData(context, make_plan(config, "0" * 16), pooled=True)
    return with_algorithm_state(context, client_data.job(max(sites, key=sites.__getitem__), 1, context.initial))
