"""The codec interface."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from umbel.common.config.catalog import Plugin
from umbel.common.config.schema import LinkConfig
from umbel.common.errors import WireError
from umbel.common.model.layout import Layout, Weights
from umbel.common.wire.binary import Bytes, Reader, all_finite

_BLOCK = 1 << 18
_LEAST_SQUARE = 1e-20  # of a norm whose entries' squares float32 can still hold


class NotFinite(WireError):
    """A message stands for numbers that are NaN or infinite."""


@dataclass(frozen=True)
class SyntheticShape:
    """The shape of one continuous input of a classifier, and its number of classes."""

    inputs: tuple[int, ...]
    classes: int


@dataclass(frozen=True, kw_only=True)
class CodecContext:
    """What a codec may use besides the update. Most need only the layout."""

    layout: Layout
    model: nn.Module  # for its structure only: the values that it holds are anyone's
    reference: Weights  # the same bits at both ends; decoding happens on its device
    synthetic: SyntheticShape | None = None
    generator: torch.Generator = field(default_factory=torch.Generator)  # when encoding
    seed: int = 0  # the run's
    round: int = 0
    shared: Mapping[str, Tensor] = field(default_factory=dict)  # of a linear codec: what the server sent every site
    site: str = ""  # whose update it is; empty for a patch that all sites get
    state: Any = field(default_factory=dict)  # when encoding, with `keeps_state`: a dict of tensors that lasts
    feedback: bool = True  # when encoding: whether what the message lacks will be sent later
    own: Tensor | None = None  # when decoding a keyed codec: the receiver's own weights
    distances: Tensor | None = None  # when encoding one: how far off those may be, for each tensor
    # At a site without privacy: the loss of a forward function on a fresh batch of the site's own data.
    real_loss: Callable[[Callable[..., Any]], Tensor] | None = None


class Codec(Plugin):
    """Turns a flat update into bytes and back. It holds settings, and keeps any state in its context.

    A subclass writes `encode` and `read`. `read` gets untrusted bytes: it takes every size from the layout and its
    own settings, and raises `WireError` at anything else.
    """

    lossy: ClassVar[bool] = True
    unbiased: ClassVar[bool] = False
    wants_feedback: ClassVar[bool] = True  # the default of `error_feedback`
    synthetic: ClassVar[bool] = False  # runs the model, so it needs continuous inputs
    reads_data: ClassVar[bool] = False
    keeps_state: ClassVar[bool] = False  # `encode` changes `context.state`
    keyed: ClassVar[bool] = False  # carries a whole model, to a receiver that holds one near it

    @abstractmethod
    def encode(self, update: Tensor, context: CodecContext) -> bytes:
        """Return the message for a finite vector of `context.layout.size` entries, which must be left as it is."""

    @abstractmethod
    def read(self, reader: Reader, context: CodecContext) -> Tensor:
        """Take one message from `reader` and return the vector that it stands for."""

    def decode(self, payload: Bytes, context: CodecContext) -> Tensor:
        """Call `read`, and make the checks that every codec needs."""
        reader = Reader(payload, context.reference.vector.device)
        update = self.read(reader, context).to(context.layout.dtype)
        reader.finish()
        if update.shape != (context.layout.size,):
            raise WireError(f"it has the wrong shape: {tuple(update.shape)} for {context.layout.size} weights")
        if not all_finite(update):
            raise NotFinite("it is not finite")
        return update

    def feeds_back(self, link: LinkConfig) -> bool:
        return self.lossy and (self.wants_feedback if link.error_feedback is None else link.error_feedback)


def cosine(first: Tensor, second: Tensor) -> float:
    """Return the cosine between two vectors. Two zero vectors agree; one alone doesn't."""
    products = _products(first, second)
    if not all(_LEAST_SQUARE < each < math.inf for each in products[:2]):
        products = _products(first.double(), second.double())
    one, other, both = products
    return max(-1.0, min(1.0, both / math.sqrt(one) / math.sqrt(other))) if one and other else float(one == other)


def _products(first: Tensor, second: Tensor) -> list[float]:
    """Return each vector's product with itself, and then the product of the two. Long sums are taken in float64."""
    blocks = zip(first.split(_BLOCK), second.to(first.dtype).split(_BLOCK), strict=True)
    products = [each for one, other in blocks for each in (one.dot(one), other.dot(other), one.dot(other))]
    return torch.stack(products).view(-1, 3).sum(0, dtype=torch.float64).tolist()
