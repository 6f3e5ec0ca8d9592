"""The checks of a site's data: loading it as a run would, and holding it against the site's policy."""

import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from umbel import assembly
from umbel.client.environment import Environment
from umbel.client.policy.admission import admit, settings_for, unfixed_keys
from umbel.client.policy.data_terms import deal_path, with_own_folds
from umbel.client.policy.refusal import Refusal
from umbel.client.policy.timing import Stopwatch
from umbel.client.records.ledger import SiteLedger
from umbel.client.settings import SiteSettings
from umbel.common.config.schema import Config, TaskConfig
from umbel.common.config.settings import Settings
from umbel.common.errors import UsageError
from umbel.common.findings import settle
from umbel.common.storage.files import safe_name
from umbel.data.tables.identifiers import identifier_error
from umbel.deployment.check.privacy import TRIAL_RUN, experiment_cost
from umbel.experiment import Source, load_experiment, make_plan, read_experiment
from umbel.privacy.ledger import Void
from umbel.tasks import TASKS, TableTask
from umbel.tasks.base import Data, Task
from umbel.tasks.census import census, write_contact_sheet
from umbel.tasks.context import build_task, load_split
from umbel.tasks.splits.folds import FoldChoice, Folds, make_deal
from umbel.tasks.tables.checks import own_findings
from umbel.tasks.tables.survey import checked_rows, simulated_survey

logger = logging.getLogger(__name__)

Lines = Iterator[tuple[str, str]]  # each line of a check's report has a subject, and what was found about it


def missing_declarations(settings: SiteSettings) -> Iterator[str]:
    """Yield a message with lines to paste for each table whose patient ids or offered columns site.toml leaves out."""
    if settings.pooled or settings.policy.stored_runs_only:
        return
    data_sets = {f"data.{name}": settings.with_data(name) for name in settings.data} | {"task": settings}
    for section, own in data_sets.items():
        if own.allow.tasks and "path" in own.task:
            kind = TASKS.find(TaskConfig(name=own.allow.tasks[0]), section="allow")
            if draft := kind.draft_declarations(own.task, section):
                yield draft


def check_experiment(site: SiteSettings, experiment: Source, scratch: Path, sheet: Path) -> Lines:
    """Admit an experiment and load its data as in a real run, and report the privacy cost and the data.

    The folder `scratch` stands in for the site's state folder. `sheet` is the file for an image of sample examples.
    """
    given = read_experiment(experiment, None).config
    # `umbel submit` turns the secure sum on for a site that demands it.
    changes: dict[str, Any] = {"secure_aggregation.enabled": True} if site.policy.secure_aggregation else {}
    if TASKS.find(given.task, section="task").takes_accept(given.task.options):
        # A new run has this key, which lets findings stop it.
        changes["task.accept"] = given.task.options.get("accept", [])
    try:
        settings = settings_for(given, site)
        own = TASKS.find(given.task, section="task").own_keys() & settings.task.keys()
        local = {key: settings.task[key] for key in own}
        config = load_experiment(experiment, changes, task_keys=local).config
        if (
            isinstance(task := build_task(config), TableTask) and task.public
        ):  # any other was checked for its statistics
            settle(simulated_survey(config, task, True).findings, task.accept or ())
        data = _load_as_in_run(settings, config, scratch)
    except Refusal as error:
        raise UsageError(f"This site would refuse the experiment: {error}.", code="experiment-refused") from None
    yield "experiment", experiment_cost(settings, config)
    yield from _check_data(settings, data)
    yield from _describe_examples(build_task(config, settings.task), data, settings, sheet)


def check_data_sets(site: SiteSettings, scratch: Path, sheet: Path) -> Lines:
    """Load and check each data set in site.toml, both `[task]` and every `[data.NAME]`, without an experiment."""
    names: list[str | None] = [None, *site.data] if site.task or not site.data else [*site.data]
    for name in names:
        settings = site
        own_sheet = sheet
        if name is not None:
            yield "data set", name
            settings = site.with_data(name)
            own_sheet = sheet.with_stem(f"{sheet.stem}-{safe_name(name)}")
        if _is_trial_without_data(settings):
            yield "data", f"{settings.task['path']} doesn't exist, so this trial site has only built-in data sets"
            continue
        task, data = _load_without_experiment(settings, deal_path(scratch, name))
        yield from _check_data(settings, data)
        if not isinstance(task, TableTask):
            yield from _describe_examples(task, data, settings, own_sheet)


def _is_trial_without_data(settings: SiteSettings) -> bool:
    """Return whether this is a trial site with no files, which can still train on a built-in data set like `digits`."""
    if not settings.pooled or settings.policy.strict or "path" not in settings.task:
        return False
    return not Path(settings.task["path"]).exists()


def _check_data(settings: SiteSettings, data: Data) -> Lines:
    """Report the size of the training data, or raise `UsageError` if it is empty or doesn't meet the site's policy."""
    if not data:
        raise UsageError(
            f"task.path: there is no training data in {settings.task.get('path')}. "
            "For images, name the folder that holds train/.",
            code="no-training-data",
        )
    for kind in (TASKS.find(TaskConfig(name=name), section="allow") for name in settings.allow.tasks):
        found = kind.recognise(Path(settings.task["path"])) if "path" in settings.task else {}
        if loose := unfixed_keys(kind, {**found, **settings.task}, settings):
            raise UsageError(
                f"policy.unit = {settings.policy.unit!r} needs {loose} in site.toml. Agree on them with the "
                "coordinator.",
                code="task-keys-not-fixed",
            )
    providers = 0 if data.providers is None else len(np.unique(np.asarray(data.providers)))
    if settings.policy.demands_providers and not providers:
        raise UsageError(
            "policy.unit = 'provider' needs a provider for each record, and the data has none. Give each patient "
            "a folder, or set task.provider_column.",
            code="no-providers",
        )
    if settings.policy.demands_providers and data.lacks_provider:
        raise UsageError(
            f"{data.lacks_provider}: it names no provider, and policy.unit = 'provider' needs one.", code="no-providers"
        )
    if settings.policy.strict and (settings.pooled or data.random_providers):
        raise UsageError(
            f"policy.unit = {settings.policy.unit!r} refuses pooled data and a number in task.providers, which are "
            "for trials.",
            code="trial-data",
        )
    if providers > (settings.policy.max_providers or math.inf):
        raise UsageError(
            f"The data has {providers} providers, over policy.max_providers. Raise it.", code="too-many-providers"
        )
    if len(data) > (settings.policy.max_examples or math.inf):
        raise UsageError(
            f"The data has {len(data)} examples, over policy.max_examples. Raise it.", code="too-many-examples"
        )
    yield "data", f"{len(data)} training examples" + (f" from {providers} providers" if providers else "")
    if providers == 1 < len(data):
        logger.warning(
            "All the examples have one provider. Check that task.providers finds the right unit.",
            extra={"code": "one-provider"},
        )


def _describe_examples(task: Task, data: Data, settings: SiteSettings, sheet: Path) -> Lines:
    """Report the class counts and the task's settings for reading the data, and draw sample examples into `sheet`."""
    everything = {settings.name: np.arange(len(data))}
    yield from (("classes", line) for line in census(task, data, everything, natural=True))
    if keys := {key: value for key, value in Settings.table(task).items() if key in task.reading_keys}:
        needed = ", ".join(f"task.{key} = {value}" for key, value in keys.items())
        yield "reading", f"it suits this data if the experiment has {needed}"
    try:
        if write_contact_sheet(task, data, everything, sheet):
            yield "examples", f"as the model sees them, in {sheet}, which stays here"
    except OSError as error:
        logger.warning("The contact sheet can't be written: %s", error, extra={"code": "contact-sheet-failed"})


def _load_without_experiment(settings: SiteSettings, deal: Path) -> tuple[Task, Data]:
    """Build the first task in `allow.tasks` from the site's own keys, and return that task with its training data.

    `deal` is the file with the secret that assigns the site's patients to folds. A missing file is created.
    """
    if not settings.allow.tasks:
        raise UsageError("allow.tasks is empty, so this site would refuse every run.", code="no-allowed-task")
    kind = TASKS.find(TaskConfig(name=settings.allow.tasks[0]), section="allow")
    found = kind.recognise(Path(settings.task["path"])) if "path" in settings.task else {}
    if "pretrained" in kind.pretrained_keys and kind.pretrained_models(settings.task):
        if not settings.allow.pretrained:
            raise UsageError(
                "allow.pretrained is empty, and this site's task needs a pretrained model. List one.",
                code="no-allowed-pretrained",
            )
        found["pretrained"] = settings.allow.pretrained[0]
    task = TASKS.build(TaskConfig(name=settings.allow.tasks[0], **{**found, **settings.task}), section="task")
    if not settings.pooled:
        make_deal(deal)
        task._folds = Folds(deal, FoldChoice(0))
    if isinstance(task, TableTask):  # a table's rows can't be encoded before the federation has statistics
        rows = checked_rows(task, task.all_rows())
        if identifiers := task.identifier_columns(rows):
            raise UsageError(
                f"{identifier_error(min(identifiers))} At a site, take it out of task.offer.", code="identifier-column"
            )
        if len(rows):
            for each in own_findings(task, rows, {settings.name: np.arange(len(rows))}):
                logger.warning("%s", each, extra={"code": each.code})  # a study may yet declare or ignore the column
        return task, rows
    task = task.for_new_run().resolved().for_simulation()
    return task, load_split(task, "train", {}, seed=0) or Data([])


def _load_as_in_run(settings: SiteSettings, config: Config, scratch: Path) -> Data:
    """Admit the experiment and return the training data that the site would load for it, using `scratch` for state.

    Raise `Refusal` if the site wouldn't join, and `UsageError` if loading takes longer than the policy's fixed time.
    """
    plan = make_plan(config, TRIAL_RUN)
    admit(plan, settings)
    loading = Stopwatch()
    trial = settings.model_copy(update={"state_path": scratch})
    run = assembly.admitted_run(with_own_folds(plan, trial), trial)
    session = assembly.open_session(run, Environment(trial, lambda _: SiteLedger(settings)), loading)
    session.prepare(settings.name)
    if loading.seconds > (settings.policy.seconds(Void.LOAD_OVERRUN) or math.inf):
        raise UsageError(
            f"Loading the data took {loading.seconds:.3g} s. Raise policy.load_seconds well over that.",
            code="loading-too-slow",
        )
    return session.client_data.data
