"""The roster of a simulation whose sites come on demand. It keeps no list of them, so there may be millions."""

import bisect
from collections.abc import Collection, Sequence
from dataclasses import replace

from umbel.common.config.schema import Config
from umbel.common.errors import RunError
from umbel.common.lazy import LazySequence
from umbel.common.round import Member
from umbel.common.wire.details import Greeting
from umbel.common.wire.frames import Action, Instruction, Status
from umbel.server.sites.exchange import open_reply
from umbel.server.sites.recorder import Event, RoundRecorder
from umbel.server.sites.roster import Roster
from umbel.tasks.components import Components
from umbel.tasks.splits.on_demand import OnDemandSites
from umbel.transport.base import Outgoing, Transport


class OnDemandRoster(Roster):
    """Counts every site as a member, and makes a site's record when it is looked up.

    Simulated sites share their settings, their code and their stored plan, so one of them joins for all. The server
    therefore learns a site's size only with its update.
    """

    def __init__(
        self, config: Config, plan: bytes, components: Components, transport: Transport, recorder: RoundRecorder
    ) -> None:
        super().__init__(config, plan, components, transport, recorder)
        self._sites = OnDemandSites(components.context.task, config)
        self._everyone: Sequence[Member] = LazySequence(len(self._sites), self._member_at)
        self._joined: Member | None = None  # the record of the site that has joined for all

    def gather(self, number: int, *, enough: int, timeout: float) -> Sequence[Member]:
        """Return all the training sites, in the order of their addresses."""
        if self._joined is None:
            self._joined = self._join()
            self._recorder.notify(Event(number, "joined", "", f"{len(self._sites):,} sites, which load on demand"))
        return self._everyone

    def member(self, name: str) -> Member | None:
        place = self._sites.place(name)
        return None if place is None else self._member_at(place)

    def holds(self, member: Member) -> bool:
        return True

    def others(self, members: Sequence[Member], names: Collection[str]) -> Sequence[Member]:
        places = sorted(place for name in names if (place := self._sites.place(name)) is not None)
        others_before = [place - number for number, place in enumerate(places)]
        return LazySequence(len(members) - len(places), lambda at: members[at + bisect.bisect_right(others_before, at)])

    def lacks_answers(self) -> bool:
        return False

    def greet_again(self, name: str) -> None:
        self._joined = None

    def dismiss(self, name: str, reason: str) -> None:
        """Stop the run, since all the sites have the same policy, and so the others would refuse too."""
        raise RunError(f"{name} refused the run: {reason}", code="sites-missing")

    def _member_at(self, place: int) -> Member:
        assert self._joined is not None
        return replace(self._joined, name=self._sites.names[place], node=place)

    def _join(self) -> Member:
        node = self._transport.nodes()[0]
        ids = self._transport.send([Outgoing(node.id, Instruction(Action.JOIN, self.plan_digest), self._plan)])
        (reply,) = map(open_reply, self._transport.receive(ids))
        if reply.status is not Status.OK:
            raise RunError(f"{node.name} can't join the run: {reply.reason}", code="sites-missing")
        greeting = Greeting.decode(reply.payload)
        self._check(greeting, node)
        return Member(node.name, node.id, "", bytes.fromhex(greeting.initial), greeting.introduction)
