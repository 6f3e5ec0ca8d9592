"""`umbel site --pending`, which tells a site's operator what each unapproved study would read, send and cost."""

import shlex
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch
from rich.filesize import decimal

from umbel.client.policy.admission import admit, settings_for
from umbel.client.policy.approvals import Approvals, Study
from umbel.client.policy.refusal import Refusal
from umbel.client.records.ledger import SiteLedger
from umbel.client.settings import SiteSettings
from umbel.common.config.catalog import import_from
from umbel.common.config.overrides import dotted
from umbel.common.config.schema import Plan, SharedConfig, TaskConfig
from umbel.common.errors import UsageError
from umbel.common.round import Fact
from umbel.common.wire.frames import printable
from umbel.privacy.accounting import filter_epsilon
from umbel.privacy.admission import counted_unit, secret_noise_cost
from umbel.privacy.disclosure import Disclosure
from umbel.privacy.secure_sum.mode import sum_mode
from umbel.privacy.units import privacy_of
from umbel.statistics.cohort.rows import Design, HasCohort
from umbel.tasks import TableTask, Task
from umbel.tasks.context import ModelContext, build_task
from umbel.tasks.scored import ScoredTask
from umbel.tasks.splits.folds import FOLDS, FoldChoice

_SHOWN_ROUNDS = (1, 10, 100)  # an approval sets no number of rounds, so the cost is shown for these
_COVERS = (
    "this study's statistics, scores and runs, for any number of rounds and from any weights. Another of the settings "
    "above, another column, or other categories than in its first run need another approval"
)
_SUBGROUPS = (
    "Too small a subgroup is withheld. The histograms show the scores and outcomes within each of the others, and "
    "so which subgroups a score belongs to"
)
# The entries of `policy.figures` that get no line of their own.
_OTHER_FACTS: dict[Fact, str] = {
    "examples": "the number of training examples",
    "loss": "the training loss",
    "cosine": "how well a compressed update matches the true one",
    "adaptation": "the scores of `umbel site --adapt`",
}
_FEW_RECORDS = 32  # the operator is warned if an update comes from fewer records than this


def pending_requests(settings: SiteSettings, folder: Path) -> list[str]:
    """Return a paragraph of text for each study that awaits this site's approval, for the operator to read.

    The paragraph ends with the command that approves the study, or with the reason why the site's file refuses it.
    `folder` is the site as the operator has named it, for that command.
    """
    import_from(settings.import_path)
    paragraphs = []
    for request, study in Approvals(settings.state_path).pending().items():
        try:
            lines = [
                *_describe(study, settings),
                ("approve", f"umbel site --approve {request} {shlex.quote(str(folder))}"),
            ]
        except (Refusal, UsageError) as error:
            lines = [("run", study.plan.run), ("refused", str(error))]
        paragraphs.append("\n".join(f"{subject:<9} {_terminal_safe(words)}" for subject, words in lines))
    return paragraphs


def _terminal_safe(words: str) -> str:
    """Replace a line's control characters. The line is never shortened, since the operator must see all of it."""
    return "".join(printable(character) for character in words)


def _describe(study: Study, site: SiteSettings) -> Iterator[tuple[str, str]]:
    """Yield the (subject, text) lines that describe a study, or raise `Refusal` if the site's file doesn't allow it."""
    plan = study.plan
    settings = settings_for(plan, site)
    admit(plan, settings)
    task = build_task(plan, settings.task)
    yield "run", plan.run
    yield "reads", str(settings.task.get("path", "what the task's own code reads"))
    if study.columns is not None:
        yield "columns", ", ".join(study.columns)
    elif isinstance(task, TableTask):
        yield "columns", "all that the task's own code returns from `rows`"
    for name, categories in (study.categories or {}).items():
        if categories:
            yield "values", f"{name}: an input for each of {', '.join(categories)}"
    if plan.external:
        yield "scores", "a model that other sites have trained, on all this site's patients. Nothing is trained here"
    elif not settings.pooled and plan.clients.split == "folds":
        yield "folds", _folds(plan, task)
    defaults = dotted(SharedConfig(task=TaskConfig(name="")).table())
    for key, value in dotted(plan.table()).items():
        if key not in ("run", "format", "task.statistics", "task.accepted_findings") and value != defaults.get(key):
            yield "setting", f"{key} = {value}"
    least = settings.policy.min_cell_size
    disclosure = Disclosure(settings.policy, plan)
    form = sum_mode(plan).form
    if isinstance(task, TableTask) and disclosure.allows("statistics") and not plan.external:
        yield "sends", f"statistics of those columns, each from at least {least} patients"
        if disclosure.least_in_sums < least:
            yield "sends", f"their counts of categories and missing cells, also from fewer patients, {form}"
    if isinstance(task, TableTask) and privacy_of(plan).lets_leave("statistics") and not plan.external:
        yield "sends", "the codes of the table's findings, with their columns' names"
    if isinstance(task, HasCohort) and disclosure.allows("statistics"):
        yield from _cohort(task.cohort_design(), least, disclosure.least_in_sums, form)
    if plan.query:
        yield "sends", f"whatever the code of {plan.query.name} answers, in each round that it is asked in, {form}"
    elif plan.external:
        yield "sends", "no update, and nothing that a model is fitted from"
    elif solver := task.build_solver():
        yield "sends", f"in each of at most {solver.most_rounds} rounds of a run, {form}: {solver.sends}"
    else:
        yield "sends", f"an update in each round that it is asked in{_size(plan, task, settings)}, {form}"
    if disclosure.allows("evaluation"):
        yield "sends", f"scores of the coordinator's models, each on at least {least} patients, in the clear"
    if disclosure.allows("evaluation") and disclosure.allows("scored_examples"):
        patients = "also from fewer patients than that, " if disclosure.least_in_sums < least else ""
        yield "sends", f"the counts, sums and histograms behind those scores, {patients}{form}"
        if isinstance(task, ScoredTask) and task.subgroups:
            yield "sends", f"the same for each value of {', '.join(task.subgroups)}, {form}. {_SUBGROUPS}"
        if not plan.external:
            yield "sends", f"if asked, sums of how two models differ on the same test patients, {form}"
    yield "also", "; ".join(words for fact, words in _OTHER_FACTS.items() if disclosure.allows(fact)) or "nothing"
    yield "costs", _cost(plan, settings)
    if risk := _risk(plan, settings):
        yield "risk", risk
    yield "covers", _COVERS


def _cohort(design: Design, least: int, least_in_counts: int, form: str) -> Iterator[tuple[str, str]]:
    """Yield the lines that say what the baseline table and the survival curves would tell the coordinator."""
    groups = f"each group of {design.by}" if design.by else "the rows that the study uses"
    counts = (
        f"each from at least {least} patients" if least_in_counts == least else "also from fewer patients than that"
    )
    yield (
        "sends",
        f"for {groups}, its size and each number's mean and deviation, from at least {least} patients, {form}",
    )
    yield "sends", f"for {groups}, the counts of each category and of missing cells, {counts}, {form}"
    if design.time:
        events = f"the events and censorings in each interval of {design.time}"
        yield "sends", f"for {groups}, {events}, {counts}, and the sums of the log-rank test, {form}"


def _folds(plan: Plan, task: Task) -> str:
    """Say which of the site's ten folds of patients the study would use for training, validation and testing."""
    choice = FoldChoice.of(plan)
    marked = ", without the rows that task.split_column marks for testing" if getattr(task, "split_column", "") else ""
    validation, held_out = choice.held_out(plan.clients.holdout)
    parts = {"test": choice.test(task.folded_test_share()), "validation": validation, "held-out test": held_out}
    taken = {fold for folds in parts.values() for fold in folds}
    parts = {"training": [fold for fold in range(FOLDS) if fold not in taken], **parts}
    named = (
        f"{part} on {', '.join(str(fold + 1) for fold in sorted(folds))}" for part, folds in parts.items() if folds
    )
    return f"of this site's {FOLDS}{marked}: {'; '.join(named)}"


def _size(plan: Plan, task: Task, settings: SiteSettings) -> str:
    """Say in brackets how many weights and bytes an update has. Return "" if the model's size isn't known yet."""
    if isinstance(task, TableTask) and task.needs_statistics:  # the model's inputs depend on the statistics
        return ""
    context = ModelContext(plan, torch.device("cpu"), task_keys=settings.task)
    return f" ({context.layout.size:,} weights, {decimal(context.shared_bytes)} before any codec)"


def _risk(plan: Plan, settings: SiteSettings) -> str:
    """Say what a coordinator could learn about single records. Return "" if the site adds noise to all it sends."""
    if secret_noise_cost(plan, settings.policy):
        if not settings.policy.allows("evaluation"):
            return ""
        return "The scores have no noise. With models of its choice, the coordinator could read test records from them."
    risk = "The coordinator could read patients' records from such updates and scores, since they have no noise."
    risk += f" {sum_mode(plan).risk}"
    if plan.clients.taking_part == 2:
        risk += " The other site can work this site's update out from the model."
    if (
        plan.train.steps
        and (records := plan.train.steps * plan.train.batch_size * plan.train.accumulate) < _FEW_RECORDS
    ):
        risk += f" Each update here comes from only {records} record(s), which makes that easy."
    return f"{risk} Approve only if you would trust the coordinator with this data."


def _cost(plan: Plan, settings: SiteSettings) -> str:
    """Say how the site's total epsilon would grow with the study's rounds, and which budgets would stop the study."""
    policy = settings.policy
    if (cost := secret_noise_cost(plan, policy)) is None:
        return "this site adds no secret noise, so no epsilon holds against the coordinator"
    unit = counted_unit(policy, plan)
    spent = SiteLedger(settings).enforced(unit)
    release = cost.enforced(unit)
    totals = (filter_epsilon(spent + Counter({release: rounds}), delta=policy.delta) for rounds in (0, *_SHOWN_ROUNDS))
    now, *later = (f"{total:.3g}" for total in totals)
    after = ", ".join(f"{total} after {rounds} round(s)" for total, rounds in zip(later, _SHOWN_ROUNDS, strict=True))
    limits = {"the run's budget": plan.privacy.epsilon, "policy.epsilon": policy.epsilon}
    stops = " or ".join(f"{name} of {limit:g}" for name, limit in limits.items() if limit)
    return f"its total epsilon of {now} becomes {after}; " + (f"it stops at {stops}" if stops else "nothing limits it")
