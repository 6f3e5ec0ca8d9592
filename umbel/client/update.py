"""From the global weights to a site's update: train, clip and noise, add the residual, encode. It stores nothing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from torch import Tensor

from umbel.client.data import ClientData
from umbel.client.failures import FailureLog
from umbel.client.faults import spoiled
from umbel.client.policy import trimmed
from umbel.client.providers import provider_sum
from umbel.client.settings import Policy
from umbel.client.store import SiteState
from umbel.client.training.loop import Job, Trained, Trainer
from umbel.client.training.stacking import stack_size, try_stack
from umbel.common.codecs.base import cosine, encoded
from umbel.common.config.schema import Plan
from umbel.common.errors import UmbelError, WireError
from umbel.common.model.layout import Weights
from umbel.common.protocol.wire import STEPS, Reply
from umbel.common.seeding import torch_generator
from umbel.privacy.mechanism import PrivateSum, clip
from umbel.tasks.context import ModelContext

Probe = Callable[[Tensor, Tensor, float], None]  # sees each target, what it decodes to, and its weight


class ClientUpdate:
    def __init__(
        self, plan: Plan, policy: Policy, model_context: ModelContext, client_data: ClientData, *, probe: Probe | None
    ) -> None:
        self._plan = plan
        self._policy = policy
        self._context = model_context
        self._client_data = client_data
        self._by_provider = plan.privacy.unit == "provider"
        self.trainer = Trainer(model_context)
        self._failures = FailureLog(discreet=True)
        # FedBuff's sites would be stacked differently after a resume, and its updates belong to no one round.
        in_step = plan.strategy == "sync" and not self._by_provider
        self._probe = probe if in_step else None
        self.stack_size = stack_size(model_context) if in_step and not plan.uplink.train_from_residual else 1
        self.provider_stack = stack_size(model_context) if probe else 1  # only a simulation has a probe
        self._stacked: dict[str, Callable[[], Trained | None]] = {}

    @contextmanager
    def stacked(self, sites: Sequence[str], number: int, start: Weights) -> Iterator[None]:
        """Train sites as one batch, ahead of the calls to `update` within the block."""
        jobs = {site: job for site in sites if len((job := self.job(site, number, start, SiteState())).indices)}
        stack = try_stack(self._context, self.trainer, list(jobs.values()))
        self._stacked = {site: partial(stack.trained, index) for index, site in enumerate(jobs)} if stack else {}
        del stack
        try:
            yield
        finally:
            self._stacked = {}

    def provider_sum(self, site: str, number: int, received: Weights, base: SiteState, key: bytes) -> PrivateSum:
        """Do all of a provider-level round's work on the data. `key` is that of its sample and its noise."""
        job = self.job(site, number, self._start(received, base), base)
        total = provider_sum(
            self._context,
            self.trainer,
            job,
            self._client_data.providers(site),
            key,
            self._failures,
            size=self.provider_stack,
        )
        self.trainer.load(received)  # a synthetic codec runs the model, which must hold nothing of a provider
        self._context.model.zero_grad()
        return total

    def update(
        self, site: str, number: int, received: Weights, base: SiteState, noised: Tensor | None = None
    ) -> tuple[Reply, SiteState]:
        """Return the reply, and the state that the site has if the server uses it. Without `noised`, train first."""
        plan = self._plan
        model_context = self._context
        codec = self._context.uplink
        job = self.job(site, number, self._start(received, base), base)
        state = SiteState()
        metrics = {}
        buffers = b""
        if noised is not None:
            delta = noised
        else:
            stacked = self._stacked.pop(site, None)
            trained = (stacked and stacked()) or self.trainer.train(job)
            delta = clip(trained.delta, plan.privacy.clip) if plan.privacy.clip else trained.delta
            state.site_only = trained.site_only
            state.trainer = trained.carried
            metrics = dict(trained.metrics)
            if trained.steps != plan.train.steps_for(len(job.indices)):
                metrics[STEPS] = trained.steps
            buffers = model_context.layout.pack_buffers(trained.buffers) if model_context.sends_buffers else b""
        if site in self._client_data.faulty:
            delta = spoiled(delta, plan.faults, torch_generator(plan.seed, number, site, "fault"))
        target = delta if base.residual is None else delta + base.residual
        context = replace(
            model_context.context(received, number, site, "uplink"), feedback=codec.feeds_back(plan.uplink)
        )
        if codec.reads_data:
            context = replace(context, real_loss=self.trainer.real_loss(job))
        payload = encoded(codec, target, context)
        examples = self.told(len(job.indices))
        if codec.lossy:
            try:
                decoded = codec.decode(payload, context)
            except WireError as error:
                raise UmbelError(f"uplink.codec = {plan.uplink.codec!r} can't read its own message: {error}") from None
            state.residual = target - decoded if context.feedback else None
            if self._policy.allows("cosine") and not self._by_provider:  # it copies both vectors, so only if wanted
                metrics["cosine"] = cosine(target, decoded)
            if self._probe:
                self._probe(target, decoded, examples if plan.weighting == "examples" else 1)
        return trimmed(Reply(examples=examples, metrics=metrics, payload=buffers + payload), self._policy), state

    def job(self, site: str, number: int, start: Weights, base: SiteState) -> Job:
        return Job(
            start=start,
            examples=self._client_data.data.examples,
            indices=self._client_data.share(site).train,
            round=number,
            owner=(site,),
            site_only=base.site_only,
            carried=base.trainer if self._plan.train.keep_optimizer else None,
        )

    def _start(self, received: Weights, base: SiteState) -> Weights:
        share = float(self._plan.uplink.train_from_residual)
        if not share or base.residual is None:
            return received
        return Weights(received.vector.add(base.residual, alpha=share), received.buffers)

    def told(self, examples: int) -> int:
        """A count as the server may know it."""
        return examples if self._policy.allows("examples") and not self._by_provider else 1
