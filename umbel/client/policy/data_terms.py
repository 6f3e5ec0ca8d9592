"""What a real site asks of a plan about its data: which columns are read, and how its patients are split.

None of these checks reads the data, so a refusal tells of nothing but the plan and the site's own file.
"""

from pathlib import Path

from umbel.client.policy.refusal import Refusal
from umbel.client.records.plans import StoredPlans
from umbel.client.settings import RuntimeSettings
from umbel.common.config.schema import Plan
from umbel.common.storage.files import safe_name
from umbel.common.wire.frames import printable
from umbel.data.tables.dialect import column_key
from umbel.tasks.base import Task
from umbel.tasks.context import build_task
from umbel.tasks.splits.folds import FOLDS, is_whole_folds, make_deal


def require_data_terms(plan: Plan, settings: RuntimeSettings) -> None:
    """Refuse a plan that would read or split the site's data in a way that its operator hasn't declared."""
    if plan.clients.path or plan.clients.folds_path:
        raise Refusal("clients: a path is set by the site's own file, never by the server")
    for key in plan.site_keys:
        if key not in settings.task:
            raise Refusal(
                printable(f"task.{key}: the experiment sets this, and each site's own file must, but this one doesn't")
            )
    if settings.pooled:
        return
    if plan.clients.split != "folds":
        if not StoredPlans(settings.state_path).holds_run(plan):
            raise Refusal("clients.split: a real site splits its patients by its own folds; set clients.split=folds")
        _require_stored_columns(plan, settings)
        return
    task = build_task(plan, settings.task)
    for key, value in task.values_needing_consent.items():
        if getattr(task, key) == value and key not in settings.task:
            raise Refusal(f"task.{key} = {value!r} needs the same line in the site's own file")
    if reason := task.missing_declarations():
        raise Refusal(printable(reason))
    _require_whole_folds(plan, task)


def with_own_folds(plan: Plan, settings: RuntimeSettings) -> Plan:
    """Return the plan with the path of the real site's secret assignment of patients to folds, made on first use."""
    if settings.pooled or plan.clients.split != "folds":
        return plan
    make_deal(path := deal_path(settings.state_path, plan.site_data))
    return plan.model_copy(update={"clients": plan.clients.model_copy(update={"folds_path": path})})


def deal_path(state: Path, data_set: str | None) -> Path:
    """Return the file with the secret that assigns a data set's patients to folds."""
    return state / "folds" / ("task.json" if data_set is None else f"data-{safe_name(data_set)}.json")


def _require_stored_columns(plan: Plan, settings: RuntimeSettings) -> None:
    """Refuse to continue a run if the site no longer offers one of its input columns, which would read as missing."""
    if (offered := build_task(plan, settings.task).columns_read()) is None:
        return
    options = plan.task.options
    inputs = [each["name"] for each in options.get("statistics", ())] or [*options["ranges"], *options["categories"]]
    for name in inputs:
        if column_key(name) not in map(column_key, offered):
            raise Refusal(printable(f"task.offer: this run began with the column {name!r}, which is not offered now"))


def _require_whole_folds(plan: Plan, task: Task) -> None:
    """Refuse test and holdout shares that aren't multiples of 0.1, or that leave no data to train on.

    A real site splits its patients into ten fixed folds, since a finer share could single out a few of them.
    """
    shares = {"task.test_share": task.folded_test_share(), "clients.holdout": plan.clients.holdout}
    for key, share in shares.items():
        if not is_whole_folds(share):
            raise Refusal(f"{key} = {share:g}: a real site gives whole folds of its {FOLDS}; take 0.1, 0.2, 0.3, ...")
    if round(FOLDS * sum(shares.values())) >= FOLDS:
        raise Refusal("task.test_share and clients.holdout together leave no fold to train on; lower one")
