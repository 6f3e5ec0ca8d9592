"""What each site puts into a secure sum, in what order, and what the server sends it for that."""

import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from umbel.algorithms import ServerRound, Tensors
from umbel.common.codecs import CodecContext
from umbel.common.codecs.linear import LinearCodec, RoundMap
from umbel.common.errors import ReadOnly, UsageError, WireError
from umbel.common.model.layout import Weights
from umbel.common.wire.binary import Bytes, Reader, all_finite, to_bytes
from umbel.common.wire.frames import STEPS
from umbel.privacy.secure_sum.masks import Block
from umbel.privacy.secure_sum.messages import RoundKeys, encode_round_keys, read_round_keys
from umbel.privacy.secure_sum.numbers import WIDE, Format, blocks_of
from umbel.tasks.context import ModelContext

METRICS = ("loss", "lr", "cosine", STEPS)  # no other travels, since a sum needs the same ones from every site
_WEIGHT_UNIT = 1024  # examples. Vectors are weighted in this unit, which leaves room for millions.
_LARGEST_METRIC = 4e8  # times the site's weight; a larger one is left out
_FORMAT = "<Bd"


class SumRequest(NamedTuple):
    """What goes with each instruction to train."""

    format: Format
    shared: Mapping[str, Tensor]
    kits: Mapping[int, RoundKeys]


@dataclass(frozen=True, kw_only=True)
class Others:
    """All that is summed beside the update. A site gives its own values, and the server reads their means."""

    weight: float  # the server reads the sum of these, and of the steps
    lost_state: bool
    metrics: Mapping[str, float]
    buffer_changes: Tensor | None
    terms: Tensors


class Summands:
    """Both ends build this from the same settings. A site's numbers are multiplied by its weight."""

    def __init__(self, context: ModelContext, *, weighted: bool = False) -> None:
        """`weighted` says that a site's weight is its count of examples."""
        codec = context.uplink.codec
        assert isinstance(codec, LinearCodec)
        self._context = context
        self._codec = codec
        self._rotates = codec.lossy or context.privacy.shares_noise
        first = context.initial
        self.first_shared = codec.first_shared(context.uplink.context(first, number=1))
        self._count = _checked_length(codec, self._message(1, first, self.first_shared))
        self.size = self.round_map(1, first, self.first_shared).size
        self._metrics = METRICS if "loss" in context.privacy.leaves_site else ()
        self._buffers = sum(slot.size for slot in context.layout.buffers) if context.sends_buffers else 0
        self._terms = _shapes(self._trial_terms(first.vector))
        self._unit = _WEIGHT_UNIT if weighted else 1
        self._sizes = [2, 2 * len(self._metrics), self._buffers, *(shape.numel() for shape in self._terms.values())]

    def round_map(self, number: int, reference: Weights, shared: Mapping[str, Tensor]) -> RoundMap:
        message = self._message(number, reference, shared)
        return RoundMap(codec=self._codec, context=message, count=self._count, rotates=self._rotates)

    def next_shared(self, mapping: RoundMap, mean: Tensor) -> Tensors:
        shared = self._codec.next_shared(mean.to(mapping.context.reference.vector), mapping.context)
        if _shapes(shared) != _shapes(self.first_shared) or not all(map(all_finite, shared.values())):
            raise UsageError(f"{type(self._codec).__name__}.next_shared must give finite tensors like first_shared's.")
        return {name: shared[name].detach().to(like) for name, like in self.first_shared.items()}

    def blocks(self, used: Format) -> list[Block]:
        return blocks_of(self.size, used.bits, sum(self._sizes))

    def pack_request(self, request: SumRequest) -> bytes:
        shared = [to_bytes(request.shared[name]) for name in self.first_shared]
        return b"".join([struct.pack(_FORMAT, *request.format), *shared, encode_round_keys(request.kits)])

    def read_request(self, raw: Bytes) -> SumRequest:
        reader = Reader(raw, self._context.device)
        used = Format(*reader.unpack(_FORMAT))
        shared = {
            name: reader.tensor(like.numel(), like.dtype).view(like.shape) for name, like in self.first_shared.items()
        }
        kits = read_round_keys(reader)
        reader.finish()
        if not (1 < used.bits <= WIDE.bits and 0 < used.step < math.inf and all(map(all_finite, shared.values()))):
            raise WireError("its step, its width or the codec's shared state is out of range")
        return SumRequest(used, shared, kits)

    def pack_others(self, others: Others) -> Tensor:
        if _shapes(others.terms) != self._terms:
            raise UsageError(
                f"Under secure aggregation {self._context.algorithm.name}.server_receive must always return tensors "
                "of the same names and shapes."
            )
        facts = [others.weight, float(others.lost_state)]
        for name in self._metrics:
            value = others.metrics.get(name, math.nan) * (1 if name == STEPS else others.weight)
            facts += [value, 1.0] if abs(value) < _LARGEST_METRIC else [0.0, 0.0]
        vectors = [] if others.buffer_changes is None else [others.buffer_changes.cpu() / self._buffer_units()]
        vectors += [others.terms[name].to("cpu", torch.float64).reshape(-1) / self._unit for name in self._terms]
        return torch.cat([torch.tensor(facts, dtype=torch.float64), *(each * others.weight for each in vectors)])

    def read_others(self, total: Tensor, *, sites: int) -> Others:
        """Return the means. A metric is there only if every site gave it."""
        facts, metrics, buffers, *terms = total.split(self._sizes)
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
        """Return what each buffer's entries are divided by. Counters can be large, and need no fractions."""
        slots = self._context.layout.buffers
        units = [self._unit if slot.dtype.is_floating_point else 1 / WIDE.step for slot in slots]
        return torch.tensor(units, dtype=torch.float64).repeat_interleave(torch.tensor([slot.size for slot in slots]))

    def _message(self, number: int, reference: Weights, shared: Mapping[str, Tensor]) -> CodecContext:
        lent = ReadOnly(shared, "A codec changes what is shared only by returning it from next_shared.")
        return replace(self._context.uplink.context(reference, number=number), shared=lent)

    def _trial_terms(self, weights: Tensor) -> Tensors:
        """Return what the algorithm makes of a made-up update, to learn the shapes."""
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
    """Return the number of coefficients, and refuse a user's codec that a trial shows not to be linear."""
    name = type(codec).__name__
    like = context.reference.vector
    if not codec.lossy:
        return len(codec.project(like, context))
    generator = torch.Generator().manual_seed(0)
    updates = [torch.randn(len(like), generator=generator).to(like) for _ in range(2)]
    updates.append(2 * updates[0] - updates[1])
    projected = [codec.project(update, context) for update in updates]
    if not all(isinstance(each, Tensor) and each.ndim == 1 and len(each) for each in projected):
        raise UsageError(f"{name}.project must return a vector.")
    lifted = [codec.lift(each, context) for each in projected]
    if not all(isinstance(each, Tensor) and each.shape == like.shape for each in lifted):
        raise UsageError(f"{name}.lift must return a vector like the update.")
    for method, results in (("project", projected), ("lift", lifted)):
        if not _is_linear(results):
            raise UsageError(
                f"{name}.{method} is not one linear map, so a sum of its messages would decode to something else. "
                "It may depend on context.seed, context.round and context.shared, and not on the values."
            )
    return len(projected[0])


def _is_linear(results: Sequence[Tensor]) -> bool:
    one, other, mixed = results
    return one.shape == other.shape == mixed.shape and bool((2 * one - other - mixed).norm() <= 1e-2 * mixed.norm())
