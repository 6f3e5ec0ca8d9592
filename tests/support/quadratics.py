"""Sites whose losses are quadratics, so that every step can be worked out by hand."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import umbel
from umbel.server.folder import RunFolder

from .runs import simulate, weights


class Quadratics(umbel.Task):
    """Site N has `sizes[N]` copies of the loss `curvatures[N]` / 2 * |y - `centres[N]`|^2."""

    curvatures: tuple[float, ...] = (1.0, 4.0)
    centres: tuple[float, ...] = (0.0, 1.0)
    sizes: tuple[int, ...] = (1, 1)
    start: tuple[float, ...] = (0.0,)

    def build_model(self):
        return nn.ParameterDict({"y": torch.tensor(self.start, dtype=torch.float64)})

    def load(self, split):
        sites = torch.arange(len(self.sizes)).repeat_interleave(torch.tensor(self.sizes))
        columns = (torch.tensor(each, dtype=torch.float64)[sites, None] for each in (self.curvatures, self.centres))
        return umbel.Data(TensorDataset(*columns), sites=sites)

    def loss(self, model, batch):
        return (batch[0] / 2 * (model["y"] - batch[1]).square()).sum(1).mean()


def run_quadratics(algorithm, rounds, changes=None):
    toy = {"task.name": f"{__name__}:Quadratics", "clients.partition": "natural", "evaluate.central": False}
    toy |= {"algorithm.name": algorithm, "rounds": rounds, "train.steps": 10, "evaluate.snapshots": [1, 2, 3]}
    return simulate(toy | (changes or {})).folder


def point(folder, number=None):
    return (
        weights(folder, f"snapshots/round-{number}.safetensors" if number else "model.safetensors")["y"]
        .squeeze()
        .tolist()
    )


def server_state(folder):
    return RunFolder(folder).checkpoint()["strategy"]["algorithm"]
