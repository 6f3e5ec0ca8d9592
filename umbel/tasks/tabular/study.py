"""The data of the `tabular` task: the rows that a study reads, their findings and their split."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from umbel.common.errors import UsageError
from umbel.common.findings import Finding, settle
from umbel.data.folders import some
from umbel.data.tables.dialect import column_key
from umbel.data.tables.frames import Frame, find_column
from umbel.data.tables.identifiers import identifier_error
from umbel.data.tables.preprocessing import Encoding
from umbel.data.tables.summary import Column
from umbel.statistics.cohort.rows import CohortRows, Design
from umbel.tasks.base import Data, Split
from umbel.tasks.splits.labels import as_array
from umbel.tasks.tables.checks import foreign_findings, unfit_findings, used_columns
from umbel.tasks.tabular import cohort
from umbel.tasks.tabular.keys import TableKeys
from umbel.tasks.tabular.offer import draft_offer
from umbel.tasks.tabular.remedies import with_conversion_option, with_outcome_remedy, with_site_offers
from umbel.tasks.tabular.rows import (
    Rows,
    drawn_test_rows,
    gather,
    site_name,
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


class TableStudy(TableKeys):
    """The part of the tabular task that reads the table, checks it and says which rows are tested."""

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
        reader = self._reader([each.name for each in self.preprocessing.encodings], others=False)
        frame = reader.at(source).inputs(source, self.accept or ())
        if self.is_checked:
            found = [with_conversion_option(each, site_name(source)) for each in foreign_findings(self, frame)]
            settle(found, self.accept or ())
        return frame

    def all_rows(self) -> Data:
        return self._as_read.data(self._as_read.frame)

    def reading_findings(self) -> Sequence[Finding]:
        found = self._findings_in_used_columns()
        if self.path and self.offer is None and not (self.provider_column or self.one_row_per_patient):
            found += repeated_patients(table_files(self.path), self._study_reader)
        patients = self._as_read.providers if self.path and self.offer is None and self.provider_column else None
        if self.path and patients is not None and len(set(patients)) < len(patients):
            found += several_endpoints(table_files(self.path), self._study_reader)
        return found

    def with_remedies(self, findings: Sequence[Finding], sites: Mapping[str, Sequence[Column]]) -> list[Finding]:
        findings = [with_outcome_remedy(each, self.outcome_columns(), self.kind) for each in findings]
        return [with_site_offers(each, sites, self._as_read.files) for each in findings]

    def _findings_in_used_columns(self) -> list[Finding]:
        rows = self._as_read
        unused = set(rows.frame.columns) - set(used_columns(self, rows.frame.columns))
        return [each for each in rows.findings if each.column not in unused]

    def has_table(self) -> bool:
        return self.path is not None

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
        if self.site_offers:
            return "task.site_offers: this is for a simulation; a real site converts its columns in task.offer"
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
        if self.site_offers:
            names = list(map(site_name, table_files(self.path)))
            if unknown := [name for name in self.site_offers if name not in names]:
                raise UsageError(
                    f"task.site_offers: no file at {self.path} is named {unknown[0]!r}. It takes a file's name without "
                    f"the ending, and so needs a file for each site. There is {some(list(map(repr, names)))}.",
                    code="unknown-site",
                )
        columns = {"site_column": reader.site_column, "provider_column": self.provider_column}
        rows = gather(
            self.path,
            lambda file: reader.at(file).table(file),
            **columns,
            split_column=self.split_column,
            one_site=bool(self._folds),
        )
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
