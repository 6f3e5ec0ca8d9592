"""The virtual clock, which makes simulated sites' replies arrive after their simulated times without sleeping."""

import itertools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from umbel.common.config.schema import Config, PerSite
from umbel.common.seeding import numpy_generator
from umbel.common.storage.state import State
from umbel.common.wire.frames import AMONG_ALL, SUM_STEPS, Action
from umbel.privacy.units import privacy_of
from umbel.tasks.splits.on_demand import OnDemandSites
from umbel.transport.base import Incoming, Node, Outgoing, Transport
from umbel.transport.simulated import SimulatedTransport


class Speeds:
    """Each site's simulated training times, transfer times and dropouts, drawn from the seed, round and site."""

    def __init__(self, config: Config, sites: Mapping[str, int]) -> None:
        """Pick at random which simulated sites are slow. `sites` gives the number of examples at each site."""
        self._config = config
        self._speed = config.speed
        self._examples = sites
        slow = round(config.speed.slow_share * len(sites))
        if isinstance(sites, OnDemandSites):
            self._index: Callable[[str], int] = lambda site: sites.place(site) or 0
            self._slow: Container[int] = range(slow)  # their order is random already
        else:
            self._index = {site: index for index, site in enumerate(sites)}.__getitem__
            self._slow = set(numpy_generator(config.seed, "slow").permutation(len(sites))[:slow].tolist())

    def down(self, site: str, size: int) -> float:
        return self._transfer(site, size, self._speed.downlink_mbps)

    def up(self, site: str, size: int) -> float:
        return self._transfer(site, size, self._speed.uplink_mbps)

    def drops(self, site: str, number: int) -> bool:
        chance = self._for_site(self._speed.dropout, site)
        return chance > 0 and numpy_generator(self._config.seed, number, site, "dropout").random() < chance

    def training(self, site: str, number: int) -> float:
        """Return the seconds that `site` takes for all the steps of round `number`."""
        steps = self._steps(site)
        mean = self._step_time(site)
        if self._speed.distribution == "fixed":
            return steps * mean
        return self._generator(site, number).gamma(steps, mean)  # a sum of exponential times

    def steps_within(self, site: str, number: int, seconds: float) -> int:
        """Return how many of the steps of round `number` the site has finished after `seconds`."""
        steps = int(self._steps(site))
        mean = self._step_time(site)
        if self._speed.distribution == "fixed":
            return int(np.clip(seconds / mean + 1e-9, 0, steps))
        return min(steps, self._generator(site, number).poisson(np.clip(seconds / mean, 0, 1e15)))

    def _steps(self, site: str) -> float:
        return privacy_of(self._config).usual_steps(self._examples[site] * (1 - self._config.clients.holdout))

    def _step_time(self, site: str) -> float:
        factor = self._speed.slow_factor if self._index(site) in self._slow else 1
        return factor * self._for_site(self._speed.step_time or 1.0, site)

    def _transfer(self, site: str, size: int, mbps: PerSite | None) -> float:
        return self._for_site(self._speed.latency, site) + (8e-6 * size / self._for_site(mbps, site) if mbps else 0)

    def _for_site(self, setting: PerSite, site: str) -> float:
        return setting[self._index(site)] if isinstance(setting, tuple) else setting

    def _generator(self, site: str, number: int) -> np.random.Generator:
        return numpy_generator(self._config.seed, number, site, "speed")


@dataclass
class Flight:
    """A request to a simulated site and its reply, with their times on the simulation's virtual clock.

    Attributes:
        site: The site that is asked.
        training: The instruction's token, if it is one to train.
        sent: When the instruction was sent.
        arrival: When the reply arrives. Until the reply is made, this lacks the time that the reply takes to travel.
        reply: The reply, once the site has done its work.
        timed: Whether the messages take any time. Only those of training and of its secure sum do.
    """

    site: str
    training: bytes | None
    sent: float
    arrival: float
    reply: Incoming | None = None
    timed: bool = True


class TimedTransport(Transport):
    """Wraps an engine's transport, and holds each reply back until its arrival time on the virtual clock.

    This object is also the run's clock, which moves only in `wait`. The sites' real work is put off until a reply is
    due. All the open instructions are then answered together, so that the engine's workers can share them.
    """

    kind = "virtual"

    def __init__(self, inner: SimulatedTransport, config: Config, sites: Mapping[str, int]) -> None:
        self.inner = inner
        self.clock = self
        self._config = config
        self._speeds = Speeds(config, sites)
        self._dropouts = itertools.count(1)
        self._flights: dict[str, Flight] = {}  # by message id
        self._training: dict[str, str] = {}  # for each site, the id of its latest instruction that takes time
        self._now = 0.0
        self.restore({})

    def now(self) -> float:
        return self._now

    def wait(self, until: float) -> None:
        coming = (flight.arrival for flight in self._flights.values() if flight.arrival > self._now)
        self._now = max(self._now, min([until, *coming]))

    def state(self) -> State:
        flights = [
            [flight.site, flight.training.hex(), flight.sent] for flight in self._flights.values() if flight.training
        ]
        return {"now": self._now, "flights": flights, "contacts": self._contacts}

    def restore(self, state: State) -> None:
        self._now = state.get("now", 0.0)
        # An instruction that is repeated after a resume has been on its way since it was first sent.
        self._sent_before = {(site, bytes.fromhex(token)): sent for site, token, sent in state.get("flights", [])}
        self._contacts: dict[str, tuple[int, float]] = state.get("contacts", {})  # QuAFL: last round and time, by site

    def nodes(self) -> Sequence[Node]:
        return self.inner.nodes()

    def send(self, messages: Sequence[Outgoing]) -> list[str]:
        busy = {flight.site for flight in self._flights.values() if not flight.reply}
        if any(self.nodes()[message.node].name in busy for message in messages):
            self._work()  # a site takes its messages in order
        ids = [self._launch(message) for message in messages]
        if self._config.round_kind.exchanges_models:
            self._work()  # a QuAFL exchange changes the site even if the server stops waiting for it
        return ids

    def receive(self, ids: Sequence[str]) -> Iterator[Incoming]:
        wanted = {key: self._flights[key] for key in ids if key in self._flights}
        if any(not flight.reply and flight.arrival <= self._now for flight in wanted.values()):
            self._work()
        due = [(flight.arrival, flight.site, key) for key, flight in wanted.items() if flight.arrival <= self._now]
        for *_, key in sorted(due):
            yield from filter(None, [self._flights.pop(key).reply])

    def _launch(self, message: Outgoing) -> str:
        """Send a request to a simulated site, schedule its reply or dropout on the virtual clock, and return its id."""
        site = self.nodes()[message.node].name
        instruction = message.instruction
        speeds = self._speeds
        is_sum_step = instruction.action in SUM_STEPS and instruction.model != AMONG_ALL
        if not (is_sum_step or instruction.action is Action.TRAIN):
            (key,) = self.inner.send([message])
            self._flights[key] = Flight(site, None, self._now, self._now, timed=False)
            return key
        self._flights.pop(self._training.get(site, ""), None)  # drop earlier work, which has missed its deadline
        download = speeds.down(site, len(instruction.encode()) + len(message.body))
        token = None if is_sum_step else instruction.token
        sent = self._sent_before.pop((site, token), self._now) if token else self._now
        flight = Flight(site, token, sent, sent + download)
        if token and speeds.drops(site, instruction.round):
            key = f"dropped-{next(self._dropouts)}"
            flight.reply = Incoming(key, error="the site dropped out")
            flight.arrival = sent + self._config.speed.dropout_delay
        else:
            (key,) = self.inner.send([message])
            if token and self._config.round_kind.exchanges_models:
                steps = self._steps_since_contact(site, instruction.round, flight.arrival)
                self.inner.waiting[key] = self.inner.waiting[key]._replace(steps=steps)
            elif token:
                flight.arrival += speeds.training(site, instruction.round)
        self._flights[key] = flight
        self._training[site] = key
        return key

    def _steps_since_contact(self, site: str, number: int, time: float) -> int:
        """Return how many local steps a QuAFL site has had time for since the server last contacted it."""
        last, since = self._contacts.get(site, (0, time))
        self._contacts[site] = number, time
        return self._speeds.steps_within(site, last, time - since)

    def _work(self) -> None:
        """Have the sites answer all the instructions in flight."""
        while missing := [key for key, flight in self._flights.items() if not flight.reply]:
            for incoming in self.inner.receive(missing):
                flight = self._flights[incoming.id]
                flight.reply = incoming
                if flight.timed:
                    flight.arrival += self._speeds.up(flight.site, incoming.size)
