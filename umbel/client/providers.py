"""Provider-level privacy at a site (PFL-DocVQA, Tito et al. 2024)."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from umbel.client.failures import FailureLog
from umbel.client.stacking import stack_size, try_stack
from umbel.client.training import Job, Trainer
from umbel.common.config import Plan
from umbel.common.privacy.mechanism import Mechanism, PrivateSum
from umbel.common.privacy.randomness import SecureGenerator
from umbel.tasks.blueprint import Blueprint
from umbel.tasks.partition import Indices


def private_delta(
    blueprint: Blueprint,
    trainer: Trainer,
    plan: Plan,
    job: Job,
    providers: Mapping[str, Indices],
    key: bytes,
    log: FailureLog,
) -> Tensor:
    """Sample providers, train each from the job's weights on its own records alone, clip, sum, noise and divide."""
    mechanism, names, size = Mechanism.of(plan), list(providers), stack_size(blueprint)
    total = PrivateSum(mechanism, SecureGenerator(key, "noise"), job.start.vector)
    sample = [
        names[index] for index in SecureGenerator(key, "sample").poisson_sample(len(names), mechanism.sample_rate)
    ]
    for first in range(0, len(sample), size):
        jobs = [
            replace(job, indices=providers[name], owner=(*job.owner, name)) for name in sample[first : first + size]
        ]
        stack = try_stack(blueprint, trainer, jobs)
        for index, own in enumerate(jobs):
            try:
                total.add(((stack and stack.trained(index)) or trainer.train(own)).delta)
            except Exception as error:  # the server learns nothing, for whether it failed depends on its data
                log.add(f"A provider's training at {job.owner[0]} failed, and adds zero.", error)
    return total.result().to(job.start.vector.dtype)
