"""Updates that are kept as factors give the sums, norms and checks of the built ones."""

import pytest
import torch

from umbel.common.model.updates import Entries, Products, Updates


def factored(seed, sites=5, drifting=False):
    """Return some updates as factors, and the same as a matrix that a plain loop has built in float64."""
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape):
        return torch.randn(*shape, generator=generator)

    descents, inputs, biases = draw(sites, 4, 6), draw(sites, 4, 9), draw(sites, 6)
    drifts = [(draw(sites), draw(1, 6, 9)), (draw(sites), draw(sites, 6, 9))] if drifting else []
    rows = []
    for site in range(sites):
        weight = sum(
            torch.outer(one.double(), other.double()) for one, other in zip(descents[site], inputs[site], strict=True)
        )
        for amounts, matrices in drifts:
            weight += amounts[site].double() * matrices[site % len(matrices)]
        rows.append(torch.cat([weight.flatten(), biases[site]]))
    return Updates([Products(descents, inputs, drifts), Entries(biases)], biases), torch.stack(rows)


@pytest.mark.parametrize("drifting", [False, True])
@pytest.mark.parametrize("rows", [[0, 1, 2, 3, 4], [1, 2], [4, 0, 2], [3]], ids=str)
def test_factors_agree_with_the_built_updates(rows, drifting):
    updates, built = factored(len(rows), drifting=drifting)
    factors = torch.linspace(0.5, 2, len(rows), dtype=torch.float64)
    updates = updates.take(rows)
    assert (updates.norms >= built[rows].norm(dim=1)).all()
    updates, built = updates.scaled(factors), built[rows] * factors[:, None]
    torch.testing.assert_close(updates.norms, built.norm(dim=1), rtol=1e-5, atol=0)
    total = torch.ones(60, dtype=torch.float64)
    updates.add_to(total, 10 * factors)
    torch.testing.assert_close(total, 1 + 10 * factors @ built, rtol=0, atol=1e-4)
    torch.testing.assert_close(updates.matrix().double(), built, rtol=0, atol=1e-5)


def test_a_norm_is_not_too_small_where_the_terms_cancel():
    """A clipped update that is longer than its bound would break the privacy guarantee."""
    generator = torch.Generator().manual_seed(0)
    descents, inputs = 1e4 * torch.randn(200, 1, 6, generator=generator), torch.randn(200, 1, 9, generator=generator)
    updates = Updates([Products(torch.cat([descents, -descents / 3], 1), torch.cat([inputs, 3 * inputs], 1))], inputs)
    assert (updates.norms >= updates.matrix().double().norm(dim=1)).all()


def test_only_an_update_whose_entries_overflow_is_not_finite():
    scales = torch.tensor([1, 1e18, 1e20, torch.nan]).view(4, 1, 1)
    updates = Updates([Products(scales * torch.ones(4, 2, 3), scales * torch.ones(4, 2, 5))], scales)
    assert updates.finite() == [True, True, False, False]


def test_finite_updates_never_overflow_their_sum():
    total = torch.zeros(3, dtype=torch.float64)
    Updates.of(torch.full((4, 3), 3e38)).add_to(total, torch.full((4,), 1000.0, dtype=torch.float64))
    assert total.tolist() == pytest.approx([1.2e42] * 3)


def test_rounding_in_a_long_sum_stays_within_the_margin_that_clipping_leaves():
    rows = torch.full((4096, 10), 0.1**0.5)
    totals = [torch.zeros(10, dtype=torch.float64) for _ in range(2)]
    for total, count in zip(totals, (4095, 4096), strict=True):
        Updates.of(rows[:count]).add_to(total, torch.ones(count, dtype=torch.float64))
    assert float((totals[1] - totals[0]).norm()) == pytest.approx(1, abs=2.0**-16)
