"""Codecs and aggregators that remember something from one round to the next."""

import logging
import random
import threading
from collections import defaultdict, deque
from functools import cached_property
from importlib.metadata import EntryPoint, EntryPoints

import numpy as np
import pytest
import torch

import umbel
from tests.support.errors import raises
from tests.support.runs import same_bits, simulate, simulate_through, weights
from umbel.common.config.hidden_state import AttributeGuard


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
    _velocity: dict = defaultdict(float)  # noqa: RUF012

    def begin(self):
        def finish(mean):
            self._velocity[len(mean)] = 0.5 * self._velocity[len(mean)] + mean
            return self._velocity[len(mean)]

        return Updates(finish)


class CachedHistory(umbel.Aggregator):
    @cached_property
    def past(self):
        return deque(maxlen=2)

    def begin(self):
        return Updates(lambda mean: self.past.append(mean) or mean)


class Undeclared(umbel.Aggregator):
    def begin(self):
        self._seen = True
        return Updates(lambda mean: mean)


class Constant(umbel.Aggregator):
    _scale: float = 0.5

    @cached_property
    def tools(self):
        """Things that are awkward to compare, and never change."""
        cycle = [torch.ones(2, dtype=torch.bfloat16), torch.eye(2).to_sparse(), np.arange(3), torch.Generator(), np]
        cycle.append(cycle)
        return {"cycle": cycle, "lock": threading.Lock(), "log": logging.getLogger(), "same": lambda mean: mean}

    def begin(self):
        return Updates(lambda mean: self._scale * self.tools["same"](mean))


class ByParameters(umbel.Aggregator):
    def begin(self):
        return Updates(lambda mean: mean)

    def begin_parameters(self, parameters):
        return Updates(lambda mean: -mean)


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
        {"strategy.aggregate": Constant},
        {"uplink.codec": Smoothed, "uplink.error_feedback": False},
        {"downlink.codec": Smoothed, "clients.per_round": 2},
    ],
    ids=["aggregator", "constant-attributes", "uplink", "downlink"],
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


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"strategy.aggregate": PrivateMomentum}, ("state-on-self", "self._velocity", "current.state")),
        ({"strategy.aggregate": CachedHistory}, ("state-on-self", "self.past", "current.state")),
        ({"strategy.aggregate": Undeclared}, ("state-on-self", "self._seen", "current.state")),
        ({"uplink.codec": Counting}, ("state-on-self", "self._calls", "context.state")),
        ({"downlink.codec": Counting, "rounds": 2}, ("state-on-self", "self._calls", "context.state")),
        ({"strategy.aggregate": ByParameters}, ("invalid-setting", "begin_parameters", "begin_round")),
    ],
    ids=["private", "cached", "undeclared", "uplink", "downlink", "begin_parameters"],
)
def test_a_stage_that_would_go_wrong_in_silence_is_refused_at_once(changes, expected):
    with raises(*expected):
        simulate({"rounds": 1} | changes)


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: torch.zeros(2), lambda held: held.data.add_(1)),
        (lambda: np.zeros(2), lambda held: held.fill(1)),
        (torch.Generator, lambda held: torch.rand(1, generator=held)),
        (np.random.default_rng, lambda held: held.random()),
        (random.Random, lambda held: held.random()),
        (lambda: torch.nn.BatchNorm1d(1), lambda held: held(torch.ones(2, 1))),
        (lambda: [threading.Lock(), {1}], lambda held: held[1].add(2)),
    ],
)
def test_a_change_inside_an_attribute_is_seen(make, change):
    plugin = Undeclared()
    plugin._held = make()
    guard = AttributeGuard(plugin, "Use the state.")
    guard.check()
    change(plugin._held)
    with raises("state-on-self", "self._held"):
        guard.check()


@pytest.mark.parametrize(
    ("key", "name", "group"),
    [
        ("strategy.aggregate", "krum", "aggregators"),
        ("strategy.aggregate", "mean", "aggregators"),
        ("uplink.codec", "topk", "codecs"),
        ("algorithm.name", "fedavg", "algorithms"),
        ("task.name", "tabular", "tasks"),
    ],
)
def test_a_name_that_is_both_built_in_and_installed_is_refused(key, name, group, monkeypatch):
    installed = EntryPoints([EntryPoint(name, "their_package:Theirs", f"umbel.{group}")])
    monkeypatch.setattr("umbel.common.config.catalog._entry_points", lambda group, _: installed.select(group=group))
    with raises("ambiguous-name", name, "their_package:Theirs"):
        simulate({key: name})


def test_either_class_of_a_clash_can_be_named_by_its_module(monkeypatch):
    installed = EntryPoints([EntryPoint("mean", f"{__name__}:Momentum", "umbel.aggregators")])
    monkeypatch.setattr("umbel.common.config.catalog._entry_points", lambda group, _: installed.select(group=group))
    SEEN.clear()
    simulate({"strategy.aggregate": f"{__name__}:Momentum", "rounds": 1})
    simulate({"strategy.aggregate": "umbel.strategies.aggregators.mean:Mean", "rounds": 1})
    assert len(SEEN) == 1
