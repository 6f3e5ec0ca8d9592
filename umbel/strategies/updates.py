"""Reading a site's reply."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from umbel.common.codecs import Codec, CodecContext
from umbel.common.errors import WireError
from umbel.common.model.buffers import buffer_changes
from umbel.common.model.layout import Weights
from umbel.common.wire.binary import Reader, all_finite
from umbel.common.wire.frames import Reply
from umbel.server.sites.exchange import Call, Member
from umbel.tasks.context import ModelContext


@dataclass(frozen=True, kw_only=True)
class Update:
    """One site's reply, decoded and fit for a sum."""

    member: Member
    examples: int
    metrics: Mapping[str, float]
    delta: Tensor
    buffer_changes: Tensor | None = None
    parts: dict[str, Tensor] = field(default_factory=dict)
    lost_state: bool = False  # the site trained without the algorithm's state that it should have had
    staleness: int = 0


def open_update(
    call: Call,
    reply: Reply,
    context: ModelContext,
    reference: Weights,
    buffers: Sequence[Tensor],
    *,
    decoder: tuple[Codec, CodecContext] | None = None,
) -> Update:
    """Decode an update that was trained from `reference`, or raise `WireError`. Its buffers count from `buffers`."""
    if reply.examples < 1:
        raise WireError("it has zero weight")
    reader = Reader(reply.payload, context.device)
    lost = context.algorithm.algorithm.coupled_state and reader.unpack("?")[0]
    parts = context.algorithm.read_parts("uplink", reader, reference.vector)
    changes = None
    if context.sends_buffers and buffers:
        changes = buffer_changes(context.layout.unpack_buffers(reader), buffers)
        if not all_finite(changes):
            raise WireError("its buffers are not finite")
    channel = context.uplink
    codec, message = decoder or (
        channel.codec,
        channel.context(reference, number=call.instruction.round, site=call.site),
    )
    return Update(
        member=call.member,
        examples=reply.examples,
        metrics=reply.metrics,
        delta=codec.decode(reader.take(len(reader)), message),
        buffer_changes=changes,
        parts=parts,
        lost_state=lost,
    )


class MetricMeans:
    """Weighted means of the metrics that sites report. Not every site reports every one."""

    def __init__(self) -> None:
        self._sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])

    def add(self, metrics: Mapping[str, float], weight: float) -> None:
        for name, value in metrics.items():
            if math.isfinite(value) and weight > 0:
                self._sums[name][0] += weight * value
                self._sums[name][1] += weight

    def result(self) -> dict[str, float]:
        return {name: float(f"{total / weight:.7g}") for name, (total, weight) in self._sums.items()}
