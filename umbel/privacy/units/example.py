"""Example-level privacy, or DP-SGD (Abadi et al. 2016): a site hides whether one record is there.

Each step takes every example with a fixed chance, clips each one's whole gradient, sums, adds noise and divides by the
public batch size. A round's steps are paid for together, before the first.
"""

import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING

from torch import Tensor, nn

from umbel.common.config.schema import Config
from umbel.common.model.checks import require_separate_examples
from umbel.privacy.accounting import Release
from umbel.privacy.base import Batching, LocalWork, Privacy, R, WorkTimer
from umbel.privacy.budget import Budget, RunLog
from umbel.privacy.ledger import Ledger
from umbel.privacy.mechanism import Mechanism, NoiseAhead, PrivateSum
from umbel.privacy.randomness import SecureGenerator
from umbel.privacy.units.provider import SiteBudget

if TYPE_CHECKING:
    from umbel.tasks import Task


class ExamplePrivacy(Privacy):
    """Differential privacy for single examples (DP-SGD): a site's optimiser gets only clipped and noised gradients."""

    unit = "example"
    satisfies = frozenset({"none", "example"})
    published_facts = frozenset({"sample"})
    noise_at_site = True
    noises_steps = True

    @property
    def sample_rate(self) -> float:
        return self.config.privacy.sample_rate or 0.0

    @property
    def divisor(self) -> float:
        return float(self.config.train.batch_size)

    @property
    def mechanism(self) -> Mechanism:
        return replace(super().mechanism, unit=self.unit, steps=self._steps)

    def releases(self, noise_multiplier: float, rounds: int) -> dict[Release, int]:
        return {Release(noise_multiplier, self.sample_rate, steps=self._steps): rounds}

    def require_suitable(self, task: "Task", model: nn.Module) -> None:
        super().require_suitable(task, model)
        require_separate_examples(model)

    def choose_batching(self, batching: Batching[R]) -> R:
        return batching.of_examples(round(self.divisor))

    def worst_case_seconds(self, timer: WorkTimer, sampled: int) -> float:
        return timer.seconds_for_examples(sampled)

    def at_client(self, work: LocalWork) -> Tensor:
        # A GPU would be idle while the host draws the noise. But the wait for noise that is drawn meanwhile depends on
        # how long the data took, which a site with a fixed reply time must hide.
        if work.start.is_cuda and not work.hides_time:
            with ThreadPoolExecutor(1) as pool:
                return self._train(work, NoiseAhead(work.key, "noise", pool, size=len(work.start), draws=self._steps))
        return self._train(work, SecureGenerator(work.key, "noise"))

    def _train(self, work: LocalWork, noise: SecureGenerator) -> Tensor:
        mechanism = self.mechanism
        sampler = SecureGenerator(work.key, "sample")
        steps = itertools.count()

        def noised_gradient() -> Tensor:
            total = PrivateSum(mechanism, noise, work.start)
            with work.on_data():
                sample = sampler.poisson_sample(work.example_count(), mechanism.sample_rate)
                # Dropout and augmentation get a secret seed, since adding an example renumbers the others.
                work.add_gradients(total, sample, work.key.hex(), next(steps))
            return total.result()

        return work.train_on(noised_gradient)

    def open_budget(self, config: Config, run: RunLog, open_ledger: Callable[[], Ledger]) -> Budget:
        return ExampleBudget(config, self.mechanism, run, open_ledger())

    @property
    def _steps(self) -> int:
        return self.config.train.steps or 1


class ExampleBudget(SiteBudget):
    """The budget of example-level privacy: a site pays for all the steps of each round in which it is asked."""

    unit_text = "The unit is one training example. A person with many examples is not protected."

    def _paper_comparison(self) -> list[str]:
        return []
