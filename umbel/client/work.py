"""One site's training in one round, as the kind of privacy and the algorithm see it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from umbel.algorithms import ClientRound
from umbel.client.data import ClientData
from umbel.client.environment import Environment
from umbel.client.failures import FailureLog
from umbel.client.policy.refusal import Voided
from umbel.client.receiver import Received
from umbel.client.records.store import SiteState
from umbel.common.codecs.linear import RoundMap
from umbel.common.errors import ReadOnly, UsageError
from umbel.common.model.attributes import attributes_restored
from umbel.common.model.layout import Weights
from umbel.common.model.schedule import distance_travelled, learning_rate
from umbel.common.seeding import Part
from umbel.common.storage.state import State
from umbel.privacy.mechanism import PrivateSum
from umbel.tasks.context import ModelContext
from umbel.training.backends import Backend, Outcome
from umbel.training.job import Diverged, Job, Trained
from umbel.training.loop import Trainer


class DeviceFault(Voided):
    """One provider's failure has left the GPU unusable, which can't be hidden from the server."""


@dataclass(frozen=True, kw_only=True)
class Resources:
    """What the sites of one process train with."""

    context: ModelContext
    client_data: ClientData
    environment: Environment
    trainer: Trainer
    personal_trainer: Trainer | None
    backend: Backend
    failures: FailureLog


class SiteWork(ClientRound):
    """The algorithm gets this as its `ClientRound`, and the kind of privacy as its `LocalWork`."""

    def __init__(self, resources: Resources, site: str, received: Received, base: SiteState) -> None:
        self._resources = resources
        self._context = resources.context
        self.sent = received
        self.base = base
        self.site = site
        self.round = received.round
        self.weights = received.weights.vector
        self.received = ReadOnly(received.parts, "An algorithm can't change the parts that it receives.")
        self.memory: Mapping[str, Any] = {}
        self.named = self._context.layout.named
        self.key = b""
        self.privacy_state = dict(base.privacy or {})
        self.on_data: Callable[[], AbstractContextManager[None]] = nullcontext
        self.ahead: Outcome | None = None  # its result, if it has trained with other sites already
        self.trained: Trained | None = None  # once all the site's data has trained as one
        self.personal = base.personal
        share = float(self._context.config.uplink.train_from_residual)
        self.start = (
            self.weights.add(base.residual, alpha=share) if share and base.residual is not None else self.weights
        )

    @cached_property
    def state(self) -> dict[str, Tensor]:
        """The algorithm's state before this round. It starts afresh if the server's has."""
        if self.base.algorithm is not None and self.base.epoch == self.sent.epoch:
            return self.base.algorithm
        return self._context.algorithm.client_init(self)

    @cached_property
    def job(self) -> Job:
        """The job of training on all the site's data."""
        job = self._resources.client_data.job(self.site, self.round, Weights(self.start, self.sent.weights.buffers))
        carried = self.base.trainer if self._context.config.train.keep_optimizer else None
        return replace(job, site_only=self.base.site_only, carried=carried, received=self.sent.parts)

    @property
    def distance(self) -> Tensor:
        algorithm = self._context.algorithm
        train = self._context.config.train
        if not algorithm.algorithm.uses_distance:
            raise UsageError(f"{algorithm.name} reads client.distance, so it must set uses_distance = True.")
        if self.trained:
            rates = self.trained.rates
        elif train.steps:  # providers have trained, and only what the plan says of their steps is public
            rates = [
                learning_rate(train, round_number=self.round, step=n, steps=train.steps) for n in range(train.steps)
            ]
        else:
            raise UsageError(f"{algorithm.name} reads client.distance where it isn't known. Set train.steps.")
        return self.weights.new_tensor(distance_travelled(train, rates))

    def gradient(self, at: Tensor | None = None) -> Tensor:
        if self._context.privacy.hides_part_of_site:
            raise UsageError(
                f"{self._context.algorithm.name} calls client.gradient, which reads the data past the clipping and "
                "noise. The nearest sound choice is privacy.unit=client."
            )
        start = Weights(self.weights if at is None else at, self.sent.weights.buffers)
        return self._resources.trainer.mean_gradient(replace(self.job, start=start, carried=None))

    def train_site(self) -> Tensor:
        outcome = self.ahead or self._resources.backend.train([replace(self.job, state=self.state)])[0]
        self.ahead = None  # a stack is freed once its last site has taken its result
        self.trained = outcome()
        self.memory = self.trained.memory
        return self.trained.delta

    def train_site_in_silence(self) -> Iterator[Tensor]:
        delta = None
        with self._in_silence("Training at {} failed, and adds zero."):
            delta = self.train_site()
        return iter([] if delta is None else [delta])

    @property
    def round_map(self) -> RoundMap | None:
        return self.sent.summed.mapping if self.sent.summed else None

    def providers(self) -> Sequence[str]:
        return list(self._resources.client_data.providers(self.site))

    def train_providers(self, names: Sequence[str]) -> Iterator[Tensor]:
        """Yield each provider's delta. At a real site the backend takes them one at a time.

        In a stack, one provider's size changes how the others' arithmetic is rounded, and a server can pick a scale
        at which that rounding is larger than the clip.
        """
        backend = self._resources.backend
        providers = self._resources.client_data.providers(self.site)
        job = replace(self.job, state=self.state)
        for first in range(0, len(names), backend.size):
            part = names[first : first + backend.size]
            for outcome in backend.train([replace(job, indices=providers[n], owner=(self.site, n)) for n in part]):
                delta = None
                with self._in_silence("A provider's training at {} failed, and adds zero."):
                    delta = outcome().delta
                if delta is not None:
                    yield delta
        self._forget_data()

    def example_count(self) -> int:
        return len(self.job.indices)

    def add_gradients(self, total: PrivateSum, positions: Sequence[int], *seed: Part) -> None:
        job = replace(self.job, indices=self.job.indices[np.array(positions, np.int64)], owner=seed)
        silence = partial(self._in_silence, "An example's gradient at {} failed, and adds zero.")
        self._resources.backend.add_gradients(total, job, silence)

    def train_on(self, gradient: Callable[[], Tensor]) -> Tensor:
        self.trained = self._resources.trainer.train(replace(self.job, state=self.state, noised_gradient=gradient))
        self.memory = self.trained.memory
        return self.trained.delta

    def train_personal(self) -> None:
        """Train the site's personal model, if the algorithm has one. If that fails it stays as it was."""
        trainer = self._resources.personal_trainer
        if trainer is None:
            return
        self.personal = self.personal or personal_state(self.sent.weights, self.base.site_only, {})
        with self.on_data():
            if len(self.job.indices):
                with self._in_silence("The personal model at {} failed to train, and stays as it was."):
                    self.personal = self._trained_personal(trainer, self.personal)
            self._forget_data()

    def _trained_personal(self, trainer: Trainer, before: State) -> State:
        job = replace(
            self.job,
            start=Weights(before["vector"], before["buffers"]),
            origin=self.weights,
            owner=(self.site, "personal", "model"),  # no provider's job has three parts
            site_only=before["site_only"],
            carried=before["trainer"],
            state=self.state,
        )
        trained = trainer.train(job)
        return personal_state(self._context.layout.read(self._context.model), trained.site_only, trained.carried)

    def _forget_data(self) -> None:
        """Clear the model of all that was trained without noise, since a synthetic codec runs it."""
        self._resources.trainer.load(self.sent.weights, self.base.site_only)
        self._context.model.zero_grad()

    @contextmanager
    def _in_silence(self, message: str) -> Iterator[None]:
        """Keep a failure from the server, for whether it happens depends on the data."""
        try:
            with attributes_restored(self._context.model):
                yield
        except Exception as error:
            if not isinstance(error, Diverged):
                self._resources.environment.escalate(self.site, error)
            self._resources.failures.add(message.format(self.site), error)
            _require_usable(self._context.device)


def personal_state(weights: Weights, site_only: Sequence[Tensor], trainer: State) -> State:
    return {
        "vector": weights.vector,
        "buffers": list(weights.buffers),
        "site_only": list(site_only),
        "trainer": trainer,
    }


def _require_usable(device: torch.device) -> None:
    """Raise after a device-side assertion, when every later provider would fail because of this one."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError:
        raise DeviceFault("its GPU has failed, and it waits for a restart") from None
