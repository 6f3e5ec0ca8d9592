"""Leaving `torch.func.vmap` for one call, to work directly on tensors with the mapped dimension visible.

This uses torch's private interface. The public way is an `autograd.Function` with a `vmap` rule, which costs more for
each call than a small layer does. A newer torch may drop any private name, so none is imported: the probe asks
`missing_torch_names` first, and a run without them takes the plain loop.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from umbel.training.vectorised.findings import Unsuited

# The private names that this module and the probe use.
_PRIVATE_NAMES = (
    "_C._functorch._add_batch_dim",
    "_C._functorch._unwrap_batched",
    "_C._functorch.get_unwrapped",
    "_C._functorch.is_functorch_wrapped_tensor",
    "_C._functorch.maybe_get_level",
    "_functorch.pyfunctorch.retrieve_current_functorch_interpreter",
    "nn.modules.module._global_backward_hooks",
    "nn.modules.module._global_backward_pre_hooks",
    "Tensor._backward_hooks",
    "Tensor._post_accumulate_grad_hooks",
)


def missing_torch_names() -> list[str]:
    """Return the private names that the vectorised backend needs and the installed torch lacks."""
    return [f"torch.{name}" for name in _PRIVATE_NAMES if not _torch_has(name)]


def _torch_has(name: str) -> bool:
    found: object = torch
    for part in name.split("."):
        found = getattr(found, part, None)
    return found is not None


def unmapped(function: Callable[..., Sequence[Tensor]], anchor: Tensor, *tensors: Tensor) -> list[Tensor]:
    """From inside vmap, call `function` once on `tensors` with the mapped dimension first, and map its results again.

    `anchor` is any tensor that this vmap maps over. Gradients flow through the call.
    """
    functorch = torch._C._functorch
    interpreter = torch._functorch.pyfunctorch.retrieve_current_functorch_interpreter()
    level = functorch.maybe_get_level(anchor)
    if interpreter.level() != level:
        raise Unsuited("the model uses torch.func itself")
    with interpreter.lower():
        jobs = len(functorch._unwrap_batched(anchor, level)[0])
        pairs = [functorch._unwrap_batched(each, level) for each in tensors]
        stacked = [each.expand(jobs, *each.shape) if place is None else each.movedim(place, 0) for each, place in pairs]
        results = function(*stacked)
    return [functorch._add_batch_dim(each, 0, level) for each in results]


def underlying(tensor: Tensor) -> Tensor | None:
    """From inside vmap, return the tensor that holds all the jobs' values of `tensor`, or None if it isn't mapped."""
    functorch = torch._C._functorch
    return functorch.get_unwrapped(tensor) if functorch.is_functorch_wrapped_tensor(tensor) else None
