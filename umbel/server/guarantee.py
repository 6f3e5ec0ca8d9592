"""A run's privacy guarantee, in plain words."""

from umbel.common.config.schema import Config
from umbel.privacy.budget import Budget
from umbel.privacy.secure_sum.log import SumLog
from umbel.tasks import TASKS


def describe_guarantee(config: Config, budget: Budget, sums: SumLog) -> list[str]:
    """Return the paragraphs of the budget and of any secure sums, and one for each thing that escaped the noise."""
    paragraphs = budget.guarantee() + (sums.describe(config) if config.secure_aggregation.enabled else [])
    if not config.privacy.on:
        return paragraphs
    escaped = [TASKS.find(config.task, section="task").leak(config.task.options)]
    if config.from_data:
        escaped.append(f"{', '.join(config.from_data)} came from the data, with no noise")
    if config.evaluate.validation:
        escaped.append("the training records that evaluate.validation kept at the server")
    return [*paragraphs, *(f"Outside any guarantee: {what}." for what in escaped if what)]
