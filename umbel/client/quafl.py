"""Quantised asynchronous federated learning (QuAFL, Zakerinia et al. 2024): a site's side."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from torch import Tensor

from umbel.client.session import ClientSession
from umbel.client.store import STATE_FORMAT, SiteState
from umbel.client.training.background import Background
from umbel.client.training.loop import Diverged, Job
from umbel.common.codecs.lattice import OutOfRange, extents, for_attempt
from umbel.common.model.buffers import buffer_changes, move_buffers
from umbel.common.model.layout import Weights
from umbel.common.protocol.binary import Reader
from umbel.common.protocol.contact import Contact
from umbel.common.protocol.wire import NO_TOKEN, STEPS, Instruction, Reply, Status
from umbel.common.storage.state import State, load_state, save_state


@dataclass
class Standing:
    """Where a site stood at its last contact."""

    token: bytes
    round: int
    offered: Weights | None = None  # the model that it answered with; None at its first contact
    mixed: Weights | None = None  # after averaging with the server's, which is where it trains on from
    figures: dict[str, float] = field(default_factory=lambda: {STEPS: 0})
    site_only: list[Tensor] = field(default_factory=list)
    trainer: State = field(default_factory=dict)
    diverged: bool = False


class QuaflSession(ClientSession):
    """Keeps a model of the site's own, which trains between contacts.

    A real site trains in the background. A simulated one is told how many steps its clock had time for, and takes
    them when the contact comes.
    """

    @cached_property
    def _background(self) -> Background | None:
        return None if self._simulated else Background(self.trainer, steps=self.plan.train.steps or 0)

    def train(self, site: str, instruction: Instruction, body: bytes, *, steps: int = 0) -> bytes:
        contact = Contact.decode(body)
        standing = self._stand(site, instruction, contact.damping, steps)
        if standing.diverged:
            self._save(site, standing)
            raise Diverged()
        own = standing.offered
        try:
            theirs = self._decode(contact, own)
        except OutOfRange:
            self._save(site, standing)
            return Reply(Status.MISSED).encode()
        standing.mixed = theirs if own is None else _mix(own, theirs, contact.share)
        self._save(site, standing)
        if self._background:
            self._background.begin(self._next_job(site, standing))
        payload = b""
        if own is not None:
            model_context = self.context
            context = model_context.context(own, instruction.round, site, contact.attempt, "uplink")
            context = replace(context, distances=extents(own.vector - theirs.vector, model_context.layout))
            code = for_attempt(model_context.uplink, contact.attempt).encode(own.vector, context)
            payload = model_context.layout.pack_buffers(own.buffers) + code
        figures = standing.figures if self._policy.allows("loss") else {STEPS: standing.figures[STEPS]}
        return Reply(examples=1, metrics=figures, payload=payload).encode()

    def evaluate(self, site: str, instruction: Instruction, body: bytes) -> bytes:
        work = partial(super().evaluate, site, instruction, body)
        return self._background.between_steps(work) if self._background else work()

    def adapt(self, site: str, instruction: Instruction, body: bytes) -> bytes:
        work = partial(super().adapt, site, instruction, body)
        return self._background.between_steps(work) if self._background else work()

    def close(self) -> None:
        if self._background:
            self._background.close()

    def _stand(self, site: str, instruction: Instruction, damping: float, steps: int) -> Standing:
        """The model to answer with. A repeat gets the same one, and so does the contact after an unused answer."""
        last = self._load(site)
        if last and last.token == instruction.token:
            return last
        if last is None or instruction.accepted == NO_TOKEN:
            return Standing(instruction.token, instruction.round)
        now = replace(last, token=instruction.token, round=instruction.round, mixed=None, diverged=False)
        if instruction.accepted != last.token or last.mixed is None:
            return now
        now.offered = last.mixed
        now.figures = {STEPS: 0}
        try:
            if self._background:
                trained = self._background.progress()
            else:
                trained = self.trainer.train(replace(self._next_job(site, last), span=range(steps))) if steps else None
        except Diverged:
            return replace(now, diverged=True)
        if trained:
            now.offered = Weights(last.mixed.vector.add(trained.delta, alpha=damping), trained.buffers)
            now.figures = {**trained.metrics, STEPS: trained.steps}
            now.site_only = trained.site_only
            now.trainer = trained.carried if self.plan.train.keep_optimizer else {}
        return now

    def _decode(self, contact: Contact, own: Weights | None) -> Weights:
        model_context = self.context
        reader = Reader(contact.model, self.context.device)
        buffers = model_context.layout.unpack_buffers(reader)
        context = replace(model_context.context(model_context.initial), own=own.vector if own else None)
        codec = for_attempt(model_context.downlink, contact.attempt)
        return Weights(codec.decode(reader.take(len(reader)), context), buffers)

    def _next_job(self, site: str, standing: Standing) -> Job:
        assert standing.mixed
        job = self.updater.job(site, standing.round, standing.mixed, SiteState(site_only=standing.site_only))
        return replace(job, carried=standing.trainer)

    def _base(self, site: str, instruction: Instruction) -> SiteState:
        standing = self._load(site)
        return SiteState(site_only=standing.site_only if standing else [])

    def _load(self, site: str) -> Standing | None:
        if not self._path(site).exists():
            return None
        state = load_state(self._path(site), version=STATE_FORMAT)
        models = {key: state[key] and Weights(**state[key]).to(self.context.device) for key in ("offered", "mixed")}
        return Standing(**{**state, **models})

    def _save(self, site: str, standing: Standing) -> None:
        state = {key: vars(value) if isinstance(value, Weights) else value for key, value in vars(standing).items()}
        save_state(self._path(site), state, version=1)

    def _path(self, site: str) -> Path:
        return self._store(site).folder / "contact.safetensors"


def _mix(own: Weights, theirs: Weights, share: float) -> Weights:
    if not own.buffers:
        return Weights(own.vector.lerp(theirs.vector, share), [])
    changes = buffer_changes(theirs.buffers, own.buffers)
    return Weights(own.vector.lerp(theirs.vector, share), move_buffers(own.buffers, share * changes))
