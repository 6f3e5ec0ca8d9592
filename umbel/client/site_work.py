"""One site's local training in one round, which the privacy mechanism, the algorithm and the codec all work with."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from umbel.algorithms import ClientRound
from umbel.attacks import AttackRound
from umbel.client.policy.refusal import Voided
from umbel.client.receiver import Received
from umbel.client.records.store import SiteState
from umbel.client.session import SiteSession
from umbel.common.codecs.linear import RoundMap
from umbel.common.errors import ReadOnly, UsageError
from umbel.common.model.attributes import attributes_restored
from umbel.common.model.layout import Weights
from umbel.common.model.schedule import distance_travelled, learning_rate
from umbel.common.plugin_values import named_tensors
from umbel.common.round import Contribution
from umbel.common.seeding import Part, torch_generator
from umbel.common.storage.state import State
from umbel.privacy.mechanism import PrivateSum
from umbel.privacy.secure_sum.numbers import Format
from umbel.training.backends import Outcome
from umbel.training.job import Diverged, Job, Trained, TrainingRecord
from umbel.training.loop import Trainer


class DeviceFault(Voided):
    """Raised when training on one data provider's records, such as a patient's, leaves the GPU unusable.

    The server sees the failure, which depends on the data, so the site's differential privacy no longer holds.
    """


class SiteWork(ClientRound):
    """One site's training in one round, with the inputs, intermediate results and next state.

    The algorithm gets this object as its `ClientRound`, and the privacy unit as its `LocalWork`.

    Attributes:
        sent: The weights and the algorithm's parts from the server.
        base: The site's state before this round.
        portion: The shared parameters that the site trains and sends in this round.
        next_state: The state that the site will have if the server uses this round's update.
        round_map: The linear map that takes an update into the secure sum, if the run has one.
        sum_format: The width and the step of that sum's integers.
        ahead: The result of the site's training, if it has trained in a client batch and has yet to add its noise.
        trained: The result of training on all the site's data, once there is one.
        contribution: What the site will send, which the stages fill in.
        omitted: The size of the encoded update, if the update goes into a partial sum and not into the reply.
        terms: What the algorithm's `server_receive` makes of such an update.
        error: What the site's work has raised, if it was done ahead in a client batch. Its answer raises that again.
    """

    sum_format: Format

    def __init__(self, session: SiteSession, site: str, number: int, sent: Received, base: SiteState) -> None:
        self.session = session
        self._context = session.context
        self.site = site
        self.round = number
        self.sent = sent
        self.base = base
        self.weights = sent.weights.vector
        self.received = ReadOnly(sent.parts, "An algorithm can't change the parts that it receives.")
        self.memory: dict[str, Any] = {}
        self.named = self._context.layout.named
        self.portion = self._context.portion(number, session.lora_rank(site))
        self.key = b""
        self.privacy_state = dict(base.privacy or self._context.privacy.first_site_state())
        self.on_data: Callable[[], AbstractContextManager[None]] = nullcontext
        self.round_map: RoundMap | None = None
        self.ahead: Outcome | None = None
        self.trained: TrainingRecord | None = None
        self.omitted: int | None = None
        self.terms: dict[str, Tensor] = {}
        self.error: Exception | None = None
        self.next_state = SiteState(personal=base.personal, site_only=base.site_only, trainer=base.trainer)

    @cached_property
    def state(self) -> dict[str, Tensor]:
        """The algorithm's state at this site before the round, which is reset whenever the server resets its own."""
        if self.base.algorithm is not None and self.base.epoch == self.sent.epoch:
            return self.base.algorithm
        return self._context.algorithm.client_init(self)

    @cached_property
    def start(self) -> Tensor:
        """The weights that the site's local training starts from, which by default are the global ones.

        The algorithm may pick others, and `uplink.train_from_residual` adds a share of the error-feedback residual.
        """
        algorithm = self._context.algorithm
        start = algorithm.client_start(self.state, self) if algorithm.picks_start else self.weights
        share = float(self._context.config.uplink.train_from_residual)
        return start.add(self.base.residual, alpha=share) if share and self.base.residual is not None else start

    @cached_property
    def job(self) -> Job:
        """The inputs of this round's local training: starting weights, examples and any carried optimiser state."""
        job = self._job_at(self.start)
        return replace(job, carried=self.base.trainer if self._context.config.train.keep_optimizer else None)

    @cached_property
    def job_with_state(self) -> Job:
        """The `job` with the algorithm's state at this site, which the algorithm's local steps read."""
        return replace(self.job, state=self.state)

    @cached_property
    def attack_round(self) -> AttackRound | None:
        """The context that a simulated attack gets at this site, or None if the site is honest."""
        client_data = self.session.client_data
        if self.site not in client_data.faulty:
            return None
        self.next_state.attack = state = named_tensors(self.base.attack or {}, "current.state", self._context.device)
        generator = torch_generator(self._context.config.seed, self.round, self.site, "fault")
        weights = self.weights.clone()  # the other sites of a simulation train from the same tensor
        return AttackRound(self.round, self.site, weights, self.named, generator, state, client_data.labels)

    @cached_property
    def contribution(self) -> Contribution:
        return Contribution([self.site], examples=self.session.client_data.told_count(self.site))

    @property
    def examples(self) -> int:
        return len(self.session.client_data.share(self.site).train)

    @property
    def weight(self) -> int:
        """The weight of the site's update in the server's mean."""
        return self.session.client_data.told_count(self.site) if self.session.plan.weighting == "examples" else 1

    # What an algorithm can ask for.

    @property
    def personal(self) -> Tensor | None:
        return self.next_state.personal["vector"] if self.next_state.personal else None

    @property
    def distance(self) -> Tensor:
        algorithm = self._context.algorithm
        train = self._context.config.train
        if not algorithm.algorithm.uses_distance:
            problem = f"{algorithm.name} reads client.distance, so it must set uses_distance = True."
            raise UsageError(problem, code="undeclared-distance")
        if self.trained:
            rates = self.trained.rates
        elif train.steps:  # providers have trained, and only what the plan says of their steps is public
            rates = [
                learning_rate(train, round_number=self.round, step=n, steps=train.steps) for n in range(train.steps)
            ]
        else:
            raise UsageError(
                f"{algorithm.name} reads client.distance where it isn't known. Set train.steps.",
                code="distance-unknown",
            )
        return self.weights.new_tensor(distance_travelled(train, rates))

    def gradient(self, at: Tensor | None = None) -> Tensor:
        self._context.privacy.require_whole_site_use(f"{self._context.algorithm.name} calls client.gradient")
        return self.session.trainer.mean_gradient(self._job_at(self.weights if at is None else at))

    def loss(self, at: Tensor | None = None) -> float:
        self._context.privacy.require_whole_site_use(f"{self._context.algorithm.name} calls client.loss")
        return self.session.trainer.mean_loss(self._job_at(self.weights if at is None else at))

    # What a kind of privacy can ask for.

    def train_site(self) -> Tensor:
        outcome = self.ahead or partial(self.session.trainer.train, self.job_with_state)
        self.ahead = None  # a client batch is freed once its last site has taken its result
        return self._keep_delta(outcome())

    def train_site_hiding_errors(self) -> Iterator[Tensor]:
        delta = None
        with self._errors_hidden("Training at {} failed, and adds zero."):
            delta = self.train_site()
        return iter([] if delta is None else [delta])

    def providers(self) -> Sequence[str]:
        return list(self.session.client_data.providers(self.site))

    def train_providers(self, names: Sequence[str]) -> Iterator[Tensor]:
        """Train on each named data provider's records alone, such as a patient's, and yield each change in weights.

        A real site takes one provider at a time. In a batch, one provider's size changes how the others' arithmetic is
        rounded, and a server could pick a scale at which that rounding is larger than the clipping bound.
        """
        backend = self.session.backend
        providers = self.session.client_data.providers(self.site)
        job = self.job_with_state
        for first in range(0, len(names), backend.size):
            part = names[first : first + backend.size]
            for outcome in backend.outcomes([replace(job, indices=providers[n], owner=(self.site, n)) for n in part]):
                delta = None
                with self._errors_hidden("A provider's training at {} failed, and adds zero."):
                    delta = outcome().delta
                if delta is not None:
                    yield delta
        self._forget_data()

    @property
    def hides_time(self) -> bool:
        return self.session.policy.reply_seconds is not None

    def example_count(self) -> int:
        return self.examples

    def add_gradients(self, total: PrivateSum, positions: Sequence[int], *seed: Part) -> None:
        job = replace(self.job, indices=self.job.indices[np.array(positions, np.int64)], owner=seed)
        guard = partial(self._errors_hidden, "An example's gradient at {} failed, and adds zero.")
        self.session.backend.add_gradients(total, job, guard)

    def train_on(self, gradient: Callable[[], Tensor]) -> Tensor:
        return self._keep_delta(self.session.trainer.train(replace(self.job_with_state, noised_gradient=gradient)))

    # The round itself.

    def train(self) -> Tensor:
        """Train the update and any personal model, and return the update with the run's clipping and noise."""
        _ = self.state, self.start  # the algorithm's part comes before any work on the data is timed
        update = self._context.privacy.at_client(self)
        self._finish_training()
        return update

    def adopt(self, record: TrainingRecord) -> None:
        """Take the result of training that a simulation has done ahead for this site, and train any personal model."""
        self._keep(record)
        self._finish_training()

    def _finish_training(self) -> None:
        if trainer := self.session.personal_trainer:
            self._train_personal(trainer)
        self._context.rest()

    def _job_at(self, vector: Tensor) -> Job:
        job = self.session.client_data.job(self.site, self.round, Weights(vector, self.sent.weights.buffers))
        attack = self.session.components.attack
        if attack and attack.poisons and (current := self.attack_round):
            job = replace(job, relabel=lambda batch, indices: attack.poison(batch, indices, current))
        return replace(
            job, site_only=self.base.site_only, received=self.sent.parts, rank=self.session.lora_rank(self.site)
        )

    def _keep_delta(self, trained: Trained) -> Tensor:
        self._keep(trained)
        return trained.delta

    def _keep(self, record: TrainingRecord) -> None:
        """Keep what the stages and the next round need from training, such as the optimiser's state."""
        self.trained = record
        self.memory |= record.memory
        self.next_state.site_only = record.site_only
        self.next_state.trainer = record.carried

    def _train_personal(self, trainer: Trainer) -> None:
        """Train the site's personal model. If that fails the model stays as it was."""
        before = self.base.personal or personal_state(self.sent.weights, self.base.site_only, {})
        self.next_state.personal = before
        job = replace(
            self.job,
            start=Weights(before["vector"], before["buffers"]),
            origin=self.weights,
            owner=(self.site, "personal", "model"),  # no provider's job has three parts
            site_only=before["site_only"],
            carried=before["trainer"],
            state=self.state,
        )
        with self.on_data():
            if self.examples:
                with self._errors_hidden("The personal model at {} failed to train, and stays as it was."):
                    trained = trainer.train(job)
                    weights = self._context.layout.read(self._context.model)
                    self.next_state.personal = personal_state(weights, trained.site_only, trained.carried)
            self._forget_data()

    def _forget_data(self) -> None:
        """Reset the model in memory to the server's weights and clear its gradients, after private training.

        Some codecs run that model to compress the update, and would otherwise leak what it learned without noise.
        """
        self.session.trainer.load(self.sent.weights, self.base.site_only)
        self._context.model.zero_grad()

    @contextmanager
    def _errors_hidden(self, message: str) -> Iterator[None]:
        """Log and suppress an error in the block, since the server could learn about the data from a failure."""
        try:
            with attributes_restored(self._context.model):
                yield
        except Exception as error:
            if not isinstance(error, Diverged):
                self.session.environment.escalate(self.site, error)
            self.session.hidden_failures.add(message.format(self.site), error)
            _require_usable(self._context.device)


def personal_state(weights: Weights, site_only: Sequence[Tensor], trainer: State) -> State:
    """Return a site's own model, with its optimiser's state, in the form in which the site stores it."""
    return {
        "vector": weights.vector,
        "buffers": list(weights.buffers),
        "site_only": list(site_only),
        "trainer": trainer,
    }


def _require_usable(device: torch.device) -> None:
    """Raise `DeviceFault` if a CUDA error has left the GPU unusable, since all later providers would then fail too."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError:
        raise DeviceFault("its GPU has failed, and it waits for a restart", code="gpu-failed") from None
