"""What the sparse codecs share: choosing the largest entries."""

from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from umbel.common.codecs.packed import PackedCodec
from umbel.common.model.layout import Layout

_SHORT = 1 << 11  # up to this length, ruling entries out costs more than it saves
_STRIDE = 61  # a prime, so that a sample meets every column of a weight matrix
_TIE_SAMPLE = 1 << 15


class SparseCodec(PackedCodec):
    """The base of the codecs that pick an update's largest entries and send their positions."""

    fraction: float = Field(0.01, gt=0, le=1, description="Share of the entries that are picked.")
    scope: Literal["model", "tensor"] = Field("model", description="Pick over the whole model, or in each tensor.")

    def pick(self, updates: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        """Return the ascending positions of each row's largest entries, and those entries."""
        picked = []
        offset = 0
        for size in self._sizes(layout):
            picked.append(_largest(updates[:, offset : offset + size], self._count(size)) + offset)
            offset += size
        positions = torch.cat(picked, dim=1)
        return positions, updates.gather(1, positions)

    def picked(self, layout: Layout) -> int:
        """Return how many entries of an update are picked."""
        return sum(map(self._count, self._sizes(layout)))

    def _sizes(self, layout: Layout) -> list[int]:
        return [layout.size] if self.scope == "model" else layout.sizes

    def _count(self, size: int) -> int:
        return min(size, max(1, round(self.fraction * size)))


def _largest(rows: Tensor, count: int) -> Tensor:
    """Return the ascending positions of each row's `count` entries of largest magnitude. The result is exact."""
    if rows.is_cpu and rows.shape[1] > _SHORT:
        return torch.from_numpy(np.stack([_largest_by_threshold(row, count) for row in rows.detach().numpy()]))
    return _largest_by_topk(rows, count)


def _largest_by_topk(values: Tensor, count: int) -> Tensor:
    return values.abs().topk(count, sorted=False).indices.sort().values


def _largest_by_threshold(values: NDArray[Any], count: int) -> NDArray[np.intp]:
    """Return the positions of a vector's largest entries, after a threshold has ruled out most entries cheaply."""
    candidates = _candidates(values, count, _STRIDE)
    if len(candidates) >= count:
        magnitudes = np.abs(values[candidates])
        chosen = candidates[magnitudes >= np.partition(magnitudes, -count)[-count]]
        if len(chosen) == count:
            return chosen
    # Entries tie for the last place, or the sample misled. Which of the tied entries torch.topk takes depends on all
    # that it is given, so any change to these candidates changes the results of seeded runs.
    if len(values) > 4 * _TIE_SAMPLE:
        candidates = _candidates(values, count, len(values) // _TIE_SAMPLE | 1)
        if len(candidates) >= count:
            return candidates[_largest_by_topk(torch.from_numpy(values[candidates]), count).numpy()]
    return _largest_by_topk(torch.from_numpy(values), count).numpy()


def _candidates(values: NDArray[Any], count: int, stride: int) -> NDArray[np.intp]:
    """Return the positions of the entries above a threshold that, to judge by a sample, over `count` entries reach."""
    sample = np.abs(values[::stride])
    generous = min(len(sample), int(1.25 * count / len(values) * len(sample)) + 32)
    threshold = np.partition(sample, -generous)[-generous]
    return np.flatnonzero((values >= threshold) | (values <= -threshold))
