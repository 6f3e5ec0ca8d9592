"""The portion of a model's shared parameters that a site trains and sends, where that is not all of them."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from umbel.common.model.layout import Layout, Weights


class Portion:
    """Some of the shared parameters, such as one of LoRA's two factors, or the first components of both.

    The methods take flat vectors, or matrices with such a vector in each row. The whole portion copies nothing.

    Args:
        whole: The model's layout.
        shapes: For each parameter in the portion, the shape of its leading block that is. None stands for all of all.

    Attributes:
        layout: The layout of a model whose shared parameters are only this portion.
        left_out: The parameters of which nothing is in the portion.
    """

    def __init__(self, whole: Layout, shapes: Mapping[str, torch.Size] | None = None) -> None:
        self._whole = whole
        self._shapes = {slot.name: slot.shape for slot in whole.shared} if shapes is None else shapes
        shared = [replace(slot, shape=self._shapes[slot.name]) for slot in whole.shared if slot.name in self._shapes]
        self.is_whole = shared == whole.shared
        self.left_out = [slot for slot in whole.shared if slot.name not in self._shapes]
        self.layout = whole if self.is_whole else whole.with_shared(shared)

    def take(self, vector: Tensor) -> Tensor:
        """Return the portion's entries of a vector of all the shared parameters."""
        if self.is_whole:
            return vector
        return torch.cat([block.reshape(*vector.shape[:-1], -1) for block in self._blocks(vector)], dim=-1)

    def put(self, values: Tensor, *, into: Tensor | None = None) -> Tensor:
        """Return a vector of all the shared parameters with `values` in the portion. The rest is `into`'s, or zero."""
        if self.is_whole:
            return values
        vector = values.new_zeros(*values.shape[:-1], self._whole.size) if into is None else into.clone()
        for block, part in zip(self._blocks(vector), values.split(self.layout.sizes, -1), strict=True):
            block.copy_(part.reshape(block.shape))
        return vector

    def keep(self, vector: Tensor) -> Tensor:
        """Return `vector` with zeros outside the portion."""
        return self.put(self.take(vector))

    def of(self, weights: Weights) -> Weights:
        """Return the weights of a model that has only this portion."""
        return weights if self.is_whole else Weights(self.take(weights.vector), weights.buffers)

    def _blocks(self, vector: Tensor) -> list[Tensor]:
        """Return views of the portion's block of each parameter."""
        parts = zip(self._whole.shared, vector.split(self._whole.sizes, -1), strict=True)
        return [
            part.view((*vector.shape[:-1], *slot.shape))[(..., *map(slice, self._shapes[slot.name]))]
            for slot, part in parts
            if slot.name in self._shapes
        ]
