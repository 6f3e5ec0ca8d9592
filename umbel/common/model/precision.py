"""Holding the weights that train in float32, in a model that was built in half precision.

bfloat16 has 8 bits of precision, so a step of under 0.4% of a weight rounds to nothing, and most steps are that small.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from umbel.common.model.nested import map_leaves

_HALVES = (torch.bfloat16, torch.float16)
_NEED_OWN_DTYPE = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.LayerNorm, nn.GroupNorm)


def hold_in_float32(model: nn.Module, casts_itself: Callable[[str], bool]) -> None:
    """Convert the layers that train from half precision to float32, and leave the frozen ones as they are.

    A converted layer computes in float32. Among frozen layers in half precision, it gives its outputs their dtype.

    Args:
        model: The model, whose frozen parameters don't require a gradient.
        casts_itself: Says by a parameter's name whether its layer converts its inputs and outputs already.
    """
    for name, parameter in model.named_parameters():
        if casts_itself(name) and parameter.dtype in _HALVES:
            parameter.data = parameter.data.float()
    halves = {module: list(filter(_is_half, module.parameters(recurse=False))) for module in model.modules()}
    dtypes = {module: own[0].dtype for module, own in halves.items() if own}
    training = {module for module in dtypes if any(parameter.requires_grad for parameter in halves[module])}
    if not training:
        return
    is_mixed = len(training) < len(dtypes)
    for module in training if is_mixed else model.modules():
        for tensor in filter(_is_half, (*module.parameters(recurse=False), *module.buffers(recurse=False))):
            tensor.data = tensor.data.float()
    for module, dtype in dtypes.items():
        if module in training or isinstance(module, _NEED_OWN_DTYPE):
            module.register_forward_pre_hook(_cast_inputs, with_kwargs=True)
        if is_mixed and module in training and not any(True for _ in module.children()):
            module.register_forward_hook(partial(_cast_outputs, dtype))


def _is_half(tensor: Tensor) -> bool:
    return tensor.dtype in _HALVES


def _cast_inputs(module: nn.Module, inputs: Any, options: Any) -> Any:
    return _cast((inputs, options), next(module.parameters()).dtype)


def _cast_outputs(dtype: torch.dtype, _: nn.Module, inputs: Any, outputs: Any) -> Any:
    return _cast(outputs, dtype)


def _cast(values: Any, dtype: torch.dtype) -> Any:
    return map_leaves(
        values, lambda each: each.to(dtype) if torch.is_tensor(each) and each.is_floating_point() else each
    )
