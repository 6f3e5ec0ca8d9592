"""Expanding a study file into the lines of its table, each with the runs that it needs."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from umbel.common.config.overrides import anchor_paths, apply_overrides, dotted
from umbel.common.config.recipes import recipe_path
from umbel.common.config.schema import Config
from umbel.common.config.settings import parse, read_toml, suggest
from umbel.common.errors import UsageError
from umbel.experiment import stage_names
from umbel.studies.file import Keys, StudyFile, folder_name, label
from umbel.studies.held_out import require_folds_apart_from_test, scored_at_sites, with_validation
from umbel.studies.jobs import Job, fold_jobs, naming
from umbel.studies.probes import Probes

MAX_RUNS = 10_000


@dataclass(frozen=True)
class Candidate:
    """One combination of hyperparameter values that a study tries while tuning, with a run for each seed.

    Attributes:
        setting: The tuned keys, with this combination's values.
        jobs: A run for each seed. Under cross-validation only the best candidate's are carried out.
        folds: A run for each fold, if cross-validation picks the setting.
        has_own_models: Whether each site ends with a model of its own, which only that site can score.
        unread: The keys of the row, the grid and `setting` that nothing reads under these settings.
    """

    setting: Keys
    jobs: list[Job]
    folds: list[Job]
    has_own_models: bool
    unread: frozenset[str]


@dataclass(frozen=True)
class Line:
    """One line of a study's results table: a named variant at one grid point, with the hyperparameters to try."""

    row: str
    point: Keys
    fixed: Keys  # the tuned keys to which the row gives a value of its own
    candidates: list[Candidate]
    at_sites: bool  # whether the table reports the sites' scores, and not the server's


@dataclass(frozen=True)
class _Draft:
    """One row at one grid point, with the run for each of its settings, as yet without seeds or held-out data."""

    row: str
    point: Keys
    own: Keys
    settings: list[Keys]
    jobs: list[Job]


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
    drafts = [
        _draft(name, rows[name], point, tunes[name], Job(root, tables, {}), base=base, home=home)
        for point, name in itertools.product(list(combinations(grid)), rows)
    ]
    if "seed" in common or any("seed" in job.changes for draft in drafts for job in draft.jobs):
        raise UsageError("A study's seeds go in its key seeds.", code="seed-as-setting")
    # What is held out depends on all the rows, so that a row's runs are the same when `only` leaves others out.
    picks = study.report.round == "best" or (not folds and any(_size(tune) > 1 for tune in tunes.values()))
    probes = Probes()
    at_sites = study.report.asks_for_sites or any(probes.has_own_models(job) for each in drafts for job in each.jobs)
    planned = [_with_validation(draft, picks, bool(folds)) for draft in drafts]
    if at_sites:
        scored = [_with_validation(draft, picks, bool(folds)) for draft in _scored_at_sites(drafts, picks)]
        if not _began_otherwise(planned, scored, seeds, probes):
            planned = scored
    at_sites = at_sites or not all(job.asked.evaluate.central for draft in planned for job in draft.jobs)
    return [
        Line(
            draft.row,
            draft.point,
            {key: draft.own[key] for key in tunes[draft.row] if key in draft.own},
            _candidates(draft, seeds[draft.row], folds, probes, at_sites),
            at_sites,
        )
        for _, at_point in itertools.groupby(planned, lambda draft: label(draft.point))
        for draft in _named(list(at_point), only)
    ]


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


def _draft(
    name: str, keys: Keys, point: Keys, tune: Mapping[str, list[Any]], whole: Job, *, base: Path, home: Path
) -> _Draft:
    """Return a row at one grid point. `whole` has the study's folder and experiment, whose code lies in `home`."""
    own = dotted({key: value for key, value in keys.items() if key not in ("tune", "seeds")})
    settings = list(combinations({key: values for key, values in tune.items() if key not in own}))
    jobs = []
    for setting in settings:
        if clash := (own.keys() & point.keys()) | (setting.keys() & point.keys()):
            raise UsageError(
                f"{min(clash)} is in the grid, and also in the row {name!r} or its tune. Drop one.",
                code="key-set-twice",
            )
        changes = _anchored({**own, **point, **setting}, base)
        folder = whole.path / folder_name(name) / folder_name(label(point | setting) or "all")
        with naming(folder):
            config = parse(Config, apply_overrides(whole.source, changes))  # type: ignore[arg-type]
        if config.import_path is None and any(":" in stage for stage in stage_names(config)):
            changes["import_path"] = str(home)
        jobs.append(Job(folder, whole.source, changes))
    return _Draft(name, point, own, settings, jobs)


def _with_validation(draft: _Draft, picks: bool, cross_validates: bool) -> _Draft:
    picks_for_solver = len(draft.settings) > 1 and not cross_validates
    return replace(draft, jobs=[with_validation(job, picks, picks_for_solver) for job in draft.jobs])


def _scored_at_sites(drafts: Sequence[_Draft], picks: bool) -> Iterator[_Draft]:
    """Have the sites score every row, on examples that all the rows at a grid point share."""
    for _, group in itertools.groupby(drafts, lambda draft: label(draft.point)):
        at_point = list(group)
        jobs = iter(scored_at_sites([job for draft in at_point for job in draft.jobs], picks))
        for draft in at_point:
            yield replace(draft, jobs=list(itertools.islice(jobs, len(draft.jobs))))


def _began_otherwise(
    plain: Sequence[_Draft], scored: Sequence[_Draft], seeds: Mapping[str, Sequence[int]], probes: Probes
) -> bool:
    """Return whether the study's folder has a personalised run with the `plain` settings, and not the `scored` ones.

    A stored study goes on with the settings that it began with. Its table then says what to set.
    """
    return any(
        _with_seed(before, seed).has_these_settings() and not _with_seed(after, seed).has_these_settings()
        for first, second in zip(plain, scored, strict=True)
        for before, after in zip(first.jobs, second.jobs, strict=True)
        if probes.has_own_models(before)
        for seed in seeds[first.row]
    )


def _candidates(
    draft: _Draft, seeds: Sequence[int], folds: int | None, probes: Probes, at_sites: bool
) -> list[Candidate]:
    """Return a line's candidates. Of settings that differ only in keys which nothing reads, the first stands for all.

    Trying the others would waste their runs, and under privacy's noise it would give the row extra draws to pick from.
    """
    distinct: dict[str, Candidate] = {}
    for setting, job in zip(draft.settings, draft.jobs, strict=True):
        unread = probes.unread(job, [*draft.own, *draft.point, *setting])
        jobs = [_with_seed(job, seed) for seed in seeds]
        read = label({key: value for key, value in setting.items() if key not in unread})
        distinct.setdefault(read, Candidate(setting, jobs, [], probes.has_own_models(job), unread))
    candidates = list(distinct.values())
    if not folds or len(candidates) == 1:
        return candidates
    if at_sites:
        require_folds_apart_from_test([each.jobs[0] for each in candidates])
    return [replace(each, folds=fold_jobs(each.jobs[0], folds, each.jobs[0].path.parent)) for each in candidates]


def _with_seed(job: Job, seed: int) -> Job:
    return replace(job, path=job.path / f"seed={seed}", changes={**job.changes, "seed": seed})


def _named(drafts: list[_Draft], only: Sequence[str]) -> list[_Draft]:
    """Return the rows that `only` names, in its order, or all of them if it is empty."""
    by_name = {draft.row: draft for draft in drafts}
    return [by_name[name] for name in dict.fromkeys(only or by_name)]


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
        if len(set(map(str, values))) < len(values):
            raise UsageError(f"{section}.{key} has a value twice.", code="bad-grid")
    return lists


def _size(lists: Mapping[str, Sequence[Any]]) -> int:
    return math.prod(map(len, lists.values()))
