"""Inferring each image's class, site, patient (provider) and split from the folders above it."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from umbel.common.errors import UsageError
from umbel.data.folders import Part, Remarks, contents, files_below, folders_between, part_named
from umbel.data.images import is_image

EXPECTED = "Images go in [SITE/]train/CLASS/ and [SITE/]test/CLASS/, or in CLASS/ alone."
_WRAPPERS = ("images", "data")
_DEEPEST_SPLIT = 4
_MASK = re.compile(r"[_ .-](mask|seg|segmentation|gt)(_\d+)?$", re.IGNORECASE)
_MISPLACED = "image(s) are left out, since they are in no [SITE/]train/CLASS/ or test/CLASS/ folder"

Folders = tuple[str, ...]


class Entry(NamedTuple):
    """An image file, with the class, site, patient (`provider`) and split that its folders give it."""

    path: Path
    label: str
    site: str | None
    provider: str | None
    split: Part | None  # None where the folders have no splits


def find_entries(root: Path, classes: Collection[str] = ()) -> list[Entry]:
    """Return the images below `root`, in any supported layout, and warn of each file that is left out.

    `classes` are the class names, if they are known already. They settle layouts that can be read in two ways.
    """
    if not root.is_dir():
        raise UsageError(f"task.path: {root} is not a folder. {EXPECTED}", code="not-a-folder")
    remarks = Remarks()
    places = {}
    for path in files_below(root):
        if is_image(path):
            places[path] = folders_between(root, path)
        else:
            remarks.add("file(s) are not images that Umbel reads, and are left out", path, "unknown-format")
    depths = {path: _split_depth(folders) for path, folders in places.items()}
    if any(depth is not None and depth + 1 < len(places[path]) for path, depth in depths.items()):
        entries = list(_split_first(places, depths, remarks))
        if _are_classes_above(entries, classes, remarks):
            entries = [_with_class_above(entry) for entry in entries]
    elif all(depth != 0 for depth in depths.values()) and any(depths.values()):
        entries = list(_class_first(places, depths, remarks))
    elif all(depth == 0 for depth in depths.values()):  # splits with no class folders
        entries = []
    else:
        entries = list(_without_splits(places, classes, remarks))
    entries = _without_spare_validation(entries, remarks)
    for entry in entries:
        if _MASK.search(entry.path.stem) or (entry.provider or "").lower() in ("mask", "masks"):
            remarks.add(
                "file(s) are named like masks, but are read as images of their class", entry.path, "named-like-mask"
            )
    remarks.warn()
    if not entries:
        raise UsageError(
            f"task.path: {root} has no images in class folders. {EXPECTED} {contents(root)}", code="no-images"
        )
    return entries


def _split_depth(folders: Folders) -> int | None:
    """Return the index of the folder in a path that names the split, or None.

    A folder called exactly `train` or `test` wins over a looser match, such as a site called `test site` above it.
    """
    named = [depth for depth, name in enumerate(folders[:_DEEPEST_SPLIT]) if part_named(name)]
    plain = [depth for depth in named if folders[depth].lower() in ("train", "test") and depth + 1 < len(folders)]
    return next(iter(plain or named), None)


def _split_first(places: dict[Path, Folders], depths: dict[Path, int | None], remarks: Remarks) -> Iterator[Entry]:
    """Yield the images of the layout [SITE/]SPLIT/CLASS/[PATIENT/]."""
    splits: dict[Folders, list[Path]] = defaultdict(list)
    for path, depth in depths.items():
        if depth is None or depth + 1 == len(places[path]):
            remarks.add(_MISPLACED, path.parent, "misplaced-images")
        else:
            splits[places[path][: depth + 1]].append(path)
    pooled = any(len(split) == 1 and part_named(split[0]) == "train" for split in splits)
    exact = {(split[:-1], split[-1].lower()) for split in splits}
    wrapper = _shared_depth([split[:-2] for split in splits])
    for split, paths in splits.items():
        part = part_named(split[-1])
        inner = {places[path][len(split)] for path in paths}
        is_wrapper = len(inner) == 1 and (min(inner).lower() in _WRAPPERS or part_named(min(inner)) == part)
        first = len(split)  # the index of the class folder
        if is_wrapper and all(len(places[path]) > first + 1 for path in paths):
            first += 1
        for path in paths:
            if (pooled and len(split) > 1) or (split[-1].lower() != part and (split[:-1], part) in exact):
                remarks.add(f"image(s) are left out, since another folder is the {part} split", "/".join(split))
            else:
                label, *below = places[path][first:]
                yield Entry(path, label, "/".join(split[wrapper:-1]) or None, next(iter(below), None), part)


def _are_classes_above(entries: Sequence[Entry], classes: Collection[str], remarks: Remarks) -> bool:
    """Return whether folders that were read as SITE/SPLIT/CLASS/ are really CLASS/SPLIT/PATIENT/.

    The training and test splits share their classes, but never their patients.
    """
    if not entries or not all(entry.site for entry in entries):
        return False
    above = {_with_class_above(entry).label for entry in entries}
    trained = {entry.label for entry in entries if entry.split == "train"}
    tested = {entry.label for entry in entries if entry.split != "train"}
    apart = bool(trained and tested) and trained.isdisjoint(tested)
    if classes:
        return not above.isdisjoint(classes) and (apart or (trained | tested).isdisjoint(classes))
    owned = {(entry.site, entry.label.casefold()) for entry in entries}
    if len(above) > 1 and not apart and len(owned) == len({label for _, label in owned}):
        for name in sorted(above):
            remarks.add(
                "folder(s) are read as sites, but share no class. If they are classes, set task.classes",
                name,
                "sites-share-no-class",
            )
    return len(above) > 1 and apart


def _with_class_above(entry: Entry) -> Entry:
    site, _, label = (entry.site or "").rpartition("/")
    return entry._replace(label=label, site=site or None, provider=entry.label)


def _class_first(places: dict[Path, Folders], depths: dict[Path, int | None], remarks: Remarks) -> Iterator[Entry]:
    """Yield the images of the layout [SITE/]CLASS/SPLIT/."""
    for path, depth in depths.items():
        if depth:
            *site, label, split = places[path]
            yield Entry(path, label, "/".join(site) or None, None, part_named(split))
        else:
            remarks.add(_MISPLACED, path.parent, "misplaced-images")


def _without_splits(places: dict[Path, Folders], classes: Collection[str], remarks: Remarks) -> Iterator[Entry]:
    """Yield the images of the layout CLASS/[PATIENT/], which has no split folders."""
    wrapper = _shared_depth([folders[:-1] for folders in places.values() if folders])
    if any(name in classes for folders in places.values() for name in folders[:wrapper]):
        wrapper = 0
    inner: dict[str, set[str]] = defaultdict(set)
    for folders in filter(None, places.values()):
        inner[folders[wrapper]].update(folders[wrapper + 1 : wrapper + 2])
    copies = {label for label, below in inner.items() if len(below) > 1 and below == inner.keys() - {label}}
    copies -= set(classes)
    for path, folders in places.items():
        if not folders:
            remarks.add("image(s) are left out, since they are in no class folder", path)
        elif folders[wrapper] in copies:
            remarks.add(
                "image(s) are left out, since their folder holds the other classes again",
                folders[wrapper],
                "copy-of-classes",
            )
        else:
            label, *below = folders[wrapper:]
            yield Entry(path, label, None, next(iter(below), None), None)
    if len(inner) > 1 and len(set.intersection(*inner.values())) > 1:
        for label in inner:
            remarks.add(
                "folder(s) are read as classes, but share subfolders, as sites or patients would. Those go in "
                "SITE/train/CLASS/ or CLASS/PATIENT/",
                label,
            )


def _without_spare_validation(entries: list[Entry], remarks: Remarks) -> list[Entry]:
    """Use validation images as the test split of a site that has none, and otherwise drop them with a warning."""
    tested = {entry.site for entry in entries if entry.split == "test"}
    kept = []
    for entry in entries:
        if entry.split == "val" and (entry.site in tested or None in tested):
            remarks.add("validation image(s) are left out, since there is a test split", entry.path.parent)
        else:
            kept.append(entry._replace(split="test") if entry.split == "val" else entry)
    return kept


def _shared_depth(places: Sequence[Folders]) -> int:
    """Count the leading folders that all paths share, such as the wrapper folder of an unpacked archive."""
    shared = [len(set(names)) == 1 for names in zip(*places, strict=False)]
    return [*shared, False].index(False)
