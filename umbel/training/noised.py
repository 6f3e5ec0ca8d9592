"""Local steps under example-level privacy, which use clipped and noised gradients and never see an example."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from umbel.algorithms.rounds import ExtraLoss
from umbel.common.config.schema import TrainConfig
from umbel.common.errors import UsageError
from umbel.tasks.context import ModelContext
from umbel.training.batches import Draw, Feed
from umbel.training.job import Job
from umbel.training.step import Step


class NoFeed(Feed):
    """Supplies empty placeholder batches under DP-SGD, which samples its own examples for each step.

    An epoch is 1 / sample rate steps long, so that the number of steps doesn't reveal the size of the site's data.
    """

    @property
    def epoch_steps(self) -> int:
        return round(1 / (self._context.config.privacy.sample_rate or 1))

    def steps(self, count: int) -> Iterator[list[Draw]]:
        return ([Draw(None, 1, (0, number), 1)] for number in itertools.count())

    def load(self, draw: Draw) -> None:
        return None


class NoisedStep(Step):
    """A local step whose gradient is DP-SGD's noised one.

    The privacy budget pays for one gradient in each step, so a second is refused. The reported loss is always zero,
    because the true loss has no noise.
    """

    __slots__ = ("_noised_gradient", "_portion", "_spent")

    def __init__(
        self,
        context: ModelContext,
        config: TrainConfig,
        job: Job,
        trainable: Sequence[Tensor],
        losses: Callable[[Any], dict[str, Tensor]],
    ) -> None:
        super().__init__(context, config, job, trainable, losses)
        assert job.noised_gradient is not None
        self._noised_gradient = job.noised_gradient
        self._portion = context.portion(job.round, job.rank)

    def begin(self, batches: Sequence[tuple[Any, int]], number: int, lr: float) -> None:
        super().begin(batches, number, lr)
        self._spent = False

    def _backward(self, *, raw: bool, extra: ExtraLoss | None = None, only_pass: bool = False) -> dict[str, Tensor]:
        if self._spent or extra:
            raise UsageError(
                "Example-level privacy pays for one gradient of the task's loss in each step, and the algorithm or the "
                "optimiser asks for a second, or for an extra loss. The nearest sound choice is privacy.unit=provider.",
                code="second-gradient",
            )
        self._spent = True
        gradient = self._portion.keep(self._noised_gradient()).to(self.start.dtype)
        if self._config.proximal and not raw:
            gradient.add_(self._flat(self._shared) - self.start, alpha=self._config.proximal)
        for tensor, value in zip(self._shared, self._context.layout.split(gradient), strict=True):
            tensor.grad = (
                value.to(tensor.dtype) if tensor.requires_grad else None
            )  # so that a resting one doesn't decay
        return {"loss": gradient.new_zeros(())}
