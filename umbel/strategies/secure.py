"""Synchronous rounds in which the server sees only the sum of the updates."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from flwr.app import Message, MetricRecord
from flwr.serverapp import Grid

from umbel.common.errors import WireError
from umbel.common.model.layout import Weights
from umbel.common.storage.state import State
from umbel.common.wire.binary import Bytes
from umbel.common.wire.frames import Action, Instruction
from umbel.privacy.secure_sum.collector import Collector, read_signed_keys
from umbel.privacy.secure_sum.keys import Scope, Violation
from umbel.privacy.secure_sum.messages import Attempt, SignedKeys
from umbel.privacy.secure_sum.numbers import read_total
from umbel.privacy.secure_sum.thresholds import LEAST_SITES, Thresholds
from umbel.server.sites.exchange import Call, Member
from umbel.server.sites.recorder import Event
from umbel.strategies.base import BaseStrategy
from umbel.strategies.secure_aggregate import SecureAggregate, SumDecoder
from umbel.strategies.session import Resample, ServerSession
from umbel.tasks.summands import SumRequest


class SecureStrategy(BaseStrategy):
    """Asks for kits, for masked inputs, for agreement on the survivors and for shares, with a trip for each.

    If too few sites are left after any of these, it asks for nothing more, and the round is empty.
    """

    def __init__(self, session: ServerSession, first: Weights) -> None:
        super().__init__(session, first)
        self._limits = Thresholds.of(self._config)
        self._decoder = SumDecoder(self._config, self._context)
        self._least_inputs = max(self._limits.threshold, session.quorum)
        self._retried = 0  # the last round that began again, since sites had new cards
        session.least_members = max(LEAST_SITES, self._least_inputs)

    def begin_round(self, server_round: int, weights: Weights, grid: Grid) -> list[Message]:
        session = self.session
        session.budget.begin_round()
        self._publish(server_round, weights)
        self._grid = grid
        self._round = server_round
        members, roster = self._on_one_roster(session.gather(grid, server_round))
        self._update.begin_round(server_round, members)
        self._everyone = len(members)
        cohort = session.sample(members, self._config.clients.cohort, server_round)
        self._asked = len(cohort)
        self._refusals = False
        scope = Scope(session.plan.run, roster)
        cards = self._cards(cohort, scope)
        attempt = Attempt(
            scope=scope,
            plan=session.roster.plan_digest,
            round=server_round,
            threshold=self._limits.threshold,
            number=session.sums.begin(
                roster=roster,
                demanded=all(member.demands_sum for member in cards),
                provisioned=any(member.roster_provisioned for member in cards),
            ),
            sites=list(cards.values()),
        )
        self._collector = collector = Collector(attempt)
        body = attempt.encode()
        ready = []
        if len(cards) < session.least_members:
            self._too_few(len(cards), session.least_members)
        else:
            ready = self._step(
                Action.KIT, list(cards), lambda _: body, collector.take_round_keys, needs=self._least_inputs
            )
        if not ready and self._retried != server_round and not all(map(session.roster.holds, cards)):
            self._retried = server_round
            raise Resample()
        session.open_exchange()
        if not ready:
            return []
        used = self._decoder.scale.format()
        summands = self._decoder.summands
        parts = summands.pack_request(SumRequest(used, self._decoder.shared, collector.round_keys))
        envelope = session.enclose(attempt.number, parts)
        collector.expect_inputs([envelope.model, parts], summands.blocks(used))
        return session.ask_to_train(ready, server_round)

    def end_round(self, server_round: int, replies: Iterable[Message]) -> tuple[Weights, MetricRecord]:
        session = self.session
        survivors = self._take(replies, self._collector.take_input, needs=self._least_inputs)
        server = self._update.server_round(server_round)
        aggregate = SecureAggregate(session.plan, self._context, server)
        if self._unmask([call.member for call in survivors]):
            self._read_sum(aggregate, survivors)
        if not aggregate:
            if not aggregate.wrapped:
                session.require_quorum(server_round, 0, self._asked, resample=self._refusals)
            return self._conclude(self._weights, aggregate, self._asked)
        self._update.weigh(aggregate, of=self._everyone)
        weights = self._update.step(self._weights, aggregate)
        if self._context.sites_keep_state:
            session.accept(survivors)
        return self._conclude(weights, aggregate, self._asked)

    def state(self) -> State:
        return {**super().state(), "secure": self._decoder.state()}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._decoder.restore(state["secure"])

    def _unmask(self, members: Sequence[Member]) -> bool:
        """Take the survivors through the last steps, and return whether enough have given their shares."""
        collector = self._collector
        threshold = self._limits.threshold
        if self._limits.lying:
            members = self._step(Action.AGREE, members, collector.to_agree, collector.take_signature, needs=threshold)
        return bool(self._step(Action.UNMASK, members, collector.to_unmask, collector.take_shares, needs=threshold))

    def _read_sum(self, aggregate: SecureAggregate, survivors: Sequence[Call]) -> None:
        try:
            total = read_total(self._collector.total())
            self._decoder.read(total, [call.site for call in survivors], self.session.downlink.reference, aggregate)
        except (Violation, WireError) as error:
            self._give_up(f"the sum can't be read: {error}")
            return
        if total.wrapped:
            outcome = "it is used with those few entries wrong" if aggregate else "the round counts as empty"
            detail = f"the sum didn't fit its modulus, so {outcome}, and the next round has more room"
            self.session.recorder.notify(Event(self._round, "wrapped", "", detail))

    def _step(
        self,
        action: Action,
        members: Sequence[Member],
        body: Callable[[str], bytes],
        take: Callable[[str, Bytes], None],
        *,
        needs: int,
    ) -> list[Member]:
        """Make one trip. Return the sites that answered well, or none if they are too few."""
        session = self.session
        session.open_exchange()
        instruction = Instruction(action, session.roster.plan_digest, self._round)
        for member in members:
            session.exchange.ask(member, instruction, body(member.name))
        return [call.member for call in self._take(self.collect(self._grid), take, needs=needs)]

    def _take(self, replies: Iterable[Message], take: Callable[[str, Bytes], None], *, needs: int) -> list[Call]:
        session = self.session
        good = []
        for call, reply in session.good_replies(self._round, replies):
            try:
                take(call.site, reply.payload)
            except (Violation, WireError) as error:
                session.set_aside(self._round, call.site, f"its reply can't be used: {error}")
            else:
                good.append(call)
            del reply  # or a large one would be held while the next arrives
        self._refusals |= session.refusals
        if session.exchange.calls and len(good) < needs:
            self._too_few(len(good), needs)
            return []
        return sorted(good, key=lambda call: call.site)

    def _too_few(self, count: int, needs: int) -> None:
        self._give_up(f"{count} sites are left, and a secure sum needs {needs}")

    def _give_up(self, reason: str) -> None:
        roster = self.session.roster
        roster.last_problem = f"It is empty, since {reason}. {roster.last_problem}"
        self.session.recorder.notify(Event(self._round, "empty", "", reason))

    def _on_one_roster(self, members: list[Member]) -> tuple[list[Member], str]:
        """Return the sites that have the commonest roster, with its fingerprint, and dismiss the others."""
        counts = Counter(member.roster for member in members)
        roster = max(sorted(counts, reverse=True), key=counts.__getitem__)
        if len(counts) == 1:
            return members, roster
        for member in members:
            if member.roster != roster:
                theirs, usual = (each or "none" for each in (member.roster, roster))
                self.session.refuse(self._round, member.name, f"its roster is {theirs}, and most sites' is {usual}")
        return [member for member in members if member.roster == roster], roster

    def _cards(self, cohort: Sequence[Member], scope: Scope) -> dict[Member, SignedKeys]:
        """Return the cohort's cards, without any for which the other sites would refuse the round."""
        cards = {}
        keys = set[bytes]()
        for member in cohort:
            try:
                card = read_signed_keys(bytes.fromhex(member.card), member.name, scope)
                if keys & {card.identity, card.channel}:
                    raise Violation("it has the same key as another site")
            except (Violation, WireError) as error:
                self.session.refuse(self._round, member.name, str(error))
                self._refusals = True
            else:
                cards[member] = card
                keys |= {card.identity, card.channel}
        return cards
