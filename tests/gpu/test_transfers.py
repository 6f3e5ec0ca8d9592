"""A model's tensors travel between the host and a GPU in a few pieces, however many the model has."""

import pytest
import torch
from torch import nn

from tests.support.pretended_gpus import pretended_gpus
from umbel.common.model.buffers import buffer_changes, move_buffers
from umbel.common.model.layout import Layout, Weights, digest
from umbel.common.wire.binary import Reader


def model_of(blocks):
    """Its parameters change their dtype from layer to layer, and its buffers have three dtypes and odd sizes."""
    model = nn.Sequential(*(layer for _ in range(blocks) for layer in (nn.Linear(3, 3).bfloat16(), nn.BatchNorm1d(3))))
    for layer in model[1::2]:
        layer(torch.randn(4, 3))
        layer.register_buffer("mask", torch.rand(3) < 0.5)
    return model


def raw(tensors):
    return b"".join(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes() for tensor in tensors)


def costs(blocks):
    """Return the waits and the kernels of each step of a model's way to a site and back."""
    found = {}
    with pretended_gpus(counting=True) as gpus:
        device = torch.device("cuda", 0)
        model = model_of(blocks)
        layout = Layout(model)
        on_host = layout.read(model)
        model.to(device)

        def count(name, work, *arguments):
            gpus.take()
            result = work(*arguments)
            counts = gpus.take()
            found[name] = counts.waits.total(), counts.kernels.total()
            return result

        weights = count("read", layout.read, model)
        count("write", layout.write, model, weights)
        count("to", on_host.to, device)
        count("digest", layout.digest, weights)
        count("unpack_vector", layout.unpack_vector, Reader(count("pack", layout.pack_vector, weights.vector), device))
        packed = count("pack_buffers", layout.pack_buffers, weights.buffers)
        buffers = count("unpack_buffers", layout.unpack_buffers, Reader(packed, device))
        count("move_buffers", move_buffers, buffers, count("changes", buffer_changes, buffers, weights.buffers))
    found["pack"] = found["pack"][0]  # each change of dtype among the parameters takes a cast
    return found


def test_waits_and_kernels_do_not_grow_with_the_number_of_tensors():
    assert costs(2) == costs(6)


@pytest.mark.parametrize("gpu", [False, True])
def test_the_bytes_are_those_of_each_tensor_in_turn_and_come_back_whole(gpu):
    with pretended_gpus():
        device = torch.device("cuda:0" if gpu else "cpu")
        model, other = model_of(2).to(device), model_of(2).to(device)
        layout = Layout(model)
        weights = layout.read(model)
        packed = bytes(layout.pack_vector(weights.vector)) + layout.pack_buffers(weights.buffers)
        assert packed == raw([*model.parameters(), *model.buffers()])
        assert layout.digest(weights) == digest([raw([weights.vector, *model.buffers()])])
        reader = Reader(packed, device)
        layout.write(other, Weights(layout.unpack_vector(reader), layout.unpack_buffers(reader)))
        assert raw([*other.parameters(), *other.buffers()]) == packed
