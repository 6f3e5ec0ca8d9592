"""Timing a run's slowest round on made-up data, so that a site with a fixed reply time joins only if it can keep it."""

import contextlib
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
from torch import Tensor

from umbel.algorithms import ClientRound, ServerRound
from umbel.client.policy.refusal import Refusal
from umbel.client.policy.timing import Stopwatch
from umbel.client.settings import Policy
from umbel.common.model.attributes import attributes_restored
from umbel.common.wire.binary import Reader
from umbel.privacy.mechanism import PrivateSum
from umbel.privacy.randomness import SecureGenerator
from umbel.tasks.base import Data
from umbel.tasks.context import ModelContext
from umbel.tasks.splits.partition import Indices
from umbel.training.backends import Backend
from umbel.training.job import Diverged, Job
from umbel.training.loop import Trainer

_MARGIN = 2  # for a machine that is busier later than it is now
_OVERSAMPLING_CHANCE = 1e-12  # the probability that a round samples more providers than the worst case assumes
_STEPS = 4  # the most local steps that are timed
_REPEATS = 3
_DRAWS = 1 << 20  # the most examples whose sampling is timed


def require_worst_case_fits(context: ModelContext, policy: Policy, project: Callable[[Tensor], Tensor]) -> None:
    """Time a run's slowest likely round on made-up data, and refuse the run if it exceeds `policy.reply_seconds`.

    A late reply would reveal something of the data. `project` is what the run does to an update before it is clipped.
    """
    if not (policy.reply_seconds and policy.max_units):
        return
    key = f"policy.max_{policy.unit}s"
    if context.config.train.precision == "float16":
        raise Refusal(f"{key}: float16 repeats a step as often as the data makes it overflow; take bfloat16")
    if unbounded := sorted(context.overridden_hooks & {"build_loader", "fit"}):
        raise Refusal(f"{key}: this site times each plan first, and can't bound the task's {unbounded[0]}")
    from scipy.stats import binom

    mechanism = context.privacy.mechanism
    examples = context.task.made_up_examples()
    if examples is None:
        raise Refusal(f"{key}: this site times each plan first, and the task has no made_up_examples")
    sample = max(1, int(binom.isf(_OVERSAMPLING_CHANCE, policy.max_units * mechanism.steps, mechanism.sample_rate)))
    timer = _Timer(context, examples, policy.max_units, project)
    worst = _MARGIN * context.privacy.worst_case_seconds(timer, sample)
    if context.algorithm.keeps_personal_model:
        worst += _MARGIN * timer.seconds_for_a_provider()
    if worst > policy.reply_seconds:
        raise Refusal(
            f"policy.reply_seconds: a round of up to {sample} {context.privacy.unit}s could take {worst:.3g} s here, "
            f"over {policy.reply_seconds:g}; lower train.steps, train.batch_size or privacy.sample_rate",
            code="too-slow",
        )


@dataclass
class _Timer:
    """Times the work on made-up `examples`, for a site with at most `most_units` providers or examples."""

    context: ModelContext
    examples: Any
    most_units: int
    project: Callable[[Tensor], Tensor]

    def seconds_for_examples(self, sampled: int) -> float:
        """Return the seconds for one round of DP-SGD in which `sampled` examples are drawn over all the steps."""
        context = self.context
        mechanism = context.privacy.mechanism
        job = self._job(np.zeros(1, np.int64))
        generator = SecureGenerator(bytes(32), "rehearsal")
        total = PrivateSum(mechanism, generator, job.start.vector)
        trainer = Trainer(context)
        trainer.prepare(job)
        backend = Backend(trainer, context)
        guard = partial(attributes_restored, context.model)
        gradient = _median_seconds(lambda: backend.add_gradients(total, job, guard))
        drawn = min(self.most_units, _DRAWS)
        drawing = _median_seconds(lambda: generator.poisson_sample(drawn, mechanism.sample_rate))
        # Even a step with an empty sample copies the weights.
        return (sampled + mechanism.steps) * gradient + mechanism.steps * drawing * self.most_units / drawn

    def seconds_for_a_provider(self) -> float:
        """Return the seconds to train on one data provider's records in full batches, and clip and add the update."""
        context = self.context
        train = context.config.train
        steps = train.steps or 1
        job = self._job(np.resize(np.arange(len(self.examples)), train.batch_size * train.accumulate))
        job = with_algorithm_state(context, replace(job, span=range(min(steps, _STEPS))))
        generator = SecureGenerator(bytes(32), "rehearsal")
        total = PrivateSum(context.privacy.mechanism, generator, self.project(job.start.vector))
        trainer = Trainer(context)

        def train_and_add() -> None:
            delta = job.start.vector
            with contextlib.suppress(Diverged), attributes_restored(context.model):  # all its steps are taken by then
                delta = trainer.train(job).delta
            total.add(self.project(delta))

        seconds = _median_seconds(train_and_add)
        trainer.load(context.initial)
        return seconds * steps / min(steps, _STEPS)

    def _job(self, indices: Indices) -> Job:
        return Job(start=self.context.initial, data=Data(self.examples), indices=indices, round=1, owner=("rehearsal",))


def _median_seconds(work: Callable[[], object]) -> float:
    watches = [Stopwatch() for _ in range(1 + _REPEATS)]
    for watch in watches:
        with watch.running():
            work()
    return statistics.median(watch.seconds for watch in watches[1:])  # the first only warms up


def with_algorithm_state(context: ModelContext, job: Job) -> Job:
    """Return a trial training job with the first-round state and server tensors that the algorithm's hooks need."""
    algorithm = context.algorithm
    server = ServerRound(
        round=1, weights=job.start.vector, client_lr=context.config.train.lr, named=context.layout.named
    )
    sent = algorithm.broadcast(algorithm.server_init(server), server)
    parts = algorithm.read_parts("downlink", Reader(sent), server.weights)
    client = SimpleNamespace(
        site="rehearsal", round=1, weights=server.weights, received=parts, memory={}, named=server.named
    )
    return replace(job, state=algorithm.client_init(cast(ClientRound, client)), received=parts)
