"""A run's privacy guarantee, in plain words."""

from umbel.common.config.schema import Config
from umbel.privacy.budget import Budget
from umbel.tasks import TASKS


def describe_guarantee(config: Config, budget: Budget) -> list[str]:
    """Return the budget's own paragraphs, and one for each thing that the server took from the data without noise."""
    if not config.privacy.on:
        return budget.guarantee()
    escaped = [TASKS.find(config.task, section="task").leak(config.task.options)]
    if config.from_data:
        escaped.append(f"{', '.join(config.from_data)} came from the data, with no noise")
    if config.evaluate.validation:
        escaped.append("the training records that evaluate.validation kept at the server")
    return [*budget.guarantee(), *(f"Outside any guarantee: {what}." for what in escaped if what)]
