"""Small image files, each unlike every other."""

import os
from pathlib import Path

import numpy as np
from PIL import Image

from umbel.tasks.image import ImageTask


def write_images(*names, root="data"):
    for name in names:
        (path := Path(root, name)).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(list(os.fsencode(path))).integers(256, size=(8, 8), dtype="u1")).save(
            path
        )


def new_task(**keys):
    """Return the task as a new simulation would store it."""
    return ImageTask(**{"dataset": "folder", "path": "data", **keys}).for_new_run().resolved().for_simulation()
