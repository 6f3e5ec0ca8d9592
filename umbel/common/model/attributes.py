"""Undoing what a forward pass assigns to its modules, such as a recurrent state that it keeps for the next batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import nn


@contextmanager
def attributes_restored(model: nn.Module) -> Iterator[None]:
    """Give each module, after the block, the attributes and buffers that it had before. Their contents may differ."""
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
    buffers = dict(module._buffers)

    def rewind() -> None:
        vars(module).clear()
        vars(module).update(attributes)
        module._buffers.clear()
        module._buffers.update(buffers)

    return rewind


def _scripted(module: Any) -> Callable[[], None]:
    """TorchScript keeps a module's attributes outside Python, and has no public way to list them."""
    attributes = cast(Any, torch._C)._jit_debug_module_iterators(module._c)["named_attributes"]

    def rewind() -> None:
        for name, value in attributes:
            if not isinstance(value, torch.ScriptModule):
                module._c.setattr(name, value)

    return rewind
