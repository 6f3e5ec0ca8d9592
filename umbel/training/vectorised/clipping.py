"""The sum of many examples' clipped gradients for DP-SGD, in one pass that treats each example as a job under vmap.

A linear layer's gradient for one example is the outer product of the layer's input and the gradient at its output. Its
norm is the product of their norms (Goodfellow 2015), so the per-example gradient never has to be built.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from umbel.common.model.layout import find
from umbel.common.model.nested import leaves_of, to_device
from umbel.tasks.context import ModelContext
from umbel.training.examples import gather
from umbel.training.job import Job
from umbel.training.losses import Losses
from umbel.training.vectorised.findings import Findings, users_code
from umbel.training.vectorised.generators import JobGenerators
from umbel.training.vectorised.linear import SharedWeight
from umbel.training.vectorised.passes import Batches, Pass, Passes
from umbel.training.vectorised.rows import Rows
from umbel.training.vectorised.schedule import form_of, gathers_rows, require_row_for_each

_MARGIN = 1 - 2.0**-16  # clips slightly harder, so that float32 rounding can't leave a norm above the bound


def clipped_sum(context: ModelContext, losses: Losses, findings: Findings, job: Job, clip: float) -> Tensor:
    """Return the sum of the job's per-example gradients, each clipped to the norm `clip`, as one flat vector.

    An example whose gradient is not finite adds zero.
    """
    layout = context.layout
    count = len(job.indices)
    tensors = {
        slot.name: each.detach() for slot, each in zip(layout.shared, find(context.model, layout.shared), strict=True)
    }
    linear = {name: SharedWeight(tensors[name]) for name in findings.linear}
    weights = {name: each.expand(count, *each.shape) for name, each in tensors.items() if name not in linear}
    buffers = {name: each.expand(count, *each.shape) for name, each in context.model.named_buffers()}
    generators = JobGenerators([(*job.owner, index) for index in job.indices.tolist()], context.device)
    passes = Passes(losses, linear, findings, generators)
    total = torch.zeros(layout.size, dtype=layout.dtype, device=context.device)
    for rows, batches in _grouped_by_form(context, findings, job, generators):
        _add_clipped(layout.named(total), passes.run(rows, weights, buffers, batches), linear, clip)
    return total


def _grouped_by_form(
    context: ModelContext, findings: Findings, job: Job, generators: JobGenerators
) -> Iterator[tuple[Rows, Batches]]:
    """Load each example as a batch of one, and yield groups of equal shapes, since vmap needs equal shapes."""
    device = context.device
    indices = job.indices.tolist()
    if gathers_rows(context.task, job.data.examples) and not job.relabel:
        with users_code():
            batch = to_device(gather(context, job, indices), device)
        require_row_for_each(batch, len(indices))
        yield Rows(range(len(indices)), device), Batches(batch, [each[:, None] for each in leaves_of(batch)])
        return
    groups: dict[Hashable, dict[int, Any]] = defaultdict(dict)
    for row, index in enumerate(indices):
        with generators.every(row) if findings.draws_elsewhere or job.relabel else nullcontext(), users_code():
            batch = gather(context, job, [index])
        groups[form_of(batch)][row] = batch
    for group in groups.values():
        batches = list(group.values())
        stacked = [torch.stack(each).to(device) for each in zip(*map(leaves_of, batches), strict=True)]
        yield Rows(list(group), device), Batches(batches[0], stacked)


def _add_clipped(totals: dict[str, Tensor], found: Pass, linear: dict[str, SharedWeight], clip: float) -> None:
    """Clip each example's gradient from one pass, and add the clipped gradients to `totals`, by parameter name."""
    built = {name: each.flatten(1) if each.ndim > 1 else each[:, None] for name, each in found.gradients.items()}
    products = {}
    for name, weight in linear.items():
        if weight in found.factors:
            inputs, gradients = found.factors[weight]
            if inputs.shape[1] == 1:
                products[name] = inputs[:, 0], gradients[:, 0]
            else:  # with several rows, rounding could make a norm from the factors too small, and so unsafe
                built[name] = torch.bmm(gradients.mT, inputs).flatten(1)
    norms = [_norms(each) for each in built.values()] + [_norms(a) * _norms(b) for a, b in products.values()]
    lengths = torch.linalg.vector_norm(torch.stack(norms), dim=0)
    kept: Tensor | slice = slice(None) if bool(lengths.isfinite().all()) else lengths.isfinite()
    factors = torch.where(lengths <= clip, 1.0, _MARGIN * clip / lengths)[kept]
    for name, each in built.items():
        total = factors.to(each.dtype) @ each[kept]
        totals[name].add_(linear[name].shaped(total) if name in linear else total.view(totals[name].shape))
    for name, (inputs, gradients) in products.items():
        scaled = (gradients[kept] * factors[:, None]).to(inputs.dtype)
        totals[name].add_(linear[name].shaped(scaled.T @ inputs[kept]))


def _norms(rows: Tensor) -> Tensor:
    """Return each row's norm in float64. The squares are summed in float64 only where float32 would lose them."""
    norms = torch.linalg.vector_norm(rows, dim=1).double()
    if bool((doubtful := ~((norms > 1e-12) & (norms < 1e12))).any()):
        norms[doubtful] = torch.linalg.vector_norm(rows[doubtful], dim=1, dtype=torch.float64)
    return norms
