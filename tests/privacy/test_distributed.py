"""Distributed noise: its sampler, its accounting, and how much of it ends in the model."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.stats import chisquare, kstest

from tests.support.runs import CLIENT_DP, PROVIDER_DP, SEEDED, blobs, flat, lines, simulate, weights
from tests.support.secure import DISTRIBUTED
from umbel.client.policy.timing import Stopwatch
from umbel.experiment import load_experiment
from umbel.privacy.accounting import Release, _renyi_curve, epsilon
from umbel.privacy.discrete_gaussian import MAX_DEVIATION, discrete_gaussian
from umbel.privacy.ledger import Cost
from umbel.privacy.randomness import SecureGenerator
from umbel.queries.train.summands import UpdateSummands
from umbel.tasks.components import Components
from umbel.tasks.context import ModelContext

TEN = {"clients.count": 10, "rounds": 1, "evaluate.central": False}


@pytest.mark.parametrize("deviation", [1, 4, 7])
def test_the_sampler_gives_each_integer_its_chance(deviation):
    drawn = discrete_gaussian(SecureGenerator(bytes(32), "test"), 400_000, deviation)
    reach = 4 * deviation
    support = np.arange(-10 * deviation, 10 * deviation + 1)
    chances = np.bincount(support.clip(-reach, reach) + reach, np.exp(-(support**2) / (2 * deviation**2)))
    counts = np.bincount(drawn.clip(-reach, reach) + reach)
    assert chisquare(counts, chances / chances.sum() * len(drawn)).pvalue > 0.001


@pytest.mark.parametrize("deviation", [1024, MAX_DEVIATION - 1])
def test_a_wide_one_is_normal_down_to_its_lowest_bits(deviation):
    drawn = discrete_gaussian(SecureGenerator(bytes(32), "test"), 200_000, deviation)
    assert kstest(drawn / deviation, "norm").pvalue > 0.001
    assert chisquare(np.bincount(drawn % 64)).pvalue > 0.001


@pytest.mark.parametrize(("honest", "expected"), [(10, 3.664), (7, 4.912), (4, 8.052), (1, 54.837)])
def test_epsilon_is_the_reference_for_each_number_of_honest_sites(honest, expected):
    cost = Cost(1024 * math.sqrt(10) / 2060.674, 0.1, honest=10, claimed=honest)
    assert epsilon({cost.enforced("provider"): 100}, delta=1e-5) == pytest.approx(expected, abs=0.001)


def test_a_fractional_order_is_charged_as_the_next_integer():
    assert list(_renyi_curve(Release(2.0, 1.0, discrete=True), (1.5, 2, 2.5)).rdp) == [2 / 8, 2 / 8, 3 / 8]


def test_a_release_for_one_unit_costs_more_or_all_for_the_other():
    assert Cost(2.0, 1.0, 4, 4, "client").enforced("provider") == Release(1.0, 1.0, discrete=True)
    assert epsilon({Cost(2.0, 0.1).enforced("client"): 1}, delta=1e-5) == math.inf


@pytest.mark.parametrize("codec", ["none", "random-k", "shared-lowrank"])
def test_one_provider_moves_the_integers_by_at_most_the_sensitivity_whatever_bases_the_server_picks(codec):
    changes = PROVIDER_DP | DISTRIBUTED | TEN | {"privacy.sample_rate": 1.0, "uplink.codec": codec, "task.width": 64}
    context = ModelContext(load_experiment(blobs(changes)).config, torch.device("cpu"))
    summands = UpdateSummands(Components(context), weighted=False, rotated=True)
    stretched = {name: basis * 1e3 for name, basis in summands.first_shared.items()}
    mapping = summands.round_map(1, context.initial, stretched)
    generator = torch.Generator().manual_seed(0)
    deltas = [torch.randn(context.layout.size, generator=generator) * scale for scale in (1e-3, 1, 1e9, math.inf)]

    def integers(chosen):
        work = {"round_map": mapping, "key": bytes(32), "on_data": Stopwatch().running, "providers": lambda: chosen}
        return context.privacy.at_client(SimpleNamespace(**work, train_providers=iter)).double()

    noise = context.privacy.noise(mapping.size)
    moves = [float((integers(deltas) - integers(deltas[:n] + deltas[n + 1 :])).norm()) for n in range(4)]
    assert 0.99 * noise.clip < max(moves) <= noise.sensitivity
    assert noise.deviation * math.sqrt(4) / noise.sensitivity >= 1.0


@pytest.mark.parametrize(
    ("privacy", "divisor", "keys", "honest"),
    [
        (PROVIDER_DP, 4, {}, 4),
        (PROVIDER_DP, 4, {"secure_aggregation.colluders": 0}, 7),
        (CLIENT_DP, 1, {"secure_aggregation.threshold": 10, "secure_aggregation.colluders": 0}, 10),
    ],
)
def test_the_model_gets_every_sites_share_of_noise_that_is_sized_for_the_honest_ones(privacy, divisor, keys, honest):
    wide = TEN | {"task.width": 2000, "train.lr": 0.0}
    result = simulate(privacy | DISTRIBUTED | SEEDED | wide | keys)
    noise = flat(weights(result.folder)) - flat(weights(simulate(wide).folder))
    assert float(noise.std()) == pytest.approx(1.0 * 0.5 * math.sqrt(10 / honest) / (10 * divisor) * 65 / 64, rel=0.012)
    assert not {"train_loss", "local_steps"} & result.metrics[0].keys()


def test_with_little_noise_the_update_is_that_of_independent_noise():
    quiet = PROVIDER_DP | SEEDED | {"privacy.noise_multiplier": 0.01, "privacy.clip": 0.05, "rounds": 2}
    first = flat(weights(simulate({"train.lr": 0.0}).folder))
    moves = [flat(weights(simulate(quiet | keys).folder)) - first for keys in ({}, DISTRIBUTED)]
    assert (moves[0] - moves[1]).norm() < 0.1 * moves[0].norm()


def test_a_run_spends_its_epsilon_and_says_what_it_assumes():
    keys = {"privacy.noise_multiplier": None, "privacy.epsilon": 3.0, "clients.per_round": 5, "rounds": 2}
    result = simulate(CLIENT_DP | DISTRIBUTED | TEN | keys)
    charges = lines(result.folder / "checkpoint/ledger.jsonl")
    assert {(each["sample_rate"], each["unit"]) for each in charges} == {(1.0, "client")}
    assert result.metrics[-1]["epsilon"] == pytest.approx(3.0, abs=0.005)
    assert "at most 1 site(s) collude" in result.guarantee
    assert "That the site takes part is public" in result.guarantee


def test_a_site_that_diverges_adds_zero_and_the_server_sees_no_failure():
    result = simulate(CLIENT_DP | DISTRIBUTED | {"task.nan_groups": [0], "train.keep_optimizer": True})
    assert [line["clients"] for line in result.metrics] == [3, 3, 3]
