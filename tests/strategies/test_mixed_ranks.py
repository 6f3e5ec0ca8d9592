"""`lora.ranks`: sites with ranks of their own."""

import pytest
import torch

import umbel
from tests.support.errors import raises
from tests.support.hospitals import HospitalTransport, submit, write_hospital
from tests.support.runs import EXAMPLE_DP, PROVIDER_DP, SEEDED, same_bits, simulate, traffic, weights
from tests.support.tasks import Blobs
from umbel.strategies.aggregators.lora_svd import best_pair, weighted_by_band

RANKS = {"lora.ranks": [1, 2, 4], "lora.alpha": 8, "lora.targets": ["0"], "clients.partition": "natural"}
A, B = "0.lora_A.default.weight", "0.lora_B.default.weight"


def test_a_round_is_the_svd_of_the_products_with_each_band_averaged_over_its_sites():
    changes = RANKS | {"train.batch_size": 1000, "train.lr": 0.5}
    first, second = (simulate(changes | {"rounds": rounds}) for rounds in (2, 3))
    start, base = weights(first.folder), weights(umbel.export(first) / "base")
    data = Blobs().load("train")
    inputs, labels, _ = data.examples.tensors
    sums, totals = torch.zeros(4, 16, 12), torch.zeros(4)
    for number, rank in enumerate(RANKS["lora.ranks"]):
        rows = torch.tensor([site == f"clinic {number}" for site in data.sites])
        b, a = start[B][:, :rank].clone().requires_grad_(), start[A][:rank].clone().requires_grad_()
        hidden = torch.tanh(inputs[rows] @ (base["0.weight"] + 2 * b @ a).T + base["0.bias"])
        torch.nn.functional.cross_entropy(hidden @ base["2.weight"].T + base["2.bias"], labels[rows]).backward()
        sums[:rank] += rows.sum() * torch.einsum("or,ri->roi", b - 0.5 * b.grad, a - 0.5 * a.grad).detach()
        totals[:rank] += rows.sum()
    left, values, right = torch.linalg.svd((sums / totals[:, None, None]).sum(0))
    end = weights(second.folder)
    for rank in (1, 2, 4):
        torch.testing.assert_close(end[B][:, :rank] @ end[A][:rank], left[:, :rank] * values[:rank] @ right[:rank])


@pytest.mark.parametrize("ranks", [[1, 4], [1, 2]])
def test_components_that_few_sites_hold_or_none_do_not_fade(ranks):
    generator = torch.Generator().manual_seed(0)
    old = tuple(torch.randn(shape, generator=generator, dtype=torch.float64) for shape in [(6, 4), (4, 5)])
    pairs = weighted_by_band([old, old], [0.9, 0.1], ranks, old)
    (b, a), _ = best_pair(pairs, [1.0] * len(pairs), old, in_order=True)
    torch.testing.assert_close(b @ a, old[0] @ old[1])


@pytest.mark.parametrize(
    "changes", [{}, PROVIDER_DP | SEEDED, EXAMPLE_DP | SEEDED], ids=["plain", "provider", "example"]
)
def test_each_site_pays_for_its_own_bytes_and_a_resume_changes_nothing(changes):
    folder = simulate(RANKS | changes).folder
    for row in traffic(folder):
        site = row["sender"] if row["receiver"] == "server" else row["receiver"]
        assert 0 < int(row["bytes"]) - 4 * (12 + 16) * RANKS["lora.ranks"][int(site[-1])] < 100
    resumed = umbel.resume(simulate(RANKS | changes | {"rounds": 1}), overrides={"rounds": 3})
    assert same_bits(weights(resumed.folder), weights(folder))


@pytest.mark.slow
def test_sites_score_and_adapt_the_components_that_they_hold():
    changes = {"clients.holdout": 0.4, "evaluate.sites": True, "uplink.codec": "qsgd", "adapt.epochs": 1}
    result = simulate(RANKS | changes | {"adapt.methods": ["fine-tune"], "adapt.alone_epochs": 1})
    assert result.metrics[-1]["site_test_loss"] < result.metrics[0]["site_test_loss"]
    umbel.adapt(result)
    assert umbel.evaluate(result, site="clinic 0")["test_loss"] > 0


def test_a_real_site_builds_only_its_own_rank_and_trains_as_if_the_rest_were_zero(monkeypatch):
    open_policy = {"unit": "none"}
    files = [write_hospital("east", open_policy, lora_rank=1), write_hospital("west", open_policy)]
    study = {"privacy.unit": "none", "lora.ranks": [1, 3], "lora.alpha": 6, "rounds": 3}
    transports = []
    monkeypatch.setattr(
        HospitalTransport, "nodes", lambda self, real=HospitalTransport.nodes: transports.append(self) or real(self)
    )
    run = submit(files, study)
    assert [line["clients"] for line in run.metrics()] == [2, 2, 2]
    up = {row["sender"]: int(row["bytes"]) for row in traffic(run.path) if row["receiver"] == "server"}
    assert up["west"] - up["east"] == 4 * 2 * (16 + 4 + 4 + 2)
    small, large = (site._runtime._host._current[1].context for site in transports[0].sites.values())
    assert 3 * small.layout.size == large.layout.size
    portion = large.at_rank(1)
    trained = large.layout.read(large.model)
    small.layout.write(small.model, portion.of(trained))
    large.layout.write(large.model, type(trained)(portion.keep(trained.vector), trained.buffers))
    images = torch.rand(5, 1, 4, 4)
    torch.testing.assert_close(small.model(images), large.model(images))
    with raises("sites-missing", "lora_rank"):
        submit(files, study | {"lora.ranks": None, "lora.rank": 3, "strategy.join_timeout": 0.1})


@pytest.mark.parametrize("changes", [{"lora.ranks": [0]}, {"lora.rank": 2}, {"lora.dora": True}, {"lora.ranks": "x"}])
def test_ranks_that_cannot_work_are_refused(changes):
    with raises("invalid-setting"):
        simulate(RANKS | changes)
