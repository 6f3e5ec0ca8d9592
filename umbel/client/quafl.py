"""Quantised asynchronous federated learning (QuAFL, Zakerinia et al. 2024): a site's side."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from torch import Tensor

from umbel.client.records.store import STATE_FORMAT, SiteState, SiteStore, storage_errors
from umbel.client.session import ClientSession
from umbel.common.codecs.lattice import OutOfRange, extents, for_attempt
from umbel.common.model.buffers import buffer_changes, move_buffers
from umbel.common.model.layout import Weights
from umbel.common.storage.files import PRIVATE
from umbel.common.storage.state import State, load_state, save_state
from umbel.common.wire.binary import Reader
from umbel.common.wire.contact import Contact
from umbel.common.wire.frames import NO_TOKEN, STEPS, Instruction, Reply, Status
from umbel.training.job import Diverged, Job

_FILE = "contact.safetensors"


@dataclass
class Standing:
    """Where a site stood at its last contact."""

    token: bytes
    round: int
    offered: Weights | None = None  # the model that it answered with; None at its first contact
    mixed: Weights | None = None  # after averaging with the server's, which is where it trains on from
    figures: dict[str, float] = field(default_factory=lambda: {STEPS: 0})  # its metrics, as they are stored
    site_only: list[Tensor] = field(default_factory=list)
    trainer: State = field(default_factory=dict)
    diverged: bool = False


class QuaflSession(ClientSession):
    """Keeps a model of the site's own, which trains between contacts.

    A real site trains in the background. A simulated one is told how many steps its clock had time for, and takes
    them when the contact comes.
    """

    def _after_data(self) -> None:
        self._background = self._environment.between_contacts(self.trainer, self.plan.train.steps or 0)

    def train(self, site: str, instruction: Instruction, body: bytes, *, steps: int = 0) -> bytes:
        contact = Contact.decode(body)
        standing = self._stand(site, instruction, contact.damping, steps)
        if standing.diverged:
            self._save(site, standing)
            raise Diverged()
        own = standing.offered
        try:
            theirs = self._decode(contact, own, instruction.round, site)
        except OutOfRange:
            self._save(site, standing)
            return Reply(Status.MISSED).encode()
        standing.mixed = theirs if own is None else _mix(own, theirs, contact.share)
        self._save(site, standing)
        self._background.begin(self._next_job(site, standing))
        payload = b""
        if own is not None:
            channel = self.context.uplink
            layout = self.context.layout
            purpose = (instruction.round, site, contact.attempt, "uplink")
            context = channel.context(own, *purpose, number=instruction.round, site=site)
            context = replace(context, distances=extents(own.vector - theirs.vector, layout))
            payload = layout.pack_buffers(own.buffers) + for_attempt(channel.codec, contact.attempt).encode(
                own.vector, context
            )
        metrics = standing.figures if self._disclosure.allows("loss") else {STEPS: standing.figures[STEPS]}
        return Reply(examples=1, metrics=metrics, payload=payload).encode()

    def evaluate(self, site: str, instruction: Instruction, body: bytes) -> bytes:
        return self._background.between_steps(partial(super().evaluate, site, instruction, body))

    def adapt(self, site: str, instruction: Instruction, body: bytes) -> bytes:
        return self._background.between_steps(partial(super().adapt, site, instruction, body))

    def close(self) -> None:
        self._background.close()

    def _stand(self, site: str, instruction: Instruction, damping: float, steps: int) -> Standing:
        """Return the model to answer with. A repeat gets the same one, as does the contact after an unused answer."""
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
            trained = self._background.progress(self._next_job(site, last), steps)
        except Diverged:
            return replace(now, diverged=True)
        if trained:
            now.offered = Weights(last.mixed.vector.add(trained.delta, alpha=damping), trained.buffers)
            now.figures = {**trained.metrics, STEPS: trained.steps}
            now.site_only = trained.site_only
            now.trainer = trained.carried if self.plan.train.keep_optimizer else {}
        return now

    def _decode(self, contact: Contact, own: Weights | None, number: int, site: str) -> Weights:
        channel = self.context.downlink
        reader = Reader(contact.model, self.context.device)
        buffers = self.context.layout.unpack_buffers(reader)
        context = replace(
            channel.context(self.context.initial, number=number, site=site), own=own.vector if own else None
        )
        return Weights(for_attempt(channel.codec, contact.attempt).decode(reader.take(len(reader)), context), buffers)

    def _next_job(self, site: str, standing: Standing) -> Job:
        assert standing.mixed
        job = self.client_data.job(site, standing.round, standing.mixed)
        return replace(job, site_only=standing.site_only, carried=standing.trainer)

    def _base(self, site: str, instruction: Instruction) -> SiteState:
        return last_standing(self._store(site)) or SiteState()

    def _load(self, site: str) -> Standing | None:
        if not self._path(site).exists():
            return None
        with storage_errors():
            state = load_state(self._path(site), version=STATE_FORMAT)
        models = {key: state[key] and Weights(**state[key]).to(self.context.device) for key in ("offered", "mixed")}
        return Standing(**{**state, **models})

    def _save(self, site: str, standing: Standing) -> None:
        state = {key: vars(value) if isinstance(value, Weights) else value for key, value in vars(standing).items()}
        with storage_errors():
            save_state(self._path(site), state, version=STATE_FORMAT, mode=PRIVATE)

    def _path(self, site: str) -> Path:
        return self._store(site).folder / _FILE


def last_standing(store: SiteStore) -> SiteState | None:
    """Return the site-only weights from a site's last contact, if it has had one."""
    if not (store.folder / _FILE).exists():
        return None
    with storage_errors():
        return SiteState(site_only=load_state(store.folder / _FILE, version=STATE_FORMAT)["site_only"])


def _mix(own: Weights, theirs: Weights, share: float) -> Weights:
    if not own.buffers:
        return Weights(own.vector.lerp(theirs.vector, share), [])
    changes = buffer_changes(theirs.buffers, own.buffers)
    return Weights(own.vector.lerp(theirs.vector, share), move_buffers(own.buffers, share * changes))
