"""The metric `cosine_of_means`, which needs the sites' uncompressed updates and so exists only in simulations."""

import torch
from torch import Tensor

from umbel.common.codecs.base import cosine
from umbel.common.wire.binary import from_bytes, to_bytes


class MeanProbe:
    """Sums the sites' updates before and after compression, to measure the cosine between the two means."""

    def __init__(self) -> None:
        self._sums: Tensor | None = None

    def __call__(self, target: Tensor, decoded: Tensor, weight: float) -> None:
        if self._sums is None:
            self._sums = torch.zeros(2, len(target), device=target.device)
        self._sums[0].add_(target, alpha=weight)
        self._sums[1].add_(decoded, alpha=weight)

    def drain(self) -> bytes:
        """Return the sums so far as bytes, for another process's `merge`, and reset them."""
        sums = self._sums
        self._sums = None
        return b"" if sums is None else to_bytes(sums)

    def merge(self, raw: bytes) -> None:
        if raw:
            target, decoded = from_bytes(raw, torch.float32).view(2, -1)
            self(target, decoded, 1)

    def metrics(self) -> dict[str, float]:
        """Return `cosine_of_means` over the updates since the last call, or {} if there were none."""
        sums = self._sums
        self._sums = None
        return {} if sums is None else {"cosine_of_means": round(cosine(sums[0], sums[1]), 6)}
