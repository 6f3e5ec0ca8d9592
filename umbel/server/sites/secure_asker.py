"""The server's side of the secure aggregation protocol, for any query whose answers can be added up."""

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
    """Raised to abandon a secure aggregation when too few sites are left for their sum to hide each one's input."""

    def __init__(self, count: int, needed: int) -> None:
        super().__init__(f"{count} sites are left, and a secure sum needs {needed}")


class SecureAsker(Asker):
    """Sends queries to sites, and sums their answers by secure aggregation, so that the server sees only the total.

    A sum takes up to four exchanges: keys, masked inputs, agreement on which sites remain, and the secret shares that
    remove the masks. If too few sites are left after any, there is no result. Queries that declare nothing to sum are
    asked without masks.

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

    def eligible(self, members: Sequence[Member], number: int) -> Sequence[Member]:
        """Return the sites that trust the most common list of peers' public keys, and remove the others from the run.

        Sites can take part in one secure aggregation only if they hold the same list, which is called their roster.
        """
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
        """Run secure aggregation over the sites' answers to a query, and add the unmasked total to `into`."""
        among_all = query.summed == "all"
        limits = Thresholds.of(self._config, among_all=among_all)
        least_inputs = limits.threshold if among_all else max(limits.threshold, self._quorum)
        if query.needs_every_site:
            least_inputs = max(least_inputs, len(members))

        def step(
            asked: Query,
            sites: Sequence[Member],
            take: Callable[[str, Bytes], None],
            needed: int,
            enclose: Callable[[Question], Question] = lambda question: question,
        ) -> list[Member]:
            """Run one exchange of secure aggregation, and return the sites whose replies `take` has accepted."""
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
        """Start a secure aggregation, and return the `Collector` of its messages and the sites with valid keys."""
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
        """Record in `outcome` why secure aggregation failed and, if it was for training, log the round as empty."""
        outcome.used = []
        outcome.problem = reason
        if query.failure_event == "set aside":
            self._membership.last_problem = f"It is empty, since {reason}. {self._membership.last_problem}"
            self._recorder.notify(Event(query.round, "empty", "", reason))
