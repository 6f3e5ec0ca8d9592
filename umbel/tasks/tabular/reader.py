"""Reading the columns that a study needs from one table file, limited to those that the site allows (its offer)."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from umbel.common.errors import UsageError
from umbel.data.tables.dialect import column_key
from umbel.data.tables.frames import Frame, find_column, read_cells, typed_table
from umbel.data.tables.row_ids import Hashes, row_hashes
from umbel.tasks.folds import Folds
from umbel.tasks.tabular.offer import Offered, renamed, scaled, source_of
from umbel.tasks.tabular.rows import Table


@dataclass(frozen=True, kw_only=True)
class TableReader:
    """Reads the columns that a study needs from a table, with the site and patient columns if the file has them."""

    wanted: Sequence[str]  # the columns that must be there
    others: bool  # whether all other columns are read too
    skipped: Collection[str]  # columns that are never read
    texts: Collection[str]  # columns that are read as categories, even if they hold numbers
    site_column: str | None
    provider_column: str | None
    decimal: str | None
    encoding: str | None
    sheet: str | None
    missing: Mapping[str, Collection[str]]  # each column's codes for an unknown value
    listed: Mapping[str, Collection[str]]  # the values that the study expects in a column, which are never missing
    offer: Mapping[str, Offered] | None
    folds: Folds | None
    hashed: Collection[str] | None  # the columns in a row's hash. Empty means all, and None means no hashes.

    @cached_property
    def offered(self) -> dict[str, Offered]:
        """The columns that the site lets studies read (`[task.offer]`), except the patient's id."""
        patient = column_key(self.provider_column or "")
        entries = (self.offer or {}).items()
        return {name: each for name, each in entries if patient not in map(column_key, (name, source_of(name, each)))}

    @cached_property
    def chosen(self) -> dict[str, Offered]:
        """The columns that this study reads, out of those that the site lets studies read."""
        keys = set(map(column_key, self.offered if self.others else self.wanted)) - set(map(column_key, self.skipped))
        return {name: each for name, each in self.offered.items() if column_key(name) in keys}

    def inputs(self, file: Path) -> Frame:
        """Read a file for prediction. Only the model's input columns must be there, not the outcome or the patient."""
        if self.offer is None:
            return self._by_name(file, self.wanted)
        return self._through_offer(file, _sources(self.chosen))[0]

    def table(self, file: Path) -> Table:
        """Read a table file, with a hash of each row that keeps the row on the same side of the train/test split."""
        patient = [self.provider_column] if self.provider_column else []
        if self.offer is None:
            frame = self._by_name(file, [*self.wanted, *patient])
            return Table(frame, self._hashes(frame))
        # Find the header by the site's own column names. Names that a coordinator chose could match a patient's row.
        sources = _sources(self.offered)
        if self.folds is None:
            frame, _ = self._through_offer(file, [*sources, *patient])
            return Table(frame, self._hashes(frame))
        # A real site hashes the same columns in every study, so that no study can reassign its rows to other folds.
        fold_columns = None if patient else self.folds.row_columns()
        frame, cells = self._through_offer(file, [*sources, *patient], also=fold_columns or ())
        if gone := [name for name in fold_columns or () if find_column(cells, name) is None]:
            raise UsageError(
                f"{file} has lost the column {gone[0]!r}, by which its rows were dealt into folds. Put it back: it "
                f"needn't be offered. Or delete folds/{self.folds.path.name} in the site's state to deal anew, which "
                "ends the runs that have begun.",
                code="fold-column-lost",
            )
        if fold_columns is None and not patient:
            self.folds.keep_row_columns(sources)
        return Table(frame, row_hashes(_only(cells, fold_columns or sources)))

    @property
    def identifier_columns(self) -> list[str]:
        return [name for name in (self.site_column, self.provider_column) if name]

    def _by_name(self, file: Path, wanted: Sequence[str]) -> Frame:
        only = None if self.others else [*wanted, *self.identifier_columns]
        cells, separator = read_cells(file, wanted=wanted, only=only, skipped=self.skipped)
        return typed_table(file, cells, separator, texts=[*self.identifier_columns, *self.texts], decimal=self.decimal)

    def _through_offer(self, file: Path, needed: Sequence[str], also: Sequence[str] = ()) -> tuple[Frame, Frame]:
        """Read only the columns that the site allows; return them parsed under the study's names, and as raw cells.

        The raw cells have the `needed` columns, which must exist, and any `also`, site and patient columns that do.
        """
        cells, separator = read_cells(file, wanted=needed, only=[*needed, *also, *self.identifier_columns])
        study = renamed(cells, self.chosen)
        for name in self.identifier_columns:
            if find_column(study, name) is None and (column := find_column(cells, name)) is not None:
                study[name] = column
        frame = typed_table(file, study, separator, texts=[*self.identifier_columns, *self.texts], decimal=self.decimal)
        return scaled(file, frame, self.chosen), cells

    def _hashes(self, frame: Frame) -> Hashes | None:
        """Hash each row by the model's columns only, so that a column added to the file later moves no row's split."""
        if self.hashed is None:
            return None
        identifiers = set(map(column_key, self.identifier_columns))
        names = [name for name in self.hashed or frame.columns if column_key(name) not in identifiers]
        return row_hashes(_only(frame, names))


def _sources(offer: Mapping[str, Offered]) -> list[str]:
    return [source_of(name, each) for name, each in offer.items()]


def _only(frame: Frame, names: Collection[str]) -> Frame:
    keys = set(map(column_key, names))
    return frame[[name for name in frame.columns if column_key(name) in keys]]
