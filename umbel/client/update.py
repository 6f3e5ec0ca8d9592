"""From the global weights to a site's update: train, clip and noise, add the residual, encode. It stores nothing."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from torch import Tensor

from umbel.client.data import ClientData
from umbel.client.environment import Environment
from umbel.client.failures import FailureLog
from umbel.client.faults import spoiled
from umbel.client.policy import Disclosure
from umbel.client.receiver import Received
from umbel.client.store import SiteState
from umbel.client.training.job import Diverged
from umbel.client.training.loop import Trainer
from umbel.client.work import Resources, SiteWork
from umbel.common.codecs.base import CodecContext, NotFinite, cosine
from umbel.common.config.schema import Plan
from umbel.common.errors import UmbelError, WireError
from umbel.common.model.layout import Weights
from umbel.common.protocol.binary import Bytes, all_finite
from umbel.common.protocol.wire import STEPS, Reply
from umbel.common.seeding import torch_generator
from umbel.tasks.context import ModelContext


class ClientUpdate:
    """Makes the updates of all the sites that a process plays."""

    def __init__(
        self,
        plan: Plan,
        disclosure: Disclosure,
        context: ModelContext,
        client_data: ClientData,
        environment: Environment,
    ) -> None:
        self._plan = plan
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
        if work.site in self._client_data.faulty:
            delta = spoiled(delta, self._plan.faults, torch_generator(self._plan.seed, work.round, work.site, "fault"))
        target = delta if work.base.residual is None else delta + work.base.residual
        message = self._message_context(work, received.weights, state)
        payload = channel.payload(target, message)
        examples = self._disclosure.count(len(work.job.indices))
        decoded = self._decode(payload, message) if channel.codec.lossy or algorithm.updates_client else target
        if channel.codec.lossy:
            state.residual = target - decoded if channel.feeds_back else None
            if self._disclosure.allows("cosine"):
                metrics["cosine"] = cosine(target, decoded)
            if self._probe:
                self._probe(target, decoded, examples if self._plan.weighting == "examples" else 1)
        following, parts = algorithm.client_update(work.state, decoded, work)
        if not all(map(all_finite, following.values())):
            raise Diverged("algorithm's state")
        if algorithm.keeps_client_state:
            state.algorithm = following
            state.epoch = received.epoch
        lost = bytes([work.base.lost]) if algorithm.algorithm.coupled_state else b""
        reply = Reply(examples=examples, metrics=metrics, front=lost + parts + buffers, payload=payload)
        return self._disclosure.trimmed(reply), state

    def _outcome(self, work: SiteWork, state: SiteState) -> tuple[dict[str, float], bytes]:
        """Put what the site keeps of its training into `state`, and return its metrics and its packed buffers."""
        trained = work.trained
        if trained is None:
            return {}, b""
        state.site_only = trained.site_only
        state.trainer = trained.carried
        metrics = dict(trained.metrics)
        if trained.steps != self._plan.train.steps_for(len(work.job.indices)):
            metrics[STEPS] = trained.steps
        return metrics, self._context.layout.pack_buffers(trained.buffers) if self._context.sends_buffers else b""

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
