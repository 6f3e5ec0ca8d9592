"""The virtual clock: a Grid that holds back another's replies until they would have arrived. It never sleeps."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from flwr.app import Error, Message

from umbel.common.config.schema import Config
from umbel.common.storage.state import State
from umbel.common.wire.frames import SUM_STEPS, Action, Instruction
from umbel.simulation.speeds import Speeds
from umbel.transport.flower.internals import NODE_UNAVAILABLE, set_message_id
from umbel.transport.flower.messages import unwrap
from umbel.transport.simulated import SimulatedGrid


@dataclass
class Flight:
    """A message and its reply on the virtual clock, with when the one was sent and when the other arrives."""

    site: str
    training: bytes | None  # the instruction's token, if it is one to train
    sent: float
    arrival: float  # until there is a reply, without the time that the reply takes to travel
    reply: Message | None = None
    timed: bool = True  # only the messages of training, and of its secure sum, take any time


class TimedGrid(SimulatedGrid):
    """A Grid that delays replies in virtual time. It is the strategy's clock too, which moves only in `wait`.

    Sites do their work only when one of them may be next to answer. They all do it then, so Ray has a batch to share.
    """

    def __init__(self, inner: SimulatedGrid, config: Config, sites: Mapping[str, int]) -> None:
        super().__init__(sites)
        self._inner = inner
        self._config = config
        self._speeds = Speeds(config, sites)
        self.probe = inner.probe
        self.clock = self
        self.kind = "virtual"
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
        self._contacts: dict[str, tuple[int, float]] = state.get("contacts", {})  # QuAFL's last, by round and time

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        messages = list(messages)
        busy = {flight.site for flight in self._flights.values() if not flight.reply}
        if any(self._sites[message.metadata.dst_node_id] in busy for message in messages):
            self._work()  # a site takes its messages in order
        ids = [self._launch(message) for message in messages]
        if self._config.round_kind.exchanges_models:
            self._work()  # a contact changes the site even if the server stops waiting for it
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterator[Message]:
        wanted = {key: self._flights[key] for key in message_ids if key in self._flights}
        if any(not flight.reply and flight.arrival <= self._now for flight in wanted.values()):
            self._work()
        due = [(flight.arrival, flight.site, key) for key, flight in wanted.items() if flight.arrival <= self._now]
        for *_, key in sorted(due):
            yield from filter(None, [self._flights.pop(key).reply])

    def _launch(self, message: Message) -> str:
        site, raw, body, _ = self._request(message)
        instruction = Instruction.decode(raw)
        speeds = self._speeds
        if instruction.action not in (Action.TRAIN, *SUM_STEPS):
            (key,) = self._inner.push_messages([message])
            self._flights[key] = Flight(site, None, self._now, self._now, timed=False)
            return key
        self._flights.pop(self._training.get(site, ""), None)  # the server has given up on it, and so does the site
        if instruction.action in SUM_STEPS:
            (key,) = self._inner.push_messages([message])
            self._flights[key] = Flight(site, None, self._now, self._now + speeds.down(site, len(raw) + len(body)))
            self._training[site] = key
            return key
        sent = self._sent_before.pop((site, instruction.token), self._now)
        flight = Flight(site, instruction.token, sent, sent + speeds.down(site, len(raw) + len(body)))
        if speeds.drops(site, instruction.round):
            set_message_id(message, key := f"dropped-{next(self._counter)}")
            flight.reply = Message(Error(NODE_UNAVAILABLE, "the site dropped out"), reply_to=message)
            flight.arrival = sent + self._config.speed.dropout_delay
        elif self._config.round_kind.exchanges_models:
            (key,) = self._inner.push_messages([message])
            self._inner.steps[key] = self._steps_since_contact(site, instruction.round, flight.arrival)
        else:
            (key,) = self._inner.push_messages([message])
            flight.arrival += speeds.training(site, instruction.round)
        self._flights[key] = flight
        self._training[site] = key
        return key

    def _steps_since_contact(self, site: str, number: int, time: float) -> int:
        last, since = self._contacts.get(site, (0, time))
        self._contacts[site] = number, time
        return self._speeds.steps_within(site, last, time - since)

    def _work(self) -> None:
        while missing := [key for key, flight in self._flights.items() if not flight.reply]:
            for reply in self._inner.pull_messages(missing):
                flight = self._flights[reply.metadata.reply_to_message_id]
                flight.reply = reply
                if flight.timed:
                    flight.arrival += self._speeds.up(flight.site, len(unwrap(reply, 1)[0]))
