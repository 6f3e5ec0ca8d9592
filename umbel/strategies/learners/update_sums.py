"""Accumulating what sites send in a training round: updates, buffer changes, the algorithm's tensors and metrics."""

import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from umbel.algorithms import ServerRound, Tensors
from umbel.common.model.layout import Weights
from umbel.common.partial_sum import PartialSum, writable
from umbel.common.plugin_values import named_numbers
from umbel.common.round import Contribution, MergingSum
from umbel.common.storage.state import State
from umbel.common.wire.frames import OWN_METRICS, STEPS
from umbel.privacy.adaptive import CLIP, AdaptiveSum
from umbel.privacy.mechanism import PrivateSum
from umbel.server.sites.federation import Federation
from umbel.server.sites.recorder import Participation
from umbel.strategies.aggregators import Accumulator, AggregationRound
from umbel.strategies.aggregators.mean import RunningMean
from umbel.strategies.learners.base import MetricMeans, RoundSum


@dataclass(frozen=True)
class Update:
    """One site's decoded update, on its way to the aggregator.

    Attributes:
        weight: The update's weight in the mean.
        parts: What the algorithm's `client_update` sent with the update.
        staleness: The number of the server's steps since the site was sent the weights that it trained from.
    """

    site: str
    delta: Tensor
    weight: int
    buffer_changes: Tensor | None
    parts: Tensors
    staleness: int


class Tap:
    """A hook that sees, and can replace, each update before the aggregator gets it. This base changes nothing.

    A simulation's colluding attacks and its observers are taps.

    Attributes:
        name: The key of the tap's `state` in the checkpoint.
        only_watches: Whether the tap passes every update on as it is, so that a copy of each is all that it needs.
    """

    name = ""
    only_watches = False

    def __init__(self) -> None:
        self.state: State = {}

    def begin_round(self, server: ServerRound) -> None:
        """Start a round, and drop any updates that are left from an abandoned attempt at it."""

    def intercept(self, update: Update) -> Iterable[Update]:
        """Return the updates to pass on in place of `update`. Return none to hold it back until `flush`."""
        return [update]

    def flush(self) -> Iterable[Update]:
        """Return the updates that `intercept` held back. It is called after the round's last update."""
        return []

    def after_step(self, aggregate: Tensor, weights: Weights) -> dict[str, float]:
        """Return metrics for the round, given what the aggregator made of the updates and the next global weights."""
        return {}


class UpdateSum(RoundSum):
    """The aggregated updates and metrics of one training round, with or without secure aggregation.

    Attributes:
        server: What the algorithm's methods for the server are given in this round.
        weight: The total weight of the sites that were used, from which the algorithm's `server.share` is computed.
        lost_state: The sites that trained without the algorithm's state that they should have had.
        extra_metrics: Metrics that come from the aggregator and from taps.
    """

    def __init__(self, federation: Federation, server: ServerRound) -> None:
        super().__init__()
        self._federation = federation
        self._context = federation.components.context
        self._means = MetricMeans()
        self._steps: float = 0  # NaN if some site's are unknown
        self.server = server
        self.weight = 0
        self.lost_state: list[str] = []
        self.extra_metrics: dict[str, float] = {}

    @abstractmethod
    def delta(self) -> Tensor:
        """Return the aggregate of the updates. Call it once, after the last of them."""

    @abstractmethod
    def buffer_changes(self) -> Tensor | None:
        """Return the aggregated change to the model's buffers, such as BatchNorm statistics, or None if unsent."""

    @abstractmethod
    def means(self) -> Tensors:
        """Return the weighted means of the tensors that the algorithm's `server_receive` derives from each update."""

    def states(self) -> dict[str, Tensors]:
        """Return the aggregation rule's state to keep for the next round, under the keys "parameters" and "buffers"."""
        return {}

    def metrics(self) -> dict[str, float]:
        privacy = self._context.privacy
        record: dict[str, float] = {}
        if privacy.publishes("steps") and math.isfinite(self._steps):
            record["local_steps"] = round(self._steps)
        if not self._federation.plan.round_kind.synchronous and self.used:
            record["staleness"] = round(sum(used.staleness for used in self.used) / len(self.used), 3)
        for name, mean in self._means.result().items():
            is_umbels = name in OWN_METRICS or (name == CLIP and privacy.lets_leave("clip"))
            record[name if is_umbels else f"train_{name}"] = mean
        source = f"{self._context.algorithm.name}'s server.metrics"
        return record | self.extra_metrics | named_numbers(self.server.metrics, source, "algorithm_")


class ClearUpdateSum(UpdateSum, MergingSum):
    """Aggregates a round's updates one at a time, without secure aggregation. A rejected update changes no total.

    Args:
        begin: Makes an accumulator for one of the `rounds`.
        rounds: What the aggregator is given for the parameters, and for the buffers.
        taps: What the updates pass through on their way to the aggregator, in order.
    """

    def __init__(
        self,
        federation: Federation,
        server: ServerRound,
        begin: Callable[[AggregationRound], Accumulator],
        rounds: tuple[AggregationRound, AggregationRound],
        taps: Sequence[Tap],
    ) -> None:
        super().__init__(federation, server)
        self._rounds = rounds
        self._begin = begin
        self._taps = taps
        self._vectors = begin(rounds[0])
        self._buffers: Accumulator | None = None
        self._terms: dict[str, RunningMean] = defaultdict(RunningMean)
        self._unmatched: set[str] = set()  # the sites that are in a partial sum or have said so, but not yet both

    @property
    def can_merge(self) -> bool:
        """A mean or a noised sum can merge, unless a tap may change updates or an adaptive bound counts them."""
        adds_up = type(self._vectors) is RunningMean or isinstance(self._vectors, PrivateSum)
        untouched = all(tap.only_watches for tap in self._taps)
        return adds_up and untouched and not isinstance(self._vectors, AdaptiveSum)

    @property
    def has_result(self) -> bool:
        """Whether the server should step: if any update came, and always if the server adds client-level privacy noise.

        Skipping the noised step would reveal that no site was sampled.
        """
        return bool(self.used) or isinstance(self._vectors, PrivateSum)

    def add(self, contribution: Contribution, *, staleness: int = 0) -> None:
        (site,) = contribution.sites
        parts = contribution.parts
        privacy = self._context.privacy
        plan = self._federation.plan
        member = self._federation.roster.member(site)
        weight = contribution.examples if plan.weighting == "examples" else 1

        def update(delta: Tensor) -> Update:
            return Update(site, delta, weight, parts.get("buffers"), parts.get("algorithm", {}), staleness)

        if summed := parts.get("summed"):
            self._merge(site, summed.total)
            self._add_buffers(site, parts.get("buffers"), weight)
            for tap in self._taps:
                list(tap.intercept(update(writable(summed.copy).to(self._context.device))))
        else:
            self._pass_on([update(parts["update"])], self._taps)
        reported = dict(contribution.metrics)
        steps = reported.pop(STEPS, None)
        if privacy.lets_leave("loss"):
            self._means.add(reported, weight)
        elif privacy.lets_leave("clip") and CLIP in reported:
            self._means.add({CLIP: reported[CLIP]}, 1)
        if steps is None and (plan.train.steps or not (member and member.introduction.hides_count)):
            steps = plan.train.steps_for(contribution.examples)
        known = int(steps) if steps is not None and 0 <= steps < math.inf else None
        self._steps += math.nan if known is None else known
        self.used.append(Participation(site, known if privacy.publishes("steps") else None, staleness))
        self.weight += self._federation.weight_of(site)
        if parts.get("lost_state"):
            self.lost_state.append(site)

    def delta(self) -> Tensor:
        assert not self._unmatched, "a partial sum doesn't hold exactly the sites whose replies were used"
        for place, tap in enumerate(self._taps, 1):
            self._pass_on(tap.flush(), self._taps[place:])
        delta = self._vectors.result()
        self.extra_metrics |= named_numbers(getattr(self._vectors, "figures", {}), "The aggregator's figures")
        return delta

    def buffer_changes(self) -> Tensor | None:
        return self._buffers.result() if self._buffers is not None else None

    def means(self) -> Tensors:
        return {name: mean.result().to(self.server.weights.dtype) for name, mean in self._terms.items()}

    def states(self) -> dict[str, Tensors]:
        return {"parameters": self._rounds[0].state, "buffers": self._rounds[1].state}

    def _pass_on(self, updates: Iterable[Update], taps: Sequence[Tap]) -> None:
        """Pass updates through each of the hooks `taps` in turn, and aggregate the updates that come out."""
        for update in updates:
            if taps:
                self._pass_on(taps[0].intercept(update), taps[1:])
            else:
                self._aggregate(update)

    def _aggregate(self, update: Update) -> None:
        algorithm = self._context.algorithm
        if algorithm.reads_updates:
            terms = algorithm.server_receive(update.delta, update.parts, replace(self.server, site=update.site))
            for name, term in terms.items():
                self._terms[name].add(term, update.weight)
        self._rounds[0].sites.append(update.site)
        self._vectors.add(update.delta, update.weight)
        self._add_buffers(update.site, update.buffer_changes, update.weight)

    def _add_buffers(self, site: str, changes: Tensor | None, weight: int) -> None:
        self._rounds[1].sites.append(site)
        if changes is not None:
            if self._buffers is None:
                self._buffers = self._begin(self._rounds[1])
            self._buffers.add(changes, weight)

    def _merge(self, site: str, total: PartialSum | None) -> None:
        """Note that a site's update is in a partial sum, and add that sum, if it has come with this site's reply."""
        self._rounds[0].sites.append(site)
        self._unmatched ^= {site}
        if total is None:
            return
        self._unmatched ^= set(total.sites)
        device = self._context.device
        if isinstance(self._vectors, PrivateSum):
            self._vectors.add_clipped(total.updates.to(device))
        else:
            assert isinstance(self._vectors, RunningMean)
            self._vectors.merge(total.updates.to(device), total.weight)
        for name, (term, weight) in total.terms.items():
            self._terms[name].merge(term.to(device), weight)
