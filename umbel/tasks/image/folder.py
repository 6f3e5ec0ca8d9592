"""Finding, checking and loading the training or test images in a user's folders."""

import hashlib
import math
import re
import shutil
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from umbel.common.errors import UsageError
from umbel.common.failures import DataError, Failure
from umbel.common.seeding import derive_seed
from umbel.common.storage.spill import SpilledArray, SpillFile
from umbel.data.folders import Remarks, contents, files_below, folders_between, name_of, part_named, some
from umbel.data.images import is_image
from umbel.tasks.base import Data, Split
from umbel.tasks.image import checks, layout, patients
from umbel.tasks.image.keys import ImageKeys
from umbel.tasks.image.layout import EXPECTED, Entry
from umbel.tasks.image.pixels import Reading, find_keys, find_shape

IN_MEMORY_BYTES = 32 << 20  # a split with more bytes of pixels is kept on the disk
_MASK_ENDING = re.compile(r"[_ .-](mask|seg|segmentation|gt)(_\d+)?$", re.IGNORECASE)


class FolderImages:
    """The images below `task.path`, labelled by their folders. What is noticed in them is added to `remarks`."""

    def __init__(self, keys: ImageKeys, remarks: Remarks) -> None:
        self._keys = keys
        self._remarks = remarks
        self._root = root = keys.folder
        if not root.is_dir():
            raise UsageError(f"task.path: {root} is not a folder. {EXPECTED}", code="not-a-folder")
        self._paths = list(images_below(root, remarks, keys.labels_path))
        self.entries = list(layout.tidied(self._labelled(self._paths), remarks))
        if not self.entries:
            problem = f"task.path: {root} has no images in class folders."
            raise UsageError(f"{problem} {EXPECTED} {contents(root)}", code="no-images")
        self._untested = [entry for entry in self.entries if entry.split != "test"] or self.entries

    def _labelled(self, paths: Sequence[Path]) -> list[Entry]:
        keys = self._keys
        if keys.is_checked:
            paths = list(_without_masks(paths, self._remarks))
        if keys.layout:
            return list(layout.by_pattern(self._root, paths, keys.layout, self._remarks))
        entries = layout.by_convention(self._root, paths, keys.classes or (), self._remarks)
        if keys.is_checked and 0 < 2 * len(entries) < len(paths):
            self._remarks.add("folder has most of its images left out", self._root, "most-left-out", "Set task.layout.")
        return entries

    def classes(self) -> tuple[str, ...]:
        return tuple(sorted({entry.label for entry in self._untested}))

    def found_keys(self) -> dict[str, Any]:
        """Return the settings with which the training images are decoded without loss, such as `size`."""
        paths = [entry.path for entry in self._untested]
        return {"size": self._keys.size or find_shape(paths), **find_keys(paths)}

    def needs_test_share(self) -> bool:
        """Return whether there are no splits, or the test images lack labels, as those of a challenge do."""
        if self.entries[0].split is None:
            return True
        if self._keys.site_folds or any(entry.split == "test" for entry in self.entries):
            return False
        folders = {name for path in self._paths for name in folders_between(self._root, path)}
        return self._keys.labels_path is not None or "test" in map(part_named, folders)

    def check(self) -> None:
        """Note whatever could make a result wrong and can be seen before the images are decoded."""
        if not self._keys.layout:
            checks.check_layout(self._root, self.entries, self._keys.classes or (), self._remarks)
            if self._keys.subfolders == "patients" and not self._lists_patients:
                checks.check_deeper_folders(self._root, self.entries, self._remarks)
        if self._keys.subfolders == "patients":
            self._check_file_names()
        checks.check_copies(self.entries, self._originals, self._remarks)

    def _check_file_names(self) -> None:
        if not self._by_patient and (self._keys.layout or "}").endswith("}"):  # else the layout describes the names
            has_class_folders = self._keys.labels_path is None
            patients.check_file_names(self._root, self.entries, self._remarks, has_class_folders=has_class_folders)

    def check_drawn_split(self) -> None:
        if self._keys.test_share and self._by_patient:
            checks.check_drawn_split(self._in_split("train"), self._in_split("test"), self._remarks)

    def load(self, split: Split, reading: Reading) -> Data | None:
        """Decode one split's images, and return them with their labels, sites and patients."""
        if self._by_patient and (self._keys.subfolders == "patients" or not self._lists_patients):
            self._require_whole_patients()
        entries, labels = self._with_labels(self._in_split(split), split)
        if not entries:
            return None
        sites = [entry.site for entry in entries]
        lacking = next((str(entry.path) for entry in entries if entry.provider is None and self._by_patient), "")
        if lacking and self._keys.providers == "folders" and split == "train":
            raise UsageError(f"{lacking} is in no provider's folder. Move it into one.", code="no-patient")
        providers = self._providers(entries) if self._by_patient else None
        images = (reading.read(entry.path, self._remarks) for entry in entries)
        examples = as_dataset(images, labels, reading, self._keys.cache_path)
        ids = list(map(self._name, entries))
        return Data(examples, labels, sites if all(sites) else None, providers, lacks_provider=lacking, ids=ids)

    @cached_property
    def _by_patient(self) -> bool:
        return self._lists_patients or self._grouped is not self.entries

    @cached_property
    def _grouped(self) -> list[Entry]:
        """The entries with the patients that DICOM headers name, unless a key says who the patients are."""
        keys = self._keys
        # A real site with folds always reads the headers, or a coordinator could choose its unit of privacy.
        reads_headers = keys.is_checked or keys.site_folds is not None
        if not reads_headers or keys.provider_column or "{patient}" in (keys.layout or ""):
            return self.entries
        listed = self.entries if self._lists_patients else [each._replace(provider=None) for each in self.entries]
        grouped = patients.with_dicom_patients(listed)
        return self.entries if grouped == listed else grouped

    @cached_property
    def _lists_patients(self) -> bool:
        """Whether the folders name the patients. CLASS/images/ and CLASS/CLASS_png/ are no patients' folders."""
        keys = self._keys
        if keys.providers == "folders" or keys.layout or keys.subfolders == "plain":
            return keys.providers == "folders" or "{patient}" in (keys.layout or "")
        named = (entry for entry in self.entries if entry.provider is not None)
        names = {(each.split, str(each.provider).casefold().replace(each.label.casefold(), "")) for each in named}
        return len(names) > len({split for split, _ in names})

    @cached_property
    def _originals(self) -> dict[Path, Entry]:
        """For each file that may have a copy, the first image with the same bytes."""
        sizes = {entry: entry.path.stat().st_size for entry in self.entries if self._keys.is_checked}
        counts = Counter(sizes.values())
        firsts: dict[bytes, Entry] = {}
        digests = {each: hashlib.sha256(each.path.read_bytes()).digest() for each in sizes if counts[sizes[each]] > 1}
        return {entry.path: firsts.setdefault(digest, entry) for entry, digest in digests.items()}

    def _name(self, entry: Entry) -> str:
        """Return the name by which an image is drawn into a split. Copies share one, and so stay together."""
        first = self._originals.get(entry.path, entry)
        return "/".join(filter(None, [first.label, first.provider, name_of(first.path)]))

    def _unit(self, entry: Entry) -> str:
        return entry.provider if self._by_patient and entry.provider else self._name(entry)

    def _in_split(self, split: Split) -> list[Entry]:
        """Return the images of a split: as their folders say, with `task.test_share` of the others moved to the test.

        Each patient, or each image without one, is drawn independently, so adding one moves no other.
        """
        entries, share = self._grouped, self._keys.test_share
        if share is None and entries[0].split is None:  # such folders can be scored whole
            if split == "train":
                problem = f"{self._root} has no train split. Set task.test_share, which may be 0. {EXPECTED}"
                raise UsageError(problem, code="no-train-folder")
            return entries
        if not share:
            drawn = [False] * len(entries)
        elif folds := self._keys.site_folds:
            drawn = folds.tested(list(map(self._unit, entries)), share).tolist()
        else:  # CLASS/images/ is no patient's folder
            is_whole = self._by_patient if self._keys.is_checked else len({each.provider for each in entries}) != 1
            units = ((is_whole and each.provider) or self._name(each._replace(provider=None)) for each in entries)
            drawn = [derive_seed("test", unit) / 2**63 < share for unit in units]
        pairs = zip(entries, drawn, strict=True)
        return [entry for entry, is_drawn in pairs if (is_drawn or entry.split == "test") == (split == "test")]

    def _require_whole_patients(self) -> None:
        known = [(f"{each.site or '.'}/{each.provider}", each) for each in reversed(self._grouped) if each.provider]
        trained, tested = ({name: each.path for name, each in known if each.split == own} for own in ("train", "test"))
        if both := sorted(trained.keys() & tested.keys()):
            remedy = "If they are no patients, set task.subfolders=plain."
            if self._grouped is not self.entries:  # no message quotes a header
                both = sorted(f"{trained[name]} with {tested[name]}" for name in both)
                remedy = "If the DICOM headers are wrong, name the patients in task.layout or task.provider_column."
            raise DataError(
                f"{self._root} has {len(both)} patient(s) in both splits, which would flatter the test scores: "
                f"{some(both)}. Move each to one split. {remedy}",
                Failure.PATIENT_IN_BOTH_SPLITS,
                code="patient-in-both-splits",
            )

    def _with_labels(self, entries: list[Entry], split: Split) -> tuple[list[Entry], Tensor]:
        """Return the images whose class is in `task.classes`, and their classes' numbers."""
        numbers = {unicodedata.normalize("NFC", name): number for number, name in enumerate(self._keys.classes or ())}
        unlisted = [entry.label for entry in entries if entry.label not in numbers]
        if unlisted and (split == "test" or self._keys.other_classes != "skip"):
            skipping = "set task.other_classes=skip" if split == "train" else "move them out of task.path"
            raise DataError(
                f"{self._root} has {len(unlisted)} {split} images of {some(sorted(set(unlisted)))}, which task.classes "
                f"doesn't list. Rename or add the class. To do without those images, {skipping}.",
                Failure.UNKNOWN_CLASS,
            )
        for label in unlisted:
            self._remarks.add("image(s) are left out, as task.classes doesn't list their class", label, "other-class")
        listed = [entry for entry in entries if entry.label in numbers]
        return listed, torch.tensor([numbers[entry.label] for entry in listed])

    def _providers(self, entries: Sequence[Entry]) -> list[str]:
        """Return each image's patient, or else its own name. A name that occurs at several sites gets a site prefix."""
        pairs = [(entry.site, self._unit(entry)) for entry in entries]
        sites = Counter(name for _, name in set(pairs))
        return [f"{site}/{name}" if sites[name] > 1 else name for site, name in pairs]


def images_below(root: Path, remarks: Remarks, table: Path | None = None) -> Iterator[Path]:
    for path in files_below(root):
        if is_image(path):
            yield path
        elif path != table:
            remarks.add("file(s) are not images that Umbel reads, and are left out", path, "unknown-format")


def _without_masks(paths: Sequence[Path], remarks: Remarks) -> Iterator[Path]:
    """Leave out the masks of other images: 1_mask.png beside 1.png, or masks/1.png beside images/1.png."""
    stems = {(path.parent, path.stem) for path in paths}
    for path in paths:
        beside = path.parent.with_name("images") if path.parent.name.lower() in ("mask", "masks") else path.parent
        image = beside, _MASK_ENDING.sub("", path.stem)
        if image in stems and image != (path.parent, path.stem):
            remarks.add("file(s) are the masks of other images, and are left out", path, "mask-left-out")
        else:
            yield path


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
