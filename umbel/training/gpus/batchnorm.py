"""BatchNorm with the statistics of the whole batch, when each GPU has only some of its examples.

PyTorch's `SyncBatchNorm` won't do: it runs only on GPUs, needs the default process group, and replaces the layers.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from umbel.training.gpus.group import Group


class SharedStatistics(TorchFunctionMode):
    """Hands each BatchNorm in the block that takes statistics from its batch to `normalise`, with its arguments."""

    def __init__(self, normalise: Callable[..., Tensor]) -> None:
        self._normalise = normalise

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = dict(kwargs or {})
        if func is functional.batch_norm and options["training"]:
            del options["training"]
            return self._normalise(*args, **options)
        return func(*args, **options)


def batch_norm(
    group: Group,
    inputs: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    *,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    """Normalise this GPU's examples as `torch.nn.functional.batch_norm` would among those of all the `group`."""
    values = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
    variance, mean = (each.double() for each in torch.var_mean(values, [0, *range(2, values.ndim)], correction=0))
    moments = torch.stack([torch.ones_like(mean), mean, variance + mean.square()])
    count, total, squares = _SumOverGpus.apply(group, moments * (values.numel() // len(mean)))
    mean = total / count
    variance = (squares / count - mean.square()).clamp(min=0)
    for running, now in ((running_mean, mean), (running_var, variance * count / (count - 1))):
        if running is not None:
            running.data.lerp_(now.detach().to(running.dtype), momentum)
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    shape = [-1] + [1] * (values.ndim - 2)
    outputs = (values - mean.to(values.dtype).view(shape)) * scale.to(values.dtype).view(shape)
    return (outputs if bias is None else outputs + bias.view(shape)).to(inputs.dtype)


class _SumOverGpus(torch.autograd.Function):
    """A sum that every GPU adds to and uses, so that its gradient is a sum over the GPUs too."""

    @staticmethod
    def forward(ctx: Any, group: Group, tensor: Tensor) -> Tensor:
        ctx.group = group
        return group.total(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, ctx.group.total(gradient)
