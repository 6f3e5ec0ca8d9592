"""The findings that stop a run on the user's own images, because a label, a patient or a score could be wrong."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from umbel.data.folders import Remarks, folders_between, part_named, spelt_alike
from umbel.tasks.image.layout import EXPECTED, Entry

STOPPING = (
    *("two-layouts", "most-left-out", "classes-alike", "combined-classes", "class-in-one-split"),
    *("image-in-two-classes", "repeated-image", "bits-lost", "transparency-ignored", "inversion-ignored"),
    *("labels-unused", "patients-unused", "splits-unused", "missing-image", "no-negatives", "empty-labels"),
    "classes-are-numbers",
)
_OWNER = re.compile(r"(patient|pat|person|subject|sub|case|site|hospital|cent(er|re)|client|fold|part)[\W_]*\d+", re.I)
_SEPARATORS = "|;,+ "
_MOST_GRADES = 10


def check_classes(classes: Collection[str], remarks: Remarks) -> None:
    """Note class names that are one class spelt in two ways, or that list several labels, as "Effusion|Mass" does."""
    for name in spelt_alike(classes):
        remarks.add("classes differ only in case or spaces", name, "classes-alike", "Give them one name.")
    for name in classes:
        for separator in (each for each in _SEPARATORS if each in name):
            parts = set(filter(None, (part.strip() for part in name.split(separator))))
            if len(parts) > 1 and (separator in "|;" or name.startswith("[") or parts <= set(classes)):
                remedy = f'Put them in a table (task.labels_path), and set task.label_separator = "{separator}".'
                remarks.add("class(es) list several labels", name, "combined-classes", remedy)
    if len(classes) > _MOST_GRADES and all(re.fullmatch(r"-?\d+[.,]?\d*", name) for name in classes):
        for name in (each for each in classes if not each.isdigit()):
            remarks.add("classes are measurements", name, "classes-are-numbers", "Group them into classes.")


def check_layout(root: Path, entries: Sequence[Entry], classes: Collection[str], remarks: Remarks) -> None:
    """Note folders that can be read in a second way, which the known `classes` don't rule out."""
    labels = {entry.label for entry in entries}
    if not labels.isdisjoint(classes):
        return
    if len(odd := sorted(name for name in labels if part_named(name) or _OWNER.fullmatch(name))) > 1:
        for name in odd:
            remarks.add("classes are named like splits, patients or sites", name, "two-layouts", EXPECTED)
    below = [entry for entry in entries if entry.provider]
    trained, tested = ({each.provider for each in below if (each.split == "test") == side} for side in (False, True))
    in_classes = Counter(place[:2] for place in {(each.provider, each.site, each.label) for each in below})
    # The two splits share their classes, and never their patients.
    is_shared = len(in_classes) > len({site for _, site in in_classes}) and max(in_classes.values()) > 1
    if is_shared and not (tested and trained.isdisjoint(tested)):
        outer = [("{class}", "{patient}"), ("{patient}", "{class}"), ("{class}", "*")]
        roles = outer if below[0].site else [*outer, ("{site}", "{class}"), ("{class}", "{site}")]
        _propose(root, below[0], roles, "class folders have subfolders of the same name", labels, remarks)
    at_sites = Counter(label for label, _ in {(entry.label, entry.site) for entry in entries})
    if len(sites := {entry.site or "" for entry in entries}) > 1 and max(at_sites.values()) == 1:
        remedy = 'Set task.layout to "{site}/{split}/{class}" or "{class}/{split}/{patient}", whichever is right.'
        for site in sorted(sites):
            remarks.add("folders are read as sites, and share no class", site, "two-layouts", remedy)


def check_deeper_folders(root: Path, entries: Sequence[Entry], remarks: Remarks) -> None:
    """Note folders that divide a class although no patients were found, as in CLASS/images/PATIENT/."""
    folders = {(entry.site, entry.split, entry.label, entry.path.parent) for entry in entries if entry.provider}
    if divided := {key[2] for key, count in Counter(each[:3] for each in folders).items() if count > 1}:
        deepest = max(entries, key=lambda entry: len(entry.path.parts))
        example = deepest._replace(provider=folders_between(root, deepest.path)[-1])
        roles = [("{class}", "{patient}"), ("{class}", "*")]
        _propose(root, example, roles, "class(es) have deeper folders, which may be patients", divided, remarks)


def _propose(
    root: Path, example: Entry, roles: Iterable[tuple[str, str]], found: str, names: Collection[str], remarks: Remarks
) -> None:
    """Note an unclear layout, with a `task.layout` for each pair of `roles` for `example`'s class and subfolder."""
    layouts = []
    for of_class, of_subfolder in roles:
        left = {(example.site or "").rpartition("/")[2]: "{site}", example.label: of_class}
        left.setdefault(example.provider or "", of_subfolder)
        parts = (left.pop(each, "{split}" if part_named(each) else "*") for each in folders_between(root, example.path))
        layouts.append('"' + re.sub(r"(/\*)+$", "", "/".join(parts)) + '"')
    remedy = f"Set task.layout to whichever describes {example.path.relative_to(root)}: {' or '.join(layouts)}."
    for name in sorted(names):
        remarks.add(found, name, "two-layouts", remedy)


def check_copies(entries: Sequence[Entry], originals: dict[Path, Entry], remarks: Remarks) -> None:
    """Note files with the same bytes that have two classes, or that a model could be both trained and tested on."""
    for copy in entries:
        first = originals.get(copy.path, copy)
        pair = f"{first.path} = {copy.path}"
        if first.label != copy.label:
            remedy = "Remove the wrong one. An image with several labels needs a table of labels, in task.labels_path."
            remarks.add("image(s) are in two classes", pair, "image-in-two-classes", remedy)
        elif (first.split, first.provider) != (copy.split, copy.provider):
            remarks.add("image(s) are in two splits or patients", pair, "repeated-image", "Keep one of each.")


def check_drawn_split(trained: Sequence[Entry], tested: Sequence[Entry], remarks: Remarks) -> None:
    """Note a class whose few patients, or subfolders taken for them, have all been drawn into the same split."""
    for label in sorted({each.label for each in trained} ^ {each.label for each in tested}):
        remedy = (
            "Change task.test_share, or make train/ and test/ folders. "
            'If subfolders were wrongly taken for patients, set task.layout = "{class}".'
        )
        remarks.add("class(es) have all their patients in one split", label, "class-in-one-split", remedy)
