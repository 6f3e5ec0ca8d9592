"""Sensitivity, noise and an audit, each through the whole pipeline."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

from tests.support.runs import CLIENT_DP, PROVIDER_DP, flat, same_bits, simulate, simulate_through, weights
from umbel.common.wire.frames import Reply, Status
from umbel.privacy.mechanism import PrivateSum, clip
from umbel.privacy.randomness import SecureGenerator

CLIP = 0.05
HAZARDS = {
    "plain": {},
    "batchnorm-and-tied": {"task.model": "tied", "privacy.batchnorm": "freeze"},
    "groupnorm": {"task.model": "tied", "privacy.batchnorm": "groupnorm"},
    "half-precision": {"task.dtype": "bfloat16", "train.lr": 2.0},
    "dropout-adamw-holdout": {"task.model": "dropout", "train.optimizer": "adamw", "clients.holdout": 0.3},
    "projection": {"privacy.project": True, "train.epochs": 3},
    "nan": {"task.nan_groups": [1, 4]},
}


def sums_before_noise(run):
    """The sum of each release that `run` makes, as the mechanism holds it."""
    seen, release = [], PrivateSum.result
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PrivateSum, "result", lambda self: seen.append(self.total.clone()) or release(self))
        patch.setattr("umbel.server.ending.write_report", lambda *arguments: None)
        run()
    return seen


@pytest.mark.parametrize("hazard", HAZARDS)
@settings(max_examples=4)
@given(providers=st.integers(3, 11), seed=st.integers(0, 99))
def test_one_more_provider_moves_a_sites_sum_by_at_most_the_clip(hazard, providers, seed):
    common = {**PROVIDER_DP, "privacy.clip": CLIP, "privacy.sample_rate": 1.0, "rounds": 1, "clients.count": 1}
    common |= {"seed": seed, "train.batch_size": 4, **HAZARDS[hazard]}
    (fewer,), (more,) = (
        sums_before_noise(lambda count=count: simulate(common | {"task.groups": count}))
        for count in (providers, providers + 1)
    )
    moved = float((more - fewer).norm())
    assert moved <= CLIP
    if hazard == "nan" and providers == 4:
        assert moved == 0
    elif "holdout" not in hazard:
        assert moved > 0.9 * CLIP  # so the bound is what held it


@pytest.mark.parametrize("hazard", HAZARDS)
@pytest.mark.parametrize("codec", ["none", "topk", "qsgd"])
def test_one_more_client_moves_the_servers_sum_by_at_most_the_clip(hazard, codec):
    """The runs are alike until round 4, so that the site which then goes missing has built up a residual."""
    changes = {**CLIENT_DP, "privacy.clip": CLIP, "privacy.seeded": True, "rounds": 4, "uplink.codec": codec}
    changes |= {"topk": {"uplink.fraction": 0.3}, "qsgd": {"uplink.bits": 1, "uplink.error_feedback": True}}.get(
        codec, {}
    )
    changes |= HAZARDS[hazard]
    absent = Reply(Status.NO_DATA).encode()
    present = sums_before_noise(lambda: simulate_through(lambda site, number, raw: raw, changes))
    missing = sums_before_noise(
        lambda: simulate_through(lambda site, number, raw: absent if (site, number) == ("site-1", 4) else raw, changes)
    )
    assert torch.equal(present[2], missing[2])
    assert (0 if hazard == "nan" else 0.5 * CLIP) <= float((present[3] - missing[3]).norm()) <= CLIP


def test_a_site_that_ignores_the_clip_is_clipped_by_the_server():
    def inflate(site, number, raw):
        size = len(Reply.decode(raw).payload) // 4
        return Reply(examples=10**9, payload=np.full(size, 1e37, np.float32).tobytes()).encode() if number else raw

    (total,) = sums_before_noise(lambda: simulate_through(inflate, {**CLIENT_DP, "rounds": 1, "clients.count": 1}))
    assert 0.499 < float(total.norm()) <= 0.5


@given(st.lists(st.floats(width=32), min_size=1, max_size=20), st.floats(1e-6, 1e6))
def test_clipping_bounds_any_vector_and_leaves_small_ones_alone(values, bound):
    update = torch.tensor(values)
    assert math.hypot(*clip(update, bound).tolist()) <= bound
    if math.hypot(*values) < bound:
        assert torch.equal(clip(update, bound), update)


@pytest.mark.parametrize("privacy", [CLIENT_DP, PROVIDER_DP], ids=["client", "provider"])
def test_no_buffer_is_learned(privacy):
    trained = weights(simulate({**privacy, "task.model": "tied", "privacy.batchnorm": "freeze"}).folder)
    assert not trained["norm.running_mean"].any()
    assert trained["norm.num_batches_tracked"] == 0


def test_trained_batchnorm_is_frozen_without_being_asked():
    pretrained = simulate({"task.model": "tied"}).folder
    tuned = simulate({**CLIENT_DP, "task.model": "tied", "start_from": str(pretrained)}).folder
    assert torch.equal(weights(tuned)["norm.running_var"], weights(pretrained)["norm.running_var"])


@pytest.mark.parametrize(
    ("privacy", "divisor"),
    [
        ({**CLIENT_DP, "clients.count": 4, "clients.per_round": 2}, 2),
        ({**PROVIDER_DP, "clients.count": 1}, 4),
        ({**PROVIDER_DP, "clients.count": 1, "privacy.sample_rate": 1e-9}, 4),
    ],
    ids=["client", "provider", "empty-sample"],
)
def test_the_noise_has_the_stated_deviation_and_differs_between_runs_with_one_seed(privacy, divisor):
    still = {"rounds": 1, "train.lr": 0, "task.width": 2000}
    start = flat(weights(simulate(still).folder))
    first, second = (
        flat(weights(simulate({**still, **privacy, "privacy.noise_multiplier": 1.7}).folder)) - start for _ in range(2)
    )
    assert float(first.std()) == pytest.approx(1.7 * 0.5 / divisor, rel=0.025)  # six standard errors
    assert abs(float(torch.corrcoef(torch.stack([first, second]))[0, 1])) < 0.035


@pytest.mark.parametrize("privacy", [CLIENT_DP, PROVIDER_DP], ids=["client", "provider"])
def test_seeded_noise_repeats_and_the_report_disowns_the_guarantee(privacy):
    first, second = (simulate({**privacy, "privacy.seeded": True, "clients.per_round": 2}) for _ in range(2))
    assert same_bits(weights(first.folder), weights(second.folder))
    assert "No guarantee holds" in (first.folder / "report.html").read_text()


def test_the_generator_is_normal_and_samples_each_unit_independently():
    generator = SecureGenerator(bytes(32), "test")
    assert stats.kstest(generator.normal(600_001).numpy(), "norm").pvalue > 0.01
    sizes = np.array([len(generator.poisson_sample(200, 0.1)) for _ in range(2000)])
    assert sizes.mean() == pytest.approx(20, rel=0.02)
    assert sizes.var() == pytest.approx(18, rel=0.1)  # a sample of fixed size would have none


def audited_epsilon(scores, *, delta=1e-5, doubt=1e-6):
    """A lower bound from guessing which canaries were present, if the mechanism is Gaussian (Nasr et al. 2023).

    Clopper-Pearson intervals bound the rates of one guess. They give the least shift, and that has an exact epsilon.
    """
    present, absent = scores[::2], scores[1::2]
    hits, false_alarms = int((present > 0.5).sum()), int((absent > 0.5).sum())
    least_hits = stats.beta.ppf(doubt, hits, len(present) - hits + 1)
    most_alarms = stats.beta.ppf(1 - doubt, false_alarms + 1, len(absent) - false_alarms)
    shift = stats.norm.ppf(least_hits) - stats.norm.ppf(most_alarms)

    def excess(value):
        return (
            stats.norm.cdf(shift / 2 - value / shift)
            - math.exp(value) * stats.norm.cdf(-shift / 2 - value / shift)
            - delta
        )

    return optimize.brentq(excess, 0, 100)


CANARIES = 1200
OF_SITES = {"privacy.unit": "client", "clients.count": CANARIES}
OF_PROVIDERS = {"privacy.unit": "provider", "privacy.sample_rate": 1.0, "privacy.providers_per_round": CANARIES}
OF_EXAMPLES = {"privacy.unit": "example", "privacy.sample_rate": 1.0, "train.batch_size": CANARIES}
AUDITED = {
    "client": OF_SITES,
    "provider": OF_PROVIDERS,
    "example": OF_EXAMPLES | {"train.steps": 2, "train.lr": 0.5},
    "adaptive client": OF_SITES | {"privacy.clip_quantile": 0.5},
    "adaptive provider": OF_PROVIDERS | {"privacy.clip_quantile": 0.5},
    "correlated": OF_SITES | {"privacy.noise": "correlated", "clients.per_round": CANARIES // 2, "rounds": 2},
}


@pytest.mark.parametrize("name", AUDITED)
def test_an_audit_stays_below_the_claim_and_catches_half_the_noise(name, monkeypatch):
    changes = {"task.name": "tests.support.tasks:Canaries", "task.count": 2 * CANARIES, "rounds": 1, "clients.count": 1}
    changes |= {"evaluate.central": False, "privacy.clip": 1.0, "privacy.epsilon": 8.0, "privacy.seeded": True}
    changes |= AUDITED[name]

    def audit():
        result = simulate(changes)
        scores = weights(result.folder)["weight"][0] * changes.get("clients.per_round", CANARIES)
        return audited_epsilon(scores), result.metrics[-1]["epsilon"]

    found, claimed = audit()
    assert 3 < found < claimed <= 8
    honest = SecureGenerator.normal
    monkeypatch.setattr(SecureGenerator, "normal", lambda self, count: honest(self, count) / 2)
    found, claimed = audit()
    assert found > claimed
