"""Finding the cases in a folder: each image, its mask, its site and its split."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from umbel.common.errors import UsageError
from umbel.common.seeding import derive_seed
from umbel.tables.lines import read_csv
from umbel.tasks.base import Split
from umbel.tasks.folders import PICTURE_ENDINGS, files_below, name_of, subfolder, subfolders

logger = logging.getLogger(__name__)

NIFTI_ENDINGS = (".nii", ".nii.gz")
ENDINGS = NIFTI_ENDINGS + PICTURE_ENDINGS
_FOLDERS: list[tuple[str, str, Split]] = [
    ("imagesTr", "labelsTr", "train"),
    ("images", "masks", "train"),
    ("imagesTs", "labelsTs", "test"),
]
_SPLITS: dict[str, Split] = {"train": "train", "test": "test"}
_CHANNEL = re.compile(r"(.+)_(\d{4})")  # nnU-Net keeps each channel in a file of its own


@dataclass(frozen=True)
class Case:
    """Where one case's image and mask are, and which split and site it belongs to."""

    name: str
    image: Path
    mask: Path
    channel: int  # within the image's file
    split: Split
    site: str | None = None


def find_cases(root: Path, *, channel: int, table: Path | None, test_share: float | None) -> list[Case]:
    if not root.is_dir():
        raise UsageError(f"task.path: {root} is not a folder. Point it at the one that holds imagesTr/ and labelsTr/.")
    cases = list(_in_folder(root, channel))
    if not any(case.split == "train" for case in cases):
        cases += [replace(case, site=name_of(site)) for site in subfolders(root) for case in _in_folder(site, channel)]
    if not cases:
        raise UsageError(f"task.path: {root} has no cases. Put them in imagesTr/ and labelsTr/, or images/ and masks/.")
    if table:
        cases = list(_as_listed(cases, table))
    if test_share:  # by a draw of its own, so that where a case lands doesn't depend on the others
        cases = [replace(c, split="test") if derive_seed("test", c.name) / 2**63 < test_share else c for c in cases]
    return cases


def find_images(source: Path, channel: int) -> dict[str, tuple[Path, int]]:
    """Find the images in `source`, with no masks to go by. Return each case's file and its channel in that file."""
    files = _by_stem(source) if source.exists() else {}
    if not files:
        raise UsageError(f"{source} is no NIfTI file or picture, and holds none.")
    split = [_CHANNEL.fullmatch(name) for name in files]
    if source.is_dir() and all(match and f"{match[1]}_0000" in files and int(match[2]) < 10 for match in split):
        names = {match[1]: f"{match[1]}_{channel:04}" for match in split if match}
        if missing := sorted(set(names.values()) - set(files)):
            raise UsageError(f"{source} has no {missing[0]}, the channel that this model reads.")
        if len(names) < len(files):
            logger.warning(
                "%d files are read as the channels of %d case(s), as nnU-Net names them.", len(files), len(names)
            )
        return {name: (files[own], 0) for name, own in names.items()}
    return {name: (path, channel) for name, path in files.items()}


def _in_folder(folder: Path, channel: int) -> Iterator[Case]:
    for images_name, masks_name, split in _FOLDERS:
        images_folder = subfolder(folder, images_name)
        masks_folder = subfolder(folder, masks_name)
        if images_folder is None or (masks_folder is None and split == "test"):  # challenges keep those masks back
            continue
        images = _by_stem(images_folder)
        masks = _by_stem(masks_folder) if masks_folder else {}
        for name, path in images.items():
            if name not in masks and not ((match := _CHANNEL.fullmatch(name)) and match[1] in masks):
                raise UsageError(f"{path} has no mask in {folder / masks_name}. Add one, or remove the image.")
        for name, mask in masks.items():
            if name in images:
                yield Case(name, images[name], mask, channel, split)
            elif (own := f"{name}_{channel:04}") in images:
                yield Case(name, images[own], mask, 0, split)
            else:
                raise UsageError(
                    f"{mask} has no image {name} or {own} in {images_folder}. Add one, or remove the mask."
                )


def _by_stem(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in files_below(folder, ENDINGS):
        name = name_of(path)
        stem = name[: -next(len(ending) for ending in ENDINGS if name.lower().endswith(ending))]
        if found.setdefault(stem, path) != path:
            raise UsageError(f"{found[stem]} and {path} are the same case. Remove one.")
    return found


def _as_listed(cases: list[Case], table: Path) -> Iterator[Case]:
    unlisted = {case.name: case for case in cases}
    if len(unlisted) < len(cases):
        raise UsageError(f"task.sites_path: two cases have one name, so {table} can't tell them apart. Rename one.")
    for where, (site, name, split) in read_csv(table, ["site_ids", "case_ids", "train_test_split"]):
        if name not in unlisted:
            raise UsageError(f"{where}: the case {name!r} is listed twice, or has no files.")
        if split.lower() not in _SPLITS or not site:
            raise UsageError(f"{where}: give a site, and train or test as the split.")
        yield replace(unlisted.pop(name), site=site, split=_SPLITS[split.lower()])
    if len(unlisted) == len(cases):
        raise UsageError(f"task.sites_path: {table} lists no case.")
