"""What the sparse codecs share: choosing the largest entries, and coding where they are."""

from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from umbel.common.codecs.base import Codec
from umbel.common.codecs.packing import pack_positions, unpack_positions
from umbel.common.model.layout import Layout
from umbel.common.wire.binary import Reader

_SAMPLE = 1 << 15


class SparseCodec(Codec):
    """The base of the codecs that pick an update's largest entries and send their positions."""

    fraction: float = Field(0.01, gt=0, le=1, description="Share of the entries that are picked.")
    scope: Literal["model", "tensor"] = Field("model", description="Pick over the whole model, or in each tensor.")

    def pick(self, update: Tensor, layout: Layout) -> tuple[Tensor, bytes]:
        """Return the ascending positions of the largest entries, and the bytes that encode those positions."""
        sizes = self._sizes(layout)
        picked = []
        offset = 0
        for part, size in zip(update.split(sizes), sizes, strict=True):
            picked.append(_largest(part, self._count(size)) + offset)
            offset += size
        positions = torch.cat(picked)
        return positions, pack_positions(positions, layout.size)

    def read_positions(self, reader: Reader, layout: Layout) -> Tensor:
        return unpack_positions(reader, sum(map(self._count, self._sizes(layout))), layout.size)

    def _sizes(self, layout: Layout) -> list[int]:
        return [layout.size] if self.scope == "model" else layout.sizes

    def _count(self, size: int) -> int:
        return min(size, max(1, round(self.fraction * size)))


def _largest(vector: Tensor, count: int) -> Tensor:
    """Return the ascending positions of the `count` entries of largest magnitude.

    The result is exact. On a CPU, a threshold from a sample first rules out most entries, cheaply.
    """
    if vector.is_cpu and len(vector) > 4 * _SAMPLE:
        values = vector.detach().numpy()
        sample = np.abs(values[:: len(vector) // _SAMPLE | 1])
        generous = min(len(sample), int(1.25 * count / len(vector) * len(sample)) + 32)
        threshold = np.partition(sample, -generous)[-generous]
        candidates = np.flatnonzero((values >= threshold) | (values <= -threshold))
        if len(candidates) >= count:
            chosen = torch.from_numpy(values[candidates]).abs_().topk(count, sorted=False).indices
            return torch.from_numpy(np.sort(candidates[chosen.numpy()]))
    return vector.abs().topk(count, sorted=False).indices.sort().values
