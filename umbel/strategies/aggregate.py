"""One round's sums: of the updates, the buffers and the figures."""

import math

from flwr.app import MetricRecord
from torch import Tensor

from umbel.common.config.schema import Plan
from umbel.common.protocol.wire import OWN_METRICS, STEPS, Reply
from umbel.strategies.aggregators import Accumulator
from umbel.strategies.recorder import Participation
from umbel.strategies.updates import MetricMeans


class RoundAggregate:
    def __init__(self, plan: Plan, vectors: Accumulator, buffers: Accumulator) -> None:
        self._plan = plan
        self._metrics = MetricMeans()
        self.vectors = vectors
        self.buffers = buffers
        self.used: list[Participation] = []

    def __len__(self) -> int:
        return len(self.used)

    def add(self, site: str, reply: Reply, update: Tensor, changes: Tensor | None, *, staleness: int = 0) -> None:
        weight = reply.examples if self._plan.weighting == "examples" else 1
        self.vectors.add(update, weight)
        if changes is not None:
            self.buffers.add(changes, weight)
        if self._plan.privacy.unit != "provider":  # where the only figures are a site's terms
            self._metrics.add({name: value for name, value in reply.metrics.items() if name != STEPS}, weight)
        steps = reply.metrics.get(STEPS, math.nan)
        steps = int(steps) if 0 <= steps < math.inf else self._plan.train.steps_for(reply.examples)
        self.used.append(Participation(site, None if self._plan.privacy.on else steps, staleness))

    def metrics(self, *, ended: int) -> MetricRecord:
        """`ended` counts the calls that this round saw to their end, in vain or not."""
        record = MetricRecord({"clients": len(self), "set_aside": ended - len(self)})
        if not self._plan.privacy.on:
            record["local_steps"] = sum(used.local_steps or 0 for used in self.used)
        if self._plan.strategy != "sync" and self.used:
            record["staleness"] = round(sum(used.staleness for used in self.used) / len(self), 3)
        for name, mean in self._metrics.result().items():
            record[name if name in OWN_METRICS else f"train_{name}"] = mean
        record.update(getattr(self.vectors, "figures", {}))
        return record
