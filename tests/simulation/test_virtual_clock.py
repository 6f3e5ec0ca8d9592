import numpy as np
import pytest

import umbel
from tests.support.runs import (
    FEDBUFF,
    LATTICE,
    PROVIDER_DP,
    QUAFL,
    UNEVEN,
    participation,
    same_bits,
    simulate,
    traffic,
    weights,
)


def clocks(result):
    return [line["clock"] for line in result.metrics]


@pytest.mark.parametrize("codec", ["none", "sign"])
def test_a_round_takes_the_slowest_sites_steps_and_real_bytes(codec):
    speed = {"step_time": [100.0, 300.0, 200.0], "uplink_mbps": 0.001, "downlink_mbps": 0.004, "latency": 0.5}
    result = simulate({"speed": speed, "train.steps": 4, "uplink.codec": codec, "rounds": 1})
    rows = traffic(result.folder)
    up, down = (next(int(row["bytes"]) for row in rows if row[end] == "site-1") for end in ("sender", "receiver"))
    assert clocks(result) == pytest.approx([4 * 300 + 2 * 0.5 + 8 * up / 1000 + 8 * down / 4000])


def test_exponential_steps_have_their_mean_and_spread():
    changes = {"clients.count": 1, "train.steps": 1, "speed.step_time": 2, "speed.distribution": "exponential"}
    times = np.diff(clocks(simulate(changes | {"rounds": 200, "evaluate.every": 0})))
    assert (times.mean(), times.std()) == pytest.approx((2, 2), rel=0.25)


def test_a_deadline_and_a_time_limit_are_in_virtual_time():
    changes = {"speed.step_time": [1, 1, 1000], "train.steps": 2, "strategy.deadline": 50, "time_limit": 120}
    result = simulate(changes | {"rounds": 100, "evaluate.every": 0})
    assert (clocks(result), "time_limit" in result.stopped) == ([50, 100, 150], True)
    assert "test_accuracy" in result.metrics[-1]
    assert {row["site"] for row in participation(result.folder)} == {"site-0", "site-1"}
    assert clocks(umbel.resume(result.folder, overrides={"time_limit": 200}))[-1] == 200


def test_a_site_that_always_drops_out_costs_the_delay():
    result = simulate({"speed.dropout": [0, 1, 0], "speed.dropout_delay": 30, "train.steps": 2})
    assert [(line["clock"], line["clients"]) for line in result.metrics] == [(30, 2), (60, 2), (90, 2)]


def test_a_quafl_site_reports_the_steps_that_it_had_time_for():
    changes = {"strategy.name": "quafl", "strategy.interval": 6, "speed.step_time": [1, 2, 7], "train.steps": 4}
    used = participation(simulate(changes).folder)
    assert [int(row["local_steps"]) for row in used] == [0, 0, 0, 4, 3, 0, 4, 3, 0]


@pytest.mark.parametrize(
    "changes",
    [
        UNEVEN | {"strategy.deadline": 8, "strategy.quorum": 0, "uplink.codec": "topk"},
        FEDBUFF | {"uplink.codec": "topk", "downlink.codec": "qsgd", "speed.uplink_mbps": 0.01, "task.model": "tied"},
        FEDBUFF | {"speed.dropout": 0.2, "speed.dropout_delay": 5, "strategy.deadline": 12, "strategy.concurrency": 4},
        FEDBUFF | PROVIDER_DP | {"privacy.seeded": True},
        FEDBUFF | {"evaluate.sites": True, "clients.holdout": 0.3, "train.keep_optimizer": True, "train.momentum": 0.9},
        QUAFL | LATTICE | {"speed.dropout": 0.2, "strategy.damping": True, "speed.latency": 0.3, "task.model": "tied"},
    ],
    ids=["sync", "fedbuff", "fedbuff-dropout", "fedbuff-private", "fedbuff-evaluated", "quafl"],
)
def test_a_resume_gives_the_same_bits_at_the_same_times(changes):
    whole, part = simulate(changes | {"rounds": 12}), simulate(changes | {"rounds": 3})
    for rounds in (7, 12):
        part = umbel.resume(part.folder, overrides={"rounds": rounds})
    assert same_bits(weights(part.folder), weights(whole.folder))
    assert (clocks(part), participation(part.folder)) == (clocks(whole), participation(whole.folder))
    assert traffic(part.folder) == traffic(whole.folder)


@pytest.mark.parametrize("changes", [{"speed.step_time": [1, 2]}, {"speed.dropout": 2}, {"speed.latency": "soon"}])
def test_a_bad_speed_is_named(changes):
    with pytest.raises(umbel.UsageError, match=next(iter(changes))):
        simulate(changes)
