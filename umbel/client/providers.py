"""Provider-level privacy at a site (PFL-DocVQA, Tito et al. 2024)."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import nn

from umbel.client.failures import FailureLog
from umbel.client.refusal import Refusal
from umbel.client.training.loop import Job, Trainer
from umbel.client.training.stacking import try_stack
from umbel.privacy.mechanism import Mechanism, PrivateSum
from umbel.privacy.randomness import SecureGenerator
from umbel.tasks.context import ModelContext
from umbel.tasks.partition import Indices


class DeviceFault(Refusal):
    """One provider's failure has left the GPU unusable, which can't be hidden from the server."""


def provider_sum(
    context: ModelContext,
    trainer: Trainer,
    job: Job,
    providers: Mapping[str, Indices],
    key: bytes,
    log: FailureLog,
    *,
    size: int,
) -> PrivateSum:
    """Sample providers, train each from the job's weights on its own records, and sum their clipped deltas.

    `size` of them train as one stack. A real site takes 1: in a stack, one provider's size changes how the others'
    arithmetic is rounded, and a server can pick a scale at which that rounding is larger than the clip.
    """
    mechanism = Mechanism.of(context.config)
    names = list(providers)
    total = PrivateSum(mechanism, SecureGenerator(key, "noise"), job.start.vector)
    sample = [
        names[index] for index in SecureGenerator(key, "sample").poisson_sample(len(names), mechanism.sample_rate)
    ]
    for first in range(0, len(sample), size):
        jobs = [
            replace(job, indices=providers[name], owner=(*job.owner, name)) for name in sample[first : first + size]
        ]
        stack = try_stack(context, trainer, jobs)
        for index, own in enumerate(jobs):
            try:
                with attributes_restored(context.model):
                    total.add(((stack and stack.trained(index)) or trainer.train(own)).delta)
            except Exception as error:  # the server learns nothing, for whether it failed depends on its data
                log.add(f"A provider's training at {job.owner[0]} failed, and adds zero.", error)
                _require_usable(context.device)
    return total


@contextmanager
def attributes_restored(model: nn.Module) -> Iterator[None]:
    """Undo what a forward pass assigns to its modules, such as a recurrent state that it keeps for the next batch."""
    saved = [(module, dict(vars(module)), dict(module._buffers)) for module in model.modules()]
    try:
        yield
    finally:
        for module, attributes, buffers in saved:
            vars(module).clear()
            vars(module).update(attributes)
            module._buffers.clear()
            module._buffers.update(buffers)


def _require_usable(device: torch.device) -> None:
    """After a device-side assertion, every later provider would fail because of this one."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError:
        raise DeviceFault("its GPU has failed, and it waits for a restart") from None
