"""Comparing a call that is spread over the GPUs with the same call on one, for what its operations can't show.

Examples are rows that come back in another order, and a backward pass of the user's own that mixes examples.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from umbel.common.model.attributes import attributes_restored
from umbel.common.model.batchnorm import batchnorm_layers
from umbel.common.model.nested import leaves_of
from umbel.common.seeding import seeded_globals, watching_draws
from umbel.training.gpus.calls import Call
from umbel.training.gpus.independence import example_dimensions


def require_agreement(call: Call, spread: Callable[[Call, Sequence[int | None]], Any], device: torch.device) -> None:
    """Raise `Unsupported` unless `spread` gives the outputs and gradients that the call has on one device.

    Random draws differ between the two, so a module that draws is compared in evaluation mode. If it draws even then,
    its operations alone vouch for it.
    """
    call = call.detached()
    for calm in (batchnorm_layers(call.module).values(), call.module.modules()):
        with attributes_restored(call.module):
            for layer in calm:  # over so few examples, BatchNorm would magnify rounding errors
                _make_steady(layer)
            with _undone(call.module):
                dimensions = example_dimensions(call)
            whole, drew = _results(call, call.run, device)
            parts, _ = _results(call, lambda: spread(call, dimensions), device)  # noqa: B023 (it is called at once)
        if drew:
            continue
        if not _are_close(whole, parts):
            reason = "gives other outputs or gradients for a batch than for its parts"
            raise call.refusal(reason, code="model-mixes-examples")
        return


def _make_steady(layer: nn.Module) -> None:
    if isinstance(layer, nn.RNNBase):  # cuDNN's recurrent layers give no gradient in evaluation mode
        layer.dropout = 0.0
    else:
        layer.training = False


@contextmanager
def _undone(module: nn.Module) -> Iterator[None]:
    """Put a module's attributes and buffers back after the block."""
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    with attributes_restored(module):
        yield
    for buffer, before in buffers:
        buffer.data = before


def _results(call: Call, run: Callable[[], Any], device: torch.device) -> tuple[list[Tensor], bool]:
    """Return the outputs of `run` with the gradients of a random sum of them, and whether it drew random numbers."""
    with seeded_globals("agreement", device=device), _undone(call.module):
        with watching_draws(device) as drew:
            outputs = leaves_of(run())
        ends = [output for output in outputs if output.requires_grad]
        sources = [each for each in (*call.module.parameters(), *call.tensors) if each.requires_grad]
        weights = [torch.randn(end.shape, dtype=end.dtype, device=end.device) for end in ends]
        gradients: Sequence[Tensor | None] = ()
        if ends and sources:
            gradients = torch.autograd.grad(ends, sources, weights, allow_unused=True, retain_graph=True)
    found = [each.detach() for each in (*outputs, *gradients) if each is not None]
    if any(each.is_sparse for each in found):
        reason = "has sparse gradients, which the GPUs can't add up"
        raise call.refusal(reason, code="gradient-not-plain", remedy="Build its embeddings with sparse=False")
    return found, drew()


def _are_close(whole: Sequence[Tensor], parts: Sequence[Tensor]) -> bool:
    """Return whether two lists of results differ only by rounding. A result near zero is judged by the largest."""
    if [each.shape for each in whole] != [each.shape for each in parts]:
        return False
    coarse = any(each.is_cuda or each.dtype in (torch.float16, torch.bfloat16) for each in whole)  # a GPU may use TF32
    tolerance = 0.1 if coarse else 0.01
    sizes = [_norm(each) for each in whole]
    floor = 0.01 * max(sizes, default=0)
    pairs = zip(whole, parts, sizes, strict=True)
    return all(_norm(one.float() - other.float()) <= tolerance * (size + floor) for one, other, size in pairs)


def _norm(tensor: Tensor) -> float:
    return float(tensor.float().nan_to_num(0, 0, 0).norm())
