"""Reading each image's class, site, patient (provider) and split from the folders above it."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from umbel.data.folders import Part, Remarks, folders_between, name_of, part_named

EXPECTED = (
    "Images go in [SITE/]train/CLASS/ and [SITE/]test/CLASS/, or in CLASS/ alone. Otherwise set task.layout, or for "
    "labels in a table task.labels_path and task.label_columns."
)
PLACEHOLDER = re.compile(r"(\{(?:site|split|class|patient)\}|\*)")
_WRAPPERS = ("images", "data")
_DEEPEST_SPLIT = 4
_MISPLACED = "image(s) are left out, since they are not where the layout has its images"

Folders = tuple[str, ...]


class Entry(NamedTuple):
    """An image file, with its class, site, patient (`provider`) and split."""

    path: Path
    label: str
    site: str | None
    provider: str | None
    split: Part | None  # None where the data has no splits


def by_pattern(root: Path, paths: Sequence[Path], layout: str, remarks: Remarks) -> Iterator[Entry]:
    """Yield the images whose path below `root` starts as `layout` says, such as "{site}/{class}/{patient}_*"."""
    pieces = PLACEHOLDER.split(layout.strip("/"))
    pieces[0::2] = map(re.escape, pieces[0::2])
    pieces[1::2] = ("[^/]*" if each == "*" else f"(?P<{each[1:-1]}>[^/]+?)" for each in pieces[1::2])
    # A placeholder at the end stands for a folder, and never for a file's whole name.
    pattern = re.compile("".join(pieces) + ("/.+" if layout.endswith(("}", "/")) else "(/.+)?"))
    for path in paths:
        match = pattern.fullmatch("/".join([*folders_between(root, path), name_of(path)]))
        named = match.groupdict() if match else {}
        split = part_named(named.get("split", ""))
        if match and (split or "split" not in named):
            yield Entry(path, named.get("class", ""), named.get("site"), named.get("patient"), split)
        else:
            remarks.add(_MISPLACED, path.parent, "misplaced-images")


def by_convention(root: Path, paths: Sequence[Path], classes: Collection[str], remarks: Remarks) -> list[Entry]:
    """Return the images of one of the usual layouts. `classes`, if they are known, say which folders are classes."""
    places = {path: folders_between(root, path) for path in paths}
    depths = {path: _split_depth(folders) for path, folders in places.items()}
    if any(depth is not None and depth + 1 < len(places[path]) for path, depth in depths.items()):
        entries = list(_split_first(places, depths, remarks))
        return list(map(_with_class_above, entries)) if _are_classes_above(entries, classes) else entries
    if 0 not in depths.values() and any(depths.values()):
        return list(_class_first(places, depths, remarks))
    return [] if set(depths.values()) == {0} else list(_without_splits(places, classes, remarks))


def tidied(entries: Sequence[Entry], remarks: Remarks) -> Iterator[Entry]:
    """Make validation images the test split of a site that has none, or drop them, and make the names valid text."""
    tested = {entry.site for entry in entries if entry.split == "test"}
    for path, label, site, provider, split in entries:
        if split == "val" and (site in tested or None in tested):
            remarks.add("validation image(s) are left out, since there is a test split", path.parent, "spare-split")
        else:
            yield Entry(path, _as_text(label), site and _as_text(site), provider, "test" if split == "val" else split)


def _as_text(name: str) -> str:
    """Return a folder's name with any bytes that are no UTF-8, as an old archive leaves them, written out as \\xfc."""
    return os.fsencode(name).decode(errors="backslashreplace")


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
                remarks.add(f"image(s) are left out, as another folder is {part}/", "/".join(split), "spare-split")
            else:
                label, *below = places[path][first:]
                yield Entry(path, label, "/".join(split[wrapper:-1]) or None, next(iter(below), None), part)


def _are_classes_above(entries: Sequence[Entry], classes: Collection[str]) -> bool:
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
            remarks.add(_MISPLACED, path, "misplaced-images")
        elif folders[wrapper] in copies:
            remarks.add("image(s) are left out, in a copy of the classes", folders[wrapper], "copy-of-classes")
        else:
            label, *below = folders[wrapper:]
            yield Entry(path, label, None, next(iter(below), None), None)


def _shared_depth(places: Sequence[Folders]) -> int:
    """Count the leading folders that all paths share, such as the wrapper folder of an unpacked archive."""
    shared = [len(set(names)) == 1 for names in zip(*places, strict=False)]
    return [*shared, False].index(False)
