"""Any query's numbers through a secure sum, against exact arithmetic on fractions."""

import math
from fractions import Fraction

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from umbel.privacy.secure_sum.fixed_point import LARGEST, blocks_for, from_totals, to_residues
from umbel.privacy.secure_sum.masks import Residues
from umbel.privacy.secure_sum.thresholds import MAX_SITES

TOP = math.nextafter(LARGEST, 0)
in_range = st.builds(math.ldexp, st.floats(-1, 1, exclude_min=True, exclude_max=True), st.integers(-80, 96))


def summed(sites):
    """Add the sites' dicts of tensors as the server does, from the bytes that they send."""
    blocks = blocks_for(sites[0])
    total = Residues(blocks)
    for site in sites:
        total.add(Residues.unpack(blocks, to_residues(site).pack()))
    return from_totals(sites[0], total.signed())


def assert_as_precise_as_stated(values):
    total = summed([{"x": torch.tensor(value, dtype=torch.float64)} for value in values])["x"]
    exact = sum(map(Fraction, values))
    assert abs(Fraction(float(total)) - exact) <= len(values) * Fraction(2) ** -63 + abs(exact) * Fraction(2) ** -51


@given(st.lists(in_range, min_size=1, max_size=12))
@example([1e28, 1e-15, -1e28])
@example([-(2.0**-62)])
def test_a_total_is_the_exact_one_within_the_stated_error(values):
    assert_as_precise_as_stated(values)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("value", [TOP, 2.0**41, 2.0**41 - 2.0**-10, 2.0**-11, 2.0**-63])
def test_the_most_sites_can_all_send_the_number_that_fills_one_of_the_integers(value, sign):
    assert_as_precise_as_stated([sign * value] * MAX_SITES)


def test_large_numbers_that_cancel_among_the_most_sites_leave_the_small_ones_right():
    assert_as_precise_as_stated([2.0**41 - 2.0**-10] * (MAX_SITES - 1) + [-(MAX_SITES - 1) * 2.0**41])


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, LARGEST, -LARGEST])
@pytest.mark.parametrize("faulty", [1, MAX_SITES])
def test_a_number_out_of_range_turns_its_own_tensor_into_nan_and_no_other(value, faulty):
    sites = [{"x": torch.tensor([1.0, value if n < faulty else 1.0]), "y": torch.ones(2)} for n in range(MAX_SITES)]
    total = summed(sites)
    assert (total["x"].isnan().tolist(), total["y"].tolist()) == ([True, True], [MAX_SITES, MAX_SITES])


@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.int8, torch.int64], ids=str)
def test_shapes_are_kept_and_a_narrow_type_does_not_overflow(shape, dtype):
    tensor = (torch.arange(math.prod(shape)) - 120).view(shape).to(dtype)
    wide = tensor.double() if dtype.is_floating_point else tensor.long()
    torch.testing.assert_close(summed([{"x": tensor}] * MAX_SITES)["x"], wide * MAX_SITES, rtol=0, atol=0)
