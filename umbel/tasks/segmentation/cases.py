"""Finding a segmentation data set's cases: each scan, with its mask, site, patient and split."""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, takewhile
from pathlib import Path

from umbel.common.errors import UsageError
from umbel.common.seeding import derive_seed
from umbel.data import dicom
from umbel.data.folders import (
    Part,
    Remarks,
    contents,
    files_below,
    folders_between,
    name_of,
    part_named,
    some,
    subfolder,
    subfolders,
)
from umbel.data.images import IMAGE_ENDINGS, is_dicom
from umbel.data.tables.dialect import column_key, find_header
from umbel.data.tables.lines import identifier, read_csv, read_lines
from umbel.tasks.segmentation.names import in_brats_order, named_as_images, scans_and_masks, seeming_patients
from umbel.tasks.splits.folds import Folds

NIFTI_ENDINGS = (".nii", ".nii.gz")
ENDINGS = NIFTI_ENDINGS + IMAGE_ENDINGS + dicom.ENDINGS
EXPECTED = (
    "Cases go in [SITE/]imagesTr/ and labelsTr/, in [SITE/][train/]images/ and masks/, or each in a folder with its "
    "scan and one segmentation.nii.gz."
)
SEVERAL_CHANNELS = "List those to read in task.channels."
_FOLDERS: list[tuple[str, tuple[str, ...], Part | None]] = [
    ("imagesTr", ("labelsTr",), "train"),
    ("images", ("1st_manual", "masks", "labels", "annotations", "segmentations"), None),
    ("imagesTs", ("labelsTs",), "test"),
]
_DESCRIPTION = "dataset.json"
_CHANNEL = re.compile(r"(.+)_(\d{4})")  # nnU-Net keeps each channel in a file of its own

Sources = tuple[tuple[Path, int], ...]  # for each channel: its file or DICOM folder, and its index in there


@dataclass(frozen=True)
class Case:
    """One scan to be segmented: the paths of its image and mask, and its split, site and patient."""

    name: str
    images: Sources
    mask: Path
    split: Part
    site: str | None = None
    patient: str | None = None
    channel_files: int = 1  # how many files the case has for its channels, whether or not they are read

    @property
    def provider(self) -> str:
        """The patient's id, or else the case's name, prefixed with the site since two sites may share an id."""
        name = self.patient or self.name
        return f"{self.site}/{name}" if self.site else name


def find_cases(
    root: Path,
    remarks: Remarks,
    *,
    channels: Sequence[int],
    table: Path | None,
    patient_column: str | None,
    test_share: float | None,
    folds: Folds | None = None,
    reads_headers: bool = False,
) -> list[Case]:
    """Return the cases (scans with their masks) below `root`, each in its split, and note the files that are left out.

    `table` is an optional CSV that gives each case's site, split or patient. `test_share` is the chance that a
    patient's training cases move to the test split. At a real site, its secret `folds` of patients decide that.
    With `reads_headers`, DICOM headers name the patients unless the table does.
    """
    if not root.is_dir():
        raise UsageError(f"task.path: {root} is not a folder. {EXPECTED}", code="not-a-folder")
    cases = _in_root(root, channels, _in_folder) or _in_root(root, channels, _in_case_folders)
    if not cases:
        raise UsageError(f"task.path: {root} has no cases. {EXPECTED} {contents(root)}", code="no-data")
    _remark_on_unread(root, cases, table, remarks)
    if table:
        cases = list(_as_listed(cases, table, patient_column, remarks))
    if not patient_column:
        cases = _with_dicom_patients(cases) if reads_headers else cases
        _remark_on_slices(cases, remarks)
    tested = {case.site for case in cases if case.split == "test"}
    for case in cases:
        if case.split == "val" and case.site in tested:
            remarks.add("validation case(s) are left out beside the test split", case.name, "validation-left-out")
    cases = [case for case in cases if not (case.split == "val" and case.site in tested)]
    drawn = _drawn_for_test(cases, test_share or 0, folds)
    cases = [
        replace(case, split="test") if is_drawn or case.split != "train" else case
        for case, is_drawn in zip(cases, drawn, strict=True)
    ]
    _require_whole_patients(cases)
    return cases


def find_images(source: Path, channels: Sequence[int], remarks: Remarks) -> dict[str, Sources]:
    """Return the scans to predict on in a file or folder, by case name, with the source of each channel."""
    files = _by_name(source) if source.exists() else {}
    if not files:
        raise UsageError(f"{source} is no NIfTI file, DICOM series or image, and holds none.", code="no-data")
    folders = {path.parent for path in files.values()} if source.is_dir() else set()
    brats = {folder: in_brats_order(scans_and_masks(folder)[0]) for folder in sorted(folders)}
    if brats and all(brats.values()):
        return {
            "/".join(folders_between(source, scans[0])) or name_of(folder.resolve()): _of_files(scans, channels)
            for folder, scans in brats.items()
        }
    if source.is_dir() and all(map(is_dicom, files.values())) and dicom.is_one_series(list(files.values())):
        files = {name_of(source): source}
    split = [_CHANNEL.fullmatch(name) for name in files]
    if source.is_dir() and all(match and f"{match[1]}_0000" in files and int(match[2]) < 10 for match in split):
        names = {match[1]: [f"{match[1]}_{channel:04}" for channel in channels] for match in split if match}
        if missing := sorted({each for own in names.values() for each in own} - set(files)):
            raise UsageError(f"{source} has no {missing[0]}, a channel that this model reads.", code="missing-channel")
        if len(names) < len(files):
            remarks.add("folder's files are read as channels, as nnU-Net names them", source, "files-as-channels")
        return {name: tuple((files[each], 0) for each in own) for name, own in names.items()}
    return {name: tuple((path, channel) for channel in channels) for name, path in files.items()}


def declared_void(masks: Sequence[Path], remarks: Remarks) -> int | None:
    """Return the mask value that nnU-Net's dataset.json, beside the masks' folder, labels `ignore`, or None."""
    declared = {}
    for path in filter(Path.is_file, sorted({mask.parent.parent / _DESCRIPTION for mask in masks})):
        try:
            labels = json.loads(path.read_bytes())["labels"]
            if "ignore" in labels:
                declared[int(labels["ignore"])] = path
        except (OSError, ValueError, LookupError, TypeError):
            remedy = "Mend it. If one of its labels is to be ignored, set task.void."
            remarks.add("description(s) have no readable labels", path, "unreadable-dataset-json", remedy)
    if len(declared) > 1:
        raise UsageError(
            f"{some(list(declared.values()))} give `ignore` different values. Give all masks the same.",
            code="unlike-ignore",
        )
    return next(iter(declared), None)


def _in_root(root: Path, channels: Sequence[int], read: Callable[[Path, Sequence[int]], Iterator[Case]]) -> list[Case]:
    """Return the cases that `read` finds in `root` and its splits' folders, or else in those of each site."""

    def in_site(folder: Path) -> Iterator[Case]:
        yield from read(folder, channels)
        for inner in subfolders(folder):
            if part := part_named(inner.name):
                yield from (replace(case, split=part) for case in read(inner, channels))

    cases = list(in_site(root))
    if not any(case.split == "train" for case in cases):
        sites = [site for site in subfolders(root) if not (part_named(site.name) and any(read(site, channels)))]
        cases += [replace(case, site=name_of(site)) for site in sites for case in in_site(site)]
    return cases


def _in_case_folders(folder: Path, channels: Sequence[int]) -> Iterator[Case]:
    """Yield the cases that have a folder each, as in KiTS and BraTS."""
    found = {inner: scans_and_masks(inner) for inner in subfolders(folder)}
    if not any(scans and masks for scans, masks in found.values()):
        return
    for inner, (scans, masks) in found.items():
        ordered = scans if len(scans) == 1 else in_brats_order(scans)
        if ordered and len(masks) == 1:
            yield Case(name_of(inner), _of_files(ordered, channels), masks[0], "train", channel_files=len(ordered))
        elif scans or masks:
            raise UsageError(
                f"{inner} needs one mask, such as seg.nii.gz, and one scan or the four of BraTS. {contents(inner)} "
                "Mend or remove it. Other sets of scans go in imagesTr/, as CASE_0000.nii.gz, CASE_0001.nii.gz, ...",
                code="unclear-case-folder",
            )


def _of_files(scans: Sequence[Path], channels: Sequence[int]) -> Sources:
    if len(scans) == 1:
        return tuple((scans[0], channel) for channel in channels)
    if max(channels) >= len(scans):
        raise UsageError(f"{scans[0].parent} has only the channels 0 to {len(scans) - 1}.", code="missing-channel")
    return tuple((scans[channel], 0) for channel in channels)


def _in_folder(folder: Path, channels: Sequence[int]) -> Iterator[Case]:
    for images_name, masks_names, split in _FOLDERS:
        images_folder = subfolder(folder, images_name)
        masks_folder = subfolder(folder, *masks_names)
        unlabelled = masks_folder is None and "test" in (split, part_named(folder.name))  # a challenge's test set
        if images_folder is None or unlabelled:
            continue
        images = _by_name(images_folder)
        masks = named_as_images(_by_name(masks_folder), images) if masks_folder else {}
        for name, path in images.items():
            if name not in masks and not ((match := _CHANNEL.fullmatch(name)) and match[1] in masks):
                where = masks_folder or folder / ("masks" if split is None else masks_names[0])
                found = contents(masks_folder) if masks_folder else ""
                raise UsageError(
                    f"{path} has no mask in {where}. Add one, or remove the image. {found}".strip(), code="missing-mask"
                )
        for name, mask in masks.items():
            own = [f"{name}_{channel:04}" for channel in channels]
            if name in images:
                sources = tuple((images[name], channel) for channel in channels)
            elif not (missing := [each for each in own if each not in images]):
                sources = tuple((images[each], 0) for each in own)
            else:
                raise UsageError(
                    f"{mask} has no image {name} or {missing[0]} in {images_folder}. Add one, or remove the mask. "
                    "If it is a further mask of another image, merge the two.",
                    code="missing-image",
                )
            inner = next(filter(None, map(part_named, folders_between(images_folder, sources[0][0])[:1])), None)
            files = list(takewhile(images.__contains__, (f"{name}_{channel:04}" for channel in count())))
            channel_files = 1 if name in images else len(files)
            yield Case(name, sources, mask, split or inner or "train", channel_files=channel_files)


def _by_name(folder: Path) -> dict[str, Path]:
    """Return a folder's scans by case name. A subfolder of DICOM files is one series, named after that subfolder."""
    found = {}
    for path in files_below(folder):
        between = folders_between(folder, path)
        name = name_of(path)
        if is_dicom(path) and (own := [each for each in between if not part_named(each)]):
            found[path.parent] = own[0], between[: between.index(own[0])]
        elif ending := next((each for each in ENDINGS if name.lower().endswith(each)), None):
            found[path] = name[: -len(ending)], between
        elif is_dicom(path):
            found[path] = name, between
    counts = Counter(stem for stem, _ in found.values())
    named: dict[str, Path] = {}
    for path, (stem, between) in found.items():
        name = stem if counts[stem] == 1 else "/".join([*between, stem])
        if named.setdefault(name, path) != path:
            raise UsageError(f"{named[name]} and {path} are the same case. Remove one.", code="duplicate-case")
    return named


def _remark_on_unread(root: Path, cases: Sequence[Case], table: Path | None, remarks: Remarks) -> None:
    read = {path for case in cases for path in (case.mask, *(path for path, _ in case.images))}
    folders = {path.parent for path in read}
    own_folders = {case.mask.parent for case in cases if case.channel_files > 1}
    for path in files_below(root):
        if path in read or path.parent in read or path.name.lower() == _DESCRIPTION:
            continue
        if table and path.resolve() == table.resolve():
            continue
        if path.parent not in folders:
            remarks.add("file(s) are left out, as they are in no folder of cases", path.parent, "misplaced-scans")
        elif path.name.lower().endswith(ENDINGS) and (_CHANNEL.match(path.name) or path.parent in own_folders):
            remarks.add("file(s) are further channels, and are left out", path, "extra-channels", SEVERAL_CHANNELS)
        else:
            remarks.add("file(s) have a format that Umbel doesn't read, and are left out", path, "unknown-format")


def _as_listed(cases: list[Case], table: Path, patient_column: str | None, remarks: Remarks) -> Iterator[Case]:
    """Yield the cases that the CSV `table` lists, with the site, split and patient that each row gives.

    A table with a `patient_column` may omit the site and the split, which then come from the folders.
    """
    columns = ["site_ids", "case_ids", "train_test_split"]
    if patient_column:
        present = set(map(column_key, find_header(table, read_lines(table), ["case_ids", patient_column]).names))
        columns = [*(name for name in columns if name in present), patient_column]
    unlisted = defaultdict(list)
    for case in cases:
        unlisted[case.name].append(case)
    for where, cells in read_csv(table, columns):
        row = dict(zip(columns, cells, strict=True))
        alike = unlisted[row["case_ids"]]
        matches = [case for case in alike if case.site == row.get("site_ids")] or alike
        if len(matches) != 1:
            code, reason = _why_unmatched(row["case_ids"], cases, matches)
            raise UsageError(f"{where}: the case {row['case_ids']!r} {reason}.", code=code)
        alike.remove(case := matches[0])
        split = part_named(row.get("train_test_split", case.split))
        site = row.get("site_ids", case.site)
        if split is None or site == "":
            raise UsageError(f"{where}: give a site, and train or test as the split.", code="no-site-or-split")
        if (patient := identifier(row[patient_column]) if patient_column else None) is None and patient_column:
            raise UsageError(f"{where}: it names no patient under {patient_column!r}.", code="no-patient")
        yield replace(case, site=site, split=split, patient=patient)
    rest = [case for own in unlisted.values() for case in own]
    if len(rest) == len(cases):
        raise UsageError(f"task.sites_path: {table} lists no case.", code="no-data")
    for case in rest:
        remarks.add(f"case(s) are not in {table}, and are left out", case.name, "unlisted-cases")


def _why_unmatched(name: str, cases: Sequence[Case], matches: Sequence[Case]) -> tuple[str, str]:
    """Return an error code and the reason why a row of the user's CSV of scans doesn't match exactly one scan."""
    names = sorted({case.name for case in cases})
    if matches:
        return "ambiguous-case", "is at several sites, and the row names none of them"
    if name in names:
        return "case-listed-twice", "is listed twice"
    if padded := [each for each in names if each.lstrip("0") == name.lstrip("0")]:
        advice = "A spreadsheet drops leading zeros unless the column is text"
        return "unknown-case", f"has no files, but {padded[0]!r} has. {advice}"
    return "unknown-case", f"has no files. The cases are {some(names)}"


def _with_dicom_patients(cases: Sequence[Case]) -> list[Case]:
    """Give each DICOM case a digest of its PatientID as its patient, so that no message can quote a header.

    An id that all of a site's cases share, such as an anonymiser's "ANONYMOUS", tells no one apart and is ignored.
    """
    sites: dict[str | None, dict[Case, str]] = defaultdict(dict)
    for case in cases:
        file = next(filter(is_dicom, files_below(case.images[0][0])), None)
        if file and (patient := dicom.patient_and_study(file)[0]):
            sites[case.site][case] = hashlib.sha256(patient.encode(errors="replace")).hexdigest()[:16]
    known = {case: patient for own in sites.values() if len(set(own.values())) > 1 for case, patient in own.items()}
    return [replace(case, patient=known.get(case)) for case in cases]


def _remark_on_slices(cases: Sequence[Case], remarks: Remarks) -> None:
    providers = defaultdict(set)
    for case in cases:
        for stem in seeming_patients(case.name):
            providers[case.site, stem].add(case.provider)
    several = sorted({stem for (_, stem), own in providers.items() if len(own) > 1})
    if len(several) > 1:
        remedy = "Name a CSV of `case_ids,patient` in task.sites_path, and its second column in task.provider_column."
        for stem in several:
            remarks.add("name(s) begin several cases, and may be patients", stem, "slices-as-cases", remedy)


def _drawn_for_test(cases: Sequence[Case], share: float, folds: Folds | None) -> list[bool]:
    """Return whether each case is drawn for testing. Each patient is drawn independently, so no case moves another."""
    if folds and share:
        return folds.tested([case.provider for case in cases], share).tolist()
    return [derive_seed("test", case.patient or case.name) / 2**63 < share for case in cases]


def _require_whole_patients(cases: Sequence[Case]) -> None:
    splits: dict[tuple[str | None, str], Part] = {}
    for case in cases:
        if case.patient and splits.setdefault((case.site, case.patient), case.split) != case.split:
            raise UsageError(
                f"The patient of {case.name!r} has cases in both splits. Put them all in one. "
                "If DICOM headers name the patients wrongly, name them in task.sites_path and task.provider_column.",
                code="patient-in-both-splits",
            )
