"""Correlated noise: its matrix, its cost, and the limits on which that cost rests."""

import itertools
import shutil
from collections import defaultdict

import numpy as np
import pytest
import torch
from scipy.linalg import toeplitz

import umbel
from tests.support.conflicts import conflict
from tests.support.errors import raises
from tests.support.runs import CLIENT_DP, SEEDED, participation, same_bits, simulate, weights
from umbel.privacy.accounting import epsilon
from umbel.privacy.banded import BandedSum, Limits
from umbel.privacy.ledger import Ledger
from umbel.privacy.mechanism import Mechanism
from umbel.privacy.randomness import SecureGenerator
from umbel.server.folder import RunFolder

CORRELATED = CLIENT_DP | {"privacy.noise": "correlated", "clients.count": 6, "clients.per_round": 2}


def matrix(limits, rounds):
    return toeplitz(np.pad(limits.coefficients, (0, rounds))[:rounds], np.zeros(rounds))


def turns(folder):
    found = defaultdict(list)
    for row in participation(folder / "coordinator-only"):
        found[row["site"]].append(int(row["round"]))
    return sorted(found.values())


def test_the_published_sensitivity_and_epsilon():
    assert Limits(10, 10).squared_sensitivity(100) ** 0.5 == pytest.approx(4.2324, abs=1e-4)
    given = {"noise": "correlated", "separation": 10, "rounds": 100, "delta": 1e-5}
    assert umbel.privacy(noise_multiplier=5, **given)["epsilon"] == pytest.approx(3.613, rel=3e-3)
    assert umbel.privacy(epsilon=3.613, **given)["noise_multiplier"] == pytest.approx(5, rel=3e-3)


@pytest.mark.parametrize("limits", [Limits(2), Limits(3), Limits(3, 2), Limits(4, 1), Limits(40)], ids=str)
@pytest.mark.parametrize("rounds", [1, 7, 9])
def test_the_sensitivity_is_that_of_the_worst_of_all_allowed_turns(limits, rounds):
    allowed = [
        list(chosen)
        for count in range(1, 1 + (limits.participations or rounds))
        for chosen in itertools.combinations(range(rounds), count)
        if all(np.diff(chosen) >= limits.separation)
    ]
    worst = max(np.square(matrix(limits, rounds)[:, chosen].sum(1)).sum() for chosen in allowed)
    assert limits.squared_sensitivity(rounds) == pytest.approx(worst)


def test_the_noise_is_white_once_the_matrix_is_applied_and_its_running_sum_has_the_published_error():
    mechanism = Mechanism(clip=1, noise_multiplier=4.2324, sample_rate=1, divisor=1)
    generator, state = SecureGenerator(bytes(32), ""), {}
    sums = (BandedSum(mechanism, generator, torch.zeros(20_000), Limits(10), state) for _ in range(100))
    noise = np.stack([each.result() for each in sums])
    assert np.abs(np.cov(matrix(Limits(10), 100) @ noise / 4.2324) - np.eye(100)).max() < 0.05
    assert np.sqrt(np.square(noise.cumsum(0)).mean()) == pytest.approx(9.611, rel=0.01)


def test_the_limits_and_the_noise_outlast_resumes_and_a_longer_run_pays_more():
    changes = CORRELATED | SEEDED | {"privacy.participations": 2, "rounds": 8}
    whole = simulate(changes)
    folder = simulate(changes | {"rounds": 2}).folder
    resumed = [umbel.resume(folder, overrides={"rounds": rounds}) for rounds in (4, 8)][-1]
    assert same_bits(weights(whole.folder), weights(folder))
    assert turns(folder) == [[1, 4], [1, 4], [2, 5], [2, 5], [3, 6], [3, 6]]
    spent = [line["epsilon"] for line in resumed.metrics]
    assert spent[:6] == sorted(set(spent))
    lifetime = epsilon(Ledger(RunFolder(folder).ledger_path).spent(), delta=1e-5)
    assert lifetime == pytest.approx(spent[-1], rel=5e-3)


def test_a_run_that_is_made_longer_stops_at_its_epsilon():
    folder = simulate(CORRELATED | {"privacy.noise_multiplier": None, "privacy.epsilon": 4.0, "rounds": 3}).folder
    result = umbel.resume(folder, overrides={"rounds": 9})
    assert (len(result.metrics), "budget" in result.stopped) == (3, True)
    assert "even if they know who took part" in result.guarantee


def test_a_round_that_was_released_and_not_committed_is_never_drawn_again(monkeypatch):
    folder = simulate(CORRELATED | {"rounds": 2}).folder
    seen = []

    def crash(self, path, state, accepted):
        seen.append(state["weights"]["vector"])
        raise OSError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "write_checkpoint", crash)
        for _ in range(2):
            with pytest.raises(umbel.RunError):
                umbel.resume(folder, overrides={"rounds": 4})
    assert torch.equal(*seen)
    umbel.resume(folder)
    assert turns(folder) == [[1, 4], [1, 4], [2], [2], [3], [3]]
    assert Ledger(RunFolder(folder).ledger_path).spent().total() == 4


@pytest.mark.parametrize("names", [["server"], ["server", "release"]])
def test_an_older_checkpoint_is_refused(names, tmp_path):
    folder = simulate(CORRELATED | {"rounds": 1}).folder
    shutil.copytree(folder / "checkpoint", tmp_path / "old")
    umbel.resume(folder, overrides={"rounds": 3})
    for name in names:
        shutil.copy(tmp_path / "old" / f"{name}.safetensors", folder / "checkpoint")
    with raises("correlated-noise-rolled-back", "release.safetensors"):
        umbel.resume(folder)


@pytest.mark.parametrize("changes", [{"clients.per_round": 6}, {"privacy.separation": 4}])
def test_a_rota_that_gives_no_rest_or_cannot_be_filled_is_refused(changes):
    with conflict("correlated-noise-needs-more-sites"):
        simulate(CORRELATED | changes)
