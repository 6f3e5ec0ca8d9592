"""Top-k sparsification (Stich et al. 2018)."""

from typing import ClassVar

import torch
from torch import Tensor

from umbel.common.codecs.base import CodecContext
from umbel.common.codecs.sparse import SparseCodec
from umbel.common.wire.binary import Reader, to_bytes


class TopK(SparseCodec):
    """Sends the largest entries, as float32, and their positions."""

    name: ClassVar[str] = "topk"

    def encode(self, update: Tensor, context: CodecContext) -> bytes:
        positions, code = self.pick(update, context.layout)
        return code + to_bytes(update[positions].float())

    def read(self, reader: Reader, context: CodecContext) -> Tensor:
        positions = self.read_positions(reader, context.layout)
        update = torch.zeros(context.layout.size, device=reader.device)
        update[positions] = reader.tensor(len(positions))
        return update
