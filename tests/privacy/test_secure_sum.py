"""The parts of a secure sum, each against arithmetic on Python's own integers."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.errors import raises
from umbel import UsageError
from umbel.common.round import Integers
from umbel.privacy.secure_sum import shamir
from umbel.privacy.secure_sum.fixed_point import to_residues
from umbel.privacy.secure_sum.masks import Block, Residues
from umbel.privacy.secure_sum.numbers import OutOfRange, read_total, to_integers, wide_block
from umbel.privacy.secure_sum.roster import IdentityRoster
from umbel.privacy.secure_sum.thresholds import Thresholds


def site_input(update, bits, others):
    return to_residues({"update": Integers(update, bits), "others": Integers(wide_block(update, others), 64)})


@given(secret=st.binary(min_size=32, max_size=32))
def test_any_threshold_of_shares_gives_the_secret_and_fewer_do_not(secret):
    shares = dict(enumerate(shamir.split(secret, count=5, threshold=3)))
    for size, enough in ((3, True), (2, False), (1, False)):
        for chosen in itertools.combinations(shares.items(), size):
            assert (shamir.combine(dict(chosen)) == secret) is enough


def test_the_modulus_of_the_shares_is_prime():
    assert all(pow(base, shamir.PRIME - 1, shamir.PRIME) == 1 for base in (2, 3, 5, 7, 11))


@given(bits=st.integers(2, 64), size=st.sampled_from([1, 7, 40_001]), seed=st.integers(0, 99))
def test_masks_cancel_and_packed_inputs_add_up_modulo_a_power_of_two(bits, size, seed):
    inputs = np.random.default_rng(seed).integers(-(2**62), 2**62, (3, size))
    blocks = [Block(size, bits)]
    total = Residues(blocks)
    for site, values in enumerate(inputs):
        residues = Residues(blocks, [values])
        for peer in {0, 1, 2} - {site}:
            residues.mask(bytes([site + peer]) * 32, subtract=site > peer)
        packed = residues.pack()
        assert len(packed) <= size * bits / 8 + 4
        total.add(Residues.unpack(blocks, packed))
    half = 2 ** (bits - 1)
    assert total.signed()[0].tolist() == [(sum(column) + half) % (2 * half) - half for column in inputs.T.tolist()]


@pytest.mark.parametrize("place", [0, 299_999])
@pytest.mark.parametrize(("value", "wraps"), [(-116, False), (-117, True), (-85, False), (-84, True), (2**40, True)])
def test_single_values_may_wrap_and_the_checksum_shows_when_their_sum_does(place, value, wraps):
    first, second = torch.zeros(2, 300_000, dtype=torch.int64)
    first[place], second[place] = 100, value
    total = site_input(first, 5, torch.tensor([1.5], dtype=torch.float64))
    total.add(site_input(second, 5, torch.tensor([-4.0], dtype=torch.float64)))
    read = read_total(total.signed())
    assert (read.wrapped, read.others.tolist()) == (wraps, [-2.5])
    assert wraps or read.update[place] == 100 + value


def test_random_rounding_has_no_bias_and_no_number_is_too_large_in_silence():
    values = torch.full((100_000,), -0.3, dtype=torch.float64)
    assert to_integers(values, torch.Generator().manual_seed(0)).double().mean() == pytest.approx(-0.3, abs=0.005)
    for value in (1e18, float("nan")):
        with pytest.raises(OutOfRange):
            to_integers(torch.tensor([0, value], dtype=torch.float64))


def test_thresholds_pass_only_if_no_two_groups_can_each_meet_them():
    for sites, threshold, colluders in itertools.product(range(3, 9), range(2, 9), range(5)):
        honest = sites - colluders
        splits = any(min(size, honest - size) + colluders >= threshold for size in range(honest + 1))
        sound = threshold <= sites and threshold - colluders >= 2 and not splits
        assert (not Thresholds(sites=sites, threshold=threshold, colluders=colluders, lying=True).flaw()) is sound


def test_a_roster_has_one_fingerprint_however_it_is_saved_and_another_after_any_change():
    one, other = "ab" * 32, "cd" * 32
    IdentityRoster(sites={"a": one, "b": other}).write(path := Path("roster.toml"))
    fingerprint = IdentityRoster.read(path).fingerprint
    path.write_text(f'# ours\r\n[sites]\r\nb = "{other.upper()} "\r\n"a" = \'{one}\'', encoding="utf-16")
    assert IdentityRoster.read(path).fingerprint == fingerprint
    assert IdentityRoster(sites={"a": other, "b": one}).fingerprint != fingerprint
    for text, named in {f'a = "{one}"\nb = "{one}"': "'a' and 'b'", 'a = "ab"': "sites.a"}.items():
        path.write_text(f"[sites]\n{text}")
        with raises("bad-roster", named, kind=UsageError):
            IdentityRoster.read(path)
