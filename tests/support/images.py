"""Small image files, each unlike every other."""

import os
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from umbel.tasks.image import ImageTask


def write_images(*names, root="data"):
    for name in names:
        (path := Path(root, name)).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(list(os.fsencode(path))).integers(256, size=(8, 8), dtype="u1")).save(
            path
        )


def tiny_timm(folder, architecture="test_resnet"):
    """Save a small model with random weights and BatchNorm statistics, as the hub would publish it."""
    import timm

    torch.manual_seed(0)
    model = timm.create_model(architecture, num_classes=5)
    model(torch.randn(2, *model.pretrained_cfg["input_size"]))
    timm.models.save_for_hf(model, folder, safe_serialization=True)
    return str(folder)


def new_task(**keys):
    """Return the task as a new simulation would store it."""
    return ImageTask(**{"dataset": "folder", "path": "data", **keys}).for_new_run().resolved().for_simulation()
