"""What the server and the simulated sites keep in a GPU's memory."""

import pytest
import torch
from torch import nn

from tests.support.pretended_gpus import ON_GPU, pretended_gpus
from tests.support.runs import FEDBUFF, blobs, same_bits, simulate, weights
from tests.support.tasks import CLASSES, WIDTH, Blobs
from umbel.experiment import load_experiment
from umbel.tasks.context import ModelContext

FIRST_GPU = torch.device("cuda", 0)
FROZEN = {"task.model": "frozen", "rounds": 1, "task.each": 2}
BUILT = []


class Watched(Blobs):
    """Keeps each model that it builds."""

    def build_model(self):
        BUILT.append(super().build_model())
        return BUILT[-1]


class TiedBuffers(Blobs):
    def build_model(self):
        model = nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, CLASSES))
        model[1].register_buffer("mean", model[0].running_mean)
        return model


def held_bytes(tensors):
    return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values())


def test_a_simulation_holds_its_frozen_weights_once_and_shares_them_with_no_other():
    BUILT.clear()
    with pretended_gpus():
        simulate(ON_GPU | FROZEN | {"task.name": Watched})
        frozen = [model[0].weight for model in BUILT if model[0].weight.is_cuda]
        assert len(frozen) > 1
        assert held_bytes(frozen) == frozen[0].nbytes
        config = load_experiment(blobs(FROZEN)).config
        contexts = [ModelContext(config, FIRST_GPU, loaded={}) for _ in range(2)]
        assert held_bytes(context.model[0].weight for context in contexts) == 2 * frozen[0].nbytes


def test_a_resting_model_gives_up_its_memory_until_it_is_written(monkeypatch):
    monkeypatch.setattr("umbel.tasks.context.LARGE_BYTES", 0)
    with pretended_gpus():
        context = ModelContext(load_experiment(blobs()).config, FIRST_GPU)
        first = context.initial
        context.rest()
        assert held_bytes(context.model.parameters()) == 4 * len(context.layout.shared)  # one zero for each
        context.layout.write(context.model, first)
        assert torch.equal(context.layout.read(context.model).vector, first.vector)


@pytest.mark.parametrize(
    "changes",
    [
        {"clients.count": 4, "clients.holdout": 0.3, "evaluate.sites": True, "task.model": "tied"},
        pytest.param({"algorithm.name": "ditto", "downlink.codec": "topk"}, marks=pytest.mark.slow),
        pytest.param(FEDBUFF, marks=pytest.mark.slow),
    ],
    ids=["vectorised", "ditto", "fedbuff"],
)
def test_resting_changes_no_result(changes, monkeypatch):
    changes = ON_GPU | {"rounds": 2, "task.each": 2} | changes
    with pretended_gpus():
        usual = simulate(changes)
        monkeypatch.setattr("umbel.tasks.context.LARGE_BYTES", 0)
        sparing = simulate(changes)
    assert same_bits(weights(sparing.folder), weights(usual.folder))
    assert sparing.metrics[-1]["test_loss"] == usual.metrics[-1]["test_loss"]


def test_a_tied_buffer_stays_one_tensor_so_that_a_server_on_the_cpu_accepts_the_site():
    config = load_experiment(blobs({"task.name": TiedBuffers})).config
    with pretended_gpus():
        site = ModelContext(config, FIRST_GPU)
        assert site.model[1].mean is site.model[0].running_mean
        assert site.model[1].mean.is_cuda
    assert site.fingerprint == ModelContext(config, torch.device("cpu")).fingerprint
