"""Provider-level privacy at a site (PFL-DocVQA, Tito et al. 2024)."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from umbel.client.training import Job, Trainer
from umbel.common.config import Plan
from umbel.common.privacy.mechanism import Mechanism, PrivateSum
from umbel.common.privacy.randomness import SecureGenerator
from umbel.tasks.partition import Indices

logger = logging.getLogger(__name__)


def private_delta(trainer: Trainer, plan: Plan, job: Job, providers: Mapping[str, Indices], key: bytes) -> Tensor:
    """Sample providers, train each from the job's weights on its own records alone, clip, sum, noise and divide."""
    mechanism, names = Mechanism.of(plan), list(providers)
    total = PrivateSum(mechanism, SecureGenerator(key, "noise"), job.start.vector)
    for index in SecureGenerator(key, "sample").poisson_sample(len(names), mechanism.sample_rate):
        name = names[index]
        try:
            total.add(trainer.train(replace(job, indices=providers[name], owner=(*job.owner, name))).delta)
        except Exception:  # it adds zero in silence, for whether it failed depends on its data
            logger.debug("A provider's training failed.", exc_info=True)
    return total.result().to(job.start.vector.dtype)
