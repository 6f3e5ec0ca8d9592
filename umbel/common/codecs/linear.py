"""The interface of the codecs that can be summed, and so work under secure aggregation."""

import hashlib
import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from umbel.common.codecs.base import Codec, CodecContext, RoundTrips
from umbel.common.seeding import Part, derive_key
from umbel.common.wire.binary import Reader, to_bytes


class LinearCodec(Codec):
    """A codec that is one linear map, the same at every site, so that the sum of the messages decodes to the sum.

    A subclass writes `project` and `lift`. They may depend on `context.seed`, `context.round` and `context.shared`,
    and on nothing of the site. Under secure aggregation Umbel rotates, rounds and masks the coefficients. Without it
    they travel as they are, in float32, unless the codec sets `needs_sum`.

    Example:
        class FirstHalf(umbel.LinearCodec):
            def project(self, update, context):
                return update[: len(update) // 2]

            def lift(self, coefficients, context):
                return torch.nn.functional.pad(coefficients, (0, context.layout.size - len(coefficients)))
    """

    needs_sum: ClassVar[bool] = False  # whether the codec is refused without secure aggregation

    @abstractmethod
    def project(self, update: Tensor, context: CodecContext) -> Tensor:
        """Compress an update linearly, and return its coefficients as a vector of the same length in every round.

        Args:
            update: A vector of `context.layout.size` entries.
            context: The layout, and the `seed`, `round` and `shared` tensors that all sites have in common.
        """

    @abstractmethod
    def lift(self, coefficients: Tensor, context: CodecContext) -> Tensor:
        """Expand coefficients back into an update of `context.layout.size` entries, linearly.

        Args:
            coefficients: What `project` returned at one site, or the mean of that over the sites.
            context: As for `project`.
        """

    def first_shared(self, context: CodecContext) -> dict[str, Tensor]:
        """Return the tensors that the server sends all sites as `context.shared` in round 1, such as a basis.

        Only secure aggregation sends these tensors, so a codec that overrides this method needs secure aggregation.

        Args:
            context: The model's layout and the run's seed.
        """
        return {}

    def next_shared(self, mean: Tensor, context: CodecContext) -> dict[str, Tensor]:
        """Return the tensors, such as a basis, that the server sends all sites as `context.shared` in the next round.

        They must have the same names and shapes as this round's.

        Args:
            mean: The mean of the sites' coefficients in this round.
            context: This round's context.
        """
        return dict(context.shared)

    @property
    def needs_secure_sum(self) -> bool:
        return self.needs_sum or type(self).first_shared is not LinearCodec.first_shared

    def encode(self, update: Tensor, context: CodecContext) -> bytes:
        return to_bytes(self.project(update, context).float())

    def read(self, reader: Reader, context: CodecContext) -> Tensor:
        like = context.reference.vector
        count = len(self.project(torch.zeros_like(like), context))
        return self.lift(reader.tensor(count).to(like.dtype), context)


def round_trips_at_once(codec: LinearCodec, updates: Tensor, contexts: Sequence[CodecContext]) -> RoundTrips:
    """Return the `round_trips` of a linear codec whose `project` and `lift` also take a matrix, row by row."""
    context = contexts[0]  # the map is the same at every site in one round
    if any(other.round != context.round for other in contexts):
        return Codec.round_trips(codec, updates, contexts)
    coefficients = codec.project(updates, context).float()
    decoded = codec.lift(coefficients.to(context.layout.dtype), context)
    return RoundTrips(decoded, [coefficients[0].nbytes] * len(updates))


@dataclass(frozen=True, kw_only=True)
class RoundMap:
    """Maps an update to the numbers that one round's secure sum adds up, and maps their sum back to an update.

    The map is the codec's projection and then, if `rotates`, a rotation by random signs and an orthonormal DCT. The
    rotation keeps norms and makes all entries about equally large, so that they round well. The numbers are float64, on
    the CPU.
    """

    codec: LinearCodec
    context: CodecContext
    count: int  # of the coefficients
    rotates: bool

    @property
    def size(self) -> int:
        """The length of the vector that secure aggregation adds up, with any zeros that pad it for a fast DCT."""
        from scipy.fft import next_fast_len

        return next_fast_len(self.count, real=True) if self.rotates else self.count

    def project(self, update: Tensor) -> Tensor:
        return self.codec.project(update, self.context).detach().to("cpu", torch.float64, copy=True)

    def rotate(self, coefficients: Tensor) -> Tensor:
        from scipy.fft import dct

        if not self.rotates:
            return coefficients
        return torch.from_numpy(dct(coefficients.numpy() * self._signs(), n=self.size, norm="ortho"))

    def unrotate(self, values: Tensor) -> Tensor:
        from scipy.fft import idct

        if not self.rotates:
            return values
        return torch.from_numpy(idct(values.numpy(), norm="ortho")[: self.count] * self._signs())

    def lift(self, coefficients: Tensor) -> Tensor:
        like = self.context.reference.vector
        return self.codec.lift(coefficients.to(like), self.context).to(like)

    def _signs(self) -> NDArray[np.int8]:
        return _signs(self.count, self.context.seed, self.context.round)


def public_bytes(count: int, *parts: Part) -> bytes:
    """Return `count` pseudo-random bytes seeded by `parts`. They are the same with every NumPy and PyTorch version."""
    return hashlib.shake_128(derive_key(*parts)).digest(count)


@lru_cache(maxsize=1)
def _signs(count: int, seed: int, number: int) -> NDArray[np.int8]:
    raw = np.frombuffer(public_bytes(math.ceil(count / 8), seed, number, "signs"), np.uint8)
    return 1 - 2 * np.unpackbits(raw, count=count).view(np.int8)
