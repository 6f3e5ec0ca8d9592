"""Reading one run for a study's table: its test metric in the round that validation data picks."""

import itertools
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from umbel.common.storage.metrics import EPSILONS, OF_PLUGINS, SCORED_ON, USERS
from umbel.common.storage.run_status import Record
from umbel.reports.charts import with_axes
from umbel.studies.file import TableSettings
from umbel.studies.jobs import Job
from umbel.studies.plan import Candidate, Line
from umbel.tasks.context import build_task
from umbel.tasks.scoring import direction

logger = logging.getLogger(__name__)

_COSTS = {"round": "rounds", "megabytes": "MB", "wall": "seconds", "virtual": "virtual_seconds"}
_BEST_IN_THE_MIDDLE = ("calibration_slope", "calibration_intercept")  # at 1 and at 0
_OF_THE_GLOBAL_MODEL = ("attack_", "backdoor_")  # the server measures these
_SIGNS = {"highest": 1, "lowest": -1}


@dataclass
class Outcome:
    """One run's results for a study's table: its learning curve, the values to report, and any caveats."""

    job: Job
    notes: list[str]
    curve: list[Record] = field(default_factory=list)  # its rounds, each with its reported metric under `test`
    metric: str = ""  # the name of the metric in metrics.jsonl
    validation: float | None = None
    values: dict[str, float] = field(default_factory=dict)  # by column; empty if the run doesn't count

    @property
    def scores(self) -> list[Record]:
        """Every loss and score of every round. Two runs in which these are equal have learned the same."""
        shown = ("train_loss", *SCORED_ON, *OF_PLUGINS)
        return [{name: value for name, value in line.items() if name.startswith(shown)} for line in self.curve]


class Goal(NamedTuple):
    """The metric that a line reports, and the one that picks its round and setting. Mostly they are the same.

    A sign is 1 if higher is better, -1 if lower is, and 0 if neither is known to be. `prefixes` lists "" (the server's
    metrics), "site_" (the sites') and "user_" (the held-out users') in order of preference.
    """

    reported: str
    reported_sign: int
    picking: str
    picking_sign: int
    prefixes: tuple[str, ...]


def goal_of(line: Line, table: TableSettings) -> Goal:
    """Return what a line reports and picks by. A metric without a direction or a validation score picks nothing."""
    jobs = [job for candidate in line.candidates for job in (*candidate.jobs, *candidate.folds)]
    # A task may name its costs after classes that it finds in the data, and only a stored run has those.
    task = build_task(next((job.run.config() for job in jobs if job.is_done()), jobs[0].asked))
    reported = table.bare_metric or task.headline
    is_of_plugin = reported.startswith(OF_PLUGINS)
    if table.best:
        sign = _SIGNS[table.best]
    else:
        sign = 0 if is_of_plugin or reported.endswith(_BEST_IN_THE_MIDDLE) else direction(task, reported)
    prefixes = ("site_", USERS, "") if line.at_sites else (USERS, "", "site_")
    if is_of_plugin or not sign:
        return Goal(reported, sign, task.headline, direction(task, task.headline), prefixes)
    return Goal(reported, sign, reported, sign, prefixes)


def read_outcome(job: Job, candidate: Candidate, table: TableSettings, goal: Goal) -> Outcome:
    """Read one run's test metric at its best or last round, and the rounds, traffic and time to reach any target value.

    A solver's earlier rounds are only steps towards its fit, so its last round always counts.
    """
    outcome = Outcome(job, job.notes())
    if not job.is_done():
        return outcome
    rounds = _without_scoring_traffic(with_axes(job.run))
    if candidate.has_own_models and (problem := _why_only_global(rounds, goal.reported)):
        outcome.notes.append(problem)
        return outcome
    tested = _logged_name(rounds, ("site_",) if candidate.has_own_models else goal.prefixes, "test", goal.reported)
    validated = _logged_name(rounds, goal.prefixes, "val", goal.picking)
    if not tested:
        outcome.notes.append(f"it has no test metric {goal.reported}, only {_test_metrics(rounds)}")
        return outcome
    outcome.metric = tested
    outcome.curve = [line | {"test": line.get(tested)} for line in rounds]
    # The sites leave out a metric that is not finite, and then an earlier round must not stand in for the last one.
    chosen = [line for line in rounds if tested in line or any(name.startswith(SCORED_ON) for name in line)][-1]
    if table.round == "best" and not job.was_solved:
        if not (scored := [line for line in rounds if line.get(validated) is not None]):
            outcome.notes.append(f"it has no validation {goal.picking} to pick a round by")
            return outcome
        chosen = max(scored, key=lambda line: goal.picking_sign * line[validated])
    if chosen.get(tested) is None:
        outcome.notes.append(f"{tested} is not finite in round {chosen['round']}")
        return outcome
    outcome.validation = chosen.get(validated)
    outcome.values = {tested: chosen[tested], "round": chosen["round"]}
    # The epsilon is that of the whole run, since every round had a part in the pick.
    outcome.values |= {name: rounds[-1][name] for name in EPSILONS if name in rounds[-1]}
    if table.target is not None:
        _add_costs(outcome, table.target, goal.reported_sign or 1)
    return outcome


def warn_of_missing_metric(job: Job, table: TableSettings) -> None:
    """Warn if a finished run never logged the test metric that the study reports, to catch a misspelt name early."""
    rounds = job.run.metrics()
    if table.bare_metric and not _logged_name(rounds, ("", "site_", USERS), "test", table.bare_metric):
        logger.warning(
            "The run has no test metric %r, only %s. A new table.metric needs no new runs.",
            table.bare_metric,
            _test_metrics(rounds),
            extra={"code": "missing-metric"},
        )


def _without_scoring_traffic(rounds: Sequence[Record]) -> list[Record]:
    """Count only training in the rounds' megabytes. Scoring at the sites may send more than the method itself does."""
    totals = itertools.accumulate(line.get("bytes_scoring", 0) for line in rounds)
    return [
        line | {"megabytes": line["megabytes"] - total / 1e6} if total else line
        for line, total in zip(rounds, totals, strict=True)
    ]


def _add_costs(outcome: Outcome, target: float, sign: int) -> None:
    """Add the rounds, traffic and time until the test metric first reaches `target`, or note that it doesn't."""
    reached = (line for line in outcome.curve if line["test"] is not None and sign * (line["test"] - target) >= 0)
    if first := next(reached, None):
        outcome.values |= {
            f"{name}_to_target": first[key] for key, name in _COSTS.items() if first.get(key) is not None
        }
    else:
        outcome.notes.append(f"{outcome.metric} never reached {target:g}")


def _why_only_global(rounds: Sequence[Record], metric: str) -> str:
    """Return why a personalised run has `metric` only for its global model, which is not its result, or else ""."""
    if metric.startswith(_OF_THE_GLOBAL_MODEL):
        return f"the server measures {metric} on the global model, and each site of this run has a model of its own"
    if metric.startswith(OF_PLUGINS) or any(name.startswith("site_test_") for line in rounds for name in line):
        return ""
    return "the sites never scored their own models. Put clients.holdout = 0.2 and evaluate.sites = true into [set]"


def _test_metrics(rounds: Sequence[Record]) -> str:
    """Return the names that `table.metric` can take for a run, in a phrase."""
    prefixes = ("test_", "site_test_", "user_test_", *OF_PLUGINS)
    logged = {name for line in rounds for name in line if name.startswith(prefixes)}
    return ", ".join(sorted({re.sub(r"^(site_|user_)?test_", "", name) for name in logged})) or "no scores"


def _logged_name(rounds: Sequence[Record], prefixes: tuple[str, ...], split: str, metric: str) -> str:
    """Return the key under which a run logged a metric on a data split, such as "site_test_mean_auc", or "" if none.

    `prefixes` lists "" (at the server), "site_" (at the sites) and "user_" (on held-out users) in order of preference.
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
