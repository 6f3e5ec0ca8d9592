"""What a run writes to its folder when it finishes or fails: its status, its privacy guarantee and its report."""

import logging
from typing import TYPE_CHECKING

from umbel.common.config.schema import Config
from umbel.common.storage.files import safe_name, write_atomic
from umbel.common.storage.run_status import Record
from umbel.privacy.budget import Budget
from umbel.privacy.secure_sum.log import SumLog
from umbel.privacy.secure_sum.mode import sum_mode
from umbel.reports import write_report
from umbel.reports.regression import read_fit, write_fit_files
from umbel.reports.study import is_solved
from umbel.tasks import TASKS

if TYPE_CHECKING:
    from umbel.server.loop import Coordinator

logger = logging.getLogger(__name__)


def describe_guarantee(config: Config, budget: Budget, sums: SumLog) -> list[str]:
    """Return paragraphs that state a run's differential privacy, its secure aggregation, and what neither protects."""
    escaped = [TASKS.find(config.task, section="task").leak(config.task.options)]
    if config.from_data:
        escaped.append(f"{', '.join(config.from_data)} came from the data, with no noise")
    if config.evaluate.validation:
        escaped.append("the training records that evaluate.validation kept at the server")
    if config.clients.held_out:
        escaped.append("the data of the held-out users, whose scores have no noise")
    return budget.guarantee() + sum_mode(config).guarantee(config, sums) + budget.caveats(list(filter(None, escaped)))


def write_ending(coordinator: "Coordinator", ending: Record) -> None:
    """Write a run's final status to run.json, and then its report. `ending` has the `state` and the `message`."""
    folder = coordinator.folder
    progress = coordinator.progress
    evaluator = coordinator.evaluator
    evaluator.context.layout.write(evaluator.context.model, progress.weights)  # the user's task may hold this module
    guarantee = describe_guarantee(coordinator.config, coordinator.federation.budget, coordinator.sums)
    try:
        status = folder.set_status(**ending, round=progress.round, best=progress.best, guarantee=guarantee)
        if folder.ended_well():
            for name, image in evaluator.overlays(progress.weights).items():
                write_atomic(folder.path / "overlays" / f"{safe_name(name)}.png", image)
        if is_solved(coordinator.config):
            write_fit_files(read_fit(folder.model_path), folder.path)
        write_report(folder, coordinator.config, status)
    except OSError as error:  # on a full disk, this second error must not replace the one that ended the run
        logger.warning("The report can't be written: %s", error)
