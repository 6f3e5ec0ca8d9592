"""Provider-level privacy at a site (PFL-DocVQA, Tito et al. 2024)."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from umbel.client.training import Job, Trainer
from umbel.common.config import Plan
from umbel.common.privacy.mechanism import Mechanism, PrivateSum
from umbel.common.privacy.randomness import privacy_generator
from umbel.tasks.partition import Indices

logger = logging.getLogger(__name__)


def sum_providers(trainer: Trainer, plan: Plan, job: Job, providers: Mapping[str, Indices]) -> PrivateSum:
    """Sample providers, train each from the job's weights on its own records alone, and sum the clipped deltas."""
    mechanism, names = Mechanism.of(plan), list(providers)
    total = PrivateSum(mechanism, privacy_generator(plan, job.round, *job.owner, "noise"), job.start.vector)
    sampler = privacy_generator(plan, job.round, *job.owner, "providers")
    for name in (names[index] for index in sampler.poisson_sample(len(names), mechanism.sample_rate)):
        try:
            total.add(trainer.train(replace(job, indices=providers[name], owner=(*job.owner, name))).delta)
        except Exception:  # it adds zero in silence, for whether it failed depends on its data
            logger.debug("A provider's training failed.", exc_info=True)
    return total


def private_delta(trainer: Trainer, plan: Plan, job: Job, providers: Mapping[str, Indices]) -> Tensor:
    return sum_providers(trainer, plan, job, providers).result().to(job.start.vector.dtype)
