"""Per-example gradients for DP-SGD, each from a pass of its own, which works for any model.

A real site uses only this way, so that one example can't affect another's gradient.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from umbel.common.model.layout import assign, find
from umbel.common.model.nested import to_device
from umbel.common.seeding import seeded_globals
from umbel.tasks.context import ModelContext
from umbel.training.job import Job

Guard = Callable[[], AbstractContextManager[None]]  # wraps one example's work, and may swallow its failure


def gradients_one_by_one(context: ModelContext, job: Job, guard: Guard) -> Iterator[Tensor]:
    """Yield the flat gradient of each of the job's examples, at the weights that the model holds.

    The weights and buffers are restored after each example, in case its pass has changed them.
    """
    model = context.model
    shared = context.layout.shared
    weights = [each.detach().clone() for each in find(model, shared)]
    buffers = [(each, each.clone()) for each in model.buffers()]
    for index in job.indices.tolist():
        gradient = None
        with guard(), seeded_globals(*job.owner, index, device=context.device):
            gradient = _gradient(context, to_device(gather(context, job, [index]), context.device))
        assign(model, shared, weights)
        with torch.no_grad():
            for buffer, value in buffers:
                buffer.copy_(value)
        if gradient is not None:
            yield gradient


def gather(context: ModelContext, job: Job, indices: Sequence[int], *, training: bool = True) -> Any:
    """Return the examples at `indices` in a job's data as a batch, poisoned if the site is a simulated attacker."""
    chosen = torch.tensor(indices)
    batch = context.task.batch(job.data.examples, chosen, training=training)
    return job.relabel(batch, chosen) if job.relabel else batch


def _gradient(context: ModelContext, batch: Any) -> Tensor:
    tensors = find(context.model, context.layout.shared)
    with torch.autocast(context.device.type, torch.bfloat16, enabled=context.config.train.precision != "full"):
        loss = context.losses(context.model, batch)["loss"]
    found = iter(torch.autograd.grad(loss, [each for each in tensors if each.requires_grad], materialize_grads=True))
    parts = [next(found) if each.requires_grad else torch.zeros_like(each) for each in tensors]
    return torch.cat([each.to_dense().reshape(-1).to(context.layout.dtype) for each in parts])
