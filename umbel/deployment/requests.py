"""What a run that awaits a site's approval would send and cost, in words."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import get_args

import torch
from rich.filesize import decimal

from umbel.client.approvals import Approvals
from umbel.client.ledger import SiteLedger
from umbel.client.policy import Disclosure, admit, own_cost, settings_for
from umbel.client.refusal import Refusal
from umbel.client.settings import Figure, SiteSettings
from umbel.common.config.catalog import import_from
from umbel.common.config.overrides import dotted
from umbel.common.config.schema import Plan, SharedConfig, TaskConfig
from umbel.common.config.settings import parse
from umbel.common.errors import UsageError
from umbel.common.protocol.wire import printable
from umbel.privacy.accounting import filter_epsilon
from umbel.privacy.units import privacy_of
from umbel.tasks import TableTask
from umbel.tasks.context import ModelContext, build_task

_SHOWN_ROUNDS = (1, 10, 100)


def pending_requests(settings: SiteSettings) -> list[str]:
    """Return a paragraph for each run that awaits approval."""
    import_from(settings.import_path)
    paragraphs = []
    for request, raw in Approvals(settings.state_path).pending().items():
        try:
            lines = list(_describe(parse(Plan, json.loads(raw)), settings))
        except (Refusal, UsageError) as error:
            lines = [("refused", str(error))]
        lines.append(("approve", f"umbel site --approve {request}"))
        paragraphs.append("\n".join(f"{subject:<9} {printable(words)}" for subject, words in lines))
    return paragraphs


def _describe(plan: Plan, site: SiteSettings) -> Iterator[tuple[str, str]]:
    settings = settings_for(plan, site)
    admit(plan, settings)
    yield "run", plan.run
    yield "reads", str(settings.task.get("path", "what the task's own code reads"))
    defaults = dotted(SharedConfig(task=TaskConfig(name="")).table())
    for key, value in dotted(plan.table()).items():
        if key != "run" and value != defaults.get(key):
            yield "setting", f"{key} = {value}"
    task = build_task(plan, settings.task)
    if isinstance(task, TableTask) and task.needs_statistics:
        yield "sends", f"statistics of its table, in cells of at least {settings.policy.min_cell_size} rows"
    else:
        context = ModelContext(plan, torch.device("cpu"), task_keys=settings.task)
        form = "masked" if plan.secure_aggregation.enabled else "in the clear"
        size = f"{context.layout.size:,} weights, {decimal(context.shared_bytes)} before any codec"
        yield "sends", f"an update in each round that it is asked in ({size}), {form}"
    yield "also", ", ".join(_figures(plan, settings)) or "no figure"
    yield "costs", _cost(plan, settings)


def _figures(plan: Plan, settings: SiteSettings) -> Iterator[Figure]:
    disclosure = Disclosure(settings.policy, privacy_of(plan))
    for figure in get_args(Figure):
        if figure in ("examples", "loss", "cosine", "errors"):
            yield from [figure] * disclosure.allows(figure)
        elif settings.policy.allows(figure):
            yield figure


def _cost(plan: Plan, settings: SiteSettings) -> str:
    policy = settings.policy
    if not privacy_of(plan).noise_at_site or plan.privacy.seeded:
        return "this site adds no secret noise, so no epsilon holds against the coordinator"
    unit = policy.counted_unit(plan)
    spent = SiteLedger(settings).enforced(unit)
    release = own_cost(plan, policy).enforced(unit)
    totals = (filter_epsilon(spent + Counter({release: rounds}), delta=policy.delta) for rounds in (0, *_SHOWN_ROUNDS))
    now, *later = (f"{total:.3g}" for total in totals)
    after = ", ".join(f"{total} after {rounds} round(s)" for total, rounds in zip(later, _SHOWN_ROUNDS, strict=True))
    limits = {"the run's budget": plan.privacy.epsilon, "policy.epsilon": policy.epsilon}
    stops = " or ".join(f"{name} of {limit:g}" for name, limit in limits.items() if limit)
    return f"its total epsilon of {now} becomes {after}; " + (f"it stops at {stops}" if stops else "nothing limits it")
