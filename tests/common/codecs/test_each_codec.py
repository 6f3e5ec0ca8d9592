"""Each codec against an independent statement of what it sends."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector

from tests.common.codecs.test_every_codec import context_for, noise
from tests.support.errors import raises
from umbel import WireError
from umbel.common.codecs import CODECS
from umbel.common.codecs.base import cosine
from umbel.common.codecs.packing import pack, pack_positions, unpack, unpack_positions
from umbel.common.wire.binary import Reader


def through(name, update, context, **options):
    codec = CODECS.builtin[name](**options)
    payload = codec.encode(update, context)
    return codec.decode(payload, context), len(payload)


def top_mask(values, count):
    return values.abs() >= values.abs().sort(descending=True).values[count - 1]


@given(st.integers(1, 33), st.integers(0, 70))
def test_bits_are_packed_tightly_and_come_back(bits, count):
    values = torch.randint(2**bits, (count,), generator=torch.Generator().manual_seed(count))
    raw = pack(values, bits)
    assert unpack(Reader(raw), count, bits).tolist() == values.tolist()
    assert len(raw) <= count * bits / 8 + 3


@given(st.sets(st.integers(0, 4999), min_size=1, max_size=300))
def test_positions_come_back(chosen):
    raw = pack_positions(torch.tensor(sorted(chosen)), 5000)
    assert unpack_positions(Reader(raw), len(chosen), 5000).tolist() == sorted(chosen)


def test_positions_cost_little_more_than_their_entropy():
    positions = torch.randperm(10**6, generator=torch.Generator().manual_seed(0))[: 10**4].sort().values
    entropy_bits = -(0.01 * math.log2(0.01) + 0.99 * math.log2(0.99)) * 10**6
    assert len(pack_positions(positions, 10**6)) * 8 < 1.02 * entropy_bits


def test_a_position_past_the_end_is_refused():
    with raises("position-out-of-range", kind=WireError):
        unpack_positions(Reader(pack_positions(torch.tensor([3, 100]), 100)), 2, 100)


@pytest.mark.parametrize("sizes", [(30, 20), (1500, 400)], ids=["small", "sampled-threshold"])
def test_the_sparse_codecs_pick_exactly_the_largest(sizes):
    context = context_for(*sizes)
    update = noise(context)
    mask = top_mask(update, round(0.05 * len(update)))
    assert torch.equal(through("topk", update, context, fraction=0.05)[0], update * mask)
    ternary = update.sign() * mask * update[mask].abs().mean()
    torch.testing.assert_close(through("ternary", update, context, fraction=0.05)[0], ternary)
    stc = torch.where(mask, update, update.sign() * update[~mask].abs().mean())
    torch.testing.assert_close(through("stc", update, context, fraction=0.05)[0], stc)


def test_topk_by_tensor_leaves_no_tensor_out():
    context = context_for(30, 20)
    update = noise(context)
    parts = [part * top_mask(part, max(1, round(0.1 * len(part)))) for part in update.split(context.layout.sizes)]
    assert torch.equal(through("topk", update, context, fraction=0.1, scope="tensor")[0], torch.cat(parts))


def test_sign_and_qsgd_take_their_bits_and_no_more():
    context = context_for(100, 50)
    update = noise(context)
    decoded, size = through("sign", update, context)
    expected = [part.sign() * part.abs().mean() for part in update.split(context.layout.sizes)]
    torch.testing.assert_close(decoded, torch.cat(expected))
    assert size == math.ceil(len(update) / 8) + 4 * 4
    decoded, size = through("qsgd", update, context, bits=5)
    assert (decoded - update).abs().max() <= (update.max() - update.min()) / 31
    assert size <= len(update) * 5 / 8 + 4 * 8 + 2


@pytest.mark.parametrize("rank", [1, 3])
def test_lowrank_is_near_the_dense_svds_best(rank):
    context = context_for(60, 1, 40)
    generator = torch.Generator().manual_seed(1)
    matrix = (torch.randn(40, 8, generator=generator) * 0.6 ** torch.arange(8)) @ torch.randn(
        8, 60, generator=generator
    )
    decoded, size = through("lowrank", matrix.flatten(), context, rank=rank, bits=8)
    assert (decoded - matrix.flatten()).norm() <= 1.01 * torch.linalg.svdvals(matrix)[rank:].norm()
    assert size == rank * (40 + 60 + 1) + 4


def test_lowrank_carries_a_bias_as_a_column_of_its_matrix():
    model, inputs = nn.Linear(30, 20), torch.ones(1, 30)
    context = context_for()
    context = type(context)(layout=type(context.layout)(model), model=model, reference=context.reference)
    update = parameters_to_vector(torch.autograd.grad(model(inputs).square().sum(), list(model.parameters())))
    decoded, size = through("lowrank", update, context, rank=1, bits=8)
    assert cosine(decoded, update) > 0.999
    assert size == 20 + 31 + 5


def test_3sfc_finds_a_single_examples_gradient_and_leaves_the_model_alone():
    context = context_for(20, 10)
    before = copy.deepcopy(context.model.state_dict())
    loss = cross_entropy(context.model(noise(context)[None, :20]), torch.tensor([2]))
    update = -0.3 * parameters_to_vector(torch.autograd.grad(loss, list(context.model.parameters())))
    decoded, size = through("3sfc", update, context, samples=1, steps=20)
    assert cosine(decoded, update) > 0.98
    assert abs(float((update - decoded) @ decoded)) < 1e-4 * float(update @ update)  # the least-squares scale
    assert size == 4 + (4 + 20) + 2 * 4
    torch.testing.assert_close(context.model.state_dict(), before, rtol=0, atol=0)


def test_a_synthetic_message_is_decoded_without_tf32_and_the_setting_is_put_back():
    context, codec = context_for(20, 10), CODECS.builtin["3sfc"](steps=1)
    payload = codec.encode(noise(context), context)
    before, seen = torch.backends.cudnn.conv.fp32_precision, []
    context.model.register_forward_hook(lambda *_: seen.append(torch.backends.cudnn.conv.fp32_precision))
    codec.decode(payload, context)
    assert (set(seen), before, torch.backends.cudnn.conv.fp32_precision) == ({"ieee"}, "tf32", "tf32")


def test_fedsynth_replays_each_step_as_plain_sgd_would():
    context, codec = context_for(), CODECS.builtin["fedsynth"](batches=5, replay_lr=0.5)
    inputs, labels = (10 * tensor.detach() for tensor in codec.noise(context))
    model = copy.deepcopy(context.model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for batch, targets in zip(inputs.split(1), labels.split(1), strict=True):
        optimizer.zero_grad()
        cross_entropy(model(batch), targets).backward()
        optimizer.step()
    moved = parameters_to_vector(model.parameters()) - context.reference.vector
    torch.testing.assert_close(codec.expand(inputs, labels, context), moved)


def test_fedsynths_search_lowers_the_real_loss():
    context = context_for()

    def loss_after(inputs, labels):
        model = copy.deepcopy(context.model)
        moved = context.reference.vector + codec.expand(inputs.detach(), labels.detach(), context)
        nn.utils.vector_to_parameters(moved.detach(), model.parameters())
        return float(context.real_loss(model).detach())

    codec = CODECS.builtin["fedsynth"](batches=5, replay_lr=0.1, steps=30, lr=0.1)
    assert loss_after(*codec.fit(noise(context), 1.0, context)) < 0.8 * loss_after(*codec.noise(context))
