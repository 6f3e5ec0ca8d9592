"""Random-k sparsification (Stich et al. 2018), with the same positions at every site."""

from collections.abc import Sequence
from functools import lru_cache
from typing import ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from umbel.common.codecs.base import CodecContext, RoundTrips
from umbel.common.codecs.linear import LinearCodec, public_bytes, round_trips_at_once


class RandomK(LinearCodec):
    """Sends a share of the entries in each round, going through one random order that all sites know.

    Every entry is thus sent in turn, and no positions need to be sent.
    """

    name: ClassVar[str] = "random-k"

    fraction: float = Field(0.1, gt=0, le=1, description="Share of the entries that are sent in a round.")

    def project(self, update: Tensor, context: CodecContext) -> Tensor:
        return update.gather(-1, self._positions(context).to(update.device).expand(*update.shape[:-1], -1))

    def lift(self, coefficients: Tensor, context: CodecContext) -> Tensor:
        update = coefficients.new_zeros(*coefficients.shape[:-1], context.layout.size)
        return update.scatter_(-1, self._positions(context).to(update.device).expand_as(coefficients), coefficients)

    def round_trips(self, updates: Tensor, contexts: Sequence[CodecContext]) -> RoundTrips:
        return round_trips_at_once(self, updates, contexts)

    def _positions(self, context: CodecContext) -> Tensor:
        size = context.layout.size
        count = max(1, round(self.fraction * size))
        return _order(size, context.seed)[(torch.arange(count) + context.round * count % size) % size]


@lru_cache(maxsize=1)
def _order(size: int, seed: int) -> Tensor:
    keys = np.frombuffer(public_bytes(8 * size, seed, "order"), "<u8")
    return torch.from_numpy(keys.argsort(kind="stable"))
