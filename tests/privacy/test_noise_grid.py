"""Seeded noise takes the arithmetic of secret noise, so that seeded tests check what production runs."""

import torch

from umbel.privacy.config import PrivacyConfig
from umbel.privacy.mechanism import Mechanism, PrivateSum
from umbel.privacy.randomness import SecureGenerator


def test_a_seeded_release_lies_on_the_public_grid():
    privacy = PrivacyConfig(unit="client", clip=1, noise_multiplier=1, seeded=True)
    total = PrivateSum(Mechanism.of(privacy, sample_rate=1, divisor=1), SecureGenerator(bytes(32), ""), torch.zeros(99))
    total.add(torch.full((99,), 0.01))
    steps = total.result() * 2**20
    assert torch.equal(steps, steps.round())
