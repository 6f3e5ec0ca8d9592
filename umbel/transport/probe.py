"""Measuring how far compression distorts the sites' mean update. Only a simulation has the uncompressed updates."""

from collections.abc import Sequence

import torch
from torch import Tensor

from umbel.common.codecs.base import cosine
from umbel.common.model.nested import to_device
from umbel.common.wire.binary import from_bytes, to_bytes


class MeanProbe:
    """Sums the sites' updates before and after compression, to measure the cosine between the two means."""

    def __init__(self) -> None:
        self._sums: Tensor | None = None

    def __call__(self, targets: Tensor, decoded: Tensor, weights: Sequence[float]) -> None:
        """Add some sites' updates, given as rows before and after compression, each times its weight."""
        if self._sums is None:
            self._sums = torch.zeros(2, targets.shape[1], device=targets.device)
        factors = to_device(torch.tensor(weights, dtype=torch.float32), targets.device)
        for total, rows in zip(self._sums, (targets, decoded), strict=True):
            total.addmv_(rows.float().T, factors)

    def drain(self) -> bytes:
        """Return and reset the running sums of uncompressed and compressed updates, as bytes for another's `merge`."""
        sums = self._sums
        self._sums = None
        return b"" if sums is None else to_bytes(sums)

    def merge(self, raw: bytes) -> None:
        if raw:
            target, decoded = from_bytes(raw, torch.float32).view(2, 1, -1)
            self(target, decoded, [1])

    def metrics(self) -> dict[str, float]:
        """Return the cosine between the mean updates before and after compression, or {} with no updates, and reset."""
        sums = self._sums
        self._sums = None
        return {} if sums is None else {"cosine_of_means": round(cosine(sums[0], sums[1]), 6)}
