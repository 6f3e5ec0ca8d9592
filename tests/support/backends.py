"""Finding out whether the vectorised backend did a run's training, whatever the run's log says it chose."""

from contextlib import contextmanager
from unittest import mock

from umbel.training.backends import Backend
from umbel.training.loop import Trainer


@contextmanager
def watching_the_plain_loop():
    """Yield a list that gains the round's number whenever one site, provider or example is trained on its own.

    Round 1 is left out, because the probe that chooses the backend runs the plain loop under that number.
    """
    rounds = []
    train, add_gradients = Trainer.train, Backend.add_gradients

    def watched_train(trainer, job):
        if job.round > 1 and not job.noised_gradient:  # DP-SGD always takes its steps in the loop
            rounds.append(job.round)
        return train(trainer, job)

    def watched_gradients(backend, total, job, guard):
        if job.round > 1:
            rounds.append(job.round)
        return add_gradients(backend, total, job, guard)

    with (
        mock.patch.object(Trainer, "train", watched_train),
        mock.patch.object(Backend, "add_gradients", watched_gradients),
    ):
        yield rounds
