"""From checked replies to the next global weights."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from torch import Tensor

from umbel.common.codecs import Codec, CodecContext
from umbel.common.config.schema import StrategyConfig
from umbel.common.errors import RunError, UsageError, WireError
from umbel.common.model.buffers import buffer_changes
from umbel.common.model.optimizer import Optimizer
from umbel.common.protocol.binary import Reader, all_finite
from umbel.common.protocol.wire import Reply
from umbel.common.storage.state import State
from umbel.tasks.context import ModelContext


def open_update(
    reply: Reply,
    model_context: ModelContext,
    context: CodecContext,
    buffers: Sequence[Tensor],
    *,
    codec: Codec | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The site's vector, and its buffers less `buffers`. Raises `WireError` unless both are fit for a sum."""
    if reply.examples < 1:
        raise WireError("it has zero weight")
    reader = Reader(reply.payload, model_context.device)
    changes = None
    if model_context.sends_buffers and buffers:
        changes = buffer_changes(model_context.layout.unpack_buffers(reader), buffers)
        if not all_finite(changes):
            raise WireError("its buffers are not finite")
    return (codec or model_context.uplink).decode(reader.take(len(reader)), context), changes


class ServerOptimizer:
    """Treats the aggregate as a negative gradient (Reddi et al. 2021)."""

    def __init__(self, config: StrategyConfig) -> None:
        self._config = config
        self.state: State | None = None

    def step(self, vector: Tensor, aggregate: Tensor) -> Tensor:
        if not (isinstance(aggregate, Tensor) and aggregate.shape == vector.shape):
            raise UsageError(f"strategy.aggregate = {self._config.aggregate!r} must give a tensor shaped as an update.")
        config = self._config
        vector = vector.clone()
        vector.grad = aggregate.to(vector.dtype, copy=True).neg_()
        optimizer = Optimizer(
            [vector],
            adam=config.optimizer == "adam",
            momentum=config.momentum,
            beta2=config.beta2,
            eps=config.eps,
            state=self.state,
        )
        optimizer.step(config.lr)
        if not all_finite(vector):
            raise RunError("The global weights overflowed. Lower strategy.lr, or set strategy.aggregate=median.")
        self.state = optimizer.state()
        vector.grad = None
        return vector


class MetricMeans:
    """Weighted means of the figures that sites report. Not every site reports every figure."""

    def __init__(self) -> None:
        self._sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])

    def add(self, metrics: Mapping[str, float], weight: float) -> None:
        for name, value in metrics.items():
            if math.isfinite(value) and weight > 0:
                self._sums[name][0] += weight * value
                self._sums[name][1] += weight

    def result(self) -> dict[str, float]:
        return {name: float(f"{total / weight:.7g}") for name, (total, weight) in self._sums.items()}
