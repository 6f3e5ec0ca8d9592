"""Training at a site between QuAFL's contacts."""

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

from umbel.common.model.layout import Weights
from umbel.training.job import Job, Trained
from umbel.training.loop import Trainer

T = TypeVar("T")


@dataclass
class _Effort:
    """A job in background training, with its finished steps and any error that ended it."""

    job: Job
    done: Trained | None = None
    error: Exception | None = None


class Progress(Protocol):
    """The training of a site's own model from one contact to the next."""

    def begin(self, job: Job) -> None: ...

    def progress(self, job: Job, steps: int) -> Trained | None:
        """Return the finished steps of `job`, if there are any. `steps` is how many a virtual clock had time for."""

    def between_steps(self, work: Callable[[], T]) -> T: ...

    def close(self) -> None: ...


class WhenContacted:
    """Takes a simulated site's steps only when the next contact comes."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def begin(self, job: Job) -> None:
        pass

    def progress(self, job: Job, steps: int) -> Trained | None:
        return self._trainer.train(replace(job, span=range(steps))) if steps else None

    def between_steps(self, work: Callable[[], T]) -> T:
        return work()

    def close(self) -> None:
        pass


class Background:
    """Trains a job one step at a time, on the one thread that uses the model. A contact never waits for a step."""

    def __init__(self, trainer: Trainer, *, steps: int) -> None:
        self._trainer = trainer
        self._steps = steps
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="umbel-training")
        self._effort: _Effort | None = None

    def begin(self, job: Job) -> None:
        """Start training on `job`. A step of the previous job that is still under way is thrown away."""
        self._effort = _Effort(job)
        self._thread.submit(self._step, self._effort)

    def progress(self, job: Job, steps: int) -> Trained | None:
        """Return the result of the job's finished steps, or None if there are none. Raise what the training raised."""
        effort = self._effort
        if effort and effort.error:
            raise effort.error
        return effort.done if effort else None

    def between_steps(self, work: Callable[[], T]) -> T:
        """Run `work` on the training thread between two steps, so that it can use the model, and return its result."""
        return self._thread.submit(work).result()

    def close(self) -> None:
        self._effort = None
        self._thread.shutdown()

    def _step(self, effort: _Effort) -> None:
        job = effort.job
        done = effort.done
        taken = done.steps if done else 0
        if effort is not self._effort or taken == self._steps:
            return
        if done:
            start = Weights(job.start.vector + done.delta, done.buffers)
            job = replace(job, start=start, origin=job.start.vector, site_only=done.site_only, carried=done.carried)
            job = replace(job, memory=done.memory)
        try:
            step = self._trainer.train(replace(job, span=range(taken, taken + 1)))
        except Exception as error:
            effort.error = error
            return
        before = done.metrics if done else {}
        means = {name: (taken * before.get(name, 0) + value) / (taken + 1) for name, value in step.metrics.items()}
        effort.done = replace(step, steps=taken + 1, metrics=means | {"lr": step.metrics["lr"]})
        with contextlib.suppress(RuntimeError):  # the site is shutting down
            self._thread.submit(self._step, effort)
