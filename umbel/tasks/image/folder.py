"""Loading a split of the pictures in a user's folders."""

import logging
import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

from umbel.common.errors import UsageError
from umbel.common.failures import DataError, Failure
from umbel.common.seeding import derive_seed
from umbel.data.folders import Remarks, name_of, some, warn_of_spellings
from umbel.tasks.base import Data, Split
from umbel.tasks.folds import Folds
from umbel.tasks.image.layout import EXPECTED, Entry
from umbel.tasks.image.pixels import Reading
from umbel.tasks.image.stored import StoredImages

logger = logging.getLogger(__name__)

IN_MEMORY_BYTES = 32 << 20  # of a split's pixels; more than this are kept on the disk


def find_classes(entries: Sequence[Entry]) -> tuple[str, ...]:
    classes = sorted({entry.label for entry in entries})
    warn_of_spellings("classes", classes)
    return tuple(classes)


def has_patient_folders(entries: Sequence[Entry]) -> bool:
    """Return whether subfolders tell pictures apart, which those of CLASS/images/ or CLASS/CLASS_png/ don't."""
    names = defaultdict(set)
    for entry in entries:
        if entry.provider is not None:
            names[entry.split].add(entry.provider.casefold().replace(entry.label.casefold(), ""))
    return any(len(own) > 1 for own in names.values())


def name_for_split(entry: Entry, *, by_patient: bool) -> str:
    """Return the name by which a picture is drawn for a split: its patient's, or else its own."""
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
    """Return a split's pictures. Each provider's folder, or each picture, gets a draw of its own for the test share."""
    if test_share is None and entries[0].split is None:  # such folders can be scored whole
        if split == "train":
            raise UsageError(f"{root} has no train/ folder. {EXPECTED} For that, set task.test_share, which may be 0.")
        return list(entries)
    lone = len({entry.provider for entry in entries}) == 1  # as with CLASS/images/
    if not test_share:
        drawn = [False] * len(entries)
    elif folds:
        drawn = folds.tested([name_for_split(entry, by_patient=by_patient) for entry in entries], test_share).tolist()
    else:
        units = [(None if lone else entry.provider) or f"{entry.label}/{name_of(entry.path)}" for entry in entries]
        drawn = [derive_seed("test", unit) / 2**63 < test_share for unit in units]
    chosen = [
        entry
        for entry, is_drawn in zip(entries, drawn, strict=True)
        if (is_drawn or entry.split == "test") == (split == "test")
    ]
    if split == "train" and test_share and not lone:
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
    """Read a split's pictures. `by_patient` takes subfolders for patients, which `require_patients` demands."""
    numbers = {unicodedata.normalize("NFC", name): number for number, name in enumerate(classes)}
    if strangers := [entry.label for entry in entries if entry.label not in numbers]:
        names = some(sorted(set(strangers)))
        problem = f"{root} has {len(strangers)} {split} images of {names}, which task.classes doesn't list"
        if split == "test" or not skip_other_classes:
            remedy = "If they have no labels, move them out of task.path."
            if split == "train":
                remedy = "To train without them, set task.other_classes=skip."
            raise DataError(f"{problem}. Rename the folder, or add the class. {remedy}", Failure.UNKNOWN_CLASS)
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
    examples = held(images, labels, reading, cache)
    remarks.warn()
    loose = next((str(entry.path) for entry in entries if entry.provider is None and providers), "")
    return Data(examples, labels, sites if all(sites) else None, providers, lacks_provider=loose, ids=ids)


def _providers(entries: Sequence[Entry], *, required: bool) -> list[str]:
    """Return each picture's provider. Where two sites both have a patient 001, the site is part of the name."""
    sites = defaultdict(set)
    for entry in entries:
        if entry.provider is None and required:
            raise UsageError(f"{entry.path} is in no provider's folder. Move it into one.")
        sites[name_for_split(entry, by_patient=True)].add(entry.site)
    names = [name_for_split(entry, by_patient=True) for entry in entries]
    return [
        f"{entry.site}/{name}" if len(sites[name]) > 1 else name for entry, name in zip(entries, names, strict=True)
    ]


def held(
    images: Iterator[torch.Tensor], labels: torch.Tensor, reading: Reading, cache: Path | None
) -> TensorDataset | StoredImages:
    """Return the examples, in memory if they are few and otherwise on the disk."""
    if len(labels) * math.prod(reading.shape) * reading.dtype.itemsize > IN_MEMORY_BYTES:
        return StoredImages(images, labels, reading, cache)
    pixels = torch.empty(len(labels), *reading.shape, dtype=reading.dtype)
    for row, image in zip(pixels, images, strict=True):
        row.copy_(image)
    return TensorDataset(pixels, labels)
