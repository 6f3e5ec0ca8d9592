"""Top-k sparsification (Stich et al. 2018)."""

from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor

from umbel.common.codecs.base import CodecContext
from umbel.common.codecs.packed import Counts, Messages
from umbel.common.codecs.sparse import SparseCodec
from umbel.common.model.layout import Layout


class TopK(SparseCodec):
    """Sends the largest entries, as float32, and their positions."""

    name: ClassVar[str] = "topk"

    def counts(self, layout: Layout) -> Counts:
        picked = self.picked(layout)
        return Counts(positions=picked, floats=picked)

    def compress(self, updates: Tensor, contexts: Sequence[CodecContext]) -> Messages:
        positions, top = self.pick(updates, contexts[0].layout)
        return Messages(top.float(), positions)

    def expand(self, messages: Messages, layout: Layout, out: Tensor) -> None:
        out.zero_().scatter_(1, messages.positions, messages.floats.to(out.device))
