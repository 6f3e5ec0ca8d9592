"""A client batch takes an affine step at once, and gives the plain loop's result for any algorithm."""

import random
from typing import ClassVar

import pytest
import torch

import umbel
from tests.support.both_ways import FEW_ROWS, RAGGED
from tests.support.errors import raises
from tests.support.runs import blobs
from tests.support.zoo import Zoo
from umbel.algorithms import ALGORITHMS

pytestmark = pytest.mark.filterwarnings("ignore")
SITE_BY_SITE = {"fedsam", "fedrep"}


@pytest.mark.parametrize("model", ["dropout", "tied"])
@pytest.mark.parametrize("name", ALGORITHMS.builtin)
def test_every_algorithm_takes_the_same_steps(name, model, both_ways):
    changes = {"algorithm.name": name, "task.model": model, "clients.holdout": 0.2, "evaluate.sites": True}
    batches = both_ways(blobs(RAGGED | changes | {"clients.alpha": 5}))
    assert [batch.together for batch in batches] == [name not in SITE_BY_SITE] * 2


@pytest.mark.parametrize(
    "changes",
    [
        {"algorithm.name": "scaffold"},
        {"algorithm.name": "scaffold", "train.momentum": 0.5, "train.weight_decay": 0.1, "clients.per_round": 5},
        {"algorithm.name": "feddyn", "algorithm.alpha": 0.5, "train.schedule": "cosine"},
        {"algorithm.name": "fedprox", "algorithm.mu": 2, "train.momentum": 0.9},
    ],
    ids=str,
)
def test_an_affine_step_keeps_a_linear_layer_as_factors(changes, both_ways):
    batches = both_ways(blobs(RAGGED | FEW_ROWS | changes | {"rounds": 3}))
    assert [batch.factored for batch in batches] == [1, 1, 1]


@pytest.mark.parametrize(
    "changes",
    [
        {"train.optimizer": "adamw", "train.lr": 0.01},
        {"train.clip_grad_norm": 0.3},
        {"task.model": "personal", "clients.holdout": 0.3, "evaluate.sites": True},
        {"uplink.codec": "topk", "uplink.fraction": 0.5, "uplink.train_from_residual": 0.5, "task.dtype": "float64"},
    ],
    ids=str,
)
def test_an_affine_step_combines_with_other_settings(changes, both_ways):
    batches = both_ways(blobs(RAGGED | {"algorithm.name": "fedprox", "algorithm.mu": 2} | changes))
    assert [batch.together for batch in batches] == [True, True]


def test_a_weight_that_the_loss_never_uses_moves_as_in_the_plain_loop(both_ways):
    train = {"lr": 0.1, "batch_size": 4, "weight_decay": 0.1, "device": "cpu"}
    table = {"rounds": 2, "task": {"name": Zoo, "model": "unused-last"}, "clients": {"count": 5}, "train": train}
    assert len(both_ways(table, {"algorithm.name": "feddyn"})) == 2


def spelled_out(step):
    gradient = step.gradient()
    gradient += 0.3 * step.weights
    gradient.sub_(step.start, alpha=0.2)
    step.memory["drift"] = -(step.state["drift"] / 2).clone()
    step.memory["twin"] = step.memory["drift"] * step.round * 0.5
    step.memory["other twin"] = step.memory["twin"].clone()
    step.apply(torch.add(gradient, step.memory["drift"] * step.round, alpha=0.5) - torch.mul(step.start, 0.1))


def peculiar(step):
    """This step depends on the site's name, reads numbers into Python, draws noise and adds a loss of its own."""
    gradient = step.gradient()
    if gradient.norm().item() > 1 and step.site.endswith("1"):
        gradient = step.gradient(extra=lambda model, batch: model(batch[0]).square().mean())
    step.apply(gradient + 0.01 * random.random() * torch.randn_like(gradient))
    step.weights = step.weights.clamp(-0.3, 0.3)


def with_last_gradient(step):
    gradient = step.gradient()
    step.apply(gradient + step.memory.get("last", 0 * step.start))
    step.memory["last"] = gradient


def catching(step):
    gradient = step.gradient()
    try:
        gradient = gradient.clamp(-0.1, 0.1)
    except BaseException:
        gradient = 2 * gradient
    step.apply(gradient)


AFFINE = {"spelled-out": spelled_out, "scaled": lambda step: step.apply(step.gradient() * 0.5)}
NOT_AFFINE = {
    "peculiar": peculiar,
    "last-gradient": with_last_gradient,
    "catching": catching,
    "at-one-site": lambda step: step.apply(step.gradient() * (3 if step.site == "site-3" else 1)),
    "in-a-late-step": lambda step: step.apply(
        step.gradient().clamp(-0.1, 0.1) if step.number == 2 else step.gradient()
    ),
    "by-chance": lambda step: step.apply(step.gradient() * (1 + (random.random() < 0.02))),
    "twice": lambda step: [step.apply(step.gradient()) for _ in range(2)].clear(),
}


class Own(umbel.Algorithm):
    rule: str
    rules: ClassVar = AFFINE | NOT_AFFINE

    def client_init(self, client):
        return {"drift": torch.zeros_like(client.weights)}

    def local_step(self, step):
        self.rules[self.rule](step)

    def client_update(self, state, delta, client):
        if "twin" in client.memory:
            client.memory["twin"] += delta
        return {"drift": delta + client.memory.get("drift", 0) + client.memory.get("other twin", 0)}, {}


@pytest.mark.parametrize("rule", Own.rules)
def test_a_users_step_is_taken_at_once_only_if_it_is_affine(rule, both_ways):
    changes = {"algorithm.name": Own, "algorithm.rule": rule, "task.model": "dropout", "rounds": 3}
    batches = both_ways(blobs(RAGGED | FEW_ROWS | changes | {"train.epochs": 2}))
    assert [batch.together for batch in batches] == [rule in AFFINE] * 3


class Meddling(umbel.Algorithm):
    def local_step(self, step):
        step.apply(step.gradient() + step.start.mul_(0.5))


def test_a_step_that_changes_a_read_only_vector_is_still_refused():
    with raises("changed-in-place"):
        umbel.simulate(blobs(RAGGED | {"algorithm.name": Meddling}))
