"""The work that every simulator does. `WORK` in the environment describes it, and names the files."""

import json
import os
import time
from functools import cache
from pathlib import Path
from typing import Any

from safetensors.numpy import load_file

WORK = json.loads(os.environ["WORK"])


@cache
def _arrays() -> dict[str, Any]:
    return load_file(WORK["data"])


def share(client: int) -> tuple[Any, Any]:
    """Return a client's pixels and labels as NumPy arrays. They are normalised already, and loaded once."""
    size = len(_arrays()["labels"]) // WORK["clients"]
    rows = slice(client * size, (client + 1) * size)
    return _arrays()["pixels"][rows], _arrays()["labels"][rows]


def end_round() -> None:
    with Path(WORK["ends"]).open("a") as file:
        print(time.time(), file=file)
