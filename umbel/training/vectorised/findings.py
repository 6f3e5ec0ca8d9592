"""The outcome of testing a model under vmap before a run: how to vectorise its training, or why not to."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from umbel.common.errors import UmbelError


class Unsuited(UmbelError):
    """Training under vmap can't reproduce ordinary training's result for this run, or would be no faster."""


class BackendBug(UmbelError):
    """The vectorised backend's own code has raised, within a call of the user's model. The error is its `__cause__`."""


@contextmanager
def users_code() -> Iterator[None]:
    """Turn an exception from the user's model, loss, batches or algorithm into `Unsuited`.

    Either vmap can't follow that code, or some job's data is at fault. Training the jobs one by one settles which. Any
    exception outside such a block is a bug in the backend, and stops the run.
    """
    try:
        yield
    except (Unsuited, BackendBug):
        raise
    except Exception as error:
        raise Unsuited(f"training under torch.func.vmap ended in {type(error).__name__}") from error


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
        steps_together: Whether the jobs can take their optimiser steps at once, and not only their gradients.
        channels_last: Whether the model has 2D convolutions, and all of them give maps in the channels-last format.
        memory_orders: For each call of a `job_by_job` function in a pass, how its input lies in memory.
    """

    size: int = 2
    linear: Mapping[str, int] = field(default_factory=dict)
    job_by_job: frozenset[str] = frozenset()
    draws_elsewhere: bool = False
    steps_together: bool = False
    channels_last: bool = False
    memory_orders: Sequence[tuple[int, ...]] = ()
