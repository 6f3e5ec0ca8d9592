"""Leaving `torch.func.vmap` for one call, to work directly on tensors with the mapped dimension visible.

This uses torch's private interface. The public way is an `autograd.Function` with a `vmap` rule, which costs more for
each call than a small layer does.
"""

from collections.abc import Callable, Sequence

from torch import Tensor
from torch._C._functorch import (
    _add_batch_dim,
    _unwrap_batched,
    get_unwrapped,
    is_functorch_wrapped_tensor,
    maybe_get_level,
)
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter

from umbel.training.vectorised.findings import Unsuited


def unmapped(function: Callable[..., Sequence[Tensor]], anchor: Tensor, *tensors: Tensor) -> list[Tensor]:
    """From inside vmap, call `function` once on `tensors` with the mapped dimension first, and map its results again.

    `anchor` is any tensor that this vmap maps over. Gradients flow through the call.
    """
    interpreter = retrieve_current_functorch_interpreter()
    level = maybe_get_level(anchor)
    if interpreter.level() != level:
        raise Unsuited("the model uses torch.func itself")
    with interpreter.lower():
        jobs = len(_unwrap_batched(anchor, level)[0])
        pairs = [_unwrap_batched(each, level) for each in tensors]
        stacked = [each.expand(jobs, *each.shape) if place is None else each.movedim(place, 0) for each, place in pairs]
        results = function(*stacked)
    return [_add_batch_dim(each, 0, level) for each in results]


def underlying(tensor: Tensor) -> Tensor | None:
    """From inside vmap, return the tensor that holds all the jobs' values of `tensor`, or None if it isn't mapped."""
    return get_unwrapped(tensor) if is_functorch_wrapped_tensor(tensor) else None
