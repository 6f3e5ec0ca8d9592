"""Comparing a simulation's fast path with the plain loop whose replies are real bytes."""

from typing import NamedTuple

import pytest
import torch

import umbel
from tests.support.runs import lines, untimed, weights
from umbel.common.model.updates import Products
from umbel.strategies.learners.update_sums import ClearUpdateSum
from umbel.training import backends
from umbel.training.vectorised import linear

RAGGED = {"clients.count": 7, "clients.partition": "dirichlet", "rounds": 2}
# With these sizes the first layer is kept as factors, and the second is not.
FEW_ROWS = {"task.width": 200, "task.each": 1, "train.batch_size": 2, "clients.alpha": 5}


class Seen(NamedTuple):
    """How one client batch was trained."""

    together: bool  # whether its jobs took their optimiser steps at once
    factored: int  # the weights whose updates were left as factors


def compare_with_plain_loop(monkeypatch, table, changes=None, atol=1e-5):
    """Run an experiment as chosen and the plain way, hold the two equal, and return what each client batch was like."""
    batches, honest = [], backends.train_client_batch

    def counted(*arguments):
        trained = honest(*arguments)
        blocks = trained.updates._blocks
        batches.append(Seen(len(blocks) > 1, sum(isinstance(block, Products) for block in blocks)))
        return trained

    with monkeypatch.context() as patch:
        patch.setattr(linear, "_LEAST_WEIGHTS", 0)
        patch.setattr(backends, "train_client_batch", counted)
        chosen = umbel.simulate(table, overrides=changes)
        patch.setattr("umbel.simulation.engines.choose_backend", lambda *_: None)
        patch.setattr(ClearUpdateSum, "can_merge", False)
        plain = umbel.simulate(table, overrides=changes)
    torch.testing.assert_close(weights(chosen.folder), weights(plain.folder), atol=atol, rtol=0)
    assert untimed(chosen.metrics) == [pytest.approx(line, abs=10 * atol) for line in untimed(plain.metrics)]
    assert lines(chosen.folder / "events.jsonl") == lines(plain.folder / "events.jsonl")
    return batches
