"""Finding the patients that DICOM headers name, and those that the files' names seem to."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from umbel.data import dicom
from umbel.data.folders import Remarks, folders_between, name_of, part_named
from umbel.data.images import is_dicom
from umbel.tasks.image.layout import Entry

_NAMED = re.compile(r"(?P<id>(patient|pat|person|subject|sub|case)[\W_]*\d+)(?P<next>.)", re.IGNORECASE)
_NUMBERED = re.compile(
    r"(?P<before>(.*[-_ ])?)(?!(19|20)\d\d(\d{4})?\D)"  # a year or a date is no patient
    r"(?P<id>[a-z]*\d{3,}(?=.\d{1,4}\.)|[a-z]*\d+(?=.(left|right|l|r|od|os)[-_ .]))(?P<next>[-_ ])",
    re.IGNORECASE,
)
_FEWEST_NUMBERED = 5  # fewer numbers than these are rather batches or scanners than patients

Name = tuple[str | None, str]  # a site, and a name that is unique within it


def with_dicom_patients(entries: Sequence[Entry]) -> list[Entry]:
    """Give the images that share a folder's patient or a header's, directly or through others, one `provider`."""
    leaders: dict[Name, Name] = {}

    def leader(name: Name) -> Name:
        while name in leaders:
            name = leaders[name]
        return name

    headers = _header_names(entries)
    of_headers = set(headers.values())
    for entry, name in headers.items():
        if entry.provider:  # a folder's name leads, so that folders which agree with the headers keep their split
            pair = {leader(name), leader((entry.site, entry.provider))}
            first, *others = sorted(pair, key=lambda each: (each in of_headers, each[1]))
            leaders.update(dict.fromkeys(others, first))
    names = ((each.site, each.provider) if each.provider else headers.get(each) for each in entries)
    return [each._replace(provider=name and leader(name)[1]) for each, name in zip(entries, names, strict=True)]


def _header_names(entries: Sequence[Entry]) -> dict[Entry, Name]:
    """Return a digest of each DICOM file's PatientID, or else of its study's UID.

    A value that all of a site's files share, such as an anonymiser's "ANONYMOUS", tells no one apart and is ignored.
    """
    sites: dict[str | None, dict[Entry, tuple[str, str]]] = defaultdict(dict)
    for entry in entries:
        if is_dicom(entry.path):
            sites[entry.site][entry] = dicom.patient_and_study(entry.path)
    names = {}
    for site, files in sites.items():
        varies = [len(set(values) - {""}) > 1 for values in zip(*files.values(), strict=True)]
        for entry, values in files.items():
            if usable := [value for value, is_usable in zip(values, varies, strict=True) if value and is_usable]:
                names[entry] = site, hashlib.sha256(usable[0].encode(errors="replace")).hexdigest()[:16]
    return names


def check_file_names(root: Path, entries: Sequence[Entry], remarks: Remarks, *, has_class_folders: bool) -> None:
    """Note images that are in both splits, or would be drawn one by one, although their names start with one patient.

    Such names are patient7_a.png, 00013_002.png, CNV-81630-2.jpeg and 10_left.jpeg.
    """
    has_test = any(entry.split == "test" for entry in entries)
    for pattern, fewest in ((_NAMED, 1), (_NUMBERED, _FEWEST_NUMBERED)):
        found = {each: match for each in entries if (match := pattern.match(name_of(each.path)))}
        starts = {each: (each.site, match.string[: match.end("id")]) for each, match in found.items()}
        if has_test:
            counts = Counter(start for start, _ in {(start, each.split) for each, start in starts.items()})
        else:
            counts = Counter(starts.values())
        shared = {start: each for each, start in starts.items() if counts[start] > 1}
        if len(shared) >= fewest:
            example = next(iter(shared.values()))
            layout = _layout_of(root, example, found[example], has_class_folders)
            remedy = f'If those are patients, set task.layout, as in "{layout}".'
            for _, name in shared:
                remarks.add("name(s) start several files' names", name, "patients-unused", remedy)
            return


def _layout_of(root: Path, example: Entry, match: re.Match[str], has_class_folders: bool) -> str:
    """Return the `task.layout` that reads `example` as it is read now, and its patient from its name."""
    roles = {(example.site or "").rpartition("/")[2]: "{site}"}
    if has_class_folders:
        roles[example.label] = "{class}"
    folders = [roles.pop(each, "{split}" if part_named(each) else "*") for each in folders_between(root, example.path)]
    before = re.sub(r"[^-_ ]+", "*", match.string[: match.start("id")])
    return "/".join([*folders, f"{before}{{patient}}{match['next']}*"])
