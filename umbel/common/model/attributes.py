"""Finding and undoing what a forward pass assigns to its modules, such as a recurrent state for the next batch."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn

from umbel.common.wire.binary import to_bytes


@contextmanager
def attributes_restored(model: nn.Module) -> Iterator[None]:
    """Undo, after the block, any assignment to the attributes of the model's modules.

    Changes made in place, such as to a tensor's values, are not undone.
    """
    rewinds = [_rewind_scripted(each) if is_scripted(each) else _rewind_plain(each) for each in model.modules()]
    try:
        yield
    finally:
        for rewind in rewinds:
            rewind()


def is_scripted(module: nn.Module) -> bool:
    """Return whether a module is TorchScript's. torch is removing TorchScript, so a newer one may lack the class."""
    return isinstance(module, getattr(torch.jit, "ScriptModule", ()))


def _rewind_plain(module: nn.Module) -> Callable[[], None]:
    """Return a function that rebinds a module's attributes, parameters and buffers to the objects they hold now."""
    attributes = dict(vars(module))
    tensors: list[tuple[dict[str, Any], dict[str, Any]]] = [
        (each, dict(each)) for each in (module._buffers, module._parameters)
    ]

    def rewind() -> None:
        vars(module).clear()
        vars(module).update(attributes)
        for live, before in tensors:
            live.clear()
            live.update(before)

    return rewind


def _rewind_scripted(module: Any) -> Callable[[], None]:
    """Return a function that restores a TorchScript module's attributes, which only a private call can list."""
    attributes = cast(Any, torch._C)._jit_debug_module_iterators(module._c)["named_attributes"]

    def rewind() -> None:
        for name, value in attributes:
            if not isinstance(value, torch.ScriptModule):
                module._c.setattr(name, value)

    return rewind


def hidden_state(model: nn.Module) -> dict[str, Any]:
    """Return snapshots of the model's state that never travels, to find out whether training changes any of it.

    That state is the modules' plain attributes, non-persistent buffers, and extra state that is no tensor.
    """
    saved = model.state_dict()
    found = {name: value for name, value in saved.items() if not isinstance(value, Tensor)}
    found |= {name: buffer for name, buffer in model.named_buffers() if name not in saved}
    usual = vars(nn.Module())
    for owner, module in model.named_modules():
        found |= {f"{owner}.{name}".lstrip("."): value for name, value in vars(module).items() if name not in usual}
    return {name: snapshot(value) for name, value in found.items()}


def snapshot(value: Any) -> Any:
    """Return a summary of `value` that stays equal for as long as `value` is unchanged.

    Tensors, arrays and containers are compared by content. Trainable parameters and other objects go by identity.
    """
    if isinstance(value, nn.Parameter) and value.requires_grad:
        return id(value)
    if isinstance(value, Tensor):
        dense = value.detach().to_dense()
        # Reading a tensor's bytes forbids resizing it ever after, and some modules resize their buffers in training.
        return hash(to_bytes(dense if isinstance(value, nn.Parameter) else dense.clone()))
    if isinstance(value, Mapping):
        return [(key, snapshot(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return list(map(snapshot, value))
    if hasattr(value, "tobytes"):
        return hash(value.tobytes())
    return value if isinstance(value, int | float | str) else id(value)


def changed_names(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """Return the names that are new in `after`, or whose snapshot differs from the one in `before`."""
    return [name for name, value in after.items() if name not in before or before[name] != value]
