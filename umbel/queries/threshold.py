"""Sending the sites a decision threshold that the server has picked, beside the model that it was picked for.

A threshold that the user sets is in the plan, and needs none of this.
"""

from collections.abc import Callable
from typing import Annotated

from pydantic import Field

from umbel.client.request import SiteRequest
from umbel.common.config.schema import Plan
from umbel.common.round import Member, Question, enclosure
from umbel.common.wire.details import Details
from umbel.tasks.base import Task
from umbel.tasks.context import build_task
from umbel.tasks.scored import ScoredTask

Threshold = Annotated[float, Field(gt=0, lt=1)]


class _Picked(Details):
    threshold: Threshold | None = None


def with_threshold(task: Task, question: Callable[[Member], Question]) -> Callable[[Member], Question]:
    """Return `question` with the task's picked threshold attached, if the task picks one."""
    if not (isinstance(task, ScoredTask) and task.picks_threshold):
        return question
    enclose = enclosure(_Picked(threshold=task.threshold_in_use()).encode())
    return lambda site: enclose(question(site))


def take_threshold(request: SiteRequest, task: Task) -> float | None:
    """Move the threshold that `with_threshold` has attached from the request into the site's task, and return it."""
    if not (isinstance(task, ScoredTask) and task.picks_threshold):
        return None
    threshold = _Picked.decode(request.open_envelope().parts).threshold
    task.use_picked_threshold(threshold)
    return threshold


def with_delivered_threshold(request: SiteRequest, plan: Plan) -> Plan:
    """Return the plan with any picked threshold as `task.threshold`, for the settings beside a delivered model."""
    if (threshold := take_threshold(request, build_task(plan, request.admitted().settings.task))) is None:
        return plan
    return plan.model_copy(update={"task": plan.task.model_copy(update={"threshold": threshold})})
