"""The codec interface."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from umbel.common.config.catalog import Plugin
from umbel.common.config.schema import LinkConfig
from umbel.common.errors import UsageError, WireError
from umbel.common.model.layout import Layout, Weights
from umbel.common.wire.binary import Bytes, Reader, all_finite

GPU_BLOCK = 1 << 24  # entries of a matrix that a GPU works on at a time, which bounds the temporary tensors
_BLOCK = 1 << 18
_LEAST_SQUARE = 1e-20  # below this squared norm, float32 may have rounded the entries' squares to zero
_MESSAGE_METHODS = frozenset({"encode", "read", "decode", "project", "lift"})


class NotFinite(WireError):
    """A received message decodes to numbers that are NaN or infinite."""


@dataclass(frozen=True)
class SyntheticShape:
    """What a synthetic codec such as 3SFC must know of a classifier in order to make up examples for it.

    Args:
        inputs: The shape of one continuous input, without the batch dimension.
        classes: The number of classes.
    """

    inputs: tuple[int, ...]
    classes: int


@dataclass(frozen=True, kw_only=True)
class CodecContext:
    """What a codec may use, besides the update or the message, to encode or decode. Most codecs need only `layout`."""

    layout: Layout
    model: nn.Module  # for its structure only: its weights may be any site's
    reference: Weights  # the weights that sender and receiver share exactly; decoding happens on their device
    synthetic: SyntheticShape | None = None
    generator: torch.Generator = field(default_factory=torch.Generator)  # when encoding
    seed: int = 0  # the run's
    round: int = 0
    shared: Mapping[str, Tensor] = field(default_factory=dict)  # of a linear codec: what the server sent every site
    site: str = ""  # whose update it is; empty for a patch that all sites get
    state: Any = field(default_factory=dict)  # when encoding, with `keeps_state`: a dict of tensors that lasts
    feedback: bool = True  # when encoding: whether what the message lacks will be sent later
    own: Tensor | None = None  # when decoding a keyed codec: the receiver's own weights
    distances: Tensor | None = None  # when encoding a keyed codec: for each tensor, how far `own` may be off
    # At a site without privacy: the loss of a forward function on a fresh batch of the site's own data.
    real_loss: Callable[[Callable[..., Any]], Tensor] | None = None


class RoundTrips(NamedTuple):
    """What the server would receive from each site of a client batch, and how many bytes each message would take.

    Attributes:
        decoded: A row for each site, in the layout's dtype and on the updates' device. A lossless codec may return
            the updates themselves, so don't change it in place.
        sizes: The exact length of each site's message.
    """

    decoded: Tensor
    sizes: list[int]


class Codec(Plugin):
    """The base class of compression methods: a codec turns a flat update into bytes, and those bytes back.

    A subclass writes `encode` and `read`, and its fields are its keys under `[uplink]` or `[downlink]`. A codec holds
    only settings, and keeps any state in `context.state`. `read` gets untrusted bytes: it takes every size from the
    layout and its own settings, and raises `WireError` at anything else.

    Attributes:
        lossy: Whether the decoded update may differ from the original.
        unbiased: Whether the decoded update equals the original on average.
        wants_feedback: The default of `error_feedback`, which adds what a message lost to the next update.
        synthetic: Whether the codec runs the model on made-up inputs, so that the task's inputs must be continuous.
        reads_data: Whether `encode` uses the site's training data, which differential privacy refuses.
        keeps_state: Whether `encode` changes `context.state`.
        keyed: Whether a message carries a whole model, which the receiver decodes with the help of a nearby model of
            its own, as in QuAFL.

    Example:
        class Half(umbel.Codec):
            def encode(self, update, context):
                return update.half().cpu().numpy().tobytes()

            def read(self, reader, context):
                return reader.tensor(context.layout.size, torch.float16)
    """

    lossy: ClassVar[bool] = True
    unbiased: ClassVar[bool] = False
    wants_feedback: ClassVar[bool] = True
    synthetic: ClassVar[bool] = False
    reads_data: ClassVar[bool] = False
    keeps_state: ClassVar[bool] = False
    keyed: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        """Give the default `round_trips` to a subclass that changes the messages, for which its parent's is wrong."""
        super().__init_subclass__(**options)
        for parent in cls.__mro__:
            if "round_trips" in vars(parent):
                return
            if not _MESSAGE_METHODS.isdisjoint(vars(parent)):
                cls.round_trips = Codec.round_trips  # type: ignore[method-assign]
                return

    @abstractmethod
    def encode(self, update: Tensor, context: CodecContext) -> bytes:
        """Compress an update, and return the bytes to send.

        Args:
            update: A finite vector of `context.layout.size` entries. Don't change it in place.
            context: The model's layout, a seeded random generator, and the codec's state.
        """

    @abstractmethod
    def read(self, reader: Reader, context: CodecContext) -> Tensor:
        """Take one message that `encode` wrote from `reader`, and return the update that it stands for.

        Args:
            reader: The received bytes, which can't be trusted. All of them must be consumed.
            context: The model's layout, and the reference weights that both ends hold.
        """

    def decode(self, payload: Bytes, context: CodecContext) -> Tensor:
        """Return the update in a message. Raise `WireError` if bytes are left over, or the update is malformed.

        This calls `read`, and checks the result's length and that it is finite.

        Args:
            payload: The bytes that `encode` returned.
            context: As for `read`.
        """
        reader = Reader(payload, context.reference.vector.device)
        update = self.read(reader, context).to(context.layout.dtype)
        reader.finish()
        if update.shape != (context.layout.size,):
            raise WireError(f"it has the wrong shape: {tuple(update.shape)} for {context.layout.size} weights")
        if not all_finite(update):
            raise NotFinite("it is not finite")
        return update

    def round_trips(self, updates: Tensor, contexts: Sequence[CodecContext]) -> RoundTrips:
        """Return what each site's update decodes to, and the size of its message, without sending it.

        The default encodes and decodes each row. Overriding it is optional, and a simulation then calls it in place of
        making bytes. Row i must be `decode(encode(updates[i], contexts[i]), contexts[i])` bit for bit, with the same
        changes to `contexts[i].state`. A row whose message isn't finite comes back with entries that aren't, and raises
        no error. A subclass that overrides `encode`, `read`, `decode`, `project` or `lift` gets the default again.

        Args:
            updates: A matrix with a finite row for each site. Don't change it in place.
            contexts: Each row's context. They are all of one run.
        """
        decoded = torch.empty_like(updates, dtype=contexts[0].layout.dtype)
        sizes = []
        for row, (update, context) in enumerate(zip(updates, contexts, strict=True)):
            message = encode_to_bytes(self, update, context)
            sizes.append(len(message))
            try:
                decoded[row] = self.decode(message, context)
            except NotFinite:
                decoded[row] = math.nan
        return RoundTrips(decoded, sizes)

    def feeds_back(self, link: LinkConfig) -> bool:
        """Return whether error feedback is on, so that what a message loses is added to the next update.

        Args:
            link: The `[uplink]` or `[downlink]` section that names this codec.
        """
        return self.lossy and (self.wants_feedback if link.error_feedback is None else link.error_feedback)


def encode_to_bytes(codec: Codec, update: Tensor, context: CodecContext) -> bytes:
    """Encode an update, and check that the codec, which may be a user's, returns bytes."""
    message = codec.encode(update, context)
    if not isinstance(message, bytes | bytearray | memoryview):
        problem = f"{type(codec).__name__}.encode must return bytes, not {type(message).__name__}."
        raise UsageError(problem, code="not-bytes")
    return bytes(message)


def cosine(first: Tensor, second: Tensor) -> float:
    """Return the cosine similarity of two vectors. It is 1 if both are zero, and 0 if only one is."""
    products = _products(first, second)
    if not all(_LEAST_SQUARE < each < math.inf for each in products[:2]):
        products = _products(first.double(), second.double())
    one, other, both = products
    return max(-1.0, min(1.0, both / math.sqrt(one) / math.sqrt(other))) if one and other else float(one == other)


def cosines(first: Tensor, second: Tensor) -> Tensor:
    """Return the `cosine` of each pair of rows of two matrices, as float64 on their device.

    On a GPU the products are always taken in float64, since asking whether float32 sufficed would make the host wait.
    """
    if first.is_cpu:
        return torch.tensor([cosine(*rows) for rows in zip(first, second, strict=True)], dtype=torch.float64)
    products = first.new_zeros(3, len(first), dtype=torch.float64)
    width = max(1, GPU_BLOCK // len(first))
    for blocks in zip(first.split(width, dim=1), second.split(width, dim=1), strict=True):
        left, right = (block.double() for block in blocks)
        products += torch.stack([torch.linalg.vecdot(*pair) for pair in ((left, left), (right, right), (left, right))])
    one, other, both = products
    ratios = (both / one.sqrt() / other.sqrt()).nan_to_num(1.0).clamp(-1, 1)
    return torch.where((one == 0) | (other == 0), one == other, ratios)


def _products(first: Tensor, second: Tensor) -> list[float]:
    """Return the dot products first·first, second·second and first·second. Blocks are summed in float64."""
    blocks = zip(first.split(_BLOCK), second.to(first.dtype).split(_BLOCK), strict=True)
    products = [each for one, other in blocks for each in (one.dot(one), other.dot(other), one.dot(other))]
    return torch.stack(products).view(-1, 3).sum(0, dtype=torch.float64).tolist()
