"""How a site's update, weight, metrics, buffers and algorithm's terms become the integers of a secure sum."""

import logging
import math
import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from umbel.algorithms import ServerRound, Tensors
from umbel.common.codecs import CodecContext
from umbel.common.codecs.linear import LinearCodec, RoundMap
from umbel.common.errors import ReadOnly, UsageError, WireError
from umbel.common.model.layout import Weights
from umbel.common.round import Contribution, Integers, Summands
from umbel.common.wire.binary import Bytes, Reader, all_finite, to_bytes
from umbel.common.wire.frames import STEPS
from umbel.privacy.secure_sum.numbers import WIDE, Format, OutOfRange, random_integers, wide_block
from umbel.queries.train.portions import PortionMap, narrowed
from umbel.tasks.components import Components

logger = logging.getLogger(__name__)

METRICS = ("loss", "lr", "cosine", STEPS)  # the only metrics sent, since a sum needs the same ones from every site
_WEIGHT_UNIT = 1024  # examples. Vectors are weighted in this unit, which leaves room for millions.
_LARGEST_METRIC = 4e8  # the limit on a metric times the site's weight; a larger metric is left out
_LARGE_BUFFER = 2.0**24  # a buffer's whole multiples of this are summed apart, as a variance in raw units needs
_FORMAT = "<Bd"


@dataclass(frozen=True, kw_only=True)
class Others:
    """All that the server reads from a round's secure sum apart from the update itself.

    Attributes:
        weight: The sum of the sites' weights.
        lost_state: Whether some site trained without its algorithm's state.
        metrics: The weighted means of the training metrics, and the sum of the steps.
        buffer_changes: The weighted mean of the changes to the model's buffers.
        terms: The weighted means of what the algorithm's `server_receive` returned.
    """

    weight: float
    lost_state: bool
    metrics: Mapping[str, float]
    buffer_changes: Tensor | None
    terms: Tensors


class UpdateSummands:
    """The layout of a round's secure sum, which both ends build from the same settings.

    The sum has the update in integers of the round's own width, and then everything else in 64 bits. A site's numbers
    are multiplied by its weight.

    Args:
        components: The model and its uplink codec, which must be linear.
        weighted: Whether a site's weight is its count of examples, and not 1.
        rotated: Whether the update is rotated at random first, which spreads it evenly over the integers.
        turn: Which of the turns that the rounds take it is for, and so which weights the updates hold.
    """

    def __init__(self, components: Components, *, weighted: bool, rotated: bool, turn: int = 0) -> None:
        context = components.context
        codec = components.uplink.codec
        assert isinstance(codec, LinearCodec)
        self._context = context
        self._channel = components.uplink
        self._codec = codec
        self._portion = portion = context.turns[turn]
        self._rotates = rotated
        first = context.initial
        self.first_shared = codec.first_shared(narrowed(self._channel.context(first, number=1), portion))
        self._count = _checked_length(codec, self._codec_context(1, first, self.first_shared))
        self.size = self.round_map(1, first, self.first_shared).size
        self._metrics = METRICS if context.privacy.lets_leave("loss") else ()
        self._buffers = sum(slot.size for slot in context.layout.buffers) if context.sends_buffers else 0
        self._terms = _shapes(self._trial_terms(first.vector))
        self._unit = _WEIGHT_UNIT if weighted else 1
        terms = (shape.numel() for shape in self._terms.values())
        self._sizes = [2, 2 * len(self._metrics), self._buffers, self._buffers, *terms]

    def round_map(self, number: int, reference: Weights, shared: Mapping[str, Tensor]) -> RoundMap:
        """Return the linear map, a codec's projection and any rotation, from an update to a secure sum's input."""
        message = self._codec_context(number, reference, shared)
        return PortionMap(
            codec=self._codec, context=message, count=self._count, rotates=self._rotates, portion=self._portion
        )

    def next_shared(self, mapping: RoundMap, mean: Tensor) -> Tensors:
        """Return the codec state that all sites share in the next round, from the `mean` of this round's sum."""
        shared = self._codec.next_shared(mean.to(mapping.context.reference.vector), mapping.context)
        if _shapes(shared) != _shapes(self.first_shared) or not all(map(all_finite, shared.values())):
            problem = f"{type(self._codec).__name__}.next_shared must give finite tensors like first_shared's."
            raise UsageError(problem, code="bad-shared-state")
        return {name: shared[name].detach().to(like) for name, like in self.first_shared.items()}

    def outline(self, used: Format) -> Summands:
        """Return empty tensors with the lengths and bit widths of a site's input to the secure sum, for the server."""
        lengths = {"update": (self.size, used.bits), "others": (1 + sum(self._sizes), WIDE.bits)}
        return {name: Integers(torch.empty(size, device="meta"), bits) for name, (size, bits) in lengths.items()}

    def pack_parameters(self, used: Format, shared: Mapping[str, Tensor]) -> bytes:
        """Encode what sites need for a secure sum: its integers' width and step, and the codec's shared state."""
        return b"".join([struct.pack(_FORMAT, *used), *(to_bytes(shared[name]) for name in self.first_shared)])

    def read_parameters(self, raw: Bytes) -> tuple[Format, Tensors]:
        """Decode, at a site, the server's bytes from `pack_parameters`. Raise `WireError` if they are out of range."""
        reader = Reader(raw, self._context.device)
        used = Format(*reader.unpack(_FORMAT))
        shared = {
            name: reader.tensor(like.numel(), like.dtype).view(like.shape) for name, like in self.first_shared.items()
        }
        reader.finish()
        if not (1 < used.bits <= WIDE.bits and 0 < used.step < math.inf and all(map(all_finite, shared.values()))):
            raise WireError("its step, its width or the codec's shared state is out of range")
        return used, shared

    def of_site(self, used: Format, weight: int, contribution: Contribution) -> Summands:
        """Return a site's input to the secure sum: its update, weight, metrics and the rest, as integers to be masked.

        If its numbers are out of range the integers are random, and the whole sum fails its checksum. A refusal would
        single this site out, and the server could find an entry of its update by trying one step size after another.
        """
        update = contribution.parts.get("update")
        if update is not None:
            with suppress(OutOfRange):
                others = wide_block(update, self._pack_others(weight, contribution))
                return {"update": Integers(update, used.bits), "others": Integers(others, WIDE.bits)}
        message = "%s has numbers that are too large for the secure sum, which spoils this round's."
        logger.warning(message, contribution.sites[0], extra={"code": "out-of-range"})
        update, others = (random_integers(size) for size in (self.size, 1 + sum(self._sizes)))
        return {"update": Integers(update, used.bits), "others": Integers(others, WIDE.bits)}

    def _pack_others(self, weight: int, contribution: Contribution) -> Tensor:
        """Return all that a site adds to the secure sum apart from its update, as one float64 vector.

        That is its weight, and its weighted metrics, changes to the model's buffers and tensors for the algorithm.
        """
        parts = contribution.parts
        terms = parts.get("algorithm", {})
        if _shapes(terms) != self._terms:
            raise UsageError(
                f"Under secure aggregation {self._context.algorithm.name}.server_receive must always return tensors "
                "of the same names and shapes.",
                code="terms-change-shape",
            )
        facts = [weight, float(any(parts.get("lost_state", b"")))]
        for name in self._metrics:
            value = contribution.metrics.get(name, math.nan) * (1 if name == STEPS else weight)
            facts += [value, 1.0] if abs(value) < _LARGEST_METRIC else [0.0, 0.0]
        vectors = [torch.tensor(facts, dtype=torch.float64)]
        if "buffers" in parts:
            changes = parts["buffers"].cpu() / self._buffer_units() * weight
            multiples = (changes / _LARGE_BUFFER).trunc()
            vectors += [changes - multiples * _LARGE_BUFFER, multiples * WIDE.step]
        vectors += [terms[name].to("cpu", torch.float64).reshape(-1) / self._unit * weight for name in self._terms]
        return torch.cat(vectors)

    def read_others(self, total: Tensor, *, sites: int) -> Others:
        """Decode all of a secure sum but the update: the total weight, and the mean metrics, buffers and extra tensors.

        `sites` is the number of sites in the sum. A metric is kept only if all of them gave it.
        """
        facts, metrics, buffers, multiples, *terms = total.split(self._sizes)
        buffers = buffers + multiples / WIDE.step * _LARGE_BUFFER
        weight, lost = facts.tolist()
        if weight < 1:
            raise WireError("the sites' weights add up to nothing")
        device = self._context.device
        return Others(
            weight=weight,
            lost_state=lost > 0,
            metrics={
                name: value / (1 if name == STEPS else weight)
                for name, (value, told) in zip(self._metrics, metrics.view(-1, 2).tolist(), strict=True)
                if told == sites
            },
            buffer_changes=(buffers * self._buffer_units() / weight).to(device) if self._buffers else None,
            terms={
                name: (term * self._unit / weight).view(shape).to(device, self._context.layout.dtype)
                for (name, shape), term in zip(self._terms.items(), terms, strict=True)
            },
        )

    def _buffer_units(self) -> Tensor:
        """Return the divisor that scales each entry of the model's buffers for the secure sum's fixed-point numbers.

        Integer buffers, such as batch counters, get their own, since they can be large and need no fractions.
        """
        slots = self._context.layout.buffers
        units = [self._unit if slot.dtype.is_floating_point else 1 / WIDE.step for slot in slots]
        return torch.tensor(units, dtype=torch.float64).repeat_interleave(torch.tensor([slot.size for slot in slots]))

    def _codec_context(self, number: int, reference: Weights, shared: Mapping[str, Tensor]) -> CodecContext:
        lent = ReadOnly(shared, "A codec changes what is shared only by returning it from next_shared.")
        return replace(narrowed(self._channel.context(reference, number=number), self._portion), shared=lent)

    def _trial_terms(self, weights: Tensor) -> Tensors:
        """Run the algorithm's `server_receive` on a made-up update, to learn the shapes it adds to a secure sum."""
        algorithm = self._context.algorithm
        if not algorithm.reads_updates:
            return {}
        parts = {
            name: weights.new_ones(weights.shape if part.shape is None else part.shape)
            for name, part in algorithm.algorithm.uplink.items()
        }
        server = ServerRound(round=1, weights=weights, client_lr=1.0, named=self._context.layout.named)
        return algorithm.server_receive(torch.ones_like(weights), parts, server)


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _checked_length(codec: LinearCodec, context: CodecContext) -> int:
    """Return how many numbers the codec makes of an update, and refuse a codec that a trial shows is not linear."""
    name = type(codec).__name__
    like = context.reference.vector
    if not codec.lossy:
        return len(codec.project(like, context))
    generator = torch.Generator().manual_seed(0)
    updates = [torch.randn(len(like), generator=generator).to(like) for _ in range(2)]
    updates.append(2 * updates[0] - updates[1])
    projected = [codec.project(update, context) for update in updates]
    if not all(isinstance(each, Tensor) and each.ndim == 1 and len(each) for each in projected):
        raise UsageError(f"{name}.project must return a vector.", code="not-a-vector")
    lifted = [codec.lift(each, context) for each in projected]
    if not all(isinstance(each, Tensor) and each.shape == like.shape for each in lifted):
        raise UsageError(f"{name}.lift must return a vector like the update.", code="not-a-vector")
    for method, results in (("project", projected), ("lift", lifted)):
        if not _is_linear(results):
            raise UsageError(
                f"{name}.{method} is not one linear map, so a sum of its messages would decode to something else. "
                "It may depend on context.seed, context.round and context.shared, and not on the values.",
                code="codec-not-linear",
            )
    return len(projected[0])


def _is_linear(results: Sequence[Tensor]) -> bool:
    one, other, mixed = results
    return one.shape == other.shape == mixed.shape and bool((2 * one - other - mixed).norm() <= 1e-2 * mixed.norm())
