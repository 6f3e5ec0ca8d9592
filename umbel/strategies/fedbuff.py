"""Buffered asynchronous aggregation (FedBuff, Nguyen et al. 2022)."""

import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from flwr.app import Message, MetricRecord
from flwr.serverapp import Grid

from umbel.common.errors import WireError
from umbel.common.model.layout import Weights
from umbel.common.storage.state import State
from umbel.common.wire.frames import Action, Form, Instruction, Reply, unseal
from umbel.privacy.budget import BudgetSpent
from umbel.server.sites.downlink import whole_model
from umbel.server.sites.exchange import Call, Member
from umbel.strategies.aggregate import ClearAggregate
from umbel.strategies.base import BaseStrategy
from umbel.strategies.session import LATE, ServerSession
from umbel.strategies.updates import open_update

logger = logging.getLogger(__name__)


class FedBuffStrategy(BaseStrategy):
    """Keeps sites training, and steps whenever `clients.per_round` updates have arrived.

    Calls outlive their round, so it needs `collect`. A site trains at most once from each version of the model: a
    second update from there would tell little more, and the noise of a private run is sized for one a round.
    """

    def __init__(self, session: ServerSession, first: Weights) -> None:
        super().__init__(session, first)
        if self._config.clients.cohort == self._config.clients.count > 1:
            logger.warning("Each step waits for every site, as a synchronous round does. Lower clients.per_round.")
        self._training = self.session.exchange
        self._versions: dict[int, Weights] = {}  # by round: the weights that open calls train from
        self._served: set[str] = set()  # sites that have been handed this round's weights
        self._saved_calls: list[State] = []
        self._spent: BudgetSpent | None = None

    def begin_round(self, server_round: int, weights: Weights, grid: Grid) -> list[Message]:
        self._publish(server_round, weights)
        self._round = server_round
        self._ended = 0
        self._spent = None
        self._versions[server_round] = self.session.downlink.reference
        self._members = self.session.gather(grid, server_round)
        self._served.clear()
        self.session.exchange = self._training
        self._reopen()
        return self._hand_out()

    def collect(self, grid: Grid) -> Iterator[Message]:
        return self._arrivals(grid) if self.session.exchange is self._training else super().collect(grid)

    def end_round(self, server_round: int, replies: Iterable[Message]) -> tuple[Weights, MetricRecord]:
        aggregate = self._update.new_aggregate(server_round)
        for message in replies:
            call, reply = self._training.read(message)
            self._close(call)
            if self.session.is_good(server_round, call, reply):
                self._buffer(call, reply, aggregate)
            if len(aggregate) >= self._config.clients.cohort:
                break
        if self._spent and len(aggregate) < max(1, self.session.quorum):
            raise self._spent
        self.session.require_quorum(server_round, len(aggregate), self._ended, resample=False)
        needed = {call.instruction.round for call in self._training.calls}
        self._versions = {number: weights for number, weights in self._versions.items() if number in needed}
        weights = self._update.step(self._weights, aggregate) if aggregate else self._weights
        return self._conclude(weights, aggregate, self._ended)

    def state(self) -> State:
        calls = [
            {
                "site": call.site,
                "instruction": call.instruction.encode(),
                "patches": call.body if unseal(call.body, Form)[0] is Form.PATCHES else None,
                "asked_at": call.asked_at,
            }
            for call in self._training.calls
        ]
        versions = {str(number): vars(weights) for number, weights in self._versions.items()}
        return {**super().state(), "calls": calls, "versions": versions}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._saved_calls = state["calls"]
        device = self._context.device
        self._versions = {int(number): Weights(**weights).to(device) for number, weights in state["versions"].items()}

    def _reopen(self) -> None:
        """Repeat the calls that were open at the checkpoint. A site that has done the work answers from its store."""
        members = {member.name: member for member in self._members}
        bodies = dict[int, bytes]()
        for saved in self._saved_calls:
            instruction = Instruction.decode(saved["instruction"])
            if saved["site"] in members and instruction.plan == self.session.roster.plan_digest:
                whole = partial(whole_model, self._context.layout, self._versions[instruction.round])
                body = (
                    saved["patches"] or bodies.get(instruction.round) or bodies.setdefault(instruction.round, whole())
                )
                self._training.reopen(Call(members[saved["site"]], instruction, body, whole, saved["asked_at"]))
        self._saved_calls = []

    def _arrivals(self, grid: Grid) -> Iterator[Message]:
        """Yield replies as they arrive, until no site is left that could send one."""
        while ended := self._training.next(grid):
            call, message = ended
            if message:
                yield message
            else:
                self._close(call)
                self.session.set_aside(self._round, call.site, LATE)
            self._hand_out()

    def _hand_out(self) -> list[Message]:
        """Send the current weights to idle sites, until `strategy.concurrency` are at work."""
        taken = self._served | {call.site for call in self._training.calls}
        idle = [member for member in self._members if member.name not in taken and self.session.roster.holds(member)]
        idle = list(filter(self._can_pay, idle))
        room = max(0, (self._config.strategy.concurrency or len(self._members)) - len(self._training.calls))
        chosen = self.session.sample(idle, room, self._round, self._ended)
        self._served.update(member.name for member in chosen)
        return self.session.ask_to_train(chosen, self._round)

    def _can_pay(self, member: Member) -> bool:
        """Return whether the site has budget left. Fast sites spend theirs first, and then rest."""
        if not self._context.privacy.noise_at_site:
            return True
        token = self.session.instruction(Action.TRAIN, self._round, member).token
        try:
            self.session.budget.require_calls({member.name: token})
        except BudgetSpent as error:
            self._spent = error
            return False
        return True

    def _close(self, call: Call) -> None:
        self._training.calls.remove(call)
        self._ended += 1

    def _buffer(self, call: Call, reply: Reply, aggregate: ClearAggregate) -> None:
        session = self.session
        limit = self._config.strategy.max_staleness
        staleness = self._round - call.instruction.round
        if limit is not None and staleness > limit:
            session.set_aside(
                self._round, call.site, f"its update is {staleness} rounds old, past strategy.max_staleness"
            )
            return
        reference = self._versions[call.instruction.round]
        try:
            # Buffers move towards the site's values. Its changes, added late, could make a variance negative.
            update = open_update(call, reply, self._context, reference, session.downlink.reference.buffers)
        except WireError as error:
            session.set_aside(self._round, call.site, f"its update can't be used: {error}")
            return
        aggregate.add(replace(update, delta=update.delta / math.sqrt(1 + staleness), staleness=staleness))
        if self._context.sites_keep_state:
            session.accept([call])
