"""The study file: its keys, and the names that its rows and settings get as folders."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from umbel.common.config.recipes import DEFAULT_RECIPE, study_path
from umbel.common.config.settings import Settings, parse, read_toml
from umbel.common.errors import UsageError
from umbel.common.storage.files import safe_name
from umbel.experiment import Source
from umbel.tasks.splits.folds import MOST_FOLDS

STUDY_FORMAT = 1
# The files that a study writes beside its rows' folders, and the file that would mark its folder as one run's.
_FILE_NAME = re.compile(
    r"(table|paper)\.(csv|md|tex)|(rounds|traffic)\.(svg|pdf)|(runs|summary)\.csv|report\.html|config\.toml", re.I
)

Keys = dict[str, Any]


class TableSettings(Settings):
    """Which metric a study's results table reports, from which round, and against which target value."""

    metric: str | None = Field(None, description="Such as `loss` or `backdoor_success`. Unset: the task's headline.")
    best: Literal["highest", "lowest"] | None = Field(
        None, description="Which end of the metric is best. Unset: the lowest if the task's `costs` list it."
    )
    round: Literal["best", "last"] = Field("best", description="`best` is each run's best on validation data.")
    target: float | None = Field(None, description="Adds the rounds, bytes and time until the metric reaches this.")
    folds: int | None = Field(
        None, ge=2, le=MOST_FOLDS, description="Tables: tune by cross-validation in the training rows, with so many."
    )

    @field_validator("metric")
    @classmethod
    def _is_tested(cls, metric: str | None) -> str | None:
        if metric and metric.startswith(("val_", "site_val_")):
            name = metric.partition("val_")[2]
            raise ValueError(f"validation data picks the round, so its scores are too good to report; take {name!r}")
        return metric

    @property
    def bare_metric(self) -> str | None:
        """The metric's name without the prefix that metrics.jsonl gives it, as in `site_test_accuracy`."""
        return self.metric and re.sub(r"^(site_|user_)?test_", "", self.metric)

    @property
    def asks_for_sites(self) -> bool:
        """Whether the metric is named as one that the sites measure."""
        return bool(self.metric and self.metric.startswith("site_test_"))


class Published(Settings):
    """Results of a paper, which a study's table shows below its own and labels as published."""

    source: str = Field(description="Where the results come from.")
    rows: dict[str, tuple[float, float] | float] = Field(description="Each method's value, or [mean, deviation].")


class StudyFile(Settings):
    """The contents of a study file: a base experiment, its variants to compare, the values to try, and the seeds."""

    format: int = Field(STUDY_FORMAT, ge=1, le=STUDY_FORMAT, description="The version of this file's format.")
    experiment: str | Keys = Field(DEFAULT_RECIPE, description="A recipe, a file, or an experiment's own tables.")
    seeds: PositiveInt | tuple[NonNegativeInt, ...] = Field(1, description="How many, from 0, or a list.")
    set: Keys = Field({}, description="Keys that change for every run.")
    rows: dict[str, Keys] = Field({}, description="Each row's name, and its keys. It may have its own `tune`, `seeds`.")
    grid: Keys = Field({}, description="Lists of values. Each combination gives every row a line of its own.")
    tune: Keys = Field({}, description="Lists of values. Each line reports the combination that is best on validation.")
    report: TableSettings = Field(TableSettings(), alias="table")
    published: Published | None = Field(None, description="A paper's results, as `source` and `rows`, to show too.")
    parts: dict[str, "StudyFile"] = Field({}, description="Several studies by name, each with a table of its own.")

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        if self.parts and self.model_fields_set - {"format", "parts"}:
            raise ValueError("a study with parts has no other keys; move them into each part")
        if any(part.parts for part in self.parts.values()):
            raise ValueError("a part can't have parts; list them all at the top")
        if not all(name.strip() for name in [*self.parts, *self.rows]):
            raise ValueError("a row or a part has a blank name; give it one")
        if len({folder_name(name).casefold() for name in self.parts}) < len(self.parts):
            raise ValueError("two parts have names that differ only in case; rename one")
        return self


def read_study(source: Source) -> tuple[StudyFile, Path]:
    """Read a study from a file, a shipped study's name or a mapping, with the folder that its paths count from."""
    if isinstance(source, Mapping):
        return parse(StudyFile, source), Path.cwd()
    path = Path(source or "")
    if path.is_file() or path.suffix or len(path.parts) > 1:
        table = read_toml(path)
        if "task" in table:
            raise UsageError(
                f'{path} is an experiment. A study names it, as in experiment = "{path.name}".', code="not-a-study"
            )
        return parse(StudyFile, table), path.resolve().parent
    return parse(StudyFile, read_toml(study_path(str(source)))), Path.cwd()


def label(setting: Mapping[str, Any]) -> str:
    """Write a setting as `key=value,key=value`, for folder names and tables."""
    return ",".join(f"{key}={value}" for key, value in setting.items())


def folder_name(name: str) -> str:
    """Return a name from a study as a folder name: unchanged if that is safe, and otherwise escaped."""
    is_safe = re.fullmatch(r"\w[\w.,=+-]{,150}", name, re.ASCII) and not _FILE_NAME.fullmatch(name)
    return name if is_safe else safe_name(name)
