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


def cifar_subset(folder):
    archive = Path(os.environ.get("UMBEL_CIFAR_SUBSET", ROOT.parent / "shared" / "data" / "cifar10.tar.xz"))
    require(archive.is_file(), "set UMBEL_CIFAR_SUBSET to an archive of cifar10/{train,test}/CLASS/ images")
    with tarfile.open(archive) as file:
        file.extractall(folder, filter="data")
    return str(folder / "cifar10")
