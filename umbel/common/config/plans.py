"""Reading a plan, which is the part of an experiment that the server sends to the sites, and comparing two plans."""

import json
from typing import Any

from umbel.common.config.schema import Plan
from umbel.common.config.settings import parse
from umbel.common.errors import UsageError
from umbel.common.storage.migrations.experiments import upgrade_plan

# A run may go on with other values for these, since they change neither what is learned nor what leaves a site.
_FREE_TRAIN_KEYS = ("device", "gpus", "workers", "schedule_rounds")


def plan_table(raw: bytes) -> dict[str, Any]:
    """Parse the JSON settings that a run sends its sites into a dict in the newest format, without validating it."""
    try:
        table = json.loads(raw)
    except ValueError as error:
        raise UsageError(f"The plan is not JSON: {error}", code="bad-plan") from None
    if not isinstance(table, dict):
        raise UsageError("The plan is not a JSON object.", code="bad-plan")
    return upgrade_plan(table)


def read_plan(raw: bytes) -> Plan:
    return parse(Plan, plan_table(raw))


def run_of(plan: Plan) -> dict[str, Any]:
    """Return the settings that identify a run: all in `plan` but those that a resume may change, such as the device."""
    table = plan.table()
    del table["evaluation_batch_size"]
    for key in _FREE_TRAIN_KEYS:
        table["train"].pop(key, None)
    return table


def study_of(plan: Plan) -> dict[str, Any]:
    """Return the settings that a site's operator must approve before the site takes part in a run.

    They leave out the run's id and the data's column statistics, so one approval covers both a request for those
    statistics and all the runs that follow it.
    """
    table = run_of(plan)
    table["task"].pop("statistics", None)
    table["task"].pop("accepted_findings", None)  # which comes with the statistics
    if plan.clients.split == "folds":  # an approval of format 1, whose run is split by seed, is for that run alone
        del table["run"]
    return table
