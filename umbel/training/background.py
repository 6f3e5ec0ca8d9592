"""Local training under QuAFL, where a site trains between the server's requests and replies with the steps done."""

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
class _RunningJob:
    """A job in background training, with its finished steps and any error that ended it."""

    job: Job
    done: Trained | None = None
    error: Exception | None = None


class Progress(Protocol):
    """The interface for a site that keeps training between the server's requests, as in asynchronous QuAFL.

    A real site trains on a background thread, and a simulated one when it is asked for its result.
    """

    def begin(self, job: Job) -> None:
        """Start training on `job`, and abandon any earlier job."""

    def progress(self, job: Job, steps: int) -> Trained | None:
        """Return the update from the training steps that are finished by now, or None if there are none.

        In a simulation, `steps` is how many steps the site had time for on the simulated clock.
        """

    def between_steps(self, work: Callable[[], T]) -> T:
        """Run `work` while no training step is using the model, and return its result."""

    def close(self) -> None: ...


class WhenContacted:
    """Simulates background training: when the server asks for a site's update, it takes the steps due by then."""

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
    """Trains a real site's job on a background thread, one step at a time, so that a reply never waits for a step."""

    def __init__(self, trainer: Trainer, *, steps: int) -> None:
        self._trainer = trainer
        self._steps = steps
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="umbel-training")
        self._running: _RunningJob | None = None

    def begin(self, job: Job) -> None:
        """Start training on `job`. A step of the previous job that is still under way is thrown away."""
        self._running = _RunningJob(job)
        self._thread.submit(self._step, self._running)

    def progress(self, job: Job, steps: int) -> Trained | None:
        """Return the update from the background steps finished so far, or None. Re-raise any error from training."""
        running = self._running
        if running and running.error:
            raise running.error
        return running.done if running else None

    def between_steps(self, work: Callable[[], T]) -> T:
        """Run `work` on the training thread between two steps, so that it can use the model, and return its result."""
        return self._thread.submit(work).result()

    def close(self) -> None:
        self._running = None
        self._thread.shutdown()

    def _step(self, running: _RunningJob) -> None:
        job = running.job
        done = running.done
        taken = (done.steps or 0) if done else 0
        if running is not self._running or taken == self._steps:
            return
        if done:
            start = Weights(job.start.vector + done.delta, done.buffers)
            job = replace(job, start=start, origin=job.start.vector, site_only=done.site_only, carried=done.carried)
            job = replace(job, memory=done.memory)
        try:
            step = self._trainer.train(replace(job, span=range(taken, taken + 1)))
        except Exception as error:
            running.error = error
            return
        before = done.metrics if done else {}
        means = {name: (taken * before.get(name, 0) + value) / (taken + 1) for name, value in step.metrics.items()}
        running.done = replace(step, steps=taken + 1, metrics=means | {"lr": step.metrics["lr"]})
        with contextlib.suppress(RuntimeError):  # the site is shutting down
            self._thread.submit(self._step, running)
