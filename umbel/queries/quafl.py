"""The exchange of models in quantised asynchronous federated learning (QuAFL, Zakerinia et al. 2024)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, TypeVar

import torch
from torch import Tensor

from umbel.client.records.store import STATE_FORMAT, Ahead, SiteState, SiteStore, storage_errors
from umbel.client.request import SiteRequest
from umbel.client.session import SiteLearner, SiteSession
from umbel.common.codecs.lattice import EXACT, OutOfRange, extents, for_attempt
from umbel.common.model.buffers import buffer_changes, move_buffers
from umbel.common.model.layout import Weights
from umbel.common.round import Answer, AskAgain, Contribution, Declined, Fact, Member, Question
from umbel.common.storage.files import PRIVATE
from umbel.common.storage.state import State, load_state, save_state
from umbel.common.wire.binary import Reader
from umbel.common.wire.contact import Contact
from umbel.common.wire.frames import NO_TOKEN, STEPS, Instruction, Reply, Status
from umbel.privacy.ledger import Void
from umbel.queries.train import Train
from umbel.training.job import Diverged, Job

if TYPE_CHECKING:
    from umbel.server.sites.federation import Federation

T = TypeVar("T")

_FILE = "contact.safetensors"


class ExchangeModels(Train):
    """Sends sites the server's model, and asks for the model that each has at that moment.

    The lattice codec decodes a model only if it is close to the receiver's own. If decoding fails at either end, which
    is called a miss, the site is asked again with a code of more bits, and finally with the exact weights.

    Args:
        federation: The run's sites.
        number: The round.
        weights: The server's model.
        sites: The names of the round's sites.
        distances: How far recent sites' models lay from the server's, for each tensor. They set the lattice's step.
        damping: Given a site's name, returns the factor that scales that site's progress.

    Attributes:
        misses: How often a site had to be asked again.
    """

    metric_facts: ClassVar[Mapping[str, Fact]] = {STEPS: "settings"}  # steps depend on time, and not on the data
    summed = None
    statuses = (Status.OK, Status.MISSED)

    def __init__(
        self,
        federation: "Federation",
        number: int,
        weights: Weights,
        sites: list[str],
        distances: Tensor | None,
        damping: Callable[[str], float],
    ) -> None:
        super().__init__(federation, number, weights)
        self._accepted = federation.roster.accepted
        self._attempts = {site: 0 if self._accepted.round(site) else EXACT for site in sites}
        self._distances = distances
        self._damping = damping
        self.misses = 0

    def question(self, site: Member) -> Question:
        name = site.name
        weights = self.reference
        channel = self._components.downlink
        attempt = self._attempts[name]
        context = channel.context(weights, self.round, name, attempt, "downlink", number=self.round, site=name)
        code = for_attempt(channel.codec, attempt).encode(weights.vector, replace(context, distances=self._distances))
        contact = Contact(
            attempt=attempt,
            share=1 / (len(self._attempts) + 1) if self._federation.config.strategy.site_averaging else 1.0,
            damping=self._damping(name),
            model=self._components.context.layout.pack_buffers(weights.buffers) + code,
        )
        return Question(contact.encode(), self._federation.downlink.digest, self._accepted.token(name))

    def read(self, site: Member, reply: Reply) -> Contribution:
        """Decode a site's model and buffers, and return their difference from the server's, or raise `AskAgain`.

        The part "had_model" is False at a site's first exchange, in which it only takes the server's model.
        """
        try:
            return self._difference(site, reply)
        except OutOfRange:
            if self._attempts[site.name] == EXACT:
                raise
            self.misses += 1
            self._attempts[site.name] += 1
            raise AskAgain() from None

    def _difference(self, site: Member, reply: Reply) -> Contribution:
        weights = self.reference
        if reply.status is Status.MISSED:
            raise OutOfRange("the site couldn't decode the server's model")
        if not reply.payload:  # it had no model, and has taken the server's
            parts = {"update": torch.zeros_like(weights.vector), "had_model": False}
            if weights.buffers:
                parts["buffers"] = buffer_changes(weights.buffers, weights.buffers)
            return Contribution([site.name], parts, reply.examples, dict(reply.metrics))
        channel = self._components.uplink
        message = replace(channel.context(weights, number=self.round, site=site.name), own=weights.vector)
        codec = for_attempt(channel.codec, self._attempts[site.name])
        contribution = self._decode(site, reply, codec, message, weights.buffers)
        contribution.parts |= {"update": contribution.parts["update"] - weights.vector, "had_model": True}
        return contribution


@dataclass
class ExchangeState:
    """What a QuAFL site stores at each exchange with the server: its own model, and the state of its training."""

    token: bytes
    round: int
    offered: Weights | None = None  # the model that the site answered with; None at its first exchange
    mixed: Weights | None = None  # that model averaged with the server's, from which the site trains on
    figures: dict[str, float] = field(default_factory=lambda: {STEPS: 0})  # metrics; the name is a stored key
    site_only: list[Tensor] = field(default_factory=list)
    trainer: State = field(default_factory=dict)
    diverged: bool = False


class QuaflSite(SiteLearner):
    """A site's end of `ExchangeModels`. It keeps a model of its own, which trains between the exchanges.

    A real site trains in the background. A simulated site is told how many steps its clock had time for, and takes
    them when the server next asks.
    """

    def __init__(self, session: SiteSession) -> None:
        super().__init__(session)
        self.context = session.context
        self._background = session.environment.between_contacts(session.trainer, session.plan.train.steps or 0)

    def answer(self, request: SiteRequest) -> Answer:
        site = request.site
        number = request.instruction.round
        contact = Contact.decode(request.body)
        current = self._advance(site, request.instruction, contact.damping, request.steps)
        if current.diverged:
            self._save(site, current)
            raise Diverged()
        own = current.offered
        try:
            theirs = self._decode(contact, own, number, site)
        except OutOfRange:
            self._save(site, current)
            raise Declined(Status.MISSED) from None
        current.mixed = theirs if own is None else _mix(own, theirs, contact.share)
        self._save(site, current)
        self._background.begin(self._next_job(site, current))
        contribution = Contribution([site], examples=1, metrics=current.figures)
        if own is not None:
            channel = self.session.components.uplink
            layout = self.context.layout
            context = channel.context(own, number, site, contact.attempt, "uplink", number=number, site=site)
            context = replace(context, distances=extents(own.vector - theirs.vector, layout))
            contribution.parts["buffers"] = layout.pack_buffers(own.buffers)
            contribution.parts["update"] = for_attempt(channel.codec, contact.attempt).encode(own.vector, context)
        return Answer(contribution, voids=Void.BARE)

    def last_state(self, request: SiteRequest) -> SiteState:
        return last_standing(self.session.store(request.site)) or SiteState()

    def with_model(self, work: Callable[[], T]) -> T:
        return self._background.between_steps(work)

    def close(self) -> None:
        self._background.close()

    def _advance(self, site: str, instruction: Instruction, damping: float, steps: int) -> ExchangeState:
        """Return the site's state for this exchange, including the training that it has done since the last one.

        That training is left out if the instruction is a repeat, or if the server didn't use the site's last answer.
        """
        last = self._load(site)
        if last and last.token == instruction.token:
            return last
        if last is None or instruction.accepted == NO_TOKEN:
            return ExchangeState(instruction.token, instruction.round)
        if last.round > instruction.round and self.session.environment.has_operator:
            raise Ahead
        now = replace(last, token=instruction.token, round=instruction.round, mixed=None, diverged=False)
        if instruction.accepted != last.token or last.mixed is None:
            return now
        now.offered = last.mixed
        now.figures = {STEPS: 0}
        try:
            trained = self._background.progress(self._next_job(site, last), steps)
        except Diverged:
            return replace(now, diverged=True)
        if trained:
            now.offered = Weights(last.mixed.vector.add(trained.delta, alpha=damping), trained.buffers)
            now.figures = {**trained.metrics, STEPS: trained.steps or 0}
            now.site_only = trained.site_only
            now.trainer = trained.carried if self.session.plan.train.keep_optimizer else {}
        return now

    def _decode(self, contact: Contact, own: Weights | None, number: int, site: str) -> Weights:
        channel = self.session.components.downlink
        reader = Reader(contact.model, self.context.device)
        buffers = self.context.layout.unpack_buffers(reader)
        context = replace(
            channel.context(self.context.initial, number=number, site=site), own=own.vector if own else None
        )
        return Weights(for_attempt(channel.codec, contact.attempt).decode(reader.take(len(reader)), context), buffers)

    def _next_job(self, site: str, current: ExchangeState) -> Job:
        assert current.mixed
        job = self.session.client_data.job(site, current.round, current.mixed)
        return replace(job, site_only=current.site_only, carried=current.trainer)

    def _load(self, site: str) -> ExchangeState | None:
        if not self._path(site).exists():
            return None
        with storage_errors():
            state = load_state(self._path(site), version=STATE_FORMAT)
        models = {key: state[key] and Weights(**state[key]).to(self.context.device) for key in ("offered", "mixed")}
        return ExchangeState(**{**state, **models})

    def _save(self, site: str, current: ExchangeState) -> None:
        state = {key: vars(value) if isinstance(value, Weights) else value for key, value in vars(current).items()}
        with storage_errors():
            save_state(self._path(site), state, version=STATE_FORMAT, mode=PRIVATE)

    def _path(self, site: str) -> Path:
        return self.session.store(site).folder / _FILE


def last_standing(store: SiteStore) -> SiteState | None:
    """Return the weights that never leave a QuAFL site, as of its last exchange, or None if it has had none."""
    if not (store.folder / _FILE).exists():
        return None
    with storage_errors():
        return SiteState(site_only=load_state(store.folder / _FILE, version=STATE_FORMAT)["site_only"])


def _mix(own: Weights, theirs: Weights, share: float) -> Weights:
    if not own.buffers:
        return Weights(own.vector.lerp(theirs.vector, share), [])
    changes = buffer_changes(theirs.buffers, own.buffers)
    return Weights(own.vector.lerp(theirs.vector, share), move_buffers(own.buffers, share * changes))
