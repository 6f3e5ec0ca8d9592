"""Reading the columns that a study needs from one table file, limited to those that the site allows (its offer)."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self, TypeVar

from umbel.common.errors import UsageError
from umbel.common.findings import Finding, settle
from umbel.data.tables.dialect import column_key
from umbel.data.tables.formats.files import read_raw
from umbel.data.tables.formats.raw import RawTable, Request
from umbel.data.tables.frames import Frame
from umbel.data.tables.row_ids import Hashes, row_hashes
from umbel.data.tables.values.meaning import Meaning
from umbel.data.tables.values.typed import frame_of, typed_table
from umbel.data.tables.values.words import PLAIN_MISSING
from umbel.tasks.splits.folds import Folds
from umbel.tasks.tabular.offer import Offered, renamed, source_of
from umbel.tasks.tabular.rows import Table, site_name

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class TableReader:
    """Reads the columns that a study needs from a table, with the site and patient columns if the file has them."""

    wanted: Sequence[str]  # the columns that must be there
    others: bool  # whether all other columns are read too
    skipped: Collection[str]  # columns that are never read
    texts: Collection[str]  # columns that are read as categories, even if they hold numbers
    site_column: str | None
    provider_column: str | None
    split_column: str | None
    decimal: str | None
    encoding: str | None
    sheet: str | None
    missing: Mapping[str, Collection[str]]  # each column's codes for an unknown value
    listed: Mapping[str, Collection[str]]  # the values that the study expects in a column, which are never missing
    offer: Mapping[str, Offered] | None
    folds: Folds | None
    hashed: Collection[str] | None  # the columns in a row's hash. Empty means all, and None means no hashes.
    unhashed: Collection[str] = ()  # columns that only group the results, and so must move no row's split
    numbers: Collection[str] = ()  # the model's columns, which are numbers unless they are among the `texts`
    outcomes: Collection[str] = ()
    settled: Mapping[str, Collection[str]] = field(default_factory=dict)  # the categories in a run's statistics
    site_offers: Mapping[str, Mapping[str, Offered]] = field(default_factory=dict)  # by the `site_name` of each file
    converted: Mapping[str, Offered] = field(default_factory=dict)  # one file's conversions, where there is no offer

    def at(self, file: Path) -> Self:
        """Return the reader for one file, which also converts what `task.site_offers` has for that file."""
        if not (own := self.site_offers.get(site_name(file))):
            return self
        if self.offer is None:
            return replace(self, converted=own)
        changes = {column_key(name): each.model_dump(exclude_defaults=True) for name, each in own.items()}
        offer = {name: each.model_copy(update=changes.get(column_key(name))) for name, each in self.offer.items()}
        return replace(self, offer=offer)

    def in_file(self, names: Iterable[str]) -> list[str]:
        """Return the file's own names for columns that the study names."""
        converted = _by_key(self.converted)
        return [source_of(name, converted.get(column_key(name), Offered())) for name in names]

    @cached_property
    def offered(self) -> dict[str, Offered]:
        """The columns that the site lets studies read (`[task.offer]`), except the patient's id."""
        patient = column_key(self.provider_column or "")
        entries = (self.offer or {}).items()
        return {name: each for name, each in entries if patient not in map(column_key, (name, source_of(name, each)))}

    @cached_property
    def chosen(self) -> dict[str, Offered]:
        """The columns that this study reads, out of those that the site lets studies read."""
        keys = _keys(self.offered if self.others else self.wanted) - _keys(self.skipped)
        return {name: each for name, each in self.offered.items() if column_key(name) in keys}

    def inputs(self, file: Path, accepted: Collection[str] = ()) -> Frame:
        """Read a file for prediction. Only the model's input columns must be there, not the outcome or the patient.

        The findings are shown at once, and one that would stop a run stops the prediction unless it is `accepted`.
        """
        if self.offer is None:
            frame, findings = self._typed(self._by_name(file, self.wanted))
        else:
            frame, findings = self._typed(self._as_offered(self._by_sources(file, _sources(self.chosen))))
        identifiers = _keys(self.identifier_columns)  # no prediction depends on them
        settle([each for each in findings if column_key(each.column) not in identifiers], accepted)
        return frame

    def table(self, file: Path) -> Table:
        """Read a table file, with a hash of each row that keeps the row on the same side of the train/test split."""
        patient = [self.provider_column] if self.provider_column else []
        if self.offer is None:
            frame, findings = self._typed(self._by_name(file, [*self.wanted, *patient]))
            return Table(frame, self._hashes(frame), findings)
        # Find the header by the site's own column names. Names that a coordinator chose could match a patient's row.
        sources = _sources(self.offered)
        # A real site hashes the same columns in every study, so that no study can reassign its rows to other folds.
        fold_columns = None if patient or self.folds is None else self.folds.row_columns()
        raw = self._by_sources(file, [*sources, *patient], also=fold_columns or ())
        frame, findings = self._typed(self._as_offered(raw))
        if self.folds is None:
            return Table(frame, self._hashes(frame), findings)
        present = _keys(column.name for column in raw.columns)
        if gone := [name for name in fold_columns or () if column_key(name) not in present]:
            raise UsageError(
                f"{file} has lost the column {gone[0]!r}, by which its rows were dealt into folds. Put it back: it "
                f"needn't be offered. Or delete folds/{self.folds.path.name} in the site's state to deal anew, which "
                "ends the runs that have begun.",
                code="fold-column-lost",
            )
        if fold_columns is None and not patient:
            self.folds.keep_row_columns(sources)
        keys = _keys(fold_columns or sources)
        hashed = [each for each in raw.columns if column_key(each.name) in keys]
        cells = frame_of({each.name: each.numbers if each.texts is None else each.texts for each in hashed}, raw.rows)
        return Table(frame, row_hashes(cells.loc[frame.index], PLAIN_MISSING), findings)

    @property
    def identifier_columns(self) -> list[str]:
        return [name for name in (self.site_column, self.provider_column, self.split_column) if name]

    def _by_name(self, file: Path, wanted: Sequence[str]) -> RawTable:
        if self.others:  # a misspelt name would otherwise convert nothing
            unasked = _keys([*wanted, *self.skipped])
            wanted = [*wanted, *(name for name in self.converted if column_key(name) not in unasked)]
        request = Request(
            wanted=self.in_file(wanted),
            only=None if self.others else self.in_file([*wanted, *self.identifier_columns]),
            skipped=self.in_file(self.skipped),
            named=self.in_file([*self.identifier_columns, *self.texts, *self.numbers, *self.missing]),
            encoding=self.encoding,
            sheet=self.sheet,
        )
        raw = read_raw(file, request)
        return _under_study_names(raw, self.converted) if self.converted else raw

    def _by_sources(self, file: Path, needed: Sequence[str], also: Sequence[str] = ()) -> RawTable:
        """Read the `needed` columns, which must exist, and any `also`, site and patient columns that do."""
        only = [*needed, *also, *self.identifier_columns]
        return read_raw(file, Request(wanted=needed, only=only, encoding=self.encoding, sheet=self.sheet))

    def _as_offered(self, raw: RawTable) -> RawTable:
        """Return the columns that this study reads, under the study's names, with the site and patient columns."""
        present = _keys(column.name for column in raw.columns) - _keys(self.chosen)
        identifiers = {name: Offered() for name in self.identifier_columns if column_key(name) in present}
        return renamed(raw, self.chosen | identifiers)

    def _typed(self, raw: RawTable) -> tuple[Frame, list[Finding]]:
        identifiers, texts, numbers = _keys(self.identifier_columns), _keys(self.texts), _keys(self.numbers)
        outcomes = _keys(self.outcomes)
        listed, settled, missing = _by_key(self.listed), _by_key(self.settled), _by_key(self.missing)
        meanings = []
        for column in raw.columns:
            key = column_key(column.name)
            meaning = Meaning(
                is_identifier=key in identifiers,
                is_text=key in texts,
                is_number=key in numbers and key not in texts,
                is_outcome=key in outcomes,
                listed=[*listed.get(key, ()), *settled.get(key, ())],
                is_settled=key in settled,
                missing=missing.get(key, ()),
            )
            if offered := self.chosen.get(column.name) or self.converted.get(column.name):
                meaning = replace(
                    meaning,
                    own_missing=offered.missing or (),
                    respelt=offered.values,
                    scale=offered.scale,
                    offset=offered.offset or 0.0,
                )
            meanings.append(meaning)
        return typed_table(raw, meanings, self.decimal)

    def _hashes(self, frame: Frame) -> Hashes | None:
        """Hash each row by the model's columns only, so that a column added to the file later moves no row's split."""
        if self.hashed is None:
            return None
        keys = _keys(self.hashed or frame.columns) - _keys([*self.identifier_columns, *self.unhashed])
        return row_hashes(frame[[name for name in frame.columns if column_key(name) in keys]], PLAIN_MISSING)


def _under_study_names(raw: RawTable, converted: Mapping[str, Offered]) -> RawTable:
    """Rename the `converted` columns, which take the place of any that have those names, and keep all the others."""
    replaced = _keys(converted)
    columns: dict[str, Offered] = {}
    for column in raw.columns:
        key = column_key(column.name)
        if own := {name: each for name, each in converted.items() if column_key(source_of(name, each)) == key}:
            columns |= own
        elif key not in replaced:
            columns[column.name] = Offered()
    return renamed(raw, columns)


def _sources(offer: Mapping[str, Offered]) -> list[str]:
    return [source_of(name, each) for name, each in offer.items()]


def _keys(names: Iterable[str]) -> set[str]:
    return set(map(column_key, names))


def _by_key(entries: Mapping[str, T]) -> dict[str, T]:
    return {column_key(name): value for name, value in entries.items()}
