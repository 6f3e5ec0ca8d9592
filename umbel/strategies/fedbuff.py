"""Buffered asynchronous aggregation (FedBuff, Nguyen et al. 2022)."""

import logging
import math
from collections.abc import Iterable, Iterator
from functools import partial

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid

from umbel.common.errors import WireError
from umbel.common.model.layout import Weights
from umbel.common.protocol.wire import Action, Form, Instruction, Reply, unseal
from umbel.common.storage.state import State
from umbel.privacy.budget import BudgetSpent
from umbel.strategies.aggregate import RoundAggregate
from umbel.strategies.base import LATE, BaseStrategy
from umbel.strategies.downlink import whole_model
from umbel.strategies.exchange import Call, Member
from umbel.strategies.updates import open_update

logger = logging.getLogger(__name__)


class FedBuffStrategy(BaseStrategy):
    """Keeps sites training, and steps whenever `clients.per_round` updates have arrived.

    Calls outlive their round, so it needs `collect`. A site trains at most once from each version of the model: a
    second update from there would tell little more, and the noise of a private run is sized for one a round.
    """

    def _prepare(self) -> None:
        if self._config.clients.cohort == self._config.clients.count > 1:
            logger.warning("Each step waits for every site, as a synchronous round does. Lower clients.per_round.")
        self._training = self._exchange
        self._versions: dict[int, Weights] = {}  # by round: the weights that open calls train from
        self._served: set[str] = set()  # sites that have been handed this round's weights
        self._saved_calls: list[State] = []
        self._spent: BudgetSpent | None = None

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        self._publish(server_round, arrays)
        self._round = server_round
        self._ended = 0
        self._spent = None
        self._versions[server_round] = self._downlink.reference
        self._members = self.gather(grid, server_round)
        self._served.clear()
        self._exchange = self._training
        self._reopen()
        return self._hand_out()

    def collect(self, grid: Grid) -> Iterator[Message]:
        return self._arrivals(grid) if self._exchange is self._training else super().collect(grid)

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[ArrayRecord, MetricRecord]:
        tally = self._tally()
        for message in replies:
            call, reply = self._training.read(message)
            self._close(call)
            if self._is_good(server_round, call, reply):
                self._buffer(call, reply, tally)
            if len(tally) >= self._config.clients.cohort:
                break
        if self._spent and len(tally) < max(1, self._quorum):
            raise self._spent
        self._require_quorum(server_round, tally, self._ended, resample=False)
        needed = {call.instruction.round for call in self._training.calls}
        self._versions = {number: weights for number, weights in self._versions.items() if number in needed}
        return self._conclude(self._step(tally.vectors.result(), tally) if tally else self._weights, tally, self._ended)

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
            if saved["site"] in members and instruction.plan == self._roster.plan_digest:
                whole = partial(whole_model, self._context.layout, self._versions[instruction.round])
                body = (
                    saved["patches"] or bodies.get(instruction.round) or bodies.setdefault(instruction.round, whole())
                )
                self._training.reopen(Call(members[saved["site"]], instruction, body, whole, saved["asked_at"]))
        self._saved_calls = []

    def _arrivals(self, grid: Grid) -> Iterator[Message]:
        """Replies as they arrive, until no site is left that could send one."""
        while ended := self._training.next(grid):
            call, message = ended
            if message:
                yield message
            else:
                self._close(call)
                self._set_aside(self._round, call.site, LATE)
            self._hand_out()

    def _hand_out(self) -> list[Message]:
        """Send the current weights to idle sites, until `strategy.concurrency` are at work."""
        taken = self._served | {call.site for call in self._training.calls}
        idle = [member for member in self._members if member.name not in taken and self._roster.holds(member)]
        idle = list(filter(self._can_pay, idle))
        room = max(0, (self._config.strategy.concurrency or len(self._members)) - len(self._training.calls))
        instructions = {
            member: self._instruction(Action.TRAIN, self._round, member)
            for member in self._sample(idle, room, self._round, self._ended)
        }
        if self.budget and instructions:
            self.budget.charge({member.name: instruction.token.hex() for member, instruction in instructions.items()})
        self._served.update(member.name for member in instructions)
        return [self._ask(member, instruction) for member, instruction in instructions.items()]

    def _can_pay(self, member: Member) -> bool:
        """Fast sites spend their budget first. They rest then, and the others go on."""
        try:
            if self.budget:
                self.budget.require({member.name: self._instruction(Action.TRAIN, self._round, member).token.hex()})
        except BudgetSpent as error:
            self._spent = error
            return False
        return True

    def _close(self, call: Call) -> None:
        self._training.calls.remove(call)
        self._ended += 1

    def _buffer(self, call: Call, reply: Reply, tally: RoundAggregate) -> None:
        model_context = self._context
        limit = self._config.strategy.max_staleness
        staleness = self._round - call.instruction.round
        if limit is not None and staleness > limit:
            self._set_aside(
                self._round, call.site, f"its update is {staleness} rounds old, past strategy.max_staleness"
            )
            return
        context = model_context.context(self._versions[call.instruction.round])
        try:
            # Buffers move towards the site's values. Its changes, added late, could make a variance negative.
            update, changes = open_update(reply, model_context, context, self._downlink.reference.buffers)
        except WireError as error:
            self._set_aside(self._round, call.site, f"its update can't be used: {error}")
            return
        tally.add(call.site, reply, update / math.sqrt(1 + staleness), changes, staleness=staleness)
        if model_context.sites_keep_state:
            self._accept([call])
