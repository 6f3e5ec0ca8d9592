"""One line of a study's table: pick the hyperparameters on validation data, and average the test metric over seeds."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from umbel.common.storage.run_status import Record
from umbel.reports.comparison import spread
from umbel.reports.troubles import counted
from umbel.studies.file import Keys, TableSettings, label
from umbel.studies.plan import Candidate, Line
from umbel.studies.table.outcomes import Goal, Outcome, goal_of, read_outcome

Tried = Sequence[Sequence[Outcome]]  # for each of a line's settings, its runs


@dataclass(frozen=True)
class Judged:
    """One line of a study's results table, with the results of each hyperparameter setting, and which was best.

    Attributes:
        line: The row and the grid point, with the settings that were tried.
        goal: The metric that is reported, and the one that has picked.
        outcomes: Each setting's runs, one for each seed.
        folds: Each setting's runs of cross-validation, if any.
        picked: The place of the best setting.
        counting: The runs of that setting whose mean the line reports.
        cells: The line of table.csv.
    """

    line: Line
    goal: Goal
    outcomes: Tried
    folds: Tried
    picked: int
    counting: list[Outcome]
    cells: Record

    @property
    def metric(self) -> str:
        """The name under which the line's runs logged the reported metric, or "" if the line has no result."""
        return self.counting[0].metric if self.counting else ""

    @property
    def is_complete(self) -> bool:
        """Whether every seed counts. A mean over only the runs that survived would flatter the method."""
        return len(self.counting) == len(self.outcomes[self.picked])

    def add_note(self, note: str) -> None:
        self.cells["notes"] = ". ".join(filter(None, [self.cells["notes"], note]))


def best_by_folds(line: Line, table: TableSettings) -> int:
    """Return the place of the hyperparameter setting that is best in cross-validation, whose runs have been made."""
    goal = goal_of(line, table)
    return _best(_fold_outcomes(line, table, goal), goal.picking_sign)


def judge(line: Line, table: TableSettings) -> Judged:
    """Compute one line of a study's table: pick hyperparameters on validation data, and average their test metrics."""
    goal = goal_of(line, table)
    folds = _fold_outcomes(line, table, goal)

    def read(candidate: Candidate) -> list[Outcome]:
        return [read_outcome(job, candidate, table, goal) for job in candidate.jobs]

    tried = folds if any(folds) else [read(candidate) for candidate in line.candidates]
    picked = _best(tried, goal.picking_sign)
    best = line.candidates[picked]
    outcomes = [read(each) if each is best else [] for each in line.candidates] if any(folds) else tried
    chosen = outcomes[picked]
    counting = _of_one_metric(chosen)
    notes = counted(each.notes for each in chosen)
    if len(tried) > 1 and counting and not any(each.validation is not None for each in tried[picked]):
        counting = []
        notes.append(f"nothing can be picked, since the runs have no validation {goal.picking}")
    for candidate, own in zip(line.candidates, tried, strict=True):
        if own is not chosen:
            failures = counted([] if each.values else each.notes for each in own)
            notes += [f"with {label(candidate.setting)}, {note}" for note in failures]
    notes += [f"{key} has no effect, since nothing reads it under this row's settings" for key in sorted(best.unread)]
    setting: Keys = {}
    if counting and best.has_own_models and counting[0].metric.startswith("site_"):
        notes.append("each site is scored with its own model")
    if counting:
        idle = _keys_without_effect(line.candidates, tried, picked)
        notes += [f"{key} has no effect: every value that was tried gave the same scores" for key in idle]
        setting = {key: value for key, value in best.setting.items() if key not in (*idle, *best.unread)}
        notes += _notes_on_the_pick(line.candidates, tried, picked, setting, goal.picking_sign)
    fixed = {key: value for key, value in line.fixed.items() if key not in best.unread}
    cells: Record = {"row": line.row, **line.point, **fixed, **setting}
    for column in dict.fromkeys(column for each in counting for column in each.values):
        known = [value for each in counting if (value := each.values.get(column)) is not None]
        cells[column], cells[f"{column}_sd"] = spread(known if len(known) == len(counting) else [])
    # That a site has no fit alone is a result of the comparison, so nothing is missing from the table.
    unfit = sum(bool(each.job.asked.strategy.only_site and each.job.origin().get("no_fit")) for each in chosen)
    failed = len(chosen) - len(counting) - unfit
    cells |= {"best": False, "runs": len(counting), "failed": failed, "notes": ". ".join(notes)}
    return Judged(line, goal, outcomes, folds, picked, counting, cells)


def _of_one_metric(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Return the runs that count. A mean of the sites' values can't be averaged with a pooled value."""
    usable = [each for each in outcomes if each.values]
    metric = statistics.mode([each.metric for each in usable] or [""])
    for each in usable:
        if each.metric != metric:
            each.notes.append(f"it has {each.metric}, where the other seeds have {metric}")
    return [each for each in usable if each.metric == metric]


def _fold_outcomes(line: Line, table: TableSettings, goal: Goal) -> list[list[Outcome]]:
    """Read each setting's runs of cross-validation. Such a run's score on its fold is a validation score."""
    untargeted = table.model_copy(update={"target": None})
    picking = goal._replace(reported=goal.picking)
    found = [[read_outcome(job, each, untargeted, picking) for job in each.folds] for each in line.candidates]
    for outcome in (outcome for own in found for outcome in own):
        outcome.validation = outcome.values.pop(outcome.metric, None)
    return found


def _best(tried: Tried, sign: int) -> int:
    return max(range(len(tried)), key=lambda place: _rank(tried[place], sign))


def _rank(outcomes: Sequence[Outcome], sign: int) -> tuple[int, float]:
    """Return the sort key of a hyperparameter setting: its number of usable runs, then their mean validation score.

    The number comes first so that a learning rate which diverges for some seeds can't win by the seeds that survive.
    """
    scores = [each.validation for each in outcomes if each.values and each.validation is not None]
    return len(scores), sign * statistics.fmean(scores or [0])


def _keys_without_effect(candidates: Sequence[Candidate], tried: Tried, picked: int) -> list[str]:
    """Return the picked setting's keys whose other values gave the very same scores, in every round of every run."""
    best = candidates[picked].setting
    scores = [each.scores for each in tried[picked]]
    others = [
        ({key for key in {*best, *each.setting} if best.get(key) != each.setting.get(key)}, [r.scores for r in runs])
        for each, runs in zip(candidates, tried, strict=True)
        if each.setting is not best
    ]
    idle = []
    for key in best:
        # Keys that are tuned together, as a table of values, never differ alone.
        alone = [own for differing, own in others if differing == {key}]
        varied = alone or [own for differing, own in others if key in differing]
        if varied and all(own == scores for own in varied):
            idle.append(key)
    return idle


def _notes_on_the_pick(candidates: Sequence[Candidate], tried: Tried, picked: int, shown: Keys, sign: int) -> list[str]:
    """Return a note if the validation scores couldn't decide, or else one for each value at the edge of those tried."""
    rank = _rank(tried[picked], sign)
    for candidate, runs in zip(candidates, tried, strict=True):
        differing = {key: value for key, value in candidate.setting.items() if shown.get(key, value) != value}
        if differing and _rank(runs, sign) == rank:
            return [f"{label(differing)} does just as well on validation data, so the first value is reported"]
    notes = []
    for key, value in shown.items():
        values = [each.setting.get(key) for each in candidates]
        numbers = {each for each in values if isinstance(each, int | float)}
        if len(numbers) > 1 and value in (min(numbers), max(numbers)):
            notes.append(f"{key} = {value} is at the edge of the values tried")
    return notes
