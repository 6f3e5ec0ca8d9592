"""Building a study's results table: pick the best round and hyperparameters on validation data, report test metrics."""

import logging
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from umbel.common.storage.metrics import OF_PLUGINS, SCORED_ON
from umbel.common.storage.run_status import Record
from umbel.compatibility import Choices
from umbel.reports.charts import with_axes
from umbel.reports.comparison import spread
from umbel.reports.troubles import counted
from umbel.studies.file import Candidate, Line, Published, TableSettings, label
from umbel.studies.jobs import Job
from umbel.tasks.context import build_task
from umbel.tasks.scoring import direction

logger = logging.getLogger(__name__)

_COSTS = {"round": "rounds", "megabytes": "MB", "wall": "seconds", "virtual": "virtual_seconds"}


@dataclass
class Outcome:
    """One run's results for a study's table: its learning curve, the values to report, and any caveats."""

    job: Job
    notes: list[str]
    curve: list[Record] = field(default_factory=list)  # its rounds, each with its reported metric under `test`
    metric: str = ""  # the name of the metric in metrics.jsonl
    validation: float | None = None
    values: dict[str, float] = field(default_factory=dict)  # by column; empty if the run doesn't count


@dataclass(frozen=True)
class Judged:
    """One line of a study's results table, with the results of each hyperparameter setting, and which was best."""

    line: Line
    outcomes: list[list[Outcome]]
    picked: int
    cells: Record
    criterion: str  # what counts as best, in a sentence
    folds: list[list[Outcome]]  # each setting's runs of cross-validation, if any


class _Goal(NamedTuple):
    """The metric that picks a line's round and setting.

    `sign` is 1 if higher is better and -1 if lower is. `prefixes` lists "" (the server's metrics) and "site_" (the
    sites') in order of preference.
    """

    metric: str
    sign: int
    prefixes: tuple[str, ...]


def best_by_folds(line: Line, table: TableSettings) -> int:
    """Return the place of the hyperparameter setting that is best in cross-validation, whose runs have been made."""
    goal = _goal(line, table)
    return _best(_fold_outcomes(line, table, goal), goal.sign)


def judge(line: Line, table: TableSettings) -> Judged:
    """Compute one line of a study's table: pick hyperparameters on validation data, and average their test metrics."""
    metric, sign, _ = goal = _goal(line, table)
    folds = _fold_outcomes(line, table, goal)
    if any(folds):
        tried = folds
        picked = _best(tried, sign)
        outcomes: list[list[Outcome]] = [[] for _ in tried]
        outcomes[picked] = [_outcome(job, table, goal) for job in line.candidates[picked].jobs]
    else:
        tried = outcomes = [[_outcome(job, table, goal) for job in each.jobs] for each in line.candidates]
        picked = _best(tried, sign)
    chosen = outcomes[picked]
    counting = [each for each in chosen if each.values]
    notes = counted(each.notes for each in chosen)
    if len(tried) > 1 and counting and not any(each.validation is not None for each in tried[picked]):
        counting = []
        notes.append(f"nothing can be picked, since the runs have no validation {metric}")
    for candidate, own in zip(line.candidates, tried, strict=True):
        if own is not chosen:
            failures = counted([] if each.values else each.notes for each in own)
            notes += [f"with {label(candidate.setting)}, {note}" for note in failures]
    cells: Record = {
        "row": line.row,
        **line.point,
        **line.fixed,
        **(line.candidates[picked].setting if counting else {}),
    }
    for column in dict.fromkeys(column for each in counting for column in each.values):
        known = [each.values[column] for each in counting if column in each.values]
        cells[column], cells[f"{column}_sd"] = spread(known if len(known) == len(counting) else [])
    notes += _edge_notes(line.candidates, picked) if counting else []
    # That a site has no fit alone is a result of the comparison, so nothing is missing from the table.
    unfit = sum(bool(each.job.asked.strategy.only_site and each.job.origin().get("no_fit")) for each in chosen)
    cells |= {"runs": len(counting), "failed": len(chosen) - len(counting) - unfit, "notes": ". ".join(notes)}
    criterion = f"The {'highest' if sign > 0 else 'lowest'} {metric} counts as best, as the task's costs say."
    return Judged(line, outcomes, picked, cells, criterion, folds)


def published_lines(published: Published, judged: Sequence[Judged], table: TableSettings) -> list[Record]:
    """Return a paper's results as lines of a study's table, in the column of the study's own metric."""
    logged = (outcome.metric for each in judged for outcome in each.outcomes[each.picked] if outcome.metric)
    column = next(logged, f"test_{_goal(judged[0].line, table).metric}")
    note = f"published, and not run here: {published.source.rstrip('.')}"
    lines = []
    for name, value in published.rows.items():
        mean, deviation = value if isinstance(value, tuple) else (value, None)
        cells = {"row": f"{name} (published)", column: mean, f"{column}_sd": deviation}
        lines.append(cells | {"runs": 0, "failed": 0, "notes": note})
    return lines


def warn_of_missing_metric(job: Job, metric: str | None) -> None:
    """Warn if a finished run never logged the test metric that the study reports, to catch a misspelt name early."""
    rounds = job.run.metrics()
    if metric and not _logged_name(rounds, ("", "site_"), "test", metric):
        names = {name for line in rounds for name in line if name.startswith((*SCORED_ON, *OF_PLUGINS))}
        found = ", ".join(sorted(names)) or "none"
        logger.warning(
            "The run has no test %r. Its scores: %s. A new table.metric needs no new runs.",
            metric,
            found,
            extra={"code": "missing-metric"},
        )


def note_identical_runs(judged: Sequence[Judged]) -> None:
    """Add a note to each line of a study's table whose learning curves equal those at another point of the grid.

    The setting that differs between the two probably has no effect.
    """
    seen: dict[tuple[str, str], Line] = {}
    for each in judged:
        runs = each.outcomes[each.picked]
        course = [[(line.get("train_loss"), line["test"]) for line in run.curve] for run in runs]
        if each.cells["runs"] and (twin := seen.setdefault((each.line.row, repr(course)), each.line)) is not each.line:
            note = f"its runs equal those with {label(twin.point)}, so that key may have no effect here"
            each.cells["notes"] = ". ".join(filter(None, [each.cells["notes"], note]))


def _logged_name(rounds: Sequence[Record], prefixes: tuple[str, ...], split: str, metric: str) -> str:
    """Return the key under which a run logged a metric on a data split, such as "site_test_mean_auc", or "" if none.

    `prefixes` lists "" (measured at the server) and "site_" (measured at the sites) in order of preference.
    """
    if metric.startswith(OF_PLUGINS) and any(metric in line for line in rounds):
        return metric
    for prefix in prefixes:
        for line in reversed(rounds):
            if (name := f"{prefix}{split}_{metric}") in line:
                return name
            if prefix and (name := f"{prefix}{split}_mean_{metric}") in line:
                return name
    return ""


def _goal(line: Line, table: TableSettings) -> _Goal:
    config = line.candidates[0].jobs[0].asked
    task = build_task(config)
    metric = table.metric or task.headline
    if metric.startswith(OF_PLUGINS):  # such a metric has no validation twin, so the task's own one does the picking
        metric = task.headline
    prefixes = ("site_", "") if Choices.of(config).algorithm.personalises else ("", "site_")
    return _Goal(metric, direction(task, metric), prefixes)


def _fold_outcomes(line: Line, table: TableSettings, goal: _Goal) -> list[list[Outcome]]:
    """Read each setting's runs of cross-validation. Such a run's score on its fold is a validation score."""
    picking = table.model_copy(update={"metric": goal.metric, "target": None})
    found = [[_outcome(job, picking, goal) for job in each.folds] for each in line.candidates]
    for outcome in (outcome for own in found for outcome in own):
        outcome.validation = outcome.values.pop(outcome.metric, None)
    return found


def _outcome(job: Job, table: TableSettings, goal: _Goal) -> Outcome:
    """Read one run's test metric at its best or last round, and the rounds, traffic and time to reach any target value.

    A solver's earlier rounds are only steps towards its fit, so its last round always counts.
    """
    metric, sign, prefixes = goal
    outcome = Outcome(job, job.notes())
    if not job.is_done():
        return outcome
    rounds = with_axes(job.run)
    names = {name for line in rounds for name in line if name.startswith((*SCORED_ON, *OF_PLUGINS))}
    reported = table.metric or metric
    tested = _logged_name(rounds, prefixes, "test", reported)
    validated = _logged_name(rounds, prefixes, "val", metric)
    if not tested:
        outcome.notes.append(f"it has no test {reported}, only {', '.join(sorted(names)) or 'no scores'}")
        return outcome
    outcome.metric = tested
    outcome.curve = [line | {"test": line.get(tested)} for line in rounds]
    chosen = [line for line in rounds if tested in line][-1]
    if table.round == "best" and not job.was_solved:
        if not (scored := [line for line in rounds if line.get(validated) is not None]):
            outcome.notes.append(f"it has no validation {metric} to pick a round by")
            return outcome
        chosen = max(scored, key=lambda line: sign * line[validated])
    if chosen.get(tested) is None:
        outcome.notes.append(f"{tested} is not finite in round {chosen['round']}")
        return outcome
    outcome.validation = chosen.get(validated)
    outcome.values = {tested: chosen[tested], "round": chosen["round"]}
    if "epsilon" in rounds[-1]:  # of the whole run, since every round had a part in the pick
        outcome.values["epsilon"] = rounds[-1]["epsilon"]
    if table.target is not None:
        way = sign if reported == metric else 1  # a plug-in's metric reaches its target by rising
        reached = (line for line in rounds if line.get(tested) is not None and way * (line[tested] - table.target) >= 0)
        if first := next(reached, None):
            outcome.values |= {
                f"{name}_to_target": first[key] for key, name in _COSTS.items() if first.get(key) is not None
            }
        else:
            outcome.notes.append(f"{tested} never reached {table.target:g}")
    return outcome


def _best(tried: list[list[Outcome]], sign: int) -> int:
    return max(range(len(tried)), key=lambda place: _rank(tried[place], sign))


def _rank(outcomes: list[Outcome], sign: int) -> tuple[int, float]:
    """Return the sort key of a hyperparameter setting: its number of usable runs, then their mean validation score.

    The number comes first so that a learning rate which diverges for some seeds can't win by the seeds that survive.
    """
    scores = [each.validation for each in outcomes if each.values and each.validation is not None]
    return len(scores), sign * statistics.fmean(scores or [0])


def _edge_notes(candidates: list[Candidate], picked: int) -> list[str]:
    """Return a warning for each tuned hyperparameter whose best value is at the edge of the range tried."""
    notes = []
    for key, value in candidates[picked].setting.items():
        tried = [each.setting.get(key) for each in candidates]
        numbers = {each for each in tried if isinstance(each, int | float)}
        if len(numbers) > 2 and value in (min(numbers), max(numbers)):
            notes.append(f"{key} = {value} is at the edge of the values tried")
    return notes
