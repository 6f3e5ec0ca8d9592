"""A run's sites as the server works with them: gathering them, asking them, and remembering what each one holds."""

from collections.abc import Iterable, Sequence
from dataclasses import InitVar, dataclass

from umbel.common.config.schema import Config, Plan
from umbel.common.errors import Outage, RunError
from umbel.common.model.layout import Weights
from umbel.common.round import Member, Query, Question, Sum
from umbel.privacy.budget import Budget
from umbel.server.sites.asker import Asker, Outcome, Resample
from umbel.server.sites.downlink import Downlink
from umbel.server.sites.exchange import Call
from umbel.server.sites.recorder import RoundRecorder
from umbel.server.sites.roster import Roster, audience, sole_trainer
from umbel.tasks.components import Components
from umbel.transport.base import Transport

_LAST_CALL_SECONDS = 30


def quorum_of(config: Config, components: Components) -> int:
    """Return the fewest usable updates that a round needs: `strategy.quorum`, or its default for this run."""
    wanted = config.strategy.quorum
    return components.context.privacy.quorum(int(not config.speed.drops) if wanted is None else wanted)


@dataclass(eq=False, repr=False)
class Federation:
    """All that a strategy needs in order to work with one run's sites. `assembly.open_federation` builds it.

    Attributes:
        config: The run's settings.
        plan: The part of the settings that the sites are sent.
        components: The server's copy of the model, with the run's algorithm and codecs.
        transport: Carries the messages, and has the run's clock.
        roster: The sites that have joined the run.
        asker: Puts queries to the sites, in the clear or through the secure sum.
        recorder: Collects the round's transfers and events.
        budget: The server's account of the run's privacy.
        downlink: Encodes the global weights for the sites, and knows the weights that they decode.
        trainers: The sites whose updates are in the model. It stays empty under client-level privacy.
        quorum: The fewest usable updates that a round needs.
    """

    config: Config
    plan: Plan
    components: Components
    first: InitVar[Weights]  # the weights that the run starts or resumes from
    transport: Transport
    roster: Roster
    asker: Asker
    recorder: RoundRecorder
    budget: Budget

    def __post_init__(self, first: Weights) -> None:
        self.downlink = Downlink(self.components, first)
        self.trainers: set[str] = set()
        self.quorum = quorum_of(self.config, self.components)
        self._gathered = False
        self.roster.on_terms = self.budget.hear
        self.asker.pulls_singly = self.transport.holds_replies and self.components.context.is_large

    def gather(self, number: int) -> Sequence[Member]:
        """Wait for sites to join, and return those available for round `number`. Raise an error if there are too few.

        The first call waits for all the run's sites, and later calls only for as many as a round needs.
        """
        roster = self.roster
        count = self.config.clients.taking_part
        timeout = self.config.strategy.join_timeout
        least = max(self.asker.least_sites, self.quorum)
        members = roster.gather(number, enough=least if self._gathered else count, timeout=timeout)
        begun = self._gathered or number > 1
        self._gathered = True
        reason = roster.why_absent() or f"No more connected within strategy.join_timeout ({timeout:g} s)."
        if not begun and len(members) + len(roster.without_data) < count:
            # A model of fewer sites than the study names would be another study's result.
            key = "clients.sites" if self.config.clients.sites else "clients.count"
            raise RunError(
                f"{len(members)} of the {count} sites of {key} have joined, and a run starts with all. {reason}",
                code="sites-missing",
            )
        if len(members) < least:
            kind = Outage if begun and roster.lacks_answers() else RunError
            raise kind(f"{len(members)} sites can take part, and a round needs {least}. {reason}", code="too-few-sites")
        return self.asker.eligible(members, number)

    def gather_after_rounds(self, number: int, *, timeout: float = _LAST_CALL_SECONDS) -> Sequence[Member]:
        """Return the connected sites, however few, for a query that follows the last round, `number`."""
        enough = 1 if self._gathered else self.config.clients.taking_part
        self._gathered = True
        return self.asker.eligible(self.roster.gather(number, enough=enough, timeout=timeout), number)

    def ask(self, query: Query, members: Sequence[Member], *, into: Sum) -> Outcome:
        """Send a query to these sites, wait for all replies, and add the usable ones to the accumulator `into`."""
        return self.asker.ask(query, members, into)

    def require_quorum(self, number: int, outcome: Outcome) -> None:
        """Raise if a round has too few usable updates: `Resample` (redo it) if a site refused, else `Outage`."""
        if len(outcome.used) < self.quorum:
            raise (Resample if outcome.refused else Outage)(
                f"Round {number} got {len(outcome.used)} good updates from {outcome.asked} sites, and strategy.quorum "
                f"is {self.quorum}. {self.roster.last_problem}",
                code="no-quorum",
            )

    def accept(self, calls: Iterable[Call]) -> None:
        """Record that the server used the updates that answered these requests.

        The next request tells each site so, and the site then builds on the local state that it saved with that update.
        """
        if self.components.sites_keep_state:
            for call in calls:
                self.roster.accepted.set(call.site, call.instruction.round, call.instruction.token)

    def weight_of(self, site: str) -> int:
        """Return a site's weight in a mean over all sites: its examples when it joined, or 1 if weights are uniform."""
        member = self.roster.member(site)
        return member.examples if member and self.plan.weighting == "examples" else 1

    def weights_of(self, members: Sequence[Member]) -> list[tuple[str, int]]:
        """Return the name and the `weight_of` of each site. Sites on demand weigh 1 each, and come as one entry."""
        if self.config.clients.on_demand:
            return [("", len(members))]
        return [(member.name, self.weight_of(member.name)) for member in members]

    def current_model(self, member: Member) -> Question:
        """Return the smallest message that gives a site the current global weights: patches, or the whole model."""
        accepted = self.roster.accepted
        downlink = self.downlink
        if rank := member.introduction.lora_rank:
            return downlink.of_rank(rank)._replace(accepted=accepted.token(member.name))
        if number := accepted.round(member.name):
            held: int | None = number - 1
        else:
            held = 0 if member.initial == downlink.first_digest else None
        if not self.components.shares_model:
            return Question(accepted=accepted.token(member.name))
        return Question(downlink.body(held), downlink.digest, accepted.token(member.name), downlink.whole)

    def audience(self, members: Sequence[Member]) -> tuple[list[Member], dict[str, str]]:
        """Return the sites that may be sent the global model to score, and the reason for each site that may not.

        A model that one site has trained alone goes to the others only with that site's consent.
        """
        return audience(members, self.sole_trainer)

    @property
    def sole_trainer(self) -> str | None:
        """The site's name if only one site has trained the run's model so far, and otherwise None."""
        return sole_trainer(self.config, self.trainers)
