"""How many copies of a large model a process holds at its peak, counted by the kernel."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import umbel
from tests.support.runs import FEDBUFF, LATTICE, QUAFL, same_bits, simulate, weights

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def test_a_simulated_round_holds_at_most_seven_copies(monkeypatch):
    # This has glibc give freed tensors back at once. Holes in its heap would add up to two copies, by chance.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "131072")
    command = [sys.executable, "-m", "benchmarks.large", "local", "--megabytes=100"]
    done = subprocess.run(command, cwd=Path(umbel.__file__).parents[1], capture_output=True, text=True, check=True)
    copies = round(float(done.stdout.split("|")[-2]))
    assert 4 < copies <= 7  # the weights, their sum in float64 and an update are 4


@pytest.mark.parametrize(
    "changes",
    [
        {"evaluate.sites": True, "clients.holdout": 0.3, "task.model": "personal"},
        {"uplink.codec": "topk", "downlink.codec": "qsgd", "algorithm.name": "scaffold"},
        {"uplink.codec": "3sfc"},
        {"algorithm.name": "ditto", "clients.holdout": 0.3},
        FEDBUFF,
        QUAFL | LATTICE,
    ],
    ids=str,
)
def test_nothing_reads_the_weights_that_a_large_model_has_given_up(changes, monkeypatch):
    def spoil(tensors):
        for tensor in tensors:
            tensor.data.fill_(torch.nan)

    usual = simulate(changes)
    monkeypatch.setattr("umbel.tasks.context.LARGE_BYTES", 0)
    monkeypatch.setattr("umbel.tasks.context.release", spoil)
    sparing = simulate(changes)
    assert same_bits(weights(sparing.folder), weights(usual.folder))
    assert sparing.metrics[-1]["test_loss"] == usual.metrics[-1]["test_loss"]
