"""One round's sums: of the updates, the buffers, the algorithm's terms and the metrics."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from flwr.app import MetricRecord
from torch import Tensor

from umbel.algorithms import ServerRound, Tensors
from umbel.common.config.schema import Plan
from umbel.common.wire.frames import OWN_METRICS, STEPS
from umbel.privacy.adaptive import CLIP
from umbel.server.sites.recorder import Participation
from umbel.strategies.aggregators import Accumulator, AggregationRound
from umbel.strategies.aggregators.mean import RunningMean
from umbel.strategies.collusion import Collusion
from umbel.strategies.updates import MetricMeans, Update
from umbel.tasks.context import ModelContext


class RoundAggregate(ABC):
    """What a round's updates come to, as the server's step needs it."""

    def __init__(self, plan: Plan, context: ModelContext, server: ServerRound) -> None:
        self._plan = plan
        self._privacy = context.privacy
        self._metrics = MetricMeans()
        self._own_metrics = (*OWN_METRICS, *[CLIP] * (CLIP in self._privacy.leaves_site))
        self.server = server
        self.used: list[Participation] = []
        self.weight = 0  # of the sites that were used
        self.lost_state: list[str] = []

    def __len__(self) -> int:
        return len(self.used)

    @abstractmethod
    def delta(self) -> Tensor:
        """Return the aggregate of the updates. Call it once, after the last of them."""

    @abstractmethod
    def buffer_changes(self) -> Tensor | None: ...

    @abstractmethod
    def means(self) -> Tensors:
        """Return the weighted means of the algorithm's terms."""

    def states(self) -> dict[str, Tensors]:
        """Return the aggregator's next state, for the parameters and for the buffers."""
        return {}

    def metrics(self, *, ended: int) -> MetricRecord:
        """Return the round's metrics. `ended` counts the calls that it saw to their end, in vain or not."""
        record = MetricRecord({"clients": len(self), "set_aside": ended - len(self)})
        if "steps" in self._privacy.published and (steps := self._local_steps()) is not None:
            record["local_steps"] = steps
        if not self._plan.round_kind.synchronous and self.used:
            record["staleness"] = round(sum(used.staleness for used in self.used) / len(self), 3)
        for name, mean in self._metrics.result().items():
            record[name if name in self._own_metrics else f"train_{name}"] = mean
        record.update(self._figures())
        record.update({f"algorithm_{name}": float(value) for name, value in self.server.metrics.items()})
        return record

    @abstractmethod
    def _local_steps(self) -> int | None: ...

    def _figures(self) -> dict[str, float]:
        """Return the metrics of this way of aggregating."""
        return {}


class ClearAggregate(RoundAggregate):
    """Takes a round's updates one at a time. Nothing of one that it refuses stays in any sum."""

    def __init__(
        self,
        plan: Plan,
        context: ModelContext,
        server: ServerRound,
        begin: Callable[[AggregationRound], Accumulator],
        vectors: AggregationRound,
        buffers: AggregationRound,
    ) -> None:
        """Begin a round. `begin` makes the accumulators for what is aggregated, `vectors` and `buffers`."""
        super().__init__(plan, context, server)
        self._algorithm = context.algorithm
        self._rounds = vectors, buffers
        self._begin = begin
        self._vectors = begin(vectors)
        self._buffers: Accumulator | None = None
        self._terms: dict[str, RunningMean] = defaultdict(RunningMean)
        self._collusion = Collusion(plan.faults) if plan.faults.colluding else None
        self._colluders: list[Update] = []

    def add(self, update: Update) -> None:
        """Count an update in, or raise `WireError` if the algorithm can't use it."""
        if self._collusion and update.member.colludes:
            self._colluders.append(update)  # what it sends follows from all the honest updates
        else:
            self._sum(update)
            if self._collusion:
                self._collusion.observe(update.delta)
        if "loss" in self._privacy.leaves_site:
            reported = {name: value for name, value in update.metrics.items() if name != STEPS}
            self._metrics.add(reported, self._weight(update))
        elif CLIP in self._privacy.leaves_site and CLIP in update.metrics:
            self._metrics.add({CLIP: update.metrics[CLIP]}, 1)
        told = update.metrics.get(STEPS, math.nan)
        steps = int(told) if 0 <= told < math.inf else self._plan.train.steps_for(update.examples)
        published = steps if "steps" in self._privacy.published else None
        self.used.append(Participation(update.member.name, published, update.staleness))
        self.weight += update.member.weight
        self.lost_state += [update.member.name] * update.lost_state

    def delta(self) -> Tensor:
        if self._collusion and self._colluders:
            crafted = self._collusion.craft(self._colluders[0].delta, faulty=len(self._colluders))
            for update in self._colluders:
                self._sum(replace(update, delta=crafted.clone()))
        return self._vectors.result()

    def buffer_changes(self) -> Tensor | None:
        return self._buffers.result() if self._buffers is not None else None

    def means(self) -> Tensors:
        like = self.server.weights
        return {name: mean.result().to(like.dtype) for name, mean in self._terms.items()}

    def states(self) -> dict[str, Tensors]:
        return {"parameters": self._rounds[0].state, "buffers": self._rounds[1].state}

    def _local_steps(self) -> int:
        return sum(used.local_steps or 0 for used in self.used)

    def _figures(self) -> dict[str, float]:
        return getattr(self._vectors, "figures", {})

    def _weight(self, update: Update) -> int:
        return update.examples if self._plan.weighting == "examples" else 1

    def _sum(self, update: Update) -> None:
        site = update.member.name
        weight = self._weight(update)
        if self._algorithm.reads_updates:
            terms = self._algorithm.server_receive(update.delta, update.parts, replace(self.server, site=site))
            for name, term in terms.items():
                self._terms[name].add(term, weight)
        for each in self._rounds:
            each.sites.append(site)
        self._vectors.add(update.delta, weight)
        if update.buffer_changes is not None:
            if self._buffers is None:
                self._buffers = self._begin(self._rounds[1])
            self._buffers.add(update.buffer_changes, weight)
