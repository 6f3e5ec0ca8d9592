"""Noticing, in every forward pass under vmap, what a model does that vmap would get wrong without any error.

A comparison of results before the run would miss an effect that is small or rare. So the behaviour itself is detected,
whenever it occurs, and the jobs then train in the plain loop.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from umbel.training.vectorised.findings import Unsuited
from umbel.training.vectorised.unmapped import underlying

# Under vmap these say that a tensor takes no part in autograd, even where it does.
_ABOUT_AUTOGRAD = frozenset({"requires_grad", "grad_fn", "is_leaf", "grad"})
_PLAIN = (int, float, str, type(None), list)
_DESCRIBING = frozenset(
    {"shape", "size", "dim", "ndim", "numel", "nelement", "__len__", "dtype", "is_floating_point", "element_size"}
    | {"device", "is_cuda", "is_cpu", "is_meta", "layout", "is_sparse", "is_nested", "is_complex"}
)


def name_of(func: Any) -> str:
    """Return the name of a torch function, or of the tensor's property that it reads."""
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", name) if name == "__get__" else name


def only_describes(name: str) -> bool:
    """Return whether the torch function of this name tells only of a tensor's shape, dtype or device."""
    return name in _DESCRIBING


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    """Yield the tensors among a function's arguments, looking inside lists and tuples."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def is_mapped_wrongly(func: Any, options: Mapping[str, Any]) -> bool:
    """Return whether a torch call is an embedding lookup to which vmap may give wrong gradients.

    vmap joins the models' embedding tables into one, and then keeps only the first one's padding row from training.
    """
    if func is nn.functional.embedding:
        return bool(
            options.get("padding_idx") is not None or options.get("scale_grad_by_freq") or options.get("sparse")
        )
    return func is torch.embedding


def memory_order(arguments: Sequence[Any]) -> tuple[int, ...]:
    """Return the dimensions of a call's first tensor from the outermost in memory, without those of size 1."""
    tensor = next(tensors_in(arguments), None)
    if tensor is None or tensor.layout is not torch.strided:
        return ()
    return tuple(
        sorted((each for each, size in enumerate(tensor.shape) if size > 1), key=lambda each: -tensor.stride()[each])
    )


def require_order(plain: Sequence[int], arguments: Sequence[Any]) -> None:
    """Raise `Unsuited` unless a random function's input lies in memory as in the plain loop, whose order is `plain`.

    Such a function fills its result in memory order, so another order would give each entry another draw.
    """
    order = memory_order(arguments)
    if [each for each in order if each in plain] != [each for each in plain if each in order]:
        raise Unsuited("vmap changes the memory format of a random function's input, and so its draws")


def plain_attributes(model: nn.Module) -> list[object]:
    """Return the numbers and the like that the modules hold as attributes, to notice if training changes one."""
    values = (value for module in model.modules() for value in vars(module).values())
    return [len(each) if isinstance(each, list) else repr(each) for each in values if isinstance(each, _PLAIN)]


class Watch:
    """Checks the torch calls of a forward pass under vmap, before each is made.

    Args:
        replaced: The model's own weights and buffers, for which vmap has substituted each job's.
        shared: The starting values of the linear layers' weights, which stand in for every job's.
    """

    def __init__(self, replaced: Iterable[Tensor], shared: Iterable[Tensor]) -> None:
        self._replaced = {_address(each) for each in replaced} - {0}
        self._shared = set(map(id, shared))

    def check(self, name: str, given: Iterable[Tensor]) -> None:
        """Raise `Unsuited` if the function `name` would give another result on these tensors than in the plain loop."""
        if only_describes(name):
            return
        for tensor in given:
            if id(tensor) in self._shared:
                raise Unsuited("a linear layer's weight is used in another way than in the probe")
            stacked = underlying(tensor)
            if stacked is None:
                if _address(tensor) in self._replaced:
                    raise Unsuited(
                        "the loss reaches a weight through a reference of its own, and not through the model"
                    )
            elif name in _ABOUT_AUTOGRAD and stacked.requires_grad:
                raise Unsuited(f"the model or the loss reads a tensor's {name}, which vmap hides")


def _address(tensor: Tensor) -> int:
    """Return where a tensor's memory begins, which its views and detached copies share, or 0 if it has none."""
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else 0
