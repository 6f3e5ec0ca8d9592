"""Buffered asynchronous aggregation (FedBuff, Nguyen et al. 2022)."""

import logging
import math
from functools import cache, partial

from umbel.common.errors import WireError
from umbel.common.model.layout import Weights
from umbel.common.round import Member, Question
from umbel.common.storage.state import State
from umbel.common.wire.broadcast import Broadcast
from umbel.common.wire.frames import Form, Instruction, Reply, kind_of
from umbel.privacy.budget import BudgetSpent
from umbel.queries.train import Train
from umbel.server.sites.asker import Outcome
from umbel.server.sites.downlink import whole_model
from umbel.server.sites.exchange import Call
from umbel.server.sites.federation import Federation
from umbel.strategies.base import BaseStrategy, Metrics
from umbel.strategies.learners.training import Training
from umbel.strategies.learners.update_sums import ClearUpdateSum

logger = logging.getLogger(__name__)


class FedBuffStrategy(BaseStrategy):
    """Keeps sites training all the time, and steps the server whenever `clients.per_round` updates have arrived.

    A round is one such step, so a site may be asked in one round and answer in a later one. A site trains at most once
    from each version of the model: a second update from the same weights would add little, and a private run's noise is
    sized for one update a round.
    """

    learner: Training

    def __init__(self, federation: Federation, learner: Training) -> None:
        super().__init__(federation, learner)
        if self._config.clients.cohort == self._config.clients.taking_part > 1:
            message = "Each step waits for every site, as a synchronous round does. Lower clients.per_round."
            logger.warning(message, extra={"code": "buffer-holds-all"})
        self._exchange = federation.asker.new_exchange()
        self._saved_calls: list[State] = []  # the calls that were open at the checkpoint, until they are sent again
        self._saved_versions: dict[int, Weights] = {}  # the weights that those calls train from, by round

    def play_round(self, number: int, weights: Weights) -> tuple[Weights, Metrics]:
        federation = self.federation
        federation.downlink.publish(number - 1, weights)
        self._members = federation.gather(number)
        self.learner.begin_round(number, self._members)
        self._query = self.learner.query(number)
        self._served: set[str] = set()  # the sites that have been sent this round's weights
        self._spent: BudgetSpent | None = None
        total = self.learner.new_sum(number)
        outcome = Outcome()
        self._reopen()
        self._ask_idle_sites(outcome)
        for call, reply in self._exchange.as_they_arrive():
            self._exchange.calls.remove(call)
            outcome.asked += 1
            federation.asker.take(call, reply, partial(self._buffer, total), outcome, number=number)
            del reply  # so that a large reply is freed before the next one arrives
            if len(total.used) >= self._config.clients.cohort:
                break
            self._ask_idle_sites(outcome)
        if self._spent and len(total.used) < max(1, federation.quorum):
            raise self._spent
        outcome.refused = False  # a round with open calls can't be restarted, so too few updates stop the run
        federation.require_quorum(number, outcome)
        if total.has_result:
            weights = self.learner.step(weights, total)
        return weights, self._record(total, outcome)

    def state(self) -> State:
        calls = [
            {
                "site": call.site,
                "instruction": call.instruction.encode(),
                # A body that is just the whole model is not stored, since it can be rebuilt from "versions".
                "patches": None if kind_of(call.question.body) == Form.WHOLE else call.question.body,
                "asked_at": call.asked_at,
            }
            for call in self._exchange.calls
        ]
        queries = (call.query for call in self._exchange.calls)
        versions = {str(each.round): each.reference.state() for each in queries if isinstance(each, Train)}
        return {**super().state(), "calls": calls, "versions": versions}

    def restore(self, state: State) -> None:
        super().restore(state)
        device = self.federation.components.context.device
        self._saved_calls = state["calls"]
        self._saved_versions = {int(number): Weights(**each).to(device) for number, each in state["versions"].items()}

    def _reopen(self) -> None:
        """On a resume, resend the outstanding training requests. A site that had answered repeats its reply."""
        federation = self.federation
        versions = self._saved_versions
        model_of = cache(lambda number: whole_model(federation.components.context.layout, versions[number]))
        for saved in self._saved_calls:
            instruction = Instruction.decode(saved["instruction"])
            member = federation.roster.member(saved["site"])
            if member and instruction.plan == federation.roster.plan_digest:
                model = partial(model_of, instruction.round)
                body = saved["patches"] or model()
                whole = partial(_with_whole_model, body, instruction.model, model)
                question = Question(body, instruction.model, instruction.accepted, whole)
                query = Train(federation, instruction.round, versions[instruction.round])
                self._exchange.open(Call(member, query, instruction, question, saved["asked_at"]), counted=False)
        self._saved_calls = []
        self._saved_versions = {}

    def _ask_idle_sites(self, outcome: Outcome) -> None:
        """Send the current weights to idle sites, until `strategy.concurrency` of them are at work."""
        federation = self.federation
        open_calls = self._exchange.calls
        taken = self._served | {call.site for call in open_calls}
        idle = federation.roster.others(self._members, taken)
        if federation.budget.nearly_spent():
            idle = list(filter(self._can_pay, idle))
        room = max(0, (self._config.strategy.concurrency or len(self._members)) - len(open_calls))
        places = federation.components.context.privacy.sample(len(idle), room, self._query.round, outcome.asked)
        chosen = [idle[place] for place in places]
        self._served.update(member.name for member in chosen)
        federation.asker.send(self._exchange, self._query, chosen, self._query.question)

    def _can_pay(self, member: Member) -> bool:
        """Return whether the site's privacy budget allows another update. Fast sites run out first."""
        token = self.federation.asker.instruction(self._query, self._query.question(member)).token
        try:
            self.federation.budget.require_calls({member.name: token})
        except BudgetSpent as error:
            self._spent = error
            return False
        return True

    def _buffer(self, total: ClearUpdateSum, call: Call, reply: Reply) -> None:
        """Add an update to the round's sum, scaled down by its staleness, or raise `WireError` if it is too old."""
        limit = self._config.strategy.max_staleness
        staleness = self._query.round - call.instruction.round
        if limit is not None and staleness > limit:
            raise WireError(f"its update is {staleness} rounds old, past strategy.max_staleness")
        contribution = call.query.read(call.member, reply)
        contribution.parts["update"] = contribution.parts["update"] / math.sqrt(1 + staleness)
        total.add(contribution, staleness=staleness)
        self.federation.accept([call])


def _with_whole_model(body: bytes, digest: bytes, model: "partial[bytes]") -> bytes:
    """Rebuild a stored training request's body with the whole model, keeping any extra tensors of the algorithm."""
    return Broadcast.unwrap(body, digest)[0].wrap(model()) if kind_of(body) == Form.BROADCAST else model()
