"""The work that every simulator does. `WORK` in the environment describes it, and names the files."""

import json
import os
import time
from functools import cache
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor, nn

WORK = json.loads(os.environ["WORK"])


def layers() -> list[nn.Module]:
    """Those of Umbel's `mlp` and `cnn`."""
    if WORK["model"] == "mlp":
        return [nn.Flatten(), nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)]
    stages = [[nn.Conv2d(*widths, 3, padding="same"), nn.ReLU(), nn.MaxPool2d(2)] for widths in ((1, 16), (16, 32))]
    return [*stages[0], *stages[1], nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)]


@cache
def _tensors() -> dict[str, Tensor]:
    return load_file(WORK["data"])


def share(client: int) -> tuple[Tensor, Tensor]:
    """Normalised already, and loaded once in each process."""
    size = len(_tensors()["labels"]) // WORK["clients"]
    rows = slice(client * size, (client + 1) * size)
    return _tensors()["pixels"][rows], _tensors()["labels"][rows]


def end_round() -> None:
    with Path(WORK["ends"]).open("a") as file:
        print(time.time(), file=file)
