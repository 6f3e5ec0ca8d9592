"""Adapting BatchNorm to differential privacy, under which its un-noised running statistics must not be learned."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from umbel.common.errors import UsageError


def batchnorm_layers(model: nn.Module) -> dict[str, _BatchNorm]:
    return {name: layer for name, layer in model.named_modules(remove_duplicate=False) if isinstance(layer, _BatchNorm)}


def to_groupnorm(model: nn.Module) -> dict[str, dict[str, Any]]:
    """Replace each BatchNorm layer with a GroupNorm that takes over its scale and shift.

    Return the constructor arguments of each new layer, by its name, so that an exported model can be rebuilt.
    """
    made: dict[str, dict[str, Any]] = {}
    for name, layer in batchnorm_layers(model).items():
        # At least four channels a group where there are that many: a lone number can't be normalised.
        groups = math.gcd(32, layer.num_features)
        while groups > 1 and layer.num_features // groups < 4:
            groups //= 2
        made[name] = {
            "num_groups": groups,
            "num_channels": layer.num_features,
            "eps": layer.eps,
            "affine": layer.affine,
        }
        replacement = nn.GroupNorm(**made[name])
        if layer.affine:
            replacement.weight = layer.weight
            replacement.bias = layer.bias
        model.set_submodule(name, replacement)
    return made


def require_trained_statistics(layers: Mapping[str, Any]) -> None:
    """Raise `UsageError` if BatchNorm's running statistics are untrained, as differential privacy freezes them."""
    for name, layer in layers.items():
        if _is_untrained(layer):
            raise UsageError(
                f"The model's BatchNorm layer {name!r} is untrained, and privacy forbids learning its statistics. "
                "Set privacy.batchnorm=groupnorm to convert such layers, or privacy.batchnorm=freeze to keep them.",
                code="untrained-batchnorm",
            )


def require_trained_instance_norms(model: nn.Module, *, kept: Collection[str]) -> None:
    """Refuse an InstanceNorm layer whose running statistics would stay at their initial values under privacy.

    `kept` names the tensors that stay at a site, where they can still be learned.
    """
    for name, layer in model.named_modules():
        if isinstance(layer, _InstanceNorm) and _is_untrained(layer) and f"{name}.running_mean" not in kept:
            raise UsageError(
                f"The model's InstanceNorm layer {name!r} is untrained, and privacy forbids learning its statistics. "
                "Build it with track_running_stats=False.",
                code="untrained-instance-norm",
            )


def _is_untrained(layer: Any) -> bool:
    mean = layer.running_mean
    variance = layer.running_var
    return mean is not None and variance is not None and not mean.any() and bool((variance == 1).all())
