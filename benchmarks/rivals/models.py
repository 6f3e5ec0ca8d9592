"""The models of the speed benchmarks, as a user would write them. Each takes pictures, and gives 10 scores."""

import torch
from torch import Tensor, nn


class Mlp(nn.Module):
    """The layers of the image task's `mlp`."""

    def __init__(self, width: int = 200) -> None:
        super().__init__()
        self.first = nn.Linear(784, width)
        self.second = nn.Linear(width, 200)
        self.head = nn.Linear(200, 10)

    def forward(self, pixels: Tensor) -> Tensor:
        hidden = torch.relu(self.first(pixels.flatten(1)))
        return self.head(torch.relu(self.second(hidden)))


class Transformer(nn.Module):
    """Two layers of width 32, over 7 strips of a picture."""

    def __init__(self) -> None:
        super().__init__()
        self.strips = nn.Linear(112, 32)
        self.places = nn.Parameter(torch.zeros(7, 32))
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True), 2)
        self.head = nn.Linear(32, 10)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.head(self.encoder(self.strips(pixels.reshape(-1, 7, 112)) + self.places).mean(1))


def cnn() -> nn.Module:
    """Return the layers of the image task's `cnn`."""
    stages = [[nn.Conv2d(*widths, 3, padding="same"), nn.MaxPool2d(2), nn.ReLU()] for widths in ((1, 16), (16, 32))]
    return nn.Sequential(*stages[0], *stages[1], nn.Flatten(), nn.Linear(1568, 128), nn.ReLU(), nn.Linear(128, 10))


MODELS = {"mlp": Mlp, "cnn": cnn, "transformer": Transformer, "million": lambda: Mlp(1014)}
