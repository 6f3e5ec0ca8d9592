"""Codecs and aggregators that remember something from one round to the next."""

import threading
from collections import defaultdict, deque
from functools import cached_property
from importlib.metadata import EntryPoint, EntryPoints

import numpy as np
import pytest
import torch

import umbel
from tests.support.runs import same_bits, simulate, simulate_through, weights


class Updates(list):
    def __init__(self, finish):
        self.finish = finish

    def add(self, update, weight):
        self.append(update)

    def result(self):
        return self.finish(torch.stack(self).mean(0))


class Momentum(umbel.Aggregator):
    def begin_round(self, current):
        def finish(mean):
            current.state["velocity"] = 0.5 * current.state.get("velocity", 0) + mean
            SEEN.append((current.round, current.parameters is None, list(current.sites)))
            return current.state["velocity"]

        return Updates(finish)


class PrivateMomentum(umbel.Aggregator):
    """The same, as it had to be written for the first release."""

    _velocity: dict = defaultdict(float)  # noqa: RUF012
    _rounds: int = 0

    @cached_property
    def past(self):
        return deque(maxlen=2)

    def begin(self):
        def finish(mean):
            self._rounds += 1
            self.past.append(np.float64(mean.norm()))
            self._velocity[len(mean)] = 0.5 * self._velocity[len(mean)] + mean
            return self._velocity[len(mean)] * (1 + sum(self.past)) / self._rounds

        return Updates(finish)


class Locked(umbel.Aggregator):
    _lock = None

    def begin(self):
        self._lock = threading.Lock()
        return Updates(lambda mean: mean)


class Smoothed(umbel.Codec):
    keeps_state = True

    def encode(self, update, context):
        context.state["mean"] = 0.5 * (context.state.get("mean", 0) + update)
        return (context.state["mean"] * (context.round + len(context.site))).numpy().astype("f2").tobytes()

    def read(self, reader, context):
        return reader.tensor(context.layout.size, torch.float16).float() / (context.round + len(context.site))


class Counting(Smoothed):
    _calls: int = 0

    def encode(self, update, context):
        self._calls += 1
        return super().encode(update, context)


SEEN = []


@pytest.mark.parametrize(
    "changes",
    [
        {"strategy.aggregate": Momentum, "task.model": "tied"},
        {"strategy.aggregate": PrivateMomentum},
        {"uplink.codec": Smoothed, "uplink.error_feedback": False},
        {"downlink.codec": Smoothed, "clients.per_round": 2},
    ],
    ids=["aggregator", "private-attributes", "uplink", "downlink"],
)
def test_state_is_saved_so_that_a_resume_gives_the_same_bits(changes, caplog):
    whole = simulate(changes | {"rounds": 5})
    resumed = umbel.resume(simulate(changes | {"rounds": 2}), overrides={"rounds": 5})
    assert same_bits(weights(resumed.folder), weights(whole.folder))
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_an_aggregator_learns_the_round_and_the_sites():
    SEEN.clear()
    simulate({"strategy.aggregate": Momentum, "task.model": "tied", "rounds": 2})
    sites = ["site-0", "site-1", "site-2"]
    assert [(1, False, sites), (1, True, sites), (2, False, sites), (2, True, sites)] == SEEN


def test_a_codecs_state_is_each_sites_own_and_rolls_back():
    """At a lone site whose first update is lost, the second is the first that its codec knows of."""
    changes = {"clients.count": 1, "strategy.quorum": 0, "train.batch_size": 999, "uplink.error_feedback": False}
    lost = simulate_through(
        lambda _, number, raw: raw[:-1] if number == 1 else raw, changes | {"uplink.codec": Smoothed, "rounds": 2}
    )
    halved = simulate(changes | {"strategy.lr": 0.5, "rounds": 1})
    torch.testing.assert_close(weights(lost.path), weights(halved.folder), atol=1e-4, rtol=0)


def test_state_that_cannot_be_saved_is_named(caplog):
    umbel.resume(simulate({"strategy.aggregate": Locked, "uplink.codec": Counting}), overrides={"rounds": 4})
    assert "The checkpoint lacks Locked._lock" in caplog.text
    assert "Counting changes a private attribute" in caplog.text


def test_an_installed_aggregator_keeps_a_name_that_a_built_in_one_has_since_taken(monkeypatch):
    installed = EntryPoints([EntryPoint("krum", f"{__name__}:Momentum", "umbel.aggregators")])
    monkeypatch.setattr("umbel.common.config.catalog.entry_points", installed.select)
    SEEN.clear()
    simulate({"strategy.aggregate": "krum"})
    assert len(SEEN) == 3
