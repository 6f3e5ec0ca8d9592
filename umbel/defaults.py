"""The defaults of an experiment that depend on its other settings, or on the statistics of its sites' tables."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from umbel.common.config.schema import CONVENTIONS, Config
from umbel.common.config.settings import MAX_TOML_BYTES
from umbel.common.errors import UsageError
from umbel.common.findings import settle
from umbel.compatibility import Choices
from umbel.compatibility.solvers import asks_for_training
from umbel.data.tables.preprocessing import Encoding
from umbel.privacy.secure_sum.mode import sum_mode
from umbel.privacy.units import privacy_of
from umbel.queries.interface import query_of
from umbel.statistics.solver import Solver
from umbel.tasks import TableTask
from umbel.tasks.base import Task
from umbel.tasks.context import build_task
from umbel.tasks.tables.survey import Survey

logger = logging.getLogger(__name__)

_MOST_STATISTICS_BYTES = MAX_TOML_BYTES * 3 // 4  # which leaves room in config.toml for the other settings
_BYTES_FOR_A_LINE = 12  # that TOML takes beyond JSON, to indent it
Surveyor = Callable[[Config, Task, bool], Survey]  # gets the sites' statistics; the flag asks for training rows only


def task_with_solver(config: Config) -> Task:
    """Build an experiment's task, with its default solver unless the experiment asks for gradient descent."""
    task = build_task(config)
    return task if asks_for_training(config) else task.with_default_solver()


def with_conventions(config: Config) -> Config:
    """Give a new run the newest conventions. A stored run never comes here, and one without the key has the first."""
    return config.model_copy(update={"conventions": config.conventions or CONVENTIONS})


def with_dependent_defaults(config: Config) -> Config:
    """Fill in the keys that the user has left unset and whose default depends on the algorithm, query or privacy."""
    algorithm = Choices.of(config).algorithm
    query = query_of(config)
    defaults = privacy_of(config).defaults()
    if config.lora.ranks:
        defaults |= {"strategy.aggregate": "lora-svd", "uplink.error_feedback": False}
    if config.clients.held_out:
        defaults |= {"evaluate.cohort": 500, "evaluate.percentiles": (10, 50, 90)}
    if algorithm.algorithm.coupled_state:
        defaults["uplink.error_feedback"] = False
    if (algorithm.personalises or (query and query.own_models)) and config.clients.holdout:
        defaults["evaluate.sites"] = True
    return _with_defaults(config, defaults)


def _with_defaults(config: Config, defaults: Mapping[str, Any]) -> Config:
    """Return the config with each of these dotted keys set, unless the user has set it."""
    for dotted_key, value in defaults.items():
        name, key = dotted_key.split(".")
        section = getattr(config, name)
        if key not in section.model_fields_set or getattr(section, key) is None:
            config = config.model_copy(update={name: section.model_copy(update={key: value})})
    return config


def with_solver_defaults(config: Config, task: Task, solver: Solver) -> Config:
    """Fill in the defaults of a run whose model a solver fits. Such a run ends by itself.

    `rounds` limits the solver only in an experiment that names the solver, since it is otherwise meant for training.
    """
    if "rounds" not in config.model_fields_set or "solver" not in config.task.options:
        if "rounds" in config.model_fields_set and config.rounds != solver.most_rounds:
            logger.info("%s ends by itself, so `rounds` is not used.", solver.title)
        config = config.model_copy(update={"rounds": solver.most_rounds})
    defaults = dict(task.solver_defaults())
    chosen = config.clients.model_fields_set
    # A count of sites alone deals the rows out at random, which would take the hospitals' place as the fit's strata.
    deals_rows = "count" in chosen and not solver.depends_on_sites
    if "partition" in chosen or deals_rows or (sum_mode(config).hides_each_site and "clients.count" in defaults):
        defaults = {key: value for key, value in defaults.items() if not key.startswith("clients.")}
    config = _with_defaults(config, defaults)
    has_own_tests = config.clients.partition == "natural" or task.path is None
    return _with_defaults(config, {"evaluate.sites": has_own_tests and task.keeps_test_rows()})


def with_preprocessing(config: Config, task: TableTask, survey: Surveyor | None, *, new: bool) -> TableTask:
    """Return a tabular task with the column statistics for its preprocessing, which `survey` gets from the sites.

    If the privacy settings forbid releasing the sites' statistics, the task is set to use public values instead. A
    `new` run stops here for the table's findings, and a stored one never does.
    """
    is_private = not privacy_of(config).lets_leave("statistics")
    changes: dict[str, Any] = {}
    if is_private:
        if task.public is False or task.statistics:
            problem = "The sites' statistics have no noise. Drop task.statistics, and set task.public=true."
            raise UsageError(problem, code="statistics-under-privacy")
        changes["public"] = True
    if new:
        changes["accept"] = task.accept or ()
    task = task.model_copy(update=changes)
    if survey is None or not (new or task.needs_statistics):
        return task
    found = survey(config, task, True)
    accepted = sorted({each.key for each in settle(found.findings, task.accept or ())})
    # Which findings a table raises depends on its rows, without noise, so a private run doesn't record them.
    changes["accepted_findings"] = tuple(accepted) if accepted and not is_private else None
    if task.needs_statistics:
        declared = task.declared()
        statistics = tuple(Encoding.of(each, declared.categories_of(each)) for each in found.overall)
        _require_room_for(statistics)
        changes["statistics"] = statistics
    return task.model_copy(update=changes)


def _require_room_for(statistics: Sequence[Encoding]) -> None:
    """Raise `UsageError` if the statistics would give a config.toml, or a plan, that is too large to be read."""
    size = sum(len(each.model_dump_json().encode()) + _BYTES_FOR_A_LINE * (each.width + 2) for each in statistics)
    if size > _MOST_STATISTICS_BYTES:
        raise UsageError(
            f"The names of the table's columns and categories take {size >> 20} MiB, and the most is "
            f"{_MOST_STATISTICS_BYTES >> 20}. Shorten them, or choose some columns in task.features.",
            code="too-many-columns",
        )
