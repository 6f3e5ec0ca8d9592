"""Reading a table of labels, and finding the image files that its rows name."""

from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from umbel.common.config.settings import suggest
from umbel.common.errors import UsageError
from umbel.data.folders import folders_between, name_of
from umbel.data.tables.dialect import column_key
from umbel.data.tables.formats.files import read_raw
from umbel.data.tables.formats.raw import Request
from umbel.data.tables.values.words import label_of

Places = dict[Path, list[Path]]  # the files or folders that a cell could name, each with its images


class LabelTable:
    """A table's cells as text, with "" for an empty one.

    Attributes:
        columns: The cells of each column, by its name.
        rows: Each row's number in the file.
        findings: What the tables' reader has noticed.
    """

    def __init__(
        self, path: Path, wanted: Sequence[str] = (), encoding: str | None = None, sheet: str | None = None
    ) -> None:
        raw = read_raw(path, Request(wanted=wanted, named=wanted, encoding=encoding, sheet=sheet))
        self.path = path
        self.rows: list[int] = raw.rows.tolist()
        self.findings = raw.findings
        self.columns: dict[str, list[str]] = {}
        for column in raw.columns:
            cells = [label_of(cell or "") for cell in column.as_texts().to_pylist()]
            if column.declared_missing is not None:
                cells = ["" if gone else cell for cell, gone in zip(cells, column.declared_missing, strict=True)]
            self.columns[column.name] = cells

    def cells(self, name: str) -> list[str]:
        """Return the cells of the column with this name, in any letter case."""
        for own, cells in self.columns.items():
            if column_key(own) == column_key(name):
                return cells
        raise UsageError(f"{self.path} has no column {name!r}. {suggest(name, self.columns)}", code="unknown-column")


class FileIndex:
    """Finds images by the end of their path, with or without the file's ending, or by a folder that holds them."""

    def __init__(self, root: Path, paths: Iterable[Path]) -> None:
        self._above = [part.casefold() for part in root.absolute().parts]
        self._below = {path: [*map(str.casefold, (*folders_between(root, path), name_of(path)))] for path in paths}
        self._ends = cache(self._by_end)

    def _by_end(self, length: int) -> dict[str, Places]:
        """Index the files and folders by the last `length` parts of their paths."""
        found: dict[str, Places] = {}
        for path, (*folders, name) in self._below.items():
            names = [([*folders, each], path) for each in {name, name.rpartition(".")[0] or name}]
            names += [(folders[: len(folders) - up], path.parents[up]) for up in range(len(folders))]
            for parts, named in names:
                found.setdefault("/".join([*self._above, *parts][-length:]), {}).setdefault(named, []).append(path)
        return found

    def look_up(self, cells: Sequence[str]) -> list[Places]:
        """Return for each cell the files or folders that it could name.

        A column of another machine's paths, of which none exists here, is matched by the part below `task.path`.
        """
        parts = [[each for each in cell.casefold().replace("\\", "/").split("/") if each.strip(".")] for cell in cells]
        found = [self._ends(len(each)).get("/".join(each), {}) if each else {} for each in parts]
        if not any(found) and any(len(each) > 1 for each in parts):
            whole = {"/".join(below): {path: [path]} for path, below in self._below.items()}
            ends = (["/".join(each[first:]) for first in range(len(each))] for each in parts)
            found = [next(filter(None, map(whole.get, each)), {}) for each in ends]
        return found

    def naming_columns(self, table: LabelTable, skipped: Iterable[str] = ()) -> list[str]:
        """Return the columns that name the most images. A file's whole name counts before its stem or its folder."""
        unwanted = set(map(column_key, skipped))
        ranks = {}
        for name, cells in table.columns.items():
            distinct = sorted(set(filter(None, cells)))
            found = [(cell, places) for cell, places in zip(distinct, self.look_up(distinct), strict=True) if places]
            # A column such as the sex or a count has few values, of which some may be a file's name by chance.
            if found and column_key(name) not in unwanted and 10 * len(distinct) > len(cells):
                cell, (named, *_) = found[0]
                is_whole_name = named.is_file() and cell.casefold().endswith(name_of(named).casefold())
                ranks[name] = is_whole_name, len(found), named.is_file()
        return [name for name, rank in ranks.items() if rank == max(ranks.values())]
