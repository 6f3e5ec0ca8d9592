"""The adaptive clip, against Andrew et al.'s formulas."""

import pytest
import torch

import umbel
from tests.support.conflicts import conflict
from tests.support.errors import raises
from tests.support.runs import CLIENT_DP, PROVIDER_DP, SEEDED, same_bits, simulate, weights
from umbel.privacy.adaptive import AdaptiveSum, update_multiplier
from umbel.privacy.mechanism import Mechanism
from umbel.privacy.randomness import SecureGenerator

ADAPTIVE = {"privacy.clip_quantile": 0.5, "privacy.noise_multiplier": 0.1, "privacy.clip": 1e-3}
UNITS = [CLIENT_DP | {"clients.count": 12}, PROVIDER_DP | {"privacy.sample_rate": 1.0}]


def test_the_multiplier_of_the_updates():
    assert update_multiplier(1, 100) == pytest.approx(1.00504, abs=1e-5)
    assert update_multiplier(1, 20) == pytest.approx(1.15470, abs=1e-5)


def test_the_clip_grows_by_the_published_rule_and_the_noise_is_sized_by_the_old_one(monkeypatch):
    monkeypatch.setattr(SecureGenerator, "normal", lambda self, count: torch.full((count,), count - 1.0).double())
    mechanism = Mechanism(clip=0.1, noise_multiplier=1, sample_rate=1, divisor=20)
    state, means, clips = {}, [], []
    for _ in range(23):
        total = AdaptiveSum(mechanism, SecureGenerator(bytes(32), ""), torch.zeros(2), 0.5, state)
        for _ in range(20):
            total.add(torch.tensor([5.0, 0.0]))
        means.append(total.result())
        clips.append(float(state["clip"]))
    assert (clips[0], clips[-1]) == pytest.approx((0.110517, 0.99742), abs=1e-5)
    assert means[0].tolist() == pytest.approx([0.1 + 0.11547 / 20, 0.11547 / 20], abs=1e-6)


def test_the_count_has_a_twentieth_of_the_expected_count_as_its_noise():
    generator = SecureGenerator(bytes(32), "")
    states = [{} for _ in range(2000)]
    for state in states:
        mechanism = Mechanism(clip=1, noise_multiplier=1, sample_rate=1, divisor=100)
        AdaptiveSum(mechanism, generator, torch.zeros(1), 0.5, state).result()
    counts = torch.stack([state["clip"] for state in states]).log() / -0.2 * 100
    assert float(counts.std()) == pytest.approx(5, rel=0.06)


@pytest.mark.parametrize("unit", UNITS, ids=["client", "provider"])
def test_the_clip_moves_both_ways_at_no_extra_cost_and_survives_a_resume(unit):
    changes = unit | ADAPTIVE | SEEDED | {"rounds": 4}
    whole = simulate(changes)
    resumed = umbel.resume(simulate(changes | {"rounds": 2}).folder, overrides={"rounds": 4})
    assert same_bits(weights(whole.folder), weights(resumed.folder))
    assert [line["clip"] for line in resumed.metrics] == pytest.approx([1e-3 * 1.105**n for n in range(4)], rel=0.04)
    falling = simulate(changes | {"privacy.clip": 30.0, "privacy.noise_multiplier": 0.01, "rounds": 2})
    assert falling.metrics[-1]["clip"] < 28
    fixed = simulate(changes | {"privacy.clip_quantile": None})
    assert whole.metrics[-1]["epsilon"] == fixed.metrics[-1]["epsilon"]


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"privacy.project": True}, "adaptive-clip-with-projection"),
        ({"privacy.noise": "distributed", "secure_aggregation.enabled": True}, "adaptive-clip-needs-independent-noise"),
    ],
)
def test_what_the_count_cannot_go_with_is_refused(changes, code):
    with conflict(code):
        simulate(CLIENT_DP | ADAPTIVE | changes)


def test_a_count_that_would_spend_the_whole_budget_is_refused():
    with raises("too-few-units-for-quantile", "privacy.clip_quantile", "10", kind=umbel.UsageError):
        simulate(CLIENT_DP | ADAPTIVE | {"privacy.noise_multiplier": 1.0})
