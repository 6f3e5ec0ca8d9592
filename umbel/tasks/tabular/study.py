"""The data of the `tabular` task: the columns that a study declares, the rows that it reads, and their split."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from umbel.common.errors import UsageError
from umbel.common.findings import Finding, settle
from umbel.data.tables.checks.declared import Declared
from umbel.data.tables.dialect import column_key
from umbel.data.tables.frames import Frame, find_column
from umbel.data.tables.identifiers import identifier_error
from umbel.data.tables.preprocessing import Encoding
from umbel.statistics.cohort.rows import CohortRows, Design
from umbel.tasks.base import Data, Split
from umbel.tasks.folds import MOST_FOLDS
from umbel.tasks.labels import as_array
from umbel.tasks.table_checks import foreign_findings, unfit_findings, used_columns
from umbel.tasks.table_task import TableTask
from umbel.tasks.tabular import cohort
from umbel.tasks.tabular.cohort import TimeGrid
from umbel.tasks.tabular.offer import Offered, draft_offer
from umbel.tasks.tabular.reader import TableReader
from umbel.tasks.tabular.rows import (
    Rows,
    drawn_test_rows,
    gather,
    stratified_test_rows,
    table_files,
    test_rows_by_content,
    without,
)
from umbel.tasks.tabular.splits import fold_rows, marked_test_rows
from umbel.tasks.tabular.visits import repeated_patients, several_endpoints

logger = logging.getLogger(__name__)

_MOST_CLASSES = 100
_UNREADABLE = ("numbers-and-text", "not-a-number")  # findings without which no run, new or stored, has its numbers


class TableStudy(TableTask):
    """The part of the tabular task that says which table is read, what its columns mean and which rows are tested."""

    site_keys: ClassVar[frozenset[str]] = frozenset({"provider_column", "decimal", "encoding", "sheet"})
    split_keys: ClassVar[frozenset[str]] = frozenset({"test_share", "split_column", "folds", "fold"})
    unsplit_values: ClassVar[Mapping[str, Any]] = {"test_share": 0}

    kind: Literal["classification", "regression", "count", "survival"] = Field(
        "classification", description="What is predicted."
    )
    target: str | None = Field(None, description="The column to predict.")
    classes: tuple[str, ...] | None = Field(
        None,
        min_length=2,
        description="The target's classes. Of two, the second is positive. Unset: sorted, with a `no` first.",
    )
    time: str | None = Field(None, description="`survival`: the column with the time to the event or to censoring.")
    event: str | None = Field(None, description="`survival`: the column that says whether the event happened.")
    event_value: str | None = Field(None, description="What stands for an event there. Unset: 1, true or yes.")
    exposure: str | None = Field(None, description="`count`: the column with the time over which a row was counted.")
    site_column: str | None = Field(None, description="The column that names the site. A site's own file needs none.")
    provider_column: str | None = Field(
        None, description="The column that names the patient, whose rows stay together."
    )
    offer: dict[str, Offered] | None = Field(
        None, min_length=1, description="[The only columns that can be read](table-files.md#what-a-site-offers)."
    )
    features: tuple[str, ...] | None = Field(None, min_length=1, description="The inputs. Unset: all other columns.")
    ignore: tuple[str, ...] = Field((), description="Columns that are no inputs.")
    categorical: tuple[str, ...] = Field((), description="Columns whose numbers are codes for categories.")
    incomplete: Literal["impute", "drop"] = Field("impute", description="What becomes of a row with a missing input.")
    decimal: Literal[".", ","] | None = Field(None, description="The decimal mark. Unset: found.")
    encoding: str | None = Field(None, description="A text file's encoding, such as `cp1251`. Unset: found.")
    sheet: str | None = Field(None, description="A workbook's sheet. Unset: the one that has the columns.")
    missing: dict[str, tuple[str, ...]] | None = Field(
        None, description="Each column's codes for an unknown value, as in `{ age = [999] }`."
    )
    by: str | None = Field(
        None, description="The column by which [the cohort](cohort.md) is described. Unset: the classes, if any."
    )
    time_grid: TimeGrid | None = Field(
        None, description="`survival`: the times at which the curves are computed. Unset: [a fine grid](cohort.md)."
    )
    test_share: float = Field(0.2, ge=0, lt=1, description="Share of each site's patients that is kept for testing.")
    split_seed: int | None = Field(None, ge=0, description="Picks those patients. Unset: the run's seed.")
    split_column: str | None = Field(
        None, description="The column that marks each row as `train` or `test`, in place of `test_share`."
    )
    folds: int | None = Field(
        None, ge=2, le=MOST_FOLDS, description="The folds of [cross-validation](validation.md) in the training rows."
    )
    fold: int | None = Field(None, ge=1, description="The one of them, from 1, that this run is tested on.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        foreign = ["target", "classes"] if self.kind == "survival" else ["time", "event", "event_value", "time_grid"]
        if self.kind != "count":
            foreign.append("exposure")
        if given := [key for key in foreign if getattr(self, key) is not None]:
            raise ValueError(f"{given[0]} does nothing with task.kind = {self.kind!r}; set the kind or drop it")
        if leaks := {column_key(name) for name in self.features or ()} & set(map(column_key, self.outcome_columns())):
            raise ValueError(f"{min(leaks)!r} is the outcome, and can't be among the features")
        others = [*self._named_columns(), *self.ignore, self.site_column or "", self.provider_column or ""]
        if self.split_column and column_key(self.split_column) in map(column_key, others):
            raise ValueError(f"{self.split_column!r} is the split_column, so no other key may name it")
        if (self.folds or self.fold) and not 0 < (self.fold or 0) <= (self.folds or 0):
            raise ValueError("fold picks one of folds, from 1; set both, or run them all with `umbel compare --folds`")
        return self

    @classmethod
    def own_keys(cls) -> frozenset[str]:
        return super().own_keys() | {"offer"}

    def rows(self) -> Data:
        rows = self._rows.take(~self._tested)
        return rows.data(rows.frame)

    def rows_of(self, split: Split) -> Rows:
        """Return the usable rows of the training or the test split, as they were read."""
        if split == "train" and not self._split_by_seed:
            self._require_no_identifier()
        rows = self._rows.take(self._tested == (split == "test"))
        self._require_fit(rows, split)
        unused = [name for name in rows.frame.columns if column_key(name) not in self._known]
        if unused and split == "train":
            logger.warning("The model doesn't know the column(s) %s, which are left out.", ", ".join(map(repr, unused)))
        return rows

    def rows_to_predict(self, source: Path) -> Frame:
        """Read the table that `umbel predict` was given, which needs only the model's input columns."""
        frame = self._reader([each.name for each in self.preprocessing.encodings], others=False).inputs(
            source, self.accept or ()
        )
        if self.is_checked:
            settle(foreign_findings(self, frame), self.accept or ())
        return frame

    def all_rows(self) -> Data:
        return self._as_read.data(self._as_read.frame)

    def declared_categories(self) -> list[str]:
        return [*self.categorical, *super().declared_categories()]

    def declared(self) -> Declared:
        declared = super().declared()
        classes = [name for name in (self.event, self.target if self.kind == "classification" else None) if name]
        numbers = {column_key(name) for name in (self.time, self.target) if name and name not in classes}
        categories = {key: labels for key, labels in declared.categories.items() if key not in numbers}
        if self.target and self.classes:
            categories[column_key(self.target)] = self.classes
        return replace(
            declared,
            categories=categories,
            classes=set(map(column_key, classes)),
            numbers=numbers,
            event=column_key(self.event or ""),
            event_value=self.event_value,
        )

    def reading_findings(self) -> Sequence[Finding]:
        found = self._findings_in_used_columns()
        if self.path and self.offer is None and not (self.provider_column or self.one_row_per_patient):
            found += repeated_patients(table_files(self.path), self._study_reader)
        patients = self._as_read.providers if self.path and self.offer is None and self.provider_column else None
        if self.path and patients is not None and len(set(patients)) < len(patients):
            found += several_endpoints(table_files(self.path), self._study_reader)
        return found

    def _findings_in_used_columns(self) -> list[Finding]:
        rows = self._as_read
        unused = set(rows.frame.columns) - set(used_columns(self, rows.frame.columns))
        return [each for each in rows.findings if each.column not in unused]

    def has_table(self) -> bool:
        return self.path is not None

    def reads_column(self, name: str) -> bool:
        key = column_key(name)
        return key not in self._ignored and (not self.features or key in self._named_keys)

    @cached_property
    def _ignored(self) -> set[str]:
        return set(map(column_key, self.ignore))

    @cached_property
    def _named_keys(self) -> set[str]:
        return set(map(column_key, self._named_columns()))

    def _require_fit(self, rows: Rows, split: Split) -> None:
        """Raise an error if rows break the study's declarations, or have what the model has no input for.

        A new run has been checked already. This holds a site that comes later, or a table that has changed, to it too.
        """
        codes = (*_UNREADABLE, "missing-column") if self.is_checked else _UNREADABLE
        found = [each for each in self._findings_in_used_columns() if each.code in codes]
        if self.is_checked:
            # The outcome refuses an unknown class itself, with a code that a real site may send.
            found += [each for each in self.declared().violations(rows.frame) if each.code != "unknown-class"]
            if split == "train":  # a rare category may be in the test rows alone, and is then scored as unknown
                if self.training_sites and rows.sites is not None:  # or at a site that the run leaves out
                    rows = rows.take(np.isin(rows.sites, self.training_sites))
                found += unfit_findings(self, rows.frame)
        settle(found, self.accept or ())

    def _require_no_identifier(self) -> None:
        """Raise an error if a column that identifies patients is the target, or is a categorical input.

        Its values would be published with the model, whether they came from the sites' statistics or the experiment.
        """
        for name in sorted(self.identifier_columns(self.all_rows())):
            encoding = self._encodings.get(column_key(name))
            if (encoding and encoding.categories) or column_key(name) == column_key(self.target or ""):
                raise identifier_error(name)

    def folded_test_share(self) -> float:
        if self.folds:
            return 1 / self.folds
        return 0.0 if self.split_column else self.test_share

    def keeps_test_rows(self) -> bool:
        return bool(self.split_column or self.folded_test_share())

    @property
    def values_needing_consent(self) -> Mapping[str, Any]:  # type: ignore[override]
        """A coordinator that could name a real site's split column would choose the rows that the site sums."""
        return {"split_column": self.split_column} if self.split_column else {}

    def missing_declarations(self) -> str:
        if self.folds and self.test_share and not self.split_column:
            return "task.folds: cross-validation takes all ten folds of a real site; set task.test_share=0"
        if self.offer is None:
            return "task.offer: this site's own file lists no columns; `umbel site --check` drafts the list"
        if not (self.provider_column or self.one_row_per_patient):
            return "task.provider_column: this site's own file must name it, or say task.one_row_per_patient = true"
        offered = set(map(column_key, self._reader([], others=True).offered))
        for name in self._named_columns():
            if column_key(name) not in offered:
                return f"task.offer: this site offers no column named {name!r}"
        return ""

    @classmethod
    def draft_declarations(cls, own: Mapping[str, Any], section: str) -> str:
        drafts = []
        patient = own.get("provider_column")
        if not (patient or own.get("one_row_per_patient")):
            drafts.append(
                f"Under [{section}], say how patients are told apart, so that none is both trained and tested on:\n"
                'provider_column = "NAME"  # the column with the patient\'s id\n'
                "one_row_per_patient = true  # or this, if no patient has several rows"
            )
        if "offer" not in own:
            file = table_files(Path(own["path"]))[0]
            drafts.append(draft_offer(file, section, patient, encoding=own.get("encoding"), sheet=own.get("sheet")))
        return "\n\n".join(drafts)

    def columns_read(self) -> list[str] | None:
        return None if self.offer is None else sorted(self._study_reader.chosen)

    def _named_columns(self) -> list[str]:
        return list(dict.fromkeys([*self.outcome_columns(), *(self.features or ()), *self.grouping_columns()]))

    def grouping_columns(self) -> list[str]:
        """Return the columns by which results are reported. They are read even if they are not the model's inputs."""
        return [self.by] if self.by and not cohort.is_by_site(self) else []

    def cohort_design(self) -> Design:
        return cohort.design_of(self)

    def cohort_rows(self) -> CohortRows:
        return cohort.rows_of(self, self._as_read)

    def used_rows(self) -> NDArray[np.bool_]:
        """Return whether each of `all_rows` has an outcome and, under `incomplete = "drop"`, every input."""
        frame = self._as_read.frame
        outcomes = set(map(column_key, self.outcome_columns()))
        optional = set(map(column_key, self.non_input_columns())) - outcomes
        used = [name for name in frame.columns if column_key(name) not in optional]
        needed = [name for name in used if self.incomplete == "drop" or column_key(name) in outcomes]
        return frame[needed].notna().to_numpy(bool).all(axis=1)

    def non_input_columns(self) -> list[str]:
        ignored = set(map(column_key, self.ignore))
        features = set(map(column_key, self.features or self.grouping_columns())) - ignored
        return [
            *self.outcome_columns(),
            *(name for name in self.grouping_columns() if column_key(name) not in features),
        ]

    def outcome_columns(self) -> list[str]:
        return [name for name in (self.target, self.exposure, self.time, self.event) if name]

    def outcome_encodings(self) -> list[Encoding]:
        if self.kind == "survival" or not self.target:
            return []
        if self.classes:
            return [Encoding(name=self.target, categories=self.classes)]
        if (encoding := self._encodings.get(column_key(self.target))) is None:
            raise UsageError(
                f"Describe the target {self.target!r} in task.classes, or in task.ranges.", code="missing-key"
            )
        if self.kind == "classification" and encoding.width > _MOST_CLASSES:
            raise UsageError(
                f"task.target: {self.target!r} has {encoding.width} classes. Set task.kind=regression.",
                code="wrong-target-kind",
            )
        return [encoding]

    def class_members(self, data: Data) -> Mapping[str, NDArray[np.bool_]]:
        classes = self.outcome_encodings()[0].categories if self.kind == "classification" else None
        return {name: as_array(data.labels) == number for number, name in enumerate(classes or ())}

    def positive_class_name(self) -> str:
        classes = self.outcome_encodings()[0].categories if self.kind == "classification" else None
        return classes[1] if classes and len(classes) == 2 else ""

    def why_examples_mix(self) -> str:
        if self.kind == "survival":
            return "Cox's likelihood compares patients, so none has a gradient alone. Set privacy.unit=client."
        return super().why_examples_mix()

    @cached_property
    def _known(self) -> set[str]:
        """The normalised names of the columns that the model takes or predicts."""
        return {*self._encodings, *map(column_key, self.outcome_columns())}

    def _require_outcome(self) -> None:
        if len(self.outcome_columns()) < (2 if self.kind == "survival" else 1):
            keys = "task.time and task.event" if self.kind == "survival" else "task.target"
            raise UsageError(f"The tabular task needs to know what to predict. Set {keys}.", code="missing-key")

    @cached_property
    def _as_read(self) -> Rows:
        """All the rows of the table, before any is dropped for a missing cell."""
        if self.path is None:
            raise UsageError(
                "The tabular task needs task.path. Set it to the table, or to a folder with each site's.",
                code="missing-key",
            )
        reader = self._study_reader
        if self._split_by_seed:  # such a split may hash all the columns, so `offer` must not hide any
            reader = replace(reader, offer=None)
        offered = set(map(column_key, reader.offered))
        if reader.offer and (absent := [name for name in reader.wanted if column_key(name) not in offered]):
            raise UsageError(
                f"task.offer lists the only columns that can be read, and lacks {absent[0]!r}. List the outcome and "
                "every input there. A column that needs no conversion is listed as in `age = {}`.",
                code="missing-key",
            )
        columns = {"site_column": reader.site_column, "provider_column": self.provider_column}
        rows = gather(self.path, reader.table, **columns, split_column=self.split_column, one_site=bool(self._folds))
        if self.one_row_per_patient and rows.providers is None:
            rows = replace(rows, providers=rows.ids)
        if reader.site_column and rows.sites is None:
            logger.warning("%s has no column %r, so it is taken to be one site's.", self.path, self.site_column)
        return rows

    @cached_property
    def _rows(self) -> Rows:
        """The table's usable rows: those with an outcome, and under `incomplete = "drop"` with no missing cell."""
        self._require_outcome()
        rows = self._as_read
        assert self.path is not None
        reason = "have a missing cell" if self.incomplete == "drop" else "have no outcome"
        rows = without(rows, ~self.used_rows(), self.path, reason)
        return rows.take(~self._test_split(rows)) if self.folds else rows  # cross-validation never sees the test rows

    @cached_property
    def _tested(self) -> NDArray[np.bool_]:
        """Whether each of the usable rows is in the test split, or under cross-validation in this run's fold."""
        if not (self.fold and self.folds):
            return self._test_split(self._rows)
        if self._folds:
            return self._folds.tested(self._rows.patients, self.folded_test_share())
        return fold_rows(self._rows, self.fold, self.folds, self._seed_of_split)

    def _test_split(self, rows: Rows) -> NDArray[np.bool_]:
        seed = self._seed_of_split
        if self.split_column:
            return marked_test_rows(rows, self.split_column, self.path)
        if not self.test_share:
            return np.zeros(len(rows.frame), bool)
        if self._folds:
            return self._folds.tested(rows.patients, self.test_share)
        if not self._split_by_seed:
            return drawn_test_rows(rows, self.test_share, seed)
        if self.public:
            return test_rows_by_content(rows, self.test_share, seed)
        strata = None if self.kind == "regression" else find_column(rows.frame, self.outcome_columns()[-1])
        return stratified_test_rows(rows, strata, self.test_share, seed)

    @property
    def _seed_of_split(self) -> int:
        return self._run_seed if self.split_seed is None else self.split_seed

    @property
    def _study_reader(self) -> TableReader:
        return self._reader(self._named_columns(), others=not self.features)

    def _reader(self, wanted: list[str], *, others: bool) -> TableReader:
        """Return a reader for a table's `wanted` columns and, with `others`, for all the rest but `task.ignore`."""
        labels = [self.event, self.target if self.kind == "classification" else None]
        if self.public:
            known, categories = [*self.ranges, *self.categories, *self.outcome_columns()], list(self.categories)
        else:
            known = [each.name for each in self.statistics or ()]
            categories = [each.name for each in self.statistics or () if each.categories]
        if self.is_checked or self.needs_statistics:
            categories += self.declared().categories
        groupings = set(map(column_key, self.grouping_columns()))
        skipped = tuple(name for name in self.ignore if column_key(name) not in groupings)
        listed = dict(self.categories)
        if self.target and self.classes:
            listed[self.target] = self.classes
        if self.event and self.event_value:
            listed[self.event] = (self.event_value, *listed.get(self.event, ()))
        site_column = self.site_column
        if self._folds and site_column:  # a coordinator could otherwise pick rows by the column that it names
            skipped, site_column = (*skipped, site_column), None
        return TableReader(
            wanted=wanted,
            others=others,
            skipped=skipped,
            texts=[*filter(None, labels), *self.categorical, *categories],
            site_column=site_column,
            provider_column=self.provider_column,
            split_column=self.split_column,
            decimal=self.decimal,
            encoding=self.encoding,
            sheet=self.sheet,
            missing=self.missing or {},
            listed=listed,
            offer=self.offer,
            folds=self._folds,
            hashed=None if self._split_by_seed else known,
            unhashed=set(self.non_input_columns()) - set(self.outcome_columns()),
            numbers=[
                *self.ranges,
                *(self.limits or ()),
                *self.outcome_columns(),
                *(each.name for each in self.statistics or () if each.categories is None),
            ],
            outcomes=self.outcome_columns(),
            settled={each.name: each.categories for each in self.statistics or () if each.categories},
        )
