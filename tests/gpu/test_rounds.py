"""Each kind of round runs and resumes on a pretended GPU, and gives what it gives on the CPU."""

import pytest
import torch

import umbel
from tests.support import tables
from tests.support.backends import watching_the_plain_loop
from tests.support.pretended_gpus import ON_GPU, pretended_gpus
from tests.support.runs import (
    CLIENT_DP,
    EXAMPLE_DP,
    FEDBUFF,
    LATTICE,
    PROVIDER_DP,
    QUAFL,
    SEEDED,
    UPDATE_CODECS,
    simulate,
    untimed,
    weights,
)
from tests.support.secure import DISTRIBUTED, SECURE
from tests.support.tasks import Blobs
from umbel.algorithms import ALGORITHMS


class OwnOptimiser(Blobs):
    def build_optimizer(self, model, lr):
        return torch.optim.Adam(model.parameters(), lr)


SMALL = {"rounds": 2, "task.groups": 12, "task.each": 2, "clients.count": 4, "simulation.engine": "local"}
PAIR = {"clients.count": 2, "task.groups": 4}
BUFFERS = {"task.model": "tied"}
SCORED = {"clients.holdout": 0.3, "evaluate.sites": True}
KINDS = {
    "sync": BUFFERS | SCORED | {"evaluate.validation": 0.2, "strategy.optimizer": "adam", "strategy.lr": 0.01},
    "fedbuff": FEDBUFF | BUFFERS,
    "quafl": QUAFL | LATTICE | BUFFERS,
    "secure-sum": SECURE | BUFFERS | SCORED,
    "client-privacy": CLIENT_DP | SEEDED | {"privacy.clip_quantile": 0.5, "privacy.noise_multiplier": 0.1},
    "provider-privacy": PROVIDER_DP | SEEDED,
    "example-privacy": EXAMPLE_DP | SEEDED | {"clients.count": 2},
    "own-query": {"query.name": "tests.support.input_mean:InputMean"},
}
MORE_KINDS = {
    "secure-rotation": SECURE | {"uplink.codec": "rotation"},
    "distributed-noise": PROVIDER_DP | SEEDED | DISTRIBUTED | {"privacy.accountant": "rdp"},
    "correlated-noise": CLIENT_DP | SEEDED | {"privacy.noise": "correlated", "clients.per_round": 2},
    "patches": BUFFERS | {"uplink.codec": "topk", "downlink.codec": "sign", "clients.per_round": 2},
    "own-optimiser": {"task.name": OwnOptimiser, "train.keep_optimizer": True},
    "lora": {"lora.rank": 2, "strategy.aggregate": "lora-svd"},
    "attacked": BUFFERS | {"faults.kind": "backdoor", "faults.share": 0.25, "strategy.aggregate": "median"},
    "power-of-choice": {"clients.selection": "power-of-choice", "clients.per_round": 2},
    **{name: PAIR | BUFFERS | {"algorithm.name": name} for name in ALGORITHMS.builtin if name != "fedavg"},
    **{name: PAIR | {"uplink.codec": name} for name in UPDATE_CODECS if name != "none"},
}
MORE_KINDS["3sfc"] |= {"uplink.steps": 1}
MORE_KINDS["fedsynth"] |= {"uplink.steps": 1, "uplink.batches": 1}
MORE_KINDS["qsgd"] |= {"uplink.bits": 16}  # a GPU has a generator of its own for the random rounding


def assert_same_result(on_gpu, on_cpu):
    torch.testing.assert_close(weights(on_gpu.folder), weights(on_cpu.folder), atol=1e-5, rtol=0)
    assert untimed(on_gpu.metrics) == [pytest.approx(line, abs=1e-4) for line in untimed(on_cpu.metrics)]


@pytest.mark.parametrize("kind", [*KINDS, *(pytest.param(kind, marks=pytest.mark.slow) for kind in MORE_KINDS)])
def test_a_resumed_run_gives_what_the_cpu_does(kind):
    changes = SMALL | (KINDS | MORE_KINDS)[kind]
    with pretended_gpus():
        resumed = umbel.resume(simulate(changes | ON_GPU | {"rounds": 1}), overrides={"rounds": 2})
    assert_same_result(resumed, simulate(changes))


@pytest.mark.parametrize(
    "changes",
    [
        BUFFERS | {"train.momentum": 0.5},
        pytest.param(PROVIDER_DP | SEEDED | {"clients.count": 1, "task.groups": 24}, marks=pytest.mark.slow),
        pytest.param(EXAMPLE_DP | SEEDED | {"clients.count": 1}, marks=pytest.mark.slow),
    ],
    ids=["sites", "providers", "examples"],
)
def test_both_backends_run_and_agree(changes, monkeypatch):
    with pretended_gpus(), watching_the_plain_loop() as one_by_one:
        vectorised = simulate(SMALL | ON_GPU | changes)
        assert not one_by_one
        monkeypatch.setattr("umbel.simulation.engines.choose_backend", lambda *_: None)
        plain = simulate(SMALL | ON_GPU | changes)
        assert one_by_one
    assert_same_result(vectorised, plain)


@pytest.mark.slow
def test_a_trained_model_is_scored_and_adapted_as_on_the_cpu():
    def scores(changes):
        epochs = {"adapt.epochs": 1, "adapt.alone_epochs": 1, "adapt.fisher_examples": 2}
        result = simulate(
            SMALL | BUFFERS | epochs | {"rounds": 1, "clients.count": 1, "clients.holdout": 0.4} | changes
        )
        adapted = umbel.adapt(result)["sites"]["site-0"]["scores"]
        return [adapted, *(umbel.evaluate(result, **which) for which in ({}, {"sites": True}, {"site": "site-0"}))]

    with pretended_gpus():
        on_gpu = scores(ON_GPU)
    assert on_gpu == [pytest.approx(each, abs=1e-5) for each in scores({})]


@pytest.mark.parametrize("changes", [{}, pytest.param(SECURE, marks=pytest.mark.slow)], ids=["plain", "secure"])
def test_a_tables_statistics_are_those_of_the_cpu(changes):
    path = tables.write_table("study.csv", tables.study())
    with pretended_gpus():
        on_gpu = umbel.stats(tables.experiment(path, changes | ON_GPU))
    assert on_gpu == umbel.stats(tables.experiment(path, changes | {"train.device": "cpu"}))
