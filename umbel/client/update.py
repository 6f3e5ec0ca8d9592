"""From the global weights to a site's update: train, clip and noise, add the residual, encode. It stores nothing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from umbel.client.data import ClientData
from umbel.client.environment import Environment
from umbel.client.failures import FailureLog
from umbel.client.faults import spoiled
from umbel.client.policy.admission import Disclosure
from umbel.client.policy.refusal import Refusal
from umbel.client.receiver import Received, Receiver
from umbel.client.records.store import SiteState
from umbel.client.settings import RuntimeSettings
from umbel.client.work import Resources, SiteWork
from umbel.common.codecs.base import CodecContext, NotFinite, cosine
from umbel.common.config.schema import Plan
from umbel.common.errors import UmbelError, WireError
from umbel.common.model.layout import Weights
from umbel.common.seeding import torch_generator
from umbel.common.wire.binary import Bytes, all_finite
from umbel.common.wire.frames import STEPS, Instruction, Reply
from umbel.privacy.adaptive import CLIP
from umbel.tasks.context import ModelContext
from umbel.training.job import Diverged
from umbel.training.loop import Trainer


class Compressed(NamedTuple):
    """An update as it will travel, and as the server would decode it alone, if that can be done."""

    payload: Bytes | Tensor
    decoded: Tensor | None


class Extras(NamedTuple):
    """What goes with an update."""

    metrics: dict[str, float]
    parts: bytes
    buffers: Sequence[Tensor]


class ClientUpdate:
    """Makes the updates of all the sites that a process plays, for a server that sees each one."""

    def __init__(
        self,
        plan: Plan,
        settings: RuntimeSettings,
        disclosure: Disclosure,
        context: ModelContext,
        client_data: ClientData,
        environment: Environment,
    ) -> None:
        self._plan = plan
        self._settings = settings
        self.receiver = Receiver(context)
        self._disclosure = disclosure
        self._context = context
        self._client_data = client_data
        self.trainer = Trainer(context)
        self.backend = environment.backend(self.trainer, context)
        self._resources = Resources(
            context=context,
            client_data=client_data,
            environment=environment,
            trainer=self.trainer,
            personal_trainer=Trainer(context, personal=True) if context.algorithm.keeps_personal_model else None,
            backend=self.backend,
            failures=FailureLog(discreet=True),
        )
        # Otherwise it is providers that train together, and an update belongs to no one round or is all noise.
        in_step = plan.round_kind.synchronous and not context.privacy.hides_part_of_site
        self.sites_at_once = self.backend.size if in_step else 1
        self._probe = environment.probe if in_step else None
        self._ahead: dict[str, SiteWork] = {}
        self._prepare()

    def details(self, site: str) -> dict[str, Any]:
        """Return the fields of a greeting that this way of sending needs."""
        if self._context.algorithm.acts_at_server and self._plan.weighting == "examples":
            return {"weight": self._disclosure.count(len(self._client_data.share(site).train))}
        return {}

    def protocol_step(self, site: str, instruction: Instruction, body: bytes) -> Reply:
        raise Refusal(f"a {instruction.action.name} instruction is for secure aggregation, and this run has none")

    def check(self, site: str, instruction: Instruction, body: bytes) -> None:
        """Refuse an instruction to train, if need be, before anything is paid for it."""

    def receive(self, instruction: Instruction, body: Bytes, held: Tensor | None) -> Received:
        return self.receiver.for_training(instruction, body, held)

    @contextmanager
    def together(self, works: Sequence[SiteWork]) -> Iterator[None]:
        """Train sites as one batch, ahead of their updates within the block."""
        works = [work for work in works if len(work.job.indices)]
        outcomes = self.backend.train([replace(work.job, state=work.state) for work in works])
        for work, outcome in zip(works, outcomes, strict=True):
            work.ahead = outcome
        self._ahead = {work.site: work for work in works}
        del works, outcomes  # each site's part is freed once it has answered
        try:
            yield
        finally:
            self._ahead = {}

    def trained_ahead(self, site: str) -> SiteWork | None:
        return self._ahead.pop(site, None)

    def begin(self, site: str, received: Received, base: SiteState) -> SiteWork:
        return SiteWork(self._resources, site, received, base)

    def train(self, work: SiteWork) -> Tensor:
        """Return the delta that the site may send, with any clipping and noise."""
        work.state  # noqa: B018 (the algorithm's first state is made before any work on the data is timed)
        delta = self._context.privacy.at_client(work)
        work.train_personal()
        self._context.rest()
        return delta

    def encode(self, work: SiteWork, delta: Tensor, received: Received) -> tuple[Reply, SiteState]:
        """Return the reply, and the state that the site has if the server uses it."""
        context = self._context
        channel = context.uplink
        algorithm = context.algorithm
        state = SiteState(
            personal=work.personal, codec=dict(work.base.codec or {}) if channel.codec.keeps_state else None
        )
        metrics, buffers = self._outcome(work, state)
        if work.privacy_state:
            state.privacy = work.privacy_state
            metrics[CLIP] = float((work.base.privacy or {}).get(CLIP, self._plan.privacy.clip or 0))
        if work.site in self._client_data.faulty:
            delta = spoiled(delta, self._plan.faults, torch_generator(self._plan.seed, work.round, work.site, "fault"))
        target = delta if work.base.residual is None else delta + work.base.residual
        compressed = self._compress(work, target, lambda: self._message_context(work, received.weights, state))
        decoded = compressed.decoded
        if decoded is None:
            return self._reply(work, compressed, Extras({}, b"", [])), state
        if channel.codec.lossy:
            state.residual = target - decoded if channel.feeds_back else None
            if self._disclosure.allows("cosine"):
                metrics["cosine"] = cosine(target, decoded)
            if self._probe:
                self._probe(target, decoded, self._weight(work))
        following, parts = algorithm.client_update(work.state, decoded, work)
        if not all(map(all_finite, following.values())):
            raise Diverged("algorithm's state")
        if algorithm.keeps_client_state:
            state.algorithm = following
            state.epoch = received.epoch
        return self._reply(work, compressed, Extras(metrics, parts, buffers)), state

    def _prepare(self) -> None:
        """Set up what a subclass needs."""

    def _compress(self, work: SiteWork, target: Tensor, message: Callable[[], CodecContext]) -> Compressed:
        """`message` makes the codec's context, which the commonest case can do without."""
        context = self._context
        channel = context.uplink
        needed = channel.codec.lossy or context.algorithm.updates_client
        if channel.is_dense:
            dense = context.layout.pack_vector(target)  # its bytes may be the target's own memory
            return Compressed(dense, self._decode(dense, message()) if needed else target)
        own = message()
        payload = channel.encode(target, own)
        return Compressed(payload, self._decode(payload, own) if needed else target)

    def _reply(self, work: SiteWork, compressed: Compressed, extras: Extras) -> Reply:
        assert not isinstance(compressed.payload, Tensor)
        context = self._context
        lost = bytes([work.base.lost]) if context.algorithm.algorithm.coupled_state else b""
        return Reply(
            examples=self._disclosure.count(len(work.job.indices)),
            metrics=self._disclosure.metrics(extras.metrics),
            front=lost + extras.parts + context.layout.pack_buffers(extras.buffers),
            payload=compressed.payload,
        )

    def _weight(self, work: SiteWork) -> int:
        return len(work.job.indices) if self._plan.weighting == "examples" else 1

    def _outcome(self, work: SiteWork, state: SiteState) -> tuple[dict[str, float], Sequence[Tensor]]:
        """Put what the site keeps of its training into `state`, and return its metrics and the buffers that travel."""
        trained = work.trained
        if trained is None:  # providers have trained, or the site has failed in silence
            state.site_only = work.base.site_only
            state.trainer = work.base.trainer
            return {}, []
        state.site_only = trained.site_only
        state.trainer = trained.carried
        metrics = dict(trained.metrics)
        if trained.steps != self._plan.train.steps_for(len(work.job.indices)):
            metrics[STEPS] = trained.steps
        return metrics, trained.buffers if self._context.sends_buffers else []

    def _message_context(self, work: SiteWork, reference: Weights, state: SiteState) -> CodecContext:
        channel = self._context.uplink
        purpose = (work.round, work.site, "uplink")
        context = channel.context(reference, *purpose, number=work.round, site=work.site, state=state.codec)
        real_loss = self.trainer.real_loss(work.job) if channel.codec.reads_data else None
        return replace(context, feedback=channel.feeds_back, real_loss=real_loss)

    def _decode(self, payload: Bytes, context: CodecContext) -> Tensor:
        try:
            return self._context.uplink.codec.decode(payload, context)
        except NotFinite:
            raise Diverged("message") from None
        except WireError as error:
            raise UmbelError(
                f"uplink.codec = {self._plan.uplink.codec!r} can't read its own message: {error}"
            ) from None
