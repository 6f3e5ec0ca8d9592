"""A codec's `round_trips` gives the tensors, sizes and state that its real messages give."""

import math
from dataclasses import replace
from typing import ClassVar

import pytest
import torch
from torch import nn

from tests.support.errors import raises
from umbel.common.codecs import CODECS, Codec, LinearCodec, SyntheticShape
from umbel.common.codecs.base import NotFinite, cosines
from umbel.common.codecs.channel import Channel
from umbel.common.codecs.dense import Dense
from umbel.common.codecs.random_k import RandomK
from umbel.common.codecs.topk import TopK
from umbel.common.config.schema import LinkConfig
from umbel.common.model.layout import Layout
from umbel.common.seeding import seeded_globals

SPARSE = [{}, {"fraction": 1.0}, {"fraction": 0.3, "scope": "tensor"}]
OPTIONS = {
    "topk": SPARSE,
    "stc": SPARSE,
    "ternary": SPARSE,
    "qsgd": [{}, {"bits": 1}, {"bits": 3, "scale": "norm"}, {"bits": 11}],
    "subset": [{"tensors": ("0",)}],
    "3sfc": [{"steps": 1}],
    "fedsynth": [{"steps": 1, "batches": 1}],
}
CASES = [
    pytest.param(kind(**options), id=f"{name}{options or ''}")
    for name, kind in CODECS.builtin.items()
    for options in OPTIONS.get(name, [{}])
]
F32, F64 = torch.float32, torch.float64
TENSORS = {
    "one-entry": [((1,), F32)],
    "odd": [((37, 61), F32), ((0,), F32), ((13,), F32)],
    "float64": [((37, 61), F64), ((5,), F32), ((13,), F64)],
    "half": [((9, 11), torch.float16), ((5,), F32), ((13,), torch.bfloat16)],
}


def model_of(tensors):
    return nn.ParameterList(nn.Parameter(torch.zeros(shape, dtype=dtype)) for shape, dtype in tensors)


def awkward_updates(layout, seed=0):
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(5, layout.size, generator=generator, dtype=layout.dtype)
    rows = [
        noise[0],
        (2 * noise[1]).round(),  # many ties, and zeros of both signs
        torch.zeros_like(noise[0]),
        torch.full_like(noise[0], -3),
        noise[2] * 1e-42,
        noise[3] * 1e30,
        noise[4].sign() * torch.finfo(layout.dtype).max,
        noise[0] * (torch.arange(layout.size) >= 0.995 * layout.size),  # fewer entries than are picked, at the end
        noise[1] * (1 + 1000 * (torch.arange(layout.size) % 61 == 0)),  # large wherever a sample looks
    ]
    return torch.stack(rows)


class Link:
    """A channel for one model, which keeps each site's codec state from round to round."""

    def __init__(self, codec, model):
        self.layout = Layout(model)
        self.reference = self.layout.read(model)
        shape = SyntheticShape((5,), 3)
        self.channel = Channel(codec, LinkConfig(), model=model, layout=self.layout, synthetic=shape, seed=3)
        self.states = {}

    def contexts(self, rounds):
        codec = self.channel.codec
        contexts = []
        for site, number in enumerate(rounds):
            state = self.states.setdefault(site, {})
            context = self.channel.context(self.reference, number, site, number=number, site=str(site), state=state)
            shared = codec.first_shared(context) if isinstance(codec, LinearCodec) else {}
            contexts.append(replace(context, shared=shared, real_loss=lambda forward: forward(torch.ones(2, 5)).sum()))
        return contexts


def assert_matches_real_messages(codec, model, batches):
    """Send each batch, a pair of updates and their rows' rounds, both ways. Return the number of finite messages."""
    batched, real = Link(codec, model), Link(codec, model)
    finite = 0
    for updates, rounds in batches:
        given, contexts = updates.clone(), batched.contexts(rounds)
        decoded, sizes = batched.channel.round_trips(given, contexts)
        assert torch.equal(given.view(torch.uint8), updates.view(torch.uint8))
        for row, context in enumerate(real.contexts(rounds)):
            message = codec.encode(updates[row], context)
            assert sizes[row] == len(message)
            assert torch.equal(contexts[row].generator.get_state(), context.generator.get_state())
            try:
                expected = codec.decode(message, context)
            except NotFinite:
                assert not decoded[row].isfinite().all()
            else:
                assert torch.equal(decoded[row].view(torch.uint8), expected.view(torch.uint8))
                finite += 1
        torch.testing.assert_close(batched.states, real.states, rtol=0, atol=0)
    return finite


def has_shortcut(codec):
    return type(codec).round_trips is not Codec.round_trips


@pytest.mark.parametrize("tensors", TENSORS.values(), ids=TENSORS)
@pytest.mark.parametrize("codec", [case for case in CASES if not case.values[0].synthetic])
def test_round_trips_equal_real_messages(codec, tensors):
    model = model_of(tensors)
    updates = awkward_updates(Layout(model))
    if codec.keyed:  # its step is a float32, so nothing larger can be decoded
        updates.clamp_(-1e38, 1e38)
    batches = [(updates, [1] * len(updates)), (updates[:1], [2]), (updates[:2], [3, 14])]
    assert assert_matches_real_messages(codec, model, batches) >= 10


@pytest.mark.parametrize("codec", [case for case in CASES if has_shortcut(case.values[0])])
def test_a_large_models_round_trips_equal_real_messages(codec):
    model = model_of([((513, 515), F32), ((7,), F32), ((3001,), F32)])
    updates = awkward_updates(Layout(model))[[0, 1, 7, 8]]  # more rows than a CPU takes at a time
    assert assert_matches_real_messages(codec, model, [(updates, [1] * 4)]) == 4


@pytest.mark.parametrize("codec", [case for case in CASES if case.values[0].synthetic])
def test_a_synthetic_codecs_round_trips_equal_real_messages(codec):
    with seeded_globals(0):
        model = nn.Linear(5, 3)
    assert assert_matches_real_messages(codec, model, [(awkward_updates(Layout(model))[:5], [1] * 5)]) == 5


@pytest.mark.parametrize("size", [3001, 140_001])
def test_topk_keeps_the_largest_entries_despite_ties_and_misleading_samples(size):
    link = Link(TopK(), model_of([((size,), F32)]))
    updates, count = awkward_updates(link.layout), round(0.01 * size)
    decoded = link.channel.round_trips(updates, link.contexts([1] * len(updates))).decoded
    assert ((decoded == updates) | (decoded == 0)).all()
    assert ((decoded != 0).sum(1) <= count).all()
    assert torch.equal(decoded.abs().topk(count).values, updates.abs().topk(count).values)


class Momentum(TopK):
    keeps_state: ClassVar[bool] = True

    def encode(self, update, context):
        context.state["momentum"] = update + 0.5 * context.state.get("momentum", 0)
        return super().encode(context.state["momentum"], context)


class Halving:
    def read(self, reader, context):
        return super().read(reader, context) / 2


class HalvedByMixin(Halving, Dense):
    pass


class Clipped(TopK):
    def decode(self, payload, context):
        return super().decode(payload, context).clamp(-1, 1)


class Reversed(RandomK):
    def project(self, update, context):
        return super().project(update.flip(0), context)


class Doubled(Dense):
    def lift(self, coefficients, context):
        return 2 * coefficients


class Grandchild(Momentum):
    pass


@pytest.mark.parametrize("kind", [Momentum, Grandchild, HalvedByMixin, Clipped, Reversed, Doubled])
def test_a_subclass_that_changes_the_messages_takes_no_shortcut(kind):
    model = model_of(TENSORS["odd"])
    batches = [(awkward_updates(Layout(model), seed)[:4], [seed] * 4) for seed in (1, 2, 3)]
    assert assert_matches_real_messages(kind(), model, batches) == 12
    assert not has_shortcut(kind())


def test_a_subclass_that_only_changes_a_default_keeps_the_shortcut():
    class Tenth(TopK):
        fraction: float = 0.1

    assert has_shortcut(Tenth())


class Unencoded(Dense):
    def encode(self, update, context):
        return update


class CountsInState(Dense):
    keeps_state: ClassVar[bool] = True

    def encode(self, update, context):
        if context.site == "1":
            context.state["count"] = 1
        return super().encode(update, context)


class CountsOnItself(Dense):
    _count: int = 0

    def encode(self, update, context):
        self._count += 1
        return super().encode(update, context)


class OneSize(Dense):
    def round_trips(self, updates, contexts):
        return updates, [4]


class NoSizes(Dense):
    def round_trips(self, updates, contexts):
        return updates


@pytest.mark.parametrize(
    ("kind", "code"),
    [
        (Unencoded, "not-bytes"),
        (CountsInState, "bad-state"),
        (CountsOnItself, "state-on-self"),
        (OneSize, "bad-round-trips"),
        (NoSizes, "bad-round-trips"),
    ],
)
def test_a_channel_names_the_mistake_in_a_users_codec(kind, code):
    link = Link(kind(), model_of(TENSORS["one-entry"]))
    with raises(code, kind.__name__):
        link.channel.round_trips(torch.ones(2, 1), link.contexts([1, 1]))


def plain_cosine(first, second):
    one, other = math.hypot(*first), math.hypot(*second)
    if not one or not other:
        return float(one == other)
    return math.fsum(a * b for a, b in zip(first, second, strict=True)) / one / other


def test_cosines_are_right_for_zero_tiny_and_huge_rows():
    rows = awkward_updates(Layout(model_of([((101,), F32)])))
    first, second = rows.repeat_interleave(len(rows), 0), rows.repeat(len(rows), 1)
    expected = list(map(plain_cosine, first.tolist(), second.tolist()))
    assert cosines(first, second).tolist() == pytest.approx(expected, abs=1e-6)
