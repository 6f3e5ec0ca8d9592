"""FedBN (Li et al. 2021): every BatchNorm layer stays at the site, with its scale, shift and running statistics."""

from collections.abc import Collection
from typing import ClassVar

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

import umbel


class FedBn(umbel.Algorithm):
    """FedAvg in which each site keeps its own BatchNorm layers, for sites whose inputs are distributed differently."""

    name: ClassVar[str] = "fedbn"

    def site_only(self, model: nn.Module, task: umbel.Task) -> Collection[str]:
        return [name for name, module in model.named_modules() if isinstance(module, _BatchNorm)]
