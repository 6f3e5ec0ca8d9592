import pytest
import torch

import umbel
from tests.support.runs import same_bits, simulate, weights
from umbel.common.config.schema import StrategyConfig
from umbel.strategies.optimizers import ServerOptimizer

RULES = {
    "nesterov": ({"optimizer": "nesterov"}, 2.6245),
    "adagrad": ({"optimizer": "adagrad"}, 0.602521),
    "fedadam": ({"optimizer": "adam", "adam_bias_correction": False}, 2.251109),
    "adam": ({"optimizer": "adam"}, 1.909029),
    "yogi": ({"optimizer": "yogi"}, 2.246879),
}


def after(keys, directions):
    optimizer, vector = ServerOptimizer(StrategyConfig(**keys)), torch.zeros_like(directions[0])
    for direction in directions:
        vector = optimizer.step(vector, direction)
    return vector


@pytest.mark.parametrize("rule", RULES)
def test_three_steps_give_the_worked_value(rule):
    keys, value = RULES[rule]
    assert float(after(keys, torch.tensor([[1], [0.05], [-0.5]], dtype=torch.float64))) == pytest.approx(
        value, abs=1e-6
    )


@pytest.mark.parametrize(
    ("rule", "make"),
    [
        ("nesterov", lambda tensors: torch.optim.SGD(tensors, 0.3, 0.9, nesterov=True)),
        ("adagrad", lambda tensors: torch.optim.Adagrad(tensors, 0.3, eps=1e-3)),
        ("adam", lambda tensors: torch.optim.Adam(tensors, 0.3, (0.9, 0.99), 1e-3)),
    ],
)
def test_it_equals_pytorchs(rule, make):
    directions, vector = torch.randn(6, 9, generator=torch.Generator().manual_seed(0)), torch.zeros(9)
    optimizer = make([vector])
    for direction in directions:
        vector.grad = -direction
        optimizer.step()
    torch.testing.assert_close(after(RULES[rule][0] | {"lr": 0.3}, directions), vector)


def test_nesterov_without_momentum_is_fedavg():
    ours = simulate({"strategy.optimizer": "nesterov", "strategy.momentum": 0})
    assert same_bits(weights(ours.folder), weights(simulate().folder))


@pytest.mark.parametrize("rule", RULES)
def test_it_resumes_to_the_same_bits_and_leaves_buffers_to_the_mean(rule):
    changes = {f"strategy.{key}": value for key, value in RULES[rule][0].items()} | {
        "strategy.lr": 0.05,
        "task.model": "tied",
    }
    first = simulate(changes | {"rounds": 1})
    plain = weights(simulate({"task.model": "tied", "rounds": 1}).folder)
    assert torch.equal(weights(first.folder)["norm.running_var"], plain["norm.running_var"])
    assert same_bits(weights(umbel.resume(first, overrides={"rounds": 3}).folder), weights(simulate(changes).folder))
