"""The server's driver of the secure sum, which serves every query whose parts add up."""

from collections import Counter
from collections.abc import Callable, Sequence

from umbel.common.config.schema import Config
from umbel.common.errors import WireError
from umbel.common.round import Contribution, Member, Query, Question, Sum, enclosure
from umbel.common.wire.binary import Bytes
from umbel.privacy.secure_sum.collector import Collector, read_signed_keys
from umbel.privacy.secure_sum.fixed_point import blocks_for, from_totals
from umbel.privacy.secure_sum.keys import Scope, Violation
from umbel.privacy.secure_sum.log import SumLog
from umbel.privacy.secure_sum.messages import Attempt, SignedKeys, encode_round_keys
from umbel.privacy.secure_sum.thresholds import LEAST_SITES, MAX_SITES, Thresholds
from umbel.queries.sum_steps import Agree, ShareRoundKeys, Unmask
from umbel.server.sites.asker import Asker, Outcome, Resample
from umbel.server.sites.recorder import Event, RoundRecorder
from umbel.server.sites.roster import Membership
from umbel.transport.base import Transport


class _TooFew(Exception):
    """Too few sites are left for the sum to hide each of them, so nothing more may be asked."""

    def __init__(self, count: int, needed: int) -> None:
        super().__init__(f"{count} sites are left, and a secure sum needs {needed}")


class SecureAsker(Asker):
    """Puts queries to sites so that the server sees only the total of the parts that add up.

    A sum takes four protocol rounds: round keys, masked inputs, agreement on the survivors, and shares that take the
    masks off. If too few sites are left after any of them, the `Sum` gets nothing. Queries that declare no sum are
    asked in the clear.

    Args:
        run: The run's id, to which every signature is bound.
        log: Numbers the attempts, so that no number is used twice, even after a crash.
        quorum: The fewest updates that the experiment wants in a round.
    """

    def __init__(
        self,
        config: Config,
        transport: Transport,
        recorder: RoundRecorder,
        membership: Membership,
        *,
        run: str,
        log: SumLog,
        quorum: int = 0,
    ) -> None:
        super().__init__(config, transport, recorder, membership)
        self._run = run
        self._log = log
        self._quorum = quorum
        self._retried = 0  # the last round that began again because sites had new keys
        self.least_sites = max(LEAST_SITES, quorum, Thresholds.of(config).threshold)

    def eligible(self, members: list[Member], number: int) -> list[Member]:
        """Return the sites that have pinned the most common roster of peers, and take the others out of the run."""
        counts = Counter(member.introduction.roster for member in members)
        if len(counts) <= 1:
            return members
        usual = max(sorted(counts, reverse=True), key=counts.__getitem__)
        for member in members:
            if (theirs := member.introduction.roster) != usual:
                reason = f"its roster is {theirs or 'none'}, and most sites' is {usual or 'none'}"
                self.refuse(number, member.name, reason, Outcome())
        return [member for member in members if member.introduction.roster == usual]

    def ask(self, query: Query, members: Sequence[Member], into: Sum) -> Outcome:
        if query.summed is None:
            return super().ask(query, members, into)
        outcome = Outcome(len(members))
        try:
            self._add_up(query, members, into, outcome)
        except _TooFew as error:
            self._give_up(query, str(error), outcome)
        except (Violation, WireError) as error:
            self._give_up(query, f"the sum can't be read: {error}", outcome)
        return outcome

    def _add_up(self, query: Query, members: Sequence[Member], into: Sum, outcome: Outcome) -> None:
        """Take the sites through the protocol, and add their total to `into` as one contribution."""
        among_all = query.summed == "all"
        limits = Thresholds.of(self._config, among_all=among_all)
        least_inputs = limits.threshold if among_all else max(limits.threshold, self._quorum)

        def step(
            asked: Query,
            sites: Sequence[Member],
            take: Callable[[str, Bytes], None],
            needed: int,
            enclose: Callable[[Question], Question] = lambda question: question,
        ) -> list[Member]:
            """Make one protocol round, and return the sites whose messages `take` has accepted."""
            outcome.used = []
            exchange = self.new_exchange()
            self.send(exchange, asked, sites, lambda site: enclose(asked.question(site)))
            self._collect(exchange, lambda call, reply: take(call.site, reply.payload), outcome)
            if len(outcome.used) < needed:
                raise _TooFew(len(outcome.used), needed)
            return [call.member for call in outcome.used]

        collector, members = self._begin(query, members, limits.threshold, outcome)
        try:
            if len(members) < max(LEAST_SITES, least_inputs):
                raise _TooFew(len(members), max(LEAST_SITES, least_inputs))
            attempt = collector.attempt.encode()
            ready = step(ShareRoundKeys(query, lambda _: attempt), members, collector.take_round_keys, least_inputs)
        except _TooFew as error:
            if not among_all and self._retried != query.round and not all(map(self._membership.holds, members)):
                self._retried = query.round
                self._give_up(query, str(error), outcome)
                raise Resample(code="sites-have-new-keys") from None
            raise

        summands = query.summands()
        shown = encode_round_keys(collector.round_keys) + query.sum_parameters()
        collector.expect_inputs([query.question(ready[0]).digest, shown], blocks_for(summands), query.action)
        envelope = enclosure(shown, collector.attempt.number)
        holders = survivors = step(query, ready, collector.take_input, least_inputs, envelope)
        inputs = outcome.used

        if limits.lying:
            holders = step(Agree(query, collector.to_agree), holders, collector.take_signature, limits.threshold)
        step(Unmask(query, collector.to_unmask), holders, collector.take_shares, limits.threshold)
        totals = from_totals(summands, collector.total())
        into.add(Contribution([member.name for member in survivors], {"total": totals}))
        outcome.used = inputs

    def _begin(
        self, query: Query, members: Sequence[Member], threshold: int, outcome: Outcome
    ) -> tuple[Collector, list[Member]]:
        """Begin an attempt. Return its collector, and the sites whose signed keys their peers would accept."""
        if len(members) > MAX_SITES:
            raise WireError(f"it would have {len(members)} sites, and the limit is {MAX_SITES}")
        roster = members[0].introduction.roster if members else ""
        scope = Scope(self._run, roster)
        accepted: list[Member] = []
        signed: list[SignedKeys] = []
        seen = set[bytes]()
        for member in members:
            try:
                keys = read_signed_keys(bytes.fromhex(member.introduction.signed_keys), member.name, scope)
                if seen & {keys.identity, keys.channel}:
                    raise WireError("it has the same key as another site")
            except (Violation, WireError) as error:
                self.refuse(query.round, member.name, str(error), outcome)
            else:
                accepted.append(member)
                signed.append(keys)
                seen |= {keys.identity, keys.channel}
        number = self._log.begin(
            roster=roster,
            demanded=all(member.introduction.demands_sum for member in accepted),
            provisioned=any(member.introduction.roster_provisioned for member in accepted),
        )
        plan = self._membership.plan_digest
        attempt = Attempt(scope=scope, plan=plan, round=query.round, threshold=threshold, number=number, sites=signed)
        return Collector(attempt), accepted

    def _give_up(self, query: Query, reason: str, outcome: Outcome) -> None:
        """Note in `outcome` that the sum has no result, and log a round of training as empty."""
        outcome.used = []
        outcome.problem = reason
        if query.failure_event == "set aside":
            self._membership.last_problem = f"It is empty, since {reason}. {self._membership.last_problem}"
            self._recorder.notify(Event(query.round, "empty", "", reason))
