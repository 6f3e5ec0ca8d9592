"""Finding and undoing what a forward pass assigns to its modules, such as a recurrent state for the next batch."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn

from umbel.common.wire.binary import to_bytes


@contextmanager
def attributes_restored(model: nn.Module) -> Iterator[None]:
    """Give each module, after the block, the attributes and tensors that it had before. Their contents may differ."""
    rewinds = [
        _scripted(each) if isinstance(each, torch.jit.ScriptModule) else _plain(each) for each in model.modules()
    ]
    try:
        yield
    finally:
        for rewind in rewinds:
            rewind()


def _plain(module: nn.Module) -> Callable[[], None]:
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


def _scripted(module: Any) -> Callable[[], None]:
    """TorchScript keeps a module's attributes outside Python, and has no public way to list them."""
    attributes = cast(Any, torch._C)._jit_debug_module_iterators(module._c)["named_attributes"]

    def rewind() -> None:
        for name, value in attributes:
            if not isinstance(value, torch.ScriptModule):
                module._c.setattr(name, value)

    return rewind


def hidden_state(model: nn.Module) -> dict[str, Any]:
    """Return a snapshot of each module's plain attributes, unsaved buffers and extra state that is no tensor."""
    saved = model.state_dict()
    found = {name: value for name, value in saved.items() if not isinstance(value, Tensor)}
    found |= {name: buffer for name, buffer in model.named_buffers() if name not in saved}
    usual = vars(nn.Module())
    for owner, module in model.named_modules():
        found |= {f"{owner}.{name}".lstrip("."): value for name, value in vars(module).items() if name not in usual}
    return {name: snapshot(value) for name, value in found.items()}


def snapshot(value: Any) -> Any:
    """Return something that compares equal for as long as `value` is unchanged. Other objects are not looked into."""
    if isinstance(value, nn.Parameter) and value.requires_grad:
        return id(value)
    if isinstance(value, Tensor):
        return hash(to_bytes(value.detach().to_dense()))
    if isinstance(value, Mapping):
        return [(key, snapshot(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return list(map(snapshot, value))
    if hasattr(value, "tobytes"):
        return hash(value.tobytes())
    return value if isinstance(value, int | float | str) else id(value)


def changed_names(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    return [name for name, value in after.items() if name not in before or before[name] != value]
