"""The keys that describe a study of a table, and the columns and the reader that follow from those keys alone."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from umbel.data.tables.checks.declared import Declared
from umbel.data.tables.dialect import column_key
from umbel.tasks.splits.folds import MOST_FOLDS
from umbel.tasks.tables.task import TableTask
from umbel.tasks.tabular import cohort
from umbel.tasks.tabular.cohort import TimeGrid
from umbel.tasks.tabular.offer import Offered
from umbel.tasks.tabular.reader import TableReader


class TableKeys(TableTask):
    """The part of the tabular task that says which table is read and what its columns mean."""

    site_keys: ClassVar[frozenset[str]] = frozenset({"provider_column", "decimal", "encoding", "sheet"})
    machine_keys: ClassVar[frozenset[str]] = TableTask.machine_keys | {"site_offers"}  # a real site has its own offer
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
    site_offers: dict[str, dict[str, Offered]] | None = Field(
        None, description="In a simulation, [how single sites' files differ](table-files.md#one-sites-file-differs)."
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
        converted = [name for own in (self.site_offers or {}).values() for name in own]
        if self.offer and (absent := set(map(column_key, converted)) - set(map(column_key, self.offer))):
            raise ValueError(f"site_offers names {min(absent)!r}, which offer doesn't list; list it there too")
        if (self.folds or self.fold) and not 0 < (self.fold or 0) <= (self.folds or 0):
            raise ValueError("fold picks one of folds, from 1; set both, or run them all with `umbel compare --folds`")
        return self

    @classmethod
    def own_keys(cls) -> frozenset[str]:
        return super().own_keys() | {"offer", "site_offers"}

    def outcome_columns(self) -> list[str]:
        return [name for name in (self.target, self.exposure, self.time, self.event) if name]

    def grouping_columns(self) -> list[str]:
        """Return the columns by which results are reported. They are read even if they are not the model's inputs."""
        return [self.by] if self.by and not cohort.is_by_site(self) else []

    def non_input_columns(self) -> list[str]:
        ignored = set(map(column_key, self.ignore))
        features = set(map(column_key, self.features or self.grouping_columns())) - ignored
        return [
            *self.outcome_columns(),
            *(name for name in self.grouping_columns() if column_key(name) not in features),
        ]

    def _named_columns(self) -> list[str]:
        return list(dict.fromkeys([*self.outcome_columns(), *(self.features or ()), *self.grouping_columns()]))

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

    def reads_column(self, name: str) -> bool:
        key = column_key(name)
        return key not in self._ignored and (not self.features or key in self._named_keys)

    @cached_property
    def _ignored(self) -> set[str]:
        return set(map(column_key, self.ignore))

    @cached_property
    def _named_keys(self) -> set[str]:
        return set(map(column_key, self._named_columns()))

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
            site_offers=self.site_offers or {},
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
