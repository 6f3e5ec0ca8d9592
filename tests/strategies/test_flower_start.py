"""Flower's own loop, Grid and simulation runtime drive an Umbel strategy, with nothing of Flower replaced."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import umbel
from tests.support.runs import ROOT, same_bits, weights, write_experiment

# The sites and the server each keep state, and a site that has skipped a round needs several patches.
STATEFUL = {
    "algorithm.name": "scaffold",
    "clients.per_round": 2,
    "clients.holdout": 0.3,
    "uplink.codec": "topk",
    "uplink.error_feedback": False,
    "downlink.codec": "qsgd",
    "strategy.momentum": 0.5,
    "evaluate.sites": True,
}
MASKED = {"secure_aggregation.enabled": True, "rounds": 2}  # one round takes several exchanges of messages


@pytest.mark.parametrize("changes", [STATEFUL, pytest.param(MASKED, marks=pytest.mark.slow)], ids=["clear", "masked"])
def test_flowers_own_start_gives_the_weights_and_metrics_of_simulate(changes):
    file = write_experiment(changes | {"train.accumulate": 2})  # which keeps `simulate` to the plain loop too
    program = [sys.executable, "-m", "tests.support.flower_start", file, str(Path("run").resolve())]
    done = subprocess.run(program, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, timeout=400)
    assert done.returncode == 0, done.stderr.decode()
    expected = umbel.simulate(file)
    assert same_bits(weights("run", "started.safetensors"), weights(expected.folder))
    rounds = json.loads(Path("run/started.json").read_text())
    for found, line in zip(rounds, expected.metrics, strict=True):
        assert found.items() <= line.items()
        assert ("train_loss" in found, "site_test_accuracy" in found) == (True, "evaluate.sites" in changes)
