import pytest
import torch

import umbel
from tests.support.errors import raises
from tests.support.runs import FEDBUFF, flat, simulate, weights
from tests.support.tasks import Blobs
from umbel.attacks import attack_of
from umbel.common.config.schema import FaultsConfig
from umbel.strategies.learners.collusion import Collusion
from umbel.strategies.learners.update_sums import Update

HONEST = torch.randn(20, 30, generator=torch.Generator().manual_seed(0), dtype=torch.float64) + 1


def crafted(kind, honest, faulty=5, **keys):
    """Return the vector that `faulty` sites all send after seeing the `honest` updates."""
    updates = {f"honest-{place}": delta for place, delta in enumerate(honest)}
    held = {f"faulty-{place}": HONEST[0] for place in range(faulty)}
    collusion = Collusion(attack_of(FaultsConfig(share=0.2, kind=kind, **keys)), held, seed=0)
    collusion.begin_round(umbel.ServerRound(round=1, weights=HONEST[0], client_lr=1, named=dict))
    for site, delta in (updates | held).items():
        passed = list(collusion.intercept(Update(site, delta, 1, None, {}, 0)))
        assert len(passed) == (site in updates)
    first, *others = (update.delta for update in collusion.flush())
    assert [torch.equal(first, other) for other in others] == [True] * (faulty - 1)
    return first


def test_alie_takes_the_papers_deviations_and_is_never_no_fault_at_all():
    mean, deviation = HONEST.mean(0), HONEST.std(0)
    torch.testing.assert_close(crafted("alie", HONEST), mean - 0.253347 * deviation, atol=1e-5, rtol=0)
    torch.testing.assert_close(crafted("alie", HONEST, deviations=1.5), mean - 1.5 * deviation)
    for count, faulty in ((8, 2), (2, 8)):
        torch.testing.assert_close(
            crafted("alie", HONEST[:count], faulty), HONEST[:count].mean(0) - HONEST[:count].std(0)
        )


def test_min_max_goes_exactly_as_far_as_the_widest_honest_pair():
    vector = crafted("min-max", HONEST)
    assert float((HONEST - vector).norm(dim=1).max()) == pytest.approx(float(torch.pdist(HONEST).max()))
    assert float(torch.cosine_similarity(vector - HONEST.mean(0), -HONEST.std(0), dim=0)) == pytest.approx(1)


@pytest.mark.parametrize("kind", ["alie", "min-max"])
def test_with_one_honest_update_they_send_that_and_with_none_zero(kind):
    assert torch.equal(crafted(kind, HONEST[:1]), HONEST[0])
    assert not crafted(kind, []).any()


def test_ipm_scales_the_mean_of_a_real_round():
    """With 1 faulty of 4 the mean becomes (3 - scale) / 4 of the honest one."""

    def moved(scale):
        changes = {"rounds": 1, "clients.count": 4, "faults.share": 0.25, "faults.kind": "ipm", "faults.scale": scale}
        return flat(weights(simulate(changes).folder)) - flat(weights(simulate({"rounds": 1, "train.lr": 0}).folder))

    assert float(moved(3).abs().max()) < 1e-6
    torch.testing.assert_close(moved(7), -2 * moved(1), atol=1e-6, rtol=0)
    assert float(moved(1).abs().max()) > 0.01


def test_colluders_fit_in_fedbuffs_buffer():
    result = simulate(FEDBUFF | {"faults.share": 0.34, "faults.kind": "alie", "rounds": 6})
    assert [line["clients"] for line in result.metrics] == [2] * 6


class Swapped(Blobs):
    def loss(self, model, batch):
        return super().loss(model, [batch[0], 2 - batch[1], batch[2]])


def test_flipped_labels_swap_the_first_class_with_the_last():
    flipped = simulate({"faults.share": 1.0, "faults.kind": "label-flip", "task.name": "tests.support.tasks:Stackable"})
    torch.testing.assert_close(weights(flipped.folder), weights(simulate({"task.name": f"{__name__}:Swapped"}).folder))


def test_flipped_labels_need_labels():
    changes = {
        "task.name": "tests.support.tasks:Canaries",
        "task.count": 8,
        "faults.share": 0.5,
        "faults.kind": "label-flip",
    }
    with raises("attack-needs-labels"):
        simulate(changes)
