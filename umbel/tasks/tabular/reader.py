"""Reading a study's columns from one file: by the study's own names, or through a site's offer."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from umbel.common.errors import UsageError
from umbel.data.tables.dialect import column_key
from umbel.data.tables.frames import Frame, find_column, read_cells, read_table, typed_table
from umbel.data.tables.row_ids import Hashes, row_hashes
from umbel.tasks.folds import Folds
from umbel.tasks.tabular.offer import Offered, renamed, scaled, source_of
from umbel.tasks.tabular.rows import Table


@dataclass(frozen=True, kw_only=True)
class TableReader:
    """What a study reads of a table. The columns of the site and of the patient come along if the file has them."""

    wanted: Sequence[str]  # the columns that must be there
    others: bool  # whether all other columns are read too
    skipped: Collection[str]  # but for these
    texts: Collection[str]  # columns whose numbers are codes
    site_column: str | None
    provider_column: str | None
    decimal: str | None
    offer: Mapping[str, Offered] | None
    folds: Folds | None
    hashed: Collection[str] | None  # the model's columns, if they are known; None if rows need no hashes

    @cached_property
    def offered(self) -> dict[str, Offered]:
        """The offer without the patient's column, which never leaves the site."""
        patient = column_key(self.provider_column or "")
        entries = (self.offer or {}).items()
        return {name: each for name, each in entries if patient not in map(column_key, (name, source_of(name, each)))}

    @cached_property
    def chosen(self) -> dict[str, Offered]:
        """The offered columns that this study reads."""
        keys = set(map(column_key, self.offered if self.others else self.wanted)) - set(map(column_key, self.skipped))
        return {name: each for name, each in self.offered.items() if column_key(name) in keys}

    def inputs(self, file: Path) -> Frame:
        """Return the wanted columns of a file that a model is applied to, which needs no other."""
        if self.offer is None:
            return self._by_name(file, self.wanted)
        return self._through_offer(file, _sources(self.chosen))[0]

    def table(self, file: Path) -> Table:
        """Return a file's rows for training and testing."""
        patient = [self.provider_column] if self.provider_column else []
        if self.offer is None:
            frame = self._by_name(file, [*self.wanted, *patient])
            return Table(frame, self._hashes(frame))
        # The header is looked for by the site's own names. A coordinator's could be found in a patient's row.
        sources = _sources(self.offered)
        if self.folds is None:
            frame, _ = self._through_offer(file, [*sources, *patient])
            return Table(frame, self._hashes(frame))
        # A real site's rows are told apart by the same cells in every study, so that no study deals them anew.
        dealt_by = None if patient else self.folds.row_columns()
        frame, cells = self._through_offer(file, [*sources, *patient], also=dealt_by or ())
        if gone := [name for name in dealt_by or () if find_column(cells, name) is None]:
            raise UsageError(
                f"{file} has lost the column {gone[0]!r}, by which its rows were dealt into folds. Put it back: it "
                f"needn't be offered. Or delete folds/{self.folds.path.name} in the site's state to deal anew, which "
                "ends the runs that have begun."
            )
        if dealt_by is None and not patient:
            self.folds.keep_row_columns(sources)
        return Table(frame, row_hashes(_only(cells, dealt_by or sources)))

    @property
    def identifier_columns(self) -> list[str]:
        return [name for name in (self.site_column, self.provider_column) if name]

    def _by_name(self, file: Path, wanted: Sequence[str]) -> Frame:
        only = None if self.others else [*wanted, *self.identifier_columns]
        texts = [*self.identifier_columns, *self.texts]
        return read_table(file, wanted=wanted, texts=texts, only=only, skipped=self.skipped, decimal=self.decimal)

    def _through_offer(self, file: Path, needed: Sequence[str], also: Sequence[str] = ()) -> tuple[Frame, Frame]:
        """Return the study's columns of a file that has the `needed` ones, and its cells of those and `also`."""
        cells, separator = read_cells(file, wanted=needed, only=[*needed, *also, *self.identifier_columns])
        study = renamed(cells, self.chosen)
        for name in self.identifier_columns:
            if find_column(study, name) is None and (column := find_column(cells, name)) is not None:
                study[name] = column
        frame = typed_table(file, study, separator, texts=[*self.identifier_columns, *self.texts], decimal=self.decimal)
        return scaled(file, frame, self.chosen), cells

    def _hashes(self, frame: Frame) -> Hashes | None:
        """Hash the columns that the model knows, so that a column which is added to the file later moves no row."""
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
