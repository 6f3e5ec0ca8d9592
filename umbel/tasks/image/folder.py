"""Choosing and loading the training or test images in a user's folders."""

import logging
import math
import shutil
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from umbel.common.errors import UsageError
from umbel.common.failures import DataError, Failure
from umbel.common.seeding import derive_seed
from umbel.common.storage.spill import SpilledArray, SpillFile
from umbel.data.folders import Remarks, name_of, some, warn_of_spellings
from umbel.tasks.base import Data, Split
from umbel.tasks.folds import Folds
from umbel.tasks.image.layout import EXPECTED, Entry
from umbel.tasks.image.pixels import Reading

logger = logging.getLogger(__name__)

IN_MEMORY_BYTES = 32 << 20  # a split with more bytes of pixels is kept on the disk


def find_classes(entries: Sequence[Entry]) -> tuple[str, ...]:
    classes = sorted({entry.label for entry in entries})
    warn_of_spellings("classes", classes)
    return tuple(classes)


def has_patient_folders(entries: Sequence[Entry]) -> bool:
    """Return whether the subfolders within the classes look like patients. CLASS/images/ and CLASS/CLASS_png/ don't."""
    names = defaultdict(set)
    for entry in entries:
        if entry.provider is not None:
            names[entry.split].add(entry.provider.casefold().replace(entry.label.casefold(), ""))
    return any(len(own) > 1 for own in names.values())


def name_for_split(entry: Entry, *, by_patient: bool) -> str:
    """Return the name that is hashed to put an image in training or testing: its patient's id, or else its own name.

    The patient's id is used if `by_patient` is set and the patient is known.
    """
    if by_patient and entry.provider:
        return entry.provider
    return "/".join(filter(None, [entry.label, entry.provider, name_of(entry.path)]))


def in_split(
    root: Path,
    entries: Sequence[Entry],
    split: Split,
    test_share: float | None,
    folds: Folds | None,
    *,
    by_patient: bool,
) -> list[Entry]:
    """Return the images of the training or test split: as their folders say, with `test_share` moved to testing.

    Each patient's folder, or each image outside one, is drawn independently, so adding one moves no other. At a real
    site, its secret `folds` of patients decide.
    """
    if test_share is None and entries[0].split is None:  # such folders can be scored whole
        if split == "train":
            raise UsageError(
                f"{root} has no train/ folder. {EXPECTED} For that, set task.test_share, which may be 0.",
                code="no-train-folder",
            )
        return list(entries)
    has_patients = len({entry.provider for entry in entries}) != 1  # CLASS/images/ is not a patient's folder
    if not test_share:
        drawn = [False] * len(entries)
    elif folds:
        drawn = folds.tested([name_for_split(entry, by_patient=by_patient) for entry in entries], test_share).tolist()
    else:
        units = [
            (entry.provider if has_patients else None) or f"{entry.label}/{name_of(entry.path)}" for entry in entries
        ]
        drawn = [derive_seed("test", unit) / 2**63 < test_share for unit in units]
    chosen = [
        entry
        for entry, is_drawn in zip(entries, drawn, strict=True)
        if (is_drawn or entry.split == "test") == (split == "test")
    ]
    if split == "train" and test_share and has_patients:
        _warn_of_uneven_share([entry for entry in entries if entry.split != "test"], chosen, test_share)
    return chosen


def _warn_of_uneven_share(entries: Sequence[Entry], trained: Sequence[Entry], test_share: float) -> None:
    kept = Counter(entry.label for entry in trained)
    remarks = Remarks()
    for label, count in Counter(entry.label for entry in entries).items():
        tested = count - kept[label]
        if not (kept[label] and test_share / 2 <= tested / count <= 2 * test_share):
            remarks.add(
                "class(es) are far from task.test_share, since a subfolder is taken for a patient's and goes whole to "
                "one split. To choose the splits, make train/ and test/ folders. For the test",
                f"{tested} of {count} in {label}",
                "uneven-test-share",
            )
    remarks.warn()


def require_whole_patients(root: Path, entries: Sequence[Entry]) -> None:
    def patients(split: Split) -> set[str]:
        return {f"{each.site or '.'}/{each.provider}" for each in entries if each.split == split and each.provider}

    if both := sorted(patients("train") & patients("test")):
        raise DataError(
            f"{root} has {len(both)} patient(s) in both splits, which would flatter the test scores: {some(both)}. "
            "Move each to one split. If those folders are no patients, set task.subfolders=plain.",
            Failure.PATIENT_IN_BOTH_SPLITS,
            code="patient-in-both-splits",
        )


def load(
    root: Path,
    entries: Sequence[Entry],
    split: Split,
    *,
    classes: Sequence[str],
    reading: Reading,
    by_patient: bool,
    require_patients: bool,
    skip_other_classes: bool,
    cache: Path | None,
) -> Data | None:
    """Decode one split's images, and return them with their labels, sites and patients, or None if there are none.

    With `by_patient`, a class's subfolders are patients, and `require_patients` refuses a training image outside one.
    `skip_other_classes` drops the training images whose class isn't in `classes`, instead of refusing them.
    """
    numbers = {unicodedata.normalize("NFC", name): number for number, name in enumerate(classes)}
    if unlisted := [entry.label for entry in entries if entry.label not in numbers]:
        names = some(sorted(set(unlisted)))
        problem = f"{root} has {len(unlisted)} {split} images of {names}, which task.classes doesn't list"
        if split == "test" or not skip_other_classes:
            remedy = "If they have no labels, move them out of task.path."
            if split == "train":
                remedy = "To train without them, set task.other_classes=skip."
            raise DataError(
                f"{problem}. Rename the folder, or add the class. {remedy}", Failure.UNKNOWN_CLASS, code="unknown-class"
            )
        logger.warning("%s. They are left out.", problem)
        entries = [entry for entry in entries if entry.label in numbers]
    if not entries:
        return None
    labels = torch.tensor([numbers[entry.label] for entry in entries])
    sites = [entry.site for entry in entries]
    providers = _providers(entries, required=require_patients and split == "train") if by_patient else None
    ids = [name_for_split(entry, by_patient=False) for entry in entries]
    remarks = Remarks()
    images = (reading.read(entry.path, remarks) for entry in entries)
    examples = as_dataset(images, labels, reading, cache)
    remarks.warn()
    first_without_patient = next((str(entry.path) for entry in entries if entry.provider is None and providers), "")
    return Data(
        examples, labels, sites if all(sites) else None, providers, lacks_provider=first_without_patient, ids=ids
    )


def _providers(entries: Sequence[Entry], *, required: bool) -> list[str]:
    """Return each image's patient id, or else its own name. An id that occurs at several sites gets a site prefix."""
    names = [name_for_split(entry, by_patient=True) for entry in entries]
    sites = defaultdict(set)
    for entry, name in zip(entries, names, strict=True):
        if entry.provider is None and required:
            raise UsageError(f"{entry.path} is in no provider's folder. Move it into one.", code="no-patient")
        sites[name].add(entry.site)
    return [
        f"{entry.site}/{name}" if len(sites[name]) > 1 else name for entry, name in zip(entries, names, strict=True)
    ]


def as_dataset(images: Iterable[Tensor], labels: Tensor, reading: Reading, cache: Path | None) -> Dataset[Any]:
    """Return a data set of (pixels, label) pairs, held in memory if it is small and otherwise on disk under `cache`."""
    if len(labels) * math.prod(reading.shape) * reading.dtype.itemsize > IN_MEMORY_BYTES:
        return StoredImages(images, labels, reading, cache)
    pixels = torch.empty(len(labels), *reading.shape, dtype=reading.dtype)
    for row, image in zip(pixels, images, strict=True):
        row.copy_(image)
    return TensorDataset(pixels, labels)


class StoredImages(Dataset[tuple[Tensor, Tensor]]):
    """A data set of (pixels, label) pairs whose decoded pixels stay on the disk until a batch needs them."""

    def __init__(self, images: Iterable[Tensor], labels: Tensor, reading: Reading, folder: Path | None) -> None:
        shape = reading.shape
        dtype = torch.empty(0, dtype=reading.dtype).numpy().dtype
        spill = SpillFile(folder)
        size = len(labels) * math.prod(shape) * dtype.itemsize
        if size > shutil.disk_usage(spill.folder).free:
            raise UsageError(
                f"{len(labels)} images of {shape} take {size / 2**30:.3g} GiB, and {spill.folder} has less room. "
                "Lower task.size, or set task.cache_path.",
                code="too-large",
            )
        for image in images:
            spill.put(image.numpy())
        self._pixels = SpilledArray(spill, 0, (len(labels), *shape), dtype)
        self._labels = labels
        self.values_in_an_example = math.prod(shape) + 1  # read when a simulation chooses its engine

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        row = range(len(self))[index]
        return torch.from_numpy(self._pixels[row : row + 1][0]), self._labels[row]
