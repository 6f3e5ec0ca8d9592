"""Images whose labels, and perhaps their patients, sites and splits, are in a table."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path

from torch import Tensor

from umbel.common.errors import UsageError
from umbel.data.folders import Part, Remarks, files_below, folders_between, part_named
from umbel.data.tables.dialect import column_key
from umbel.data.tables.frames import ENDINGS
from umbel.data.tables.lines import identifier
from umbel.metrics.multi_label import UNKNOWN
from umbel.tasks.base import Split
from umbel.tasks.image import checks, labels, layout
from umbel.tasks.image.folder import FolderImages
from umbel.tasks.image.keys import ImageKeys
from umbel.tasks.image.label_table import FileIndex, LabelTable
from umbel.tasks.image.layout import Entry

_PATIENT = r"(patient|pat|subject|subj|sub|participant|person|case|lesion|p)"
_PATIENT_COLUMN = re.compile(rf"({_PATIENT}|study)[\W_]*(id|nr|no|num|number|code|name)?|mrn", re.IGNORECASE)
_PATIENT_FOLDER = re.compile(rf"{_PATIENT}[\W_]*\d+", re.IGNORECASE)
_LABEL_COLUMN = re.compile(r"label|class|diagnos|categor|target|finding|^dx$", re.IGNORECASE)
_MOST_PLAIN_FOLDERS = 20  # more folders than these may well be patients'
_MOST_TABLES_TRIED = 5


class TableImages(FolderImages):
    """The images below `task.path` that the table in `task.labels_path` has a row for."""

    def __init__(self, keys: ImageKeys, remarks: Remarks) -> None:
        if keys.labels_path is None or not keys.label_columns:
            columns = f" It has: {', '.join(LabelTable(keys.labels_path).columns)}." if keys.labels_path else ""
            raise UsageError(
                f"A table of labels needs both task.labels_path and task.label_columns.{columns}", code="missing-key"
            )
        self._label_columns = keys.label_columns
        named = (*keys.label_columns, keys.image_column, keys.provider_column, keys.site_column, keys.split_column)
        self._named = [name for name in named if name]
        self._table = LabelTable(keys.labels_path, self._named, keys.encoding, keys.sheet)
        self._marks: dict[Path, labels.Marks] = {}
        super().__init__(keys, remarks)
        for finding in self._table.findings:
            remarks.add("table has a note", str(finding).removesuffix("."), finding.code)

    def _labelled(self, paths: Sequence[Path]) -> list[Entry]:
        keys, remarks = self._keys, self._remarks
        placed = self._placed(paths)
        columns = self._labels(), self._ids(keys.site_column), self._ids(keys.provider_column), self._splits()
        entries: dict[Path, Entry] = {}
        for (folder, images), (label, marks), site, patient, split in zip(self._files(paths), *columns, strict=True):
            for path in filter(placed.__contains__, images):
                own = placed[path]
                entry = Entry(path, label, site or own.site, patient or own.provider or folder, split or own.split)
                if entries.setdefault(path, entry) != entry:
                    remedy = "Keep one row. For several labels, give each a column."
                    remarks.add("image(s) have rows that disagree", path, "image-in-two-classes", remedy)
                self._marks.setdefault(path, marks)
        for path in placed:
            if path not in entries or not entries[path].label:
                remarks.add("image(s) have no label in the table, and are left out", path, "unlabelled")
        if not any(entry.label for entry in entries.values()):
            raise UsageError(f"{self._table.path} gives a label to no image below {self._root}.", code="no-images")
        # The images' order is the files', so that sorting the table changes no result.
        found = [entries[path] for path in placed if path in entries and entries[path].label]
        return found if all(each.split for each in found) else [each._replace(split=None) for each in found]

    def classes(self) -> tuple[str, ...]:
        if not self._keys.is_multi_label:
            return super().classes()
        return labels.names_in(self._marks.values()) if self._keys.label_separator else self._label_columns

    def check(self) -> None:
        keys, remarks = self._keys, self._remarks
        checks.check_copies(self.entries, self._originals, remarks)
        unused = {name: cells for name, cells in self._table.columns.items() if not self._is_named(name)}
        for name, cells in unused.items():
            if not self._lists_patients and _PATIENT_COLUMN.fullmatch(name) and len(set(cells)) < len(cells):
                remedy = f'Set task.provider_column = "{name}", so that no patient is in both splits.'
                remarks.add("column seems to name the patients, and is not used", name, "patients-unused", remedy)
            if not self.entries[0].split and len(set(cells)) > 1 and all(map(part_named, set(cells))):
                remedy = f'Set task.split_column = "{name}".'
                remarks.add("column names the splits, and is not used", name, "splits-unused", remedy)
        if not self._lists_patients and not keys.layout:
            self._check_folders()
        self._check_file_names()
        if keys.is_multi_label and not keys.label_separator:
            for name in self._label_columns:
                if {marks[name] for marks in self._marks.values()} == {1, UNKNOWN}:
                    remedy = "An empty cell is unknown. Write 0 where the label is absent."
                    remarks.add("label column(s) have empty cells and no 0", name, "no-negatives", remedy)

    def check_drawn_split(self) -> None:
        if not self._keys.is_multi_label:
            super().check_drawn_split()

    def _check_folders(self) -> None:
        """Note folders that look like patients', as in train/patient0001/study1/view1.jpg."""
        places = {folders_between(self._root, entry.path) for entry in self.entries}
        deepest = max(sorted(places), key=len)
        depths = [depth for depth, name in enumerate(deepest) if _PATIENT_FOLDER.fullmatch(name)]
        if len(places) > _MOST_PLAIN_FOLDERS and len(places) > 3 * len(self.classes()):
            counts = [len({place[: depth + 1] for place in places}) for depth in range(len(deepest))]
            depths += [depth for depth, count in enumerate(counts) if count > _MOST_PLAIN_FOLDERS]
        if depths and len({place[: depths[0] + 1] for place in places}) < len(self.entries):
            remedy = f'If they are, set task.layout = "{"*/" * depths[0]}{{patient}}".'
            example = "/".join(deepest[: depths[0] + 1])
            self._remarks.add("level of folders may be patients, as is", example, "patients-unused", remedy)

    @cached_property
    def _lists_patients(self) -> bool:
        return self._keys.providers == "folders" or any(entry.provider for entry in self.entries)

    def _name(self, entry: Entry) -> str:
        """Return the image's path, which unlike its labels is the same in every study."""
        return self._originals.get(entry.path, entry).path.relative_to(self._root).as_posix()

    def _with_labels(self, entries: list[Entry], split: Split) -> tuple[list[Entry], Tensor]:
        if not self._keys.is_multi_label:
            return super()._with_labels(entries, split)
        return entries, labels.matrix_of([self._marks[entry.path] for entry in entries], self._keys.classes or ())

    def _placed(self, paths: Sequence[Path]) -> dict[Path, Entry]:
        """Return what the folders say of each image: what `task.layout` names, and a split such as train/."""
        entries = [Entry(path, "", None, None, None) for path in paths]
        if self._keys.layout:
            entries = list(layout.by_pattern(self._root, paths, self._keys.layout, self._remarks))
        splits = (next(filter(None, map(part_named, folders_between(self._root, each.path))), None) for each in entries)
        pairs = zip(entries, splits, strict=True)
        return {each.path: each._replace(split=each.split or split) for each, split in pairs}

    def _files(self, paths: Sequence[Path]) -> Iterator[tuple[str | None, list[Path]]]:
        """Yield each row's images. A row that names a folder labels all the images in it, as one patient's."""
        index, table = FileIndex(self._root, paths), self._table
        given = self._keys.image_column
        names = [given] if given else index.naming_columns(table, self._label_columns)
        if len({tuple(table.cells(name)) for name in names}) != 1:
            raise UsageError(
                f"Set task.image_column to the column of {table.path} that names the images below {self._root}: "
                f"{', '.join(names or table.columns)}.",
                code="missing-key",
            )
        self._named.append(names[0])
        cells = table.cells(names[0])
        for row, cell, places in zip(table.rows, cells, index.look_up(cells), strict=True):
            if len(places) > 1:
                raise UsageError(
                    f"{table.path}, row {row}: {cell!r} could be {' or '.join(map(str, islice(places, 2)))}. "
                    "Write out its path.",
                    code="ambiguous-image",
                )
            if not places:
                remedy = "Check task.path, or accept the finding to do without them."
                self._remarks.add("row(s) of the table name no image", cell or f"row {row}", "missing-image", remedy)
            named, images = next(iter(places.items()), (None, []))
            yield (cell if images and named not in images else None), images

    def _labels(self) -> list[tuple[str, labels.Marks]]:
        """Return each row's labels, as one text that is "" if all are unknown, and by name."""
        keys = self._keys
        missing = keys.missing_labels or ()
        columns = {name: labels.known(self._table.cells(name), missing) for name in self._label_columns}
        first = columns[self._label_columns[0]]
        if not keys.is_multi_label:
            return [(cell or "", {}) for cell in first]
        if not keys.label_separator:
            rows = zip(*(labels.marks_of(name, cells) for name, cells in columns.items()), strict=True)
            return [(str(row) if set(row) != {UNKNOWN} else "", dict(zip(columns, row, strict=True))) for row in rows]
        found: list[tuple[str, labels.Marks]] = []
        for row, cell, text in zip(self._table.rows, first, self._table.cells(self._label_columns[0]), strict=True):
            if not text and "" not in missing:
                remedy = 'If they are unlabelled, set task.missing_labels = [""]. If they have no label, accept this.'
                self._remarks.add("row(s) have an empty list of labels", row, "empty-labels", remedy)
                cell = ""
            marks = labels.listed(cell or "", keys.label_separator)
            found.append(("" if cell is None else str(sorted(marks)), marks))
        return found

    def _ids(self, column: str | None) -> list[str | None]:
        if column is None:
            return [None] * len(self._table.rows)
        names = list(map(identifier, self._table.cells(column)))
        if None in names:
            row = self._table.rows[names.index(None)]
            raise UsageError(f"{self._table.path}, row {row}: it has no {column}. Fill it in.", code="missing-cell")
        return names

    def _splits(self) -> list[Part | None]:
        names = self._ids(self._keys.split_column)
        if strange := next((name for name in names if name and not part_named(name)), None):
            problem = f"task.split_column: {self._table.path} has {strange!r}. Write train, val or test."
            raise UsageError(problem, code="unknown-split")
        return [part_named(name or "") for name in names]

    def _is_named(self, column: str) -> bool:
        return column_key(column) in map(column_key, self._named)


def check_unused_tables(root: Path, entries: Sequence[Entry], remarks: Remarks) -> None:
    """Note a table that names the images, unless its labels are the very folders that were read as classes."""
    tables = (path for path in files_below(root) if path.name.lower().endswith(ENDINGS) and path.suffix != ".txt")
    classes = {entry.label.casefold() for entry in entries}
    # A table within a class's folder, or one that is named after a class, describes that class alone.
    owners = {path: (*folders_between(root, path), path.name.partition(".")[0]) for path in tables}
    shared = (path for path, names in owners.items() if classes.isdisjoint(map(str.casefold, names)))
    for path in islice(shared, _MOST_TABLES_TRIED):
        try:
            table = LabelTable(path)
        except UsageError as error:
            if error.code == "missing-extra":
                remarks.add("table may hold the labels, and can't be read", path, "labels-unused", str(error))
            continue
        named = {name: set(map(str.casefold, cells)) for name, cells in table.columns.items()}
        agrees = any(_LABEL_COLUMN.search(name) and cells >= classes for name, cells in named.items())
        if not agrees and FileIndex(root, (entry.path for entry in entries)).naming_columns(table):
            remedy = f"If the labels are there, set task.labels_path, and task.label_columns from: {', '.join(named)}."
            remarks.add("table names the images, whose folders were read as classes", path, "labels-unused", remedy)
