"""What the names of files say: which scan a mask belongs to, which modality a scan is, and whose it seems to be."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

from umbel.common.errors import UsageError
from umbel.data.folders import name_of, without_litter

_NIFTI = re.compile(r"(.+)\.nii(\.gz)?", re.IGNORECASE)
_MASK = re.compile(r"(^|[_ .-])(mask|seg|segmentation|label|gt)$", re.IGNORECASE)
_ROLE = re.compile(  # as in 21_training with 21_manual1, or volume-7 with segmentation-7
    r"[_ .-]?(?<![a-z])(image|img|volume|training|test|mask|seg|segmentation|label|gt|manual1)(?![a-z])", re.IGNORECASE
)
_BRATS = (("t1", "t1n"), ("t1ce", "t1c", "t1gd"), ("t2", "t2w"), ("flair", "t2f"))  # the channels, in nnU-Net's order
_PATIENTS = (
    r"(.*?(?<![a-z])(?:patient|pat|person|subject|sub|case)[_ -]?\d+)[_ .-].+",  # sub-01_ses-02_T1w
    r"(.*\d)[_ -][a-z]*[_ -]?\d+",  # p01_slice07
    r"(.*\d)[_ -]?(?:left|right|l|r|od|os|ed|es|pre|post|baseline|followup)",  # Image_01L
)


def seeming_patients(name: str) -> list[str]:
    """Return the beginnings of a case's name that may name its patient."""
    return [match[1] for pattern in _PATIENTS if (match := re.fullmatch(pattern, name, re.IGNORECASE))]


def named_as_images(masks: Mapping[str, Path], images: Collection[str]) -> dict[str, Path]:
    """Return the masks by their images' names, from which theirs may differ by words such as "mask" and "image"."""
    alike = defaultdict(list)
    for name in images:
        alike[_ROLE.sub("", name)].append(name)
    named: dict[str, Path] = {}
    for own, path in masks.items():
        name = own if own in images else _MASK.sub("", own)
        if name not in images and len(matches := alike[_ROLE.sub("", own)]) == 1:
            name = matches[0]
        if named.setdefault(name, path) != path:
            raise UsageError(
                f"{named[name]} and {path} are masks of the same image. Merge them, or remove one.",
                code="duplicate-case",
            )
    return named


def scans_and_masks(folder: Path) -> tuple[list[Path], list[Path]]:
    """Return the NIfTI files in one case's own folder: those that are named as masks come second."""
    stems = {path: match[1] for path in without_litter(folder) if (match := _NIFTI.fullmatch(name_of(path)))}
    masks = [path for path, stem in stems.items() if _MASK.search(stem) and path.is_file()]
    return [path for path in stems if path not in masks and path.is_file()], masks


def in_brats_order(scans: Collection[Path]) -> list[Path]:
    """Return the files as T1, T1 with contrast, T2 and FLAIR, or none unless they are those four of one case."""
    parts = {path: re.split(r"[_-](?=[^_-]*$)", f"_{name_of(path).lower().rpartition('.nii')[0]}") for path in scans}
    found = [[path for path, (_, kind) in parts.items() if kind in kinds] for kinds in _BRATS]
    if len(scans) == len(_BRATS) and all(found) and len({start for start, _ in parts.values()}) == 1:
        return [path for (path,) in found]
    return []
