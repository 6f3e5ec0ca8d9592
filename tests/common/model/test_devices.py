"""Choosing a GPU."""

import pytest
import torch

from tests.support.errors import logged, raises
from tests.support.runs import blobs, simulate
from umbel.common.model.devices import pick_device, server_device, usable_cards
from umbel.experiment import load_experiment
from umbel.tasks.context import ModelContext

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture
def old_driver(monkeypatch):
    """With a driver that is too old, PyTorch counts the cards and can't use them."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    usable_cards.cache_clear()
    yield
    usable_cards.cache_clear()


def test_auto_warns_of_an_old_driver_and_trains_on_the_cpu(old_driver, caplog):
    assert len(simulate({"train.device": "auto"}).metrics) == 3
    assert len(logged(caplog, "gpu-unusable")) == 1
    with raises("too-few-gpus", "train.device=cpu"):
        pick_device("cuda")


def test_the_server_takes_the_card_that_the_sites_are_given(monkeypatch):
    current = []
    monkeypatch.setattr("umbel.common.model.devices.usable_cards", lambda: 2)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    assert [str(server_device(name)) for name in ("cuda:1", "cuda:5", "cpu")] == ["cuda:1", "cuda:0", "cpu"]
    assert current == [1, 0]


def test_several_gpus_are_refused_on_the_cpu():
    with raises("no-gpu", "train.gpus=1"):
        simulate({"train.gpus": 2})


@needs_cuda
@pytest.mark.parametrize("codec", ["qsgd", "topk", "sign", "lowrank"])
def test_a_patch_gives_the_same_bits_on_the_cpu_and_with_cuda(codec):
    config = load_experiment(blobs({"downlink.codec": codec})).config
    server, site = (ModelContext(config, torch.device(name)) for name in ("cpu", "cuda:0"))
    for seed in range(20):
        change = torch.randn(server.layout.size, generator=torch.Generator().manual_seed(seed))
        patch = server.downlink.encode(change, server.patch_context(server.initial.vector, 1))
        assert torch.equal(*(each.patched(each.initial.vector, patch, 1).cpu() for each in (server, site)))
