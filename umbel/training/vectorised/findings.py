"""The outcome of testing a model under vmap before a run: how to vectorise its training, or why not to."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from umbel.common.errors import UmbelError


class Unsuited(UmbelError):
    """Training under vmap can't reproduce ordinary training's result for this run, or would be no faster."""


@dataclass(frozen=True, kw_only=True)
class Findings:
    """The settings for training many copies of one model at once under vmap, as a trial before the run found them.

    They are plain values, since they are sent to worker processes.

    Attributes:
        size: The most jobs to train together.
        linear: The names of the weights that are used only as a linear layer or a plain convolution, each with the
            number of input rows that one example gives that layer.
        job_by_job: The names of the torch functions that must run separately for each job, such as dropout.
        draws_elsewhere: Whether `Task.batch` or the algorithm draws random numbers, outside the model's forward pass.
    """

    size: int = 2
    linear: Mapping[str, int] = field(default_factory=dict)
    job_by_job: frozenset[str] = frozenset()
    draws_elsewhere: bool = False
