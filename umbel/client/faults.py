"""Faulty sites, for trying robust aggregation in a simulation."""

from collections.abc import Sequence

import torch
from torch import Tensor

from umbel.common.config.schema import FaultsConfig
from umbel.common.seeding import numpy_generator


def faulty_sites(sites: Sequence[str], config: FaultsConfig, seed: int) -> set[str]:
    count = round(config.share * len(sites))
    return {sites[index] for index in numpy_generator(seed, "faulty").choice(len(sites), count, replace=False)}


def spoiled(delta: Tensor, config: FaultsConfig, generator: torch.Generator) -> Tensor:
    if config.kind == "random":
        noise = torch.randn(len(delta), generator=generator).to(delta)
        return noise * (config.scale * delta.norm() / noise.norm())
    return delta * (-config.scale if config.kind == "flipped" else config.scale)
