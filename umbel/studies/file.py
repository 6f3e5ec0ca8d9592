"""The study file, and the runs that it asks for."""

import itertools
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from umbel.common.config.overrides import anchor_paths, apply_overrides, dotted
from umbel.common.config.recipes import DEFAULT_RECIPE, recipe_path, study_path
from umbel.common.config.schema import Config
from umbel.common.config.settings import Settings, parse, read_toml, suggest
from umbel.common.errors import UsageError
from umbel.common.storage.files import safe_name
from umbel.experiment import Source, stage_names
from umbel.privacy.units import privacy_of
from umbel.studies.jobs import Job, fold_jobs
from umbel.tasks.folds import MOST_FOLDS

STUDY_FORMAT = 1
MAX_RUNS = 10_000
_VALIDATION = 0.1  # of the training data, if the study picks something and the experiment keeps none

Keys = dict[str, Any]


class TableSettings(Settings):
    """Which metric a study's results table reports, from which round, and against which target value."""

    metric: str | None = Field(None, description="Such as `loss` or `backdoor_success`. Unset: the task's headline.")
    round: Literal["best", "last"] = Field("best", description="`best` is each run's best on validation data.")
    target: float | None = Field(None, description="Adds the rounds, bytes and time until the metric reaches this.")
    folds: int | None = Field(
        None, ge=2, le=MOST_FOLDS, description="Tables: tune by cross-validation in the training rows, with so many."
    )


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
        if len({folder_name(name).casefold() for name in self.parts}) < len(self.parts):
            raise ValueError("two parts have names that differ only in case; rename one")
        return self


@dataclass(frozen=True)
class Candidate:
    """One combination of hyperparameter values that a study tries while tuning, with a run for each seed.

    Under cross-validation it has a run for each of the `folds`, and only the best candidate's `jobs` are carried out.
    """

    setting: Keys
    jobs: list[Job]
    folds: list[Job]


@dataclass(frozen=True)
class Line:
    """One line of a study's results table: a named variant at one grid point, with the hyperparameters to try."""

    row: str
    point: Keys
    fixed: Keys  # the tuned keys to which the row gives a value of its own
    candidates: list[Candidate]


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


def plan_lines(
    study: StudyFile, base: Path, root: Path, overrides: Keys, only: Sequence[str], data: Path | None = None
) -> list[Line]:
    """Expand a study file into the lines of its results table, each with the training runs that it needs.

    The study's paths count from `base`, and its runs go under `root`. `overrides` take precedence over the study's
    `set`, but not over a row, the grid or a tuned key. If `only` names rows, the other rows are left out. With
    a folder in `data`, the experiment's `task.path` is looked for there, by its name.
    """
    rows = study.rows or {"all": {}}
    require_rows(only, rows)
    if len({folder_name(name).casefold() for name in rows}) < len(rows):
        raise UsageError("Two rows have names that differ only in case. Rename one.", code="row-names-clash")
    seeds = {name: _seeds(keys.get("seeds", study.seeds)) for name, keys in rows.items()}
    grid = _lists(study.grid, "grid")
    tunes = {
        name: _lists(study.tune, "tune") | _lists(keys.get("tune", {}), f"rows.{name}.tune")
        for name, keys in rows.items()
    }
    folds = study.report.folds
    require_run_count(_size(grid) * sum((folds or len(seeds[name])) * _size(tunes[name]) for name in rows))
    require_run_count(_size(grid) * sum(map(len, seeds.values())))
    common = _anchored(dotted(study.set), base) | _anchored(overrides, Path.cwd())
    tables, home = _experiment(study, base)
    tables = apply_overrides(tables, common)
    if data is not None:
        tables = _with_data_in(tables, data)
    picks = study.report.round == "best" or (not folds and any(_size(tune) > 1 for tune in tunes.values()))
    lines = []
    for point, name in itertools.product(list(combinations(grid)), only or rows):
        own = dotted({key: value for key, value in rows[name].items() if key not in ("tune", "seeds")})
        settings = list(combinations({key: values for key, values in tunes[name].items() if key not in own}))
        is_tuned = len(settings) > 1
        candidates = []
        for setting in settings:
            if clash := (own.keys() & point.keys()) | (setting.keys() & point.keys()):
                raise UsageError(
                    f"{min(clash)} is in the grid, and also in the row {name!r} or its tune. Drop one.",
                    code="key-set-twice",
                )
            changes = _anchored({**own, **point, **setting}, base)
            if "seed" in common | changes:
                raise UsageError("A study's seeds go in its key seeds.", code="seed-as-setting")
            folder = root / folder_name(name) / folder_name(label(point | setting) or "all")
            first = _job(folder, tables, changes, home, picks=picks, picks_for_solver=is_tuned and not folds)
            jobs = [
                replace(first, path=folder / f"seed={seed}", changes={**first.changes, "seed": seed})
                for seed in seeds[name]
            ]
            candidates.append(Candidate(setting, jobs, fold_jobs(jobs[0], folds, folder) if folds and is_tuned else []))
        lines.append(Line(name, point, {key: own[key] for key in tunes[name] if key in own}, candidates))
    return lines


def require_rows(names: Sequence[str], rows: Collection[str]) -> None:
    for name in names:
        if name not in rows:
            raise UsageError(f"The study has no row {name!r}. {suggest(name, rows)}", code="unknown-row")


def require_run_count(count: int) -> None:
    """Refuse a study or a sweep that has no runs, or so many that the number is likely a mistake."""
    if not 0 < count <= MAX_RUNS:
        raise UsageError(f"These settings ask for {count:,} runs. It takes from 1 to {MAX_RUNS:,}.", code="run-count")


def combinations(lists: Mapping[str, Sequence[Any]]) -> Iterator[Keys]:
    """Yield the Cartesian product of lists of setting values, each combination as a mapping from keys like "train.lr".

    A value may be a mapping of several settings that vary together.
    """
    for values in itertools.product(*lists.values()):
        yield dotted(dict(zip(lists, values, strict=True)))


def label(setting: Mapping[str, Any]) -> str:
    """Write a setting as `key=value,key=value`, for folder names and tables."""
    return ",".join(f"{key}={value}" for key, value in setting.items())


def folder_name(name: str) -> str:
    """Return a name from a study as a folder name: unchanged if that is safe, and otherwise escaped."""
    return name if re.fullmatch(r"\w[\w.,=+-]{,150}", name, re.ASCII) else safe_name(name)


def _experiment(study: StudyFile, base: Path) -> tuple[Keys, Path]:
    """Return the settings of the experiment that a study is based on, and the folder from which to import its code."""
    given = study.experiment
    if isinstance(given, str):
        is_file = (base / given).is_file() or Path(given).suffix
        path = base / given if is_file else recipe_path(given)
        home = path.resolve().parent if is_file else base
        tables = anchor_paths(read_toml(path), home if is_file else Path.cwd())
    else:
        home = base
        tables = anchor_paths(given, base)
    return tables, home


def _seeds(given: Any) -> Sequence[int]:
    """Return the seeds that a study or one of its rows asks for, as a number of them or as a list."""
    seeds = parse(StudyFile, {"seeds": given}).seeds
    found = range(seeds) if isinstance(seeds, int) else list(dict.fromkeys(seeds))
    require_run_count(len(found))
    return found


def _with_data_in(tables: Keys, folder: Path) -> Keys:
    """Return an experiment that reads the file or folder of its `task.path`'s name in another folder."""
    if not (path := dotted(tables).get("task.path")):
        raise UsageError("--data moves task.path, and this study has none. Use --set task.path.", code="bad-arguments")
    return apply_overrides(tables, {"task.path": str(folder.resolve() / Path(path).name)})


def _job(folder: Path, tables: Keys, changes: Keys, home: Path, *, picks: bool, picks_for_solver: bool) -> Job:
    """Return the run, as yet without a seed, for one combination of a study's settings.

    It adds what the study needs: the import path of the user's code and, if the study `picks` a best round or setting,
    validation data. Held-out data is stratified by default, where the privacy settings allow. A solver has no
    round to pick, so it gives up rows for validation only if the study picks one of its settings on them.
    """
    try:
        config = parse(Config, apply_overrides(tables, changes))
    except UsageError as error:
        raise UsageError(f"With {folder.parent.name}/{folder.name}: {error}", code=error.code) from None
    more: Keys = {}
    if config.import_path is None and any(":" in name for name in stage_names(config)):
        more["import_path"] = str(home)
    if Job(folder, tables, changes | more).is_solved:
        picks = picks_for_solver
    if picks and not config.evaluate.validation:
        more |= {"evaluate.sites": True} if config.clients.holdout else {"evaluate.validation": _VALIDATION}
    holds_out = picks or config.evaluate.validation or config.clients.holdout
    may_read_classes = privacy_of(config).lets_leave("statistics")  # a balanced split depends on them, without noise
    if holds_out and "stratify" not in config.clients.model_fields_set and may_read_classes:
        more["clients.stratify"] = True
    return Job(folder, tables, changes | more)


def _anchored(keys: Keys, base: Path) -> Keys:
    """Return the settings with each relative file path among their values made absolute from the folder `base`."""
    lasts = {key: key.rpartition(".")[2] for key in keys}
    return {key: anchor_paths({lasts[key]: value}, base)[lasts[key]] for key, value in keys.items()}


def _lists(table: Any, section: str) -> dict[str, list[Any]]:
    """Flatten a study's `grid` or `tune` section to {"train.lr": [...]}, and require lists of distinct values."""
    if not isinstance(table, Mapping):
        raise UsageError(f"{section} is a table of lists, as in {section}.train.lr = [0.01, 0.1].", code="bad-grid")
    lists = dotted(table)
    for key, values in lists.items():
        if not isinstance(values, list | tuple) or not values:
            raise UsageError(f"{section}.{key} = {values!r}: give a list of the values to try.", code="not-a-list")
        if len(set(map(repr, values))) < len(values):
            raise UsageError(f"{section}.{key} has a value twice.", code="bad-grid")
    return lists


def _size(lists: Mapping[str, Sequence[Any]]) -> int:
    return math.prod(map(len, lists.values()))
