"""Faulty sites, for trying robust aggregation in a simulation. Those that act together are played at the server."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from umbel.common.config.schema import FaultsConfig
from umbel.common.errors import UsageError
from umbel.common.model.nested import map_leaves
from umbel.common.seeding import numpy_generator
from umbel.common.wire.binary import all_finite
from umbel.tasks.base import Data
from umbel.tasks.labels import as_array
from umbel.training.job import Diverged


def faulty_sites(sites: Sequence[str], config: FaultsConfig, seed: int) -> set[str]:
    count = round(config.share * len(sites))
    return {sites[index] for index in numpy_generator(seed, "faulty").choice(len(sites), count, replace=False)}


def spoiled(delta: Tensor, config: FaultsConfig, generator: torch.Generator) -> Tensor:
    """Return what a faulty site sends in place of `delta`. The other kinds of fault leave it as it is here."""
    if config.kind == "random":
        noise = torch.randn(len(delta), generator=generator).to(delta)
        delta = noise * (config.scale * delta.norm() / noise.norm())
    elif config.kind in ("flipped", "scaled"):
        delta = delta * (-config.scale if config.kind == "flipped" else config.scale)
    if not all_finite(delta):
        raise Diverged("update")
    return delta


class LabelFlip:
    """Swaps the first class with the last, the second with the last but one, and so on, in a batch of any shape."""

    def __init__(self, data: Data) -> None:
        labels = as_array([] if data.labels is None else data.labels)
        if labels.ndim != 1 or labels.dtype.kind not in "iubf" or len(classes := np.unique(labels)) < 2:
            raise UsageError("faults.kind = 'label-flip' needs a numbered class for each example in the data's labels.")
        self._labels = torch.tensor(labels)
        self._flipped = torch.tensor(classes[::-1][np.searchsorted(classes, labels)])

    def __call__(self, batch: Any, indices: Tensor) -> Any:
        found: list[Tensor] = []

        def flip(value: Any) -> Any:
            if found or not isinstance(value, Tensor) or value.numel() != len(indices):
                return value
            if value.flatten().tolist() != self._labels[indices].tolist():
                return value
            found.append(value)
            return self._flipped[indices].to(value).view(value.shape)

        flipped = map_leaves(batch, flip)
        if not found:
            raise UsageError("faults.kind = 'label-flip' finds no tensor in the task's batch that holds its labels.")
        return flipped
