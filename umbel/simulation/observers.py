"""`umbel.Observer`, which sees a simulation's updates and adds metrics. docs/observers.md is the guide to it."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from umbel.algorithms import ServerRound
from umbel.common.config.catalog import Catalog, Plugin
from umbel.common.config.hidden_state import AttributeGuard
from umbel.common.config.schema import Config
from umbel.common.errors import UsageError
from umbel.common.model.layout import Weights
from umbel.common.plugin_values import named_numbers, named_tensors
from umbel.common.seeding import seeded_globals
from umbel.server.callbacks import Callback
from umbel.server.sites.federation import Federation
from umbel.strategies.learners.update_sums import Tap, Update
from umbel.transport.probe import MeanProbe


@dataclass(frozen=True, kw_only=True)
class ObservedRound:
    """What an observer sees of one step of the server.

    Each vector holds the model's shared parameters, flat, and is the observer's own copy.

    Attributes:
        round: The round, from 1.
        updates: Each site's update as the aggregator got it, after any attack, compression and scaling for staleness.
            Under FedBuff a fast site can be in a step twice, and then has the mean of its updates and both weights.
        weights: Each of those sites' weight in the mean.
        staleness: For each of those sites, the server's steps since it was sent the weights that it trained from.
        faulty: The names of all the run's sites that play an attack.
        aggregate: What the aggregator made of the updates, with any noise that the server adds.
        before: The global weights before the step.
        after: The global weights after the step.
        named: A function from a vector to a view of each parameter in it, under that parameter's name.
        state: Named tensors that you put here are here again in the next round, after a resume too.
    """

    round: int
    updates: dict[str, Tensor]
    weights: dict[str, int]
    staleness: dict[str, int]
    faulty: frozenset[str]
    aggregate: Tensor
    before: Tensor
    after: Tensor
    named: Callable[[Tensor], dict[str, Tensor]]
    state: dict[str, Tensor]


class Observer(Plugin):
    """Measures a simulation's updates under any strategy and aggregator, without changing the run.

    Name the class in `simulation.observers`. Each observer holds a copy of all of a round's updates in memory.

    Example:
        class Norms(umbel.Observer):
            def observe(self, current):
                return {"largest_norm": max(update.norm() for update in current.updates.values())}
    """

    @abstractmethod
    def observe(self, current: ObservedRound) -> Mapping[str, float | Tensor]:
        """Return named numbers, which go into the round's line of metrics.jsonl as `observer_NAME`.

        Umbel calls this after each step of the server that had at least one update.

        Args:
            current: The round's updates, and what the server made of them.
        """


OBSERVERS: Catalog[Observer] = Catalog(Observer, "umbel.simulation.observers", key="name", modules=())


def observers_of(config: Config) -> list[Observer]:
    """Build the observers that `simulation.observers` names."""
    return [OBSERVERS.build(section, section="simulation.observers") for section in config.simulation.observers]


def observer_taps(federation: Federation) -> list[Tap]:
    """Return for each of `simulation.observers` a hook that shows it the sites' updates as the server receives them."""
    config = federation.config
    owners: dict[str, Tap] = {}
    return [
        _ObserverTap(observer, f"{place} {section.name}", federation, owners)
        for place, (section, observer) in enumerate(zip(config.simulation.observers, observers_of(config), strict=True))
    ]


class _ObserverTap(Tap):
    """Copies a round's updates as they pass, and shows them to one observer after the server's step.

    `owners` is shared by the run's observers. It says which of them each metric belongs to, so none is overwritten.
    """

    only_watches = True

    def __init__(self, observer: Observer, name: str, federation: Federation, owners: dict[str, Tap]) -> None:
        super().__init__()
        self.name = name
        self._observer = observer
        self._faulty = federation.roster.faulty
        self._seed = federation.config.seed
        self._owners = owners
        self._guard = AttributeGuard(observer, "Keep it as tensors in current.state.")

    def begin_round(self, server: ServerRound) -> None:
        self._server = server
        self._seen: dict[str, Update] = {}

    def intercept(self, update: Update) -> Iterable[Update]:
        kept = replace(update, delta=update.delta.clone())
        yield update  # the next lines run only if the algorithm doesn't set the update aside
        if earlier := self._seen.get(update.site):
            weight = earlier.weight + kept.weight
            kept = replace(kept, delta=earlier.delta.lerp(kept.delta, kept.weight / weight), weight=weight)
        self._seen[update.site] = kept

    def after_step(self, aggregate: Tensor, weights: Weights) -> dict[str, float]:
        server, seen = self._server, self._seen
        self.begin_round(server)
        if not seen:  # client-level privacy takes a step of pure noise when its sample is empty
            return {}
        current = ObservedRound(
            round=server.round,
            updates={site: each.delta for site, each in seen.items()},
            weights={site: each.weight for site, each in seen.items()},
            staleness={site: each.staleness for site, each in seen.items()},
            faulty=frozenset(self._faulty),
            aggregate=aggregate.to(server.weights, copy=True),
            before=server.weights.clone(),
            after=weights.vector.clone(),
            named=server.named,
            state=self.state,
        )
        name = type(self._observer).__name__
        with seeded_globals(self._seed, server.round, "observe", device=aggregate.device):
            metrics = self._observer.observe(current)
        self._guard.check()
        self.state = named_tensors(current.state, f"{name}'s current.state", aggregate.device)
        numbers = named_numbers(metrics, f"What {name}.observe returns", "observer_")
        for metric in numbers:
            if self._owners.setdefault(metric, self) is not self:
                raise UsageError(f"Two observers give the metric {metric}. Rename one.", code="metric-given-twice")
        return numbers


class CompressionProbe(Callback):
    """Logs `cosine_of_means`: the cosine between a simulated round's mean update before and after compression."""

    def __init__(self, probe: MeanProbe) -> None:
        self._probe = probe

    def round_metrics(self) -> dict[str, float]:
        return self._probe.metrics()
