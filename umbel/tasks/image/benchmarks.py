"""The standard image data sets, such as MNIST. torchvision only downloads them, as it would unpickle CIFAR unsafely."""

import gzip
import itertools
import math
import pickle
import struct
import zlib
from importlib.metadata import distribution
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import TensorDataset

from umbel.common.errors import UsageError
from umbel.common.storage.unpickle import load_arrays
from umbel.tasks.base import Data, Split

EmnistSplit = Literal["balanced", "byclass", "bymerge", "digits", "letters", "mnist"]
Pixels = NDArray[np.uint8]
MAX_IDX_BYTES = 4 << 30


class Spec(NamedTuple):
    """The image shape, number of classes and normalisation constants of a data set."""

    shape: tuple[int, int, int]
    classes: int
    mean: tuple[float, ...]  # of pixels between 0 and 1
    std: tuple[float, ...]


_EMNIST_CLASSES = {"balanced": 47, "byclass": 62, "bymerge": 47, "digits": 10, "letters": 26, "mnist": 10}
_SPECS = {
    "digits": Spec((1, 8, 8), 10, (0.29,), (0.35,)),
    "mnist": Spec((1, 28, 28), 10, (0.131,), (0.308,)),
    "fashion-mnist": Spec((1, 28, 28), 10, (0.286,), (0.353,)),
    "emnist": Spec((1, 28, 28), 47, (0.175,), (0.333,)),
    "cifar10": Spec((3, 32, 32), 10, (0.491, 0.482, 0.447), (0.247, 0.243, 0.262)),
    "cifar100": Spec((3, 32, 32), 100, (0.507, 0.487, 0.441), (0.267, 0.256, 0.276)),
}
# For each data set, its torchvision class and the subfolder into which that class downloads.
_TORCHVISION = {
    "mnist": ("MNIST", "MNIST/raw"),
    "fashion-mnist": ("FashionMNIST", "FashionMNIST/raw"),
    "emnist": ("EMNIST", "EMNIST/raw"),
    "cifar10": ("CIFAR10", "cifar-10-batches-py"),
    "cifar100": ("CIFAR100", "cifar-100-python"),
}


def spec(dataset: str, variant: EmnistSplit) -> Spec:
    return _SPECS[dataset]._replace(classes=_EMNIST_CLASSES[variant]) if dataset == "emnist" else _SPECS[dataset]


def recognise(root: Path) -> dict[str, Any]:
    """Return the `task.dataset` and `task.split` of the standard data set whose files are in `root`, or {}."""
    for dataset, variant in itertools.product(_TORCHVISION, _EMNIST_CLASSES):
        if _find(dataset, root, _file_names(dataset, variant, "train")[0]):
            return {"dataset": dataset, "split": variant}
    return {}


def digits(split: Split) -> Data:
    """Return the training or test split of scikit-learn's 1,797 digit images. Every fifth image is a test image."""
    # The file is read directly, because importing scikit-learn takes about as long as importing PyTorch.
    path = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    rows = np.loadtxt(str(path), np.uint8, delimiter=",")
    pixels, labels = rows[:, :-1], rows[:, -1]
    chosen = (np.arange(len(labels)) % 5 == 0) == (split == "test")
    return _data((pixels[chosen] * 15).reshape(-1, 1, 8, 8), labels[chosen])


def load(dataset: str, variant: EmnistSplit, root: Path, split: Split, *, download: bool) -> Data:
    names = _file_names(dataset, variant, split)
    if download and not all(_find(dataset, root, name) for name in names):
        _download(dataset, variant, root)
    paths = []
    for name in names:
        if (path := _find(dataset, root, name)) is None:
            raise UsageError(
                f"task.path: {root} has no {name}. Point task.path at the {dataset} files, "
                "or set task.download=true to fetch them.",
                code="benchmark-missing",
            )
        paths.append(path)
    if dataset.startswith("cifar"):
        pixels, labels = map(np.concatenate, zip(*map(_read_cifar, paths), strict=True))
    else:
        pixels = _read_idx(paths[0], dimensions=3)[:, None]
        labels = _read_idx(paths[1], dimensions=1).astype(np.int64)
    if dataset == "emnist":  # EMNIST is stored transposed, and its letters count from 1
        pixels = pixels.swapaxes(2, 3)
        if variant == "letters":
            labels = labels - 1
    shape, classes, _, _ = spec(dataset, variant)
    if pixels.shape != (len(labels), *shape):
        raise UsageError(
            f"{paths[0]} holds {pixels.shape} pixels, not {len(labels)} images of {shape}. Replace it.",
            code="benchmark-mismatch",
        )
    if len(labels) and not 0 <= labels.min() <= labels.max() < classes:
        raise UsageError(
            f"{paths[-1]} has labels beyond the {classes} classes of {dataset}. Check task.dataset.",
            code="unlisted-class",
        )
    return _data(pixels, labels)


def _data(pixels: Pixels, labels: NDArray[Any]) -> Data:
    targets = torch.tensor(labels, dtype=torch.int64)
    return Data(TensorDataset(torch.from_numpy(np.array(pixels, order="C")), targets), labels=targets)


def _file_names(dataset: str, variant: str, split: Split) -> list[str]:
    if dataset == "cifar10":
        return [f"data_batch_{number}" for number in range(1, 6)] if split == "train" else ["test_batch"]
    if dataset == "cifar100":
        return [split]
    stem = f"emnist-{variant}-{split}" if dataset == "emnist" else "train" if split == "train" else "t10k"
    return [f"{stem}-images-idx3-ubyte", f"{stem}-labels-idx1-ubyte"]


def _find(dataset: str, root: Path, name: str) -> Path | None:
    spellings = [spelling + ending for spelling in (name, name.replace("-idx", ".idx")) for ending in ("", ".gz")]
    places = [root, root / _TORCHVISION[dataset][1], root / "raw", root / "gzip"]
    return next((path for place in places for spelling in spellings if (path := place / spelling).is_file()), None)


def _download(dataset: str, variant: str, root: Path) -> None:
    from torchvision import datasets

    source = getattr(datasets, _TORCHVISION[dataset][0])
    try:
        if dataset.startswith("cifar"):  # torchvision's CIFAR class would unpickle the files
            datasets.utils.download_and_extract_archive(source.url, root, filename=source.filename, md5=source.tgz_md5)
        else:
            source(root, download=True, **({"split": variant} if dataset == "emnist" else {}))
    except (OSError, RuntimeError) as error:
        raise UsageError(
            f"task.download: {dataset} can't be fetched ({error}). Put its files in {root}.", code="download-failed"
        ) from None


def _read_idx(path: Path, *, dimensions: int) -> Pixels:
    try:
        with path.open("rb") as file:
            zipped = file.read(2) == b"\x1f\x8b"  # browsers unzip a file and keep its name
        with gzip.open(path) if zipped else path.open("rb") as stream:
            magic, *shape = struct.unpack(f">{1 + dimensions}I", stream.read(4 + 4 * dimensions))
            if magic != 0x800 + dimensions or math.prod(shape) > MAX_IDX_BYTES:
                raise ValueError("its header is wrong")
            return np.frombuffer(stream.read(math.prod(shape) + 1), np.uint8).reshape(shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise UsageError(f"{path} is not a whole IDX file ({error}). Fetch it again.", code="damaged-idx") from None


def _read_cifar(path: Path) -> tuple[Pixels, NDArray[np.int64]]:
    try:
        with path.open("rb") as file:
            batch = load_arrays(file)
        labels = np.array(batch["labels"] if "labels" in batch else batch["fine_labels"], np.int64)
        return np.asarray(batch["data"], np.uint8).reshape(-1, 3, 32, 32), labels
    except (OSError, EOFError, KeyError, TypeError, ValueError, pickle.UnpicklingError) as error:
        raise UsageError(f"{path} is not a CIFAR batch ({error}). Fetch it again.", code="damaged-cifar") from None
