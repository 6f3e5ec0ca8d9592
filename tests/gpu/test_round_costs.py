"""What a simulated round asks of a GPU: few waits however many sites train, and no copy of any site's update."""

import pytest
import torch
from safetensors.torch import save_file

import umbel
from benchmarks.own_task import OwnTask
from tests.support.pretended_gpus import ON_GPU, pretended_gpus
from tests.support.runs import CLIENT_DP

MODEL_BYTES = 4 * 199_210
EXAMPLE_BYTES = 4 * 784 + 8
EACH = 20  # examples at a site


@pytest.fixture
def last_round(tmp_path):
    """Return a function that counts what the benchmarks' MLP asks of a GPU in one whole round, with its checkpoint."""
    count = 40
    save_file({"pixels": torch.randn(count * EACH, 784), "labels": torch.arange(count * EACH) % 10}, tmp_path / "data")

    def run(cohort, changes=None):
        table = {
            "rounds": 3,
            "task": {"name": OwnTask, "path": str(tmp_path / "data")},
            "clients": {"count": count, "per_round": cohort},
            "train": {"batch_size": 10},
            "evaluate": {"central": False},
        }
        rounds = []
        with pretended_gpus(counting=True) as gpus:
            umbel.simulate(table, overrides=ON_GPU | (changes or {}), on_round=lambda *_: rounds.append(gpus.take()))
        return rounds[-1]

    return run


@pytest.mark.parametrize("changes", [{}, {"algorithm.name": "fedprox"}], ids=["fedavg", "fedprox"])
def test_a_round_waits_a_few_times_and_copies_only_the_batches_and_two_models(changes, last_round):
    few, many = last_round(8, changes), last_round(40, changes)
    assert few.waits.total() == many.waits.total() <= 5
    assert few.kernels.total() == many.kernels.total()
    scalars = 40 * 16  # each site's loss, weight and check for finite numbers
    assert many.bytes_up.total() + many.bytes_down.total() <= 40 * EACH * EXAMPLE_BYTES + 2 * MODEL_BYTES + scalars


def test_clipping_adds_no_wait_and_no_copy_for_each_site(last_round):
    counts = last_round(36, CLIENT_DP)
    assert counts.waits.total() <= 10
    assert counts.bytes_down.total() < 4 * MODEL_BYTES  # with the noised sum in float64, which the ledger hashes
