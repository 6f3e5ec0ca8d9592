"""The rules that go by distance, on numbers whose answers are known."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize

import umbel
from tests.support.errors import raises
from tests.support.runs import same_bits, simulate, weights
from umbel.strategies.aggregators import AGGREGATORS, AggregationRound
from umbel.strategies.aggregators.base import Parameters
from umbel.strategies.aggregators.cohort import Cohort
from umbel.strategies.aggregators.krum import krum_scores
from umbel.strategies.aggregators.mixing import NearestNeighborMixing

NUMBERS = torch.tensor([0, 1, 2.5, 4.5, 7, 10, 100])[:, None]
CLOUD = torch.randn(9, 40, generator=torch.Generator().manual_seed(0))
DISTANCE_RULES = ["krum", "multi-krum", "geometric-median", "centered-clipping"]


def aggregate(name, rows, *, sites=None, state=None, mixing=0, **options):
    current = AggregationRound(1, {} if state is None else state, Parameters(None, rows[0], []))
    begin = AGGREGATORS.builtin[name](**options).begin_round if isinstance(name, str) else name
    accumulator = NearestNeighborMixing(begin, current, mixing) if mixing else begin(current)
    for number, row in enumerate(rows):
        current.sites.append(sites[number] if sites else f"site-{number}")
        accumulator.add(row, 1 + 1000 * number)
    return accumulator.result()


def test_krum():
    cohort = Cohort()
    for row in NUMBERS:
        cohort.add(row)
    assert krum_scores(cohort, 2).tolist() == [27.5, 15.5, 12.5, 22.5, 35.5, 95.5, 25869.25]
    assert (aggregate("krum", NUMBERS, faulty=2), aggregate("multi-krum", NUMBERS, faulty=2)) == (2.5, 3)
    assert aggregate("multi-krum", NUMBERS, faulty=2, keep=7) == pytest.approx(125 / 7)


def test_krum_breaks_ties_by_name_and_refuses_too_few_updates():
    rows = torch.tensor([[-1.0], [0], [1]])
    assert [float(aggregate("krum", rows, sites=list(names))) for names in ("abc", "cba")] == [-1, 1]
    with raises("too-few-updates", "7", kind=umbel.RunError):
        aggregate("krum", NUMBERS[:6], faulty=2)
    with raises("unsound-combination", "7", kind=umbel.UsageError) as caught:
        simulate({"strategy.aggregate": "krum", "strategy.faulty": 2})
    assert [conflict.code for conflict in caught.value.conflicts] == ["aggregator-needs-more-updates"]


def test_the_geometric_median():
    assert float(aggregate("geometric-median", NUMBERS)) == pytest.approx(4.5, abs=1e-5)
    triangle = torch.tensor([[0.0, 0], [1, 0], [0, 1]])
    assert aggregate("geometric-median", triangle).tolist() == pytest.approx([0.211325] * 2, abs=1e-6)
    best = minimize(lambda z: np.linalg.norm(CLOUD.numpy() - z, axis=1).sum(), np.zeros(40), tol=1e-12).x
    np.testing.assert_allclose(aggregate("geometric-median", CLOUD), best, atol=1e-5)
    rotation = torch.linalg.qr(torch.randn(40, 40, generator=torch.Generator().manual_seed(1))).Q
    np.testing.assert_allclose(
        aggregate("geometric-median", CLOUD @ rotation + 5), best @ rotation.numpy() + 5, atol=1e-4
    )


def test_centred_clipping():
    state = {}
    assert float(aggregate("centered-clipping", NUMBERS, radius=5, state=state)) == pytest.approx(23 / 7)
    second = 23 / 7 + (NUMBERS - 23 / 7).clamp(-5, 5).mean()
    assert float(aggregate("centered-clipping", NUMBERS, radius=5, state=state)) == pytest.approx(float(second))
    assert float(aggregate("centered-clipping", NUMBERS, radius=5, passes=2)) == pytest.approx(float(second))
    assert float(aggregate("centered-clipping", NUMBERS, radius=1e30)) == pytest.approx(125 / 7)
    assert float(aggregate("centered-clipping", CLOUD + 9, radius=0.1).norm()) <= 0.1


def test_mixing():
    class Seen(list):
        add = lambda self, update, weight: self.append(float(update))  # noqa: E731
        result = list.copy

    assert aggregate(lambda _: Seen(), NUMBERS, mixing=2) == pytest.approx([3, 3, 3, 3, 5, 5, 24.8])
    assert aggregate("median", NUMBERS, mixing=2) == 3


@pytest.mark.parametrize("name", DISTANCE_RULES)
@pytest.mark.parametrize("size", [1e3, 1e12, 3e38])
def test_a_minority_of_huge_updates_cannot_pull_it_away(name, size):
    assert float(aggregate(name, torch.cat([torch.full((3, 40), size), CLOUD])).norm()) < 10


@pytest.mark.parametrize("name", DISTANCE_RULES)
def test_it_is_the_same_when_updates_wait_on_disk(name, monkeypatch):
    held = aggregate(name, CLOUD, mixing=2)
    monkeypatch.setattr("umbel.strategies.aggregators.cohort._HELD_BYTES", 400)
    monkeypatch.setattr("umbel.strategies.aggregators.cohort._BLOCK", 100)
    torch.testing.assert_close(aggregate(name, CLOUD, mixing=2), held)


@pytest.mark.parametrize("name", DISTANCE_RULES)
@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")),
    ],
)
def test_it_learns_beside_faulty_sites_with_valid_buffers_and_resumes_to_the_same_bits(name, device):
    changes = {"strategy.aggregate": name, "task.model": "tied", "clients.count": 7, "faults.share": 0.15, "rounds": 8}
    changes |= {
        "faults.kind": "min-max",
        "strategy.nearest_neighbor_mixing": 1,
        "train.device": device,
        "simulation.engine": "local",
    }
    whole = simulate(changes)
    assert whole.metrics[-1]["test_accuracy"] > 0.8
    assert (weights(whole.folder)["norm.running_var"] > 0).all()
    resumed = umbel.resume(simulate(changes | {"rounds": 3}), overrides={"rounds": 8})
    assert same_bits(weights(resumed.folder), weights(whole.folder))
