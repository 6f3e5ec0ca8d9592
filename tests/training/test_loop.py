"""Local training against torch's own optimisers in a plain loop. Each batch is all the data, so order can't matter."""

import math

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, parameters_to_vector, vector_to_parameters

from tests.support.runs import CLIENT_DP, flat, simulate, weights
from tests.support.sites import Line
from umbel.common.config.schema import TrainConfig
from umbel.common.model.schedule import learning_rate
from umbel.common.wire.frames import Status


def plain_loop(line, make_optimizer, *, steps, mu=0.0, clip_norm=None, radius=None):
    model, task = line.context.model, line.context.task
    batch, start = task.load("train").examples.tensors, line.context.initial.vector
    optimizer = make_optimizer(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        distance = (parameters_to_vector(model.parameters()) - start).square().sum()
        (task.loss(model, batch)["loss"] + mu / 2 * distance).backward()
        if clip_norm:
            clip_grad_norm_(model.parameters(), clip_norm)
        optimizer.step()
        moved = parameters_to_vector(model.parameters()).detach() - start
        if radius and moved.norm() > radius:
            vector_to_parameters(start + moved * radius / moved.norm(), model.parameters())
    return parameters_to_vector(model.parameters()).detach() - start


@pytest.mark.parametrize(
    ("train", "make_optimizer", "extras"),
    [
        ({"momentum": 0.9, "weight_decay": 0.01}, lambda p: torch.optim.SGD(p, 0.1, 0.9, weight_decay=0.01), {}),
        ({"optimizer": "adamw", "weight_decay": 0.1}, lambda p: torch.optim.AdamW(p, 0.1, weight_decay=0.1), {}),
        ({"proximal": 2.0}, lambda p: torch.optim.SGD(p, 0.1), {"mu": 2.0}),
        ({"clip_grad_norm": 0.1}, lambda p: torch.optim.SGD(p, 0.1), {"clip_norm": 0.1}),
    ],
    ids=["momentum", "adamw", "proximal", "clipping"],
)
def test_it_equals_a_plain_loop(train, make_optimizer, extras):
    line = Line({"train.batch_size": 999, "train.steps": 5, **{f"train.{key}": value for key, value in train.items()}})
    line.join()
    reply = line.train()
    torch.testing.assert_close(
        line.decode(reply), plain_loop(line, make_optimizer, steps=5, **extras), atol=2e-5, rtol=0
    )
    assert reply.metrics["half"] == pytest.approx(reply.metrics["loss"] / 2)
    assert reply.metrics["lr"] == pytest.approx(0.1)
    assert ("proximal" in reply.metrics) == ("proximal" in train)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_kept_optimizer_and_schedule_make_three_rounds_one_long_one(optimizer):
    common = {"clients.count": 1, "train.batch_size": 999, "train.optimizer": optimizer, "train.momentum": 0.8}
    common |= {"train.schedule": "cosine", "train.warmup_steps": 3}
    long = flat(weights(simulate(common | {"rounds": 1, "train.steps": 6}).folder))
    kept = flat(weights(simulate(common | {"train.steps": 2, "train.keep_optimizer": True}).folder))
    fresh = flat(weights(simulate(common | {"train.steps": 2}).folder))
    torch.testing.assert_close(kept, long, atol=1e-4, rtol=0)
    assert (fresh - long).abs().max() > 1e-3


def test_schedules_have_their_textbook_values():
    def rate(number, step=0, **train):
        return learning_rate(TrainConfig(lr=2, schedule_rounds=10, **train), round_number=number, step=step, steps=4)

    assert rate(1, 1, warmup_steps=8) == 0.5
    assert rate(4, schedule="cosine") == pytest.approx(1 + math.cos(0.3 * math.pi))
    assert rate(6, schedule="polynomial", power=7) == pytest.approx(2 * 0.5**7)
    assert [rate(number, schedule="step", milestones=(2,), gamma=0.5) for number in (2, 3)] == [2, 1]


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_is_close_to_full_and_not_the_same(precision):
    changes = {"train.keep_optimizer": True, "train.clip_grad_norm": 5.0}
    full, mixed = (flat(weights(simulate(changes | {"train.precision": p}).folder)) for p in ("full", precision))
    assert 0 < (full - mixed).abs().max() < 0.05


def test_projection_returns_to_the_ball_after_every_step():
    changes = {"privacy.clip": 0.3, "privacy.project": True, "train.batch_size": 999, "train.steps": 12}
    line = Line(CLIENT_DP | changes)
    line.join()
    expected = plain_loop(line, lambda parameters: torch.optim.SGD(parameters, 0.1), steps=12, radius=0.3)
    assert float(expected.norm()) == pytest.approx(0.3)
    torch.testing.assert_close(line.decode(line.train()), expected, atol=2e-6, rtol=0)


def test_batchnorm_survives_a_last_batch_of_one():
    line = Line({"task.model": "tied", "task.groups": 17, "task.each": 1})
    line.join()
    assert line.train().status is Status.OK


def test_a_run_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    simulate({"task.model": "dropout"})
    assert torch.equal(torch.get_rng_state(), before)
