"""Recomputing spectral normalisation's singular vectors from the weights, for private runs that share no buffers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.nn.utils import parametrizations
from torch.nn.utils.spectral_norm import SpectralNorm

_ITERATIONS = 30


class SpectralVectors(NamedTuple):
    """A weight under spectral norm, the dimension of its outputs, and its first pair of singular vectors."""

    weight: Tensor
    dim: int
    left: Tensor
    right: Tensor


def spectral_vectors(model: nn.Module) -> list[SpectralVectors]:
    """Return each weight under spectral norm with its singular vectors, for both of torch's implementations."""
    found = []
    for module in model.modules():
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                weight, left, right = (getattr(module, f"{hook.name}_{part}") for part in ("orig", "u", "v"))
                found.append(SpectralVectors(weight, hook.dim, left, right))
        if isinstance(module, nn.utils.parametrize.ParametrizationList):
            first: Any = module[0]
            # The class has no public name. Of torch's own parametrisations, only spectral norm has the vector `_u`.
            if type(first).__module__ == parametrizations.__name__ and hasattr(first, "_u"):
                found.append(SpectralVectors(module.original, first.dim, first._u, first._v))
    return found


@torch.no_grad()
def refresh_spectral_vectors(model: nn.Module) -> None:
    """Recompute spectral norm's vectors by power iteration from a fixed start, so that only the weights matter."""
    for weight, dim, left, right in spectral_vectors(model):
        matrix = weight.movedim(dim, 0).flatten(1).float()
        outputs = torch.randn(len(left), generator=torch.Generator().manual_seed(0)).to(matrix)
        for _ in range(_ITERATIONS):
            inputs = normalize(matrix.T @ outputs, dim=0)
            outputs = normalize(matrix @ inputs, dim=0)
        left.copy_(outputs)
        right.copy_(inputs)
