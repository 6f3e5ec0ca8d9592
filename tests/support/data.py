"""Real data sets, which tests skip without. CI has them, so there a missing one fails."""

import os
import tarfile
from pathlib import Path

import pytest

from .runs import ROOT


def require(present, reason):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def fashion_mnist():
    path = Path(os.environ.get("UMBEL_FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
    require(path.is_dir(), "install Debian's dataset-fashion-mnist, or set UMBEL_FASHION_MNIST")
    return str(path)


def real_table(name):
    path = Path(os.environ.get("UMBEL_DATA", ROOT.parent / "shared" / "data"), name)
    require(path.is_file(), f"set UMBEL_DATA to a folder with {name}")
    return str(path)


def unpacked(name, folder):
    with tarfile.open(real_table(name)) as file:
        file.extractall(folder, filter="data")
    return str(folder / name.partition(".")[0])


def pretrained(name):
    from huggingface_hub import try_to_load_from_cache

    require(isinstance(try_to_load_from_cache(name, "model.safetensors"), str), f"run `make models` to fetch {name}")
    return name
