"""A user's own task with many small sites, whose data can be pooled or loaded on demand."""

from typing import ClassVar

import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import TensorDataset

import umbel
from tests.support.runs import blobs

LOADED = []  # the index of each site that this process has loaded on demand
ON_DEMAND = {"clients.partition": "on-demand", "clients.count": 1_000_000, "clients.per_round": 5}


def examples_of(index):
    """Return a site's inputs and targets. Sites have 2 to 8 examples, and each has a slope of its own."""
    generator = torch.Generator().manual_seed(index)
    inputs = torch.randn(2 + index % 7, 3, generator=generator)
    return inputs, inputs.sum(1, keepdim=True) * (1 + index % 5 / 10)


class Users(umbel.Task):
    """A linear regression. `spoiled` sites have other targets, and every site from `empty_from` on has no data."""

    fork_safe: ClassVar[bool] = True

    users: int = 12
    spoiled: tuple[int, ...] = ()
    empty_from: int = 10**9

    def build_model(self):
        return nn.Linear(3, 1)

    def load_site(self, index):
        LOADED.append(index)
        return umbel.Data(TensorDataset(*examples_of(index))) if index < self.empty_from else None

    def load(self, split):
        if split == "test":
            return None
        inputs, targets = zip(*map(examples_of, range(self.users)), strict=True)
        targets = [each + 9 * (index in self.spoiled) for index, each in enumerate(targets)]
        sites = [f"site-{index}" for index, each in enumerate(inputs) for _ in each]
        return umbel.Data(TensorDataset(torch.cat(inputs), torch.cat(targets)), sites=sites)

    def loss(self, model, batch):
        return mse_loss(model(batch[0]), batch[1])


def users(changes=None):
    """Return an experiment on `Users`. Each site takes one step on all its examples, which a plain loop can repeat."""
    own = {"task.name": "tests.support.users:Users", "clients.partition": "natural", "simulation.engine": "local"}
    return blobs(own | {"evaluate.central": False} | (changes or {}))


def index_of(site):
    return int(site.removeprefix("site-"))
