"""The properties that a codec gets tested for by being registered."""

import contextlib
import random
import tracemalloc
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cross_entropy

from tests.support.runs import TESTED_APART, UPDATE_CODECS, simulate, simulate_through, traffic
from tests.support.sites import Line
from umbel import WireError
from umbel.client.records.store import SiteStore
from umbel.common.codecs import CODECS, CodecContext, SyntheticShape
from umbel.common.model.layout import Layout
from umbel.common.seeding import seeded_globals
from umbel.common.wire.frames import NO_TOKEN

# Settings to try beside each codec's defaults.
VARIANTS = {
    "topk": [{"fraction": 1.0}, {"fraction": 0.3, "scope": "tensor"}],
    "stc": [{"fraction": 1.0}],
    "qsgd": [{"bits": 1}, {"bits": 3, "scale": "norm"}, {"bits": 11}],
    "lowrank": [{"rank": 1, "bits": 1}, {"rank": 3, "bits": 12}, {"rank": 500}],
}
QUICK = {"3sfc": {"steps": 2}, "fedsynth": {"steps": 3, "batches": 3}}
NAMES = [name for name in CODECS.builtin if name not in TESTED_APART]
CASES = [
    pytest.param(kind(**QUICK.get(name, {}), **options), id=f"{name}{options or ''}")
    for name, kind in CODECS.builtin.items()
    if name in NAMES
    for options in [{}, *VARIANTS.get(name, [])]
]
every_codec = pytest.mark.parametrize("codec", CASES)


def context_for(inputs=9, hidden=7, classes=4, seed=0):
    with seeded_globals(0):
        model = nn.Sequential(nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, classes))
        model = model if hidden > 1 else nn.Linear(inputs, classes, bias=False)
        batch, labels = torch.randn(8, inputs), torch.randint(classes, (8,))
    layout = Layout(model)
    return CodecContext(
        layout=layout,
        model=model,
        reference=layout.read(model),
        synthetic=SyntheticShape((inputs,), classes),
        generator=torch.Generator().manual_seed(seed),
        real_loss=lambda forward: cross_entropy(forward(batch), labels),
    )


def noise(context, seed=0):
    return torch.randn(context.layout.size, generator=torch.Generator().manual_seed(seed))


@every_codec
@settings(max_examples=8)
@given(sizes=st.tuples(st.integers(1, 40), st.integers(1, 20), st.integers(2, 5)), power=st.integers(-8, 8))
def test_it_keeps_its_input_repeats_itself_and_does_no_harm(codec, sizes, power):
    update = noise(context_for(*sizes)) * 10.0**power
    given_update = update.clone()
    payload = codec.encode(given_update, context_for(*sizes))
    assert torch.equal(given_update, update)
    assert payload == codec.encode(update, context_for(*sizes))
    decoded = codec.decode(payload, replace(context_for(*sizes, seed=5), real_loss=None))
    assert decoded.shape == update.shape
    if not codec.lossy:
        assert torch.equal(decoded, update)
    elif not codec.unbiased:  # error feedback is stable only if the residual is no larger than the input
        assert (update - decoded).norm() <= update.norm() * 1.0001


@every_codec
@pytest.mark.parametrize("sizes", [(1, 1, 1), (9, 7, 4)], ids=["one-element", "small"])
@pytest.mark.parametrize("value", [0.0, -3.0, 1e30, 1e-42])
def test_zero_constant_huge_and_tiny_updates_work(codec, sizes, value):
    context = context_for(*sizes)
    update = torch.full((context.layout.size,), value)
    decoded = codec.decode(codec.encode(update, context), context)
    assert decoded.double().abs().max() <= abs(value) * context.layout.size * 1.01


@pytest.mark.parametrize("name", NAMES)
def test_a_large_update_works(name):
    codec, context = CODECS.builtin[name](**QUICK.get(name, {})), context_for(1500, 400)
    update = noise(context)
    assert codec.decode(codec.encode(update, context), context) @ update > 0


@pytest.mark.parametrize("codec", [case for case in CASES if case.values[0].unbiased])
def test_an_unbiased_codec_is_unbiased(codec):
    context, draws = context_for(), 1000
    update = noise(context)
    decoded = torch.stack([codec.decode(codec.encode(update, context), context) for _ in range(draws)]).double()
    spread = decoded.amax(0) - decoded.amin(0)
    allowed = 5 * spread.max() / 2 / draws**0.5 + 1e-5  # five times the largest deviation that the mean can have
    assert ((decoded.mean(0) - update).abs() <= allowed).all()


@every_codec
def test_a_truncated_or_padded_payload_is_an_error(codec):
    context = context_for()
    payload = codec.encode(noise(context), context)
    for damaged in [payload[:length] for length in range(len(payload))] + [payload + b"\0", payload * 2]:
        with pytest.raises(WireError):
            codec.decode(damaged, context)


@every_codec
def test_a_lying_payload_is_an_error_or_a_valid_update_in_bounded_memory(codec):
    context, chance = context_for(), random.Random(0)
    payload = codec.encode(noise(context), context)
    lies = [b"\xff" * len(payload), bytes(len(payload)), b"\xff" * 8 + b"\x7f" + payload]
    for _ in range(60):
        start = chance.randrange(len(payload))
        lies.append(payload[:start] + chance.choice([b"\xff" * 8, chance.randbytes(4)]) + payload[start + 4 :])
    tracemalloc.start()
    with torch.profiler.profile(profile_memory=True) as profile:
        for lie in lies:
            with contextlib.suppress(WireError):
                decoded = codec.decode(lie[: len(payload)], context)
                assert decoded.shape == (context.layout.size,)
                assert decoded.isfinite().all()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    largest = max(event.nbytes() for event in profile.profiler.kineto_results.events())
    assert max(peak, largest) < 20 << 20


@pytest.mark.parametrize("name", [name for name, kind in UPDATE_CODECS.items() if kind.lossy])
def test_decoded_plus_residual_is_the_sites_delta_plus_its_old_residual(name):
    options = {f"uplink.{key}": value for key, value in QUICK.get(name, {}).items()}
    lossy, dense = Line({"uplink.codec": name, "uplink.error_feedback": True, **options}), Line(state="dense")
    lossy.join(), dense.join()
    store = SiteStore(lossy.settings.state_path, lossy.plan.run, "hospital", torch.device("cpu"))
    residual, accepted = 0, NO_TOKEN
    for number in (1, 2):
        instruction = lossy.instruction(number, accepted)
        decoded, target = lossy.decode(lossy.send(instruction), number), dense.decode(dense.train(number)) + residual
        residual, accepted = store.load(instruction.token).residual, instruction.token
        torch.testing.assert_close(decoded + residual, target)


@pytest.mark.parametrize("name", UPDATE_CODECS)
def test_a_run_learns_and_reports_the_real_lengths(name):
    changes = {
        "uplink.codec": name,
        "rounds": 6,
        **{f"uplink.{key}": value for key, value in QUICK.get(name, {}).items()},
    }
    result = simulate(changes)
    assert result.metrics[-1]["test_loss"] < result.metrics[0]["test_loss"]
    sent = [row for row in traffic(result.folder) if row["round"] == "1" and row["receiver"] == "server"]
    assert sum(int(row["bytes"]) for row in sent) == result.metrics[0]["bytes_up"]
    assert ("cosine" in result.metrics[0]) == ("cosine_of_means" in result.metrics[0]) == CODECS.builtin[name].lossy
    on_wire = []
    simulate_through(lambda site, number, raw: on_wire.append((number, len(raw))) or raw, changes | {"rounds": 1})
    assert [size for number, size in on_wire if number == 1] == [int(row["bytes"]) for row in sent]
