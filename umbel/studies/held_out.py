"""The examples that a study's runs hold out, and whether two runs are tested on the same ones."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from umbel.common.config.overrides import dotted
from umbel.common.config.schema import Config
from umbel.common.errors import UsageError
from umbel.common.storage.metrics import USERS
from umbel.compatibility.unread import unread_keys
from umbel.privacy.units import privacy_of
from umbel.studies.file import Keys
from umbel.studies.jobs import Job, naming
from umbel.tasks import TableTask
from umbel.tasks.context import build_task
from umbel.tasks.splits.folds import FoldChoice

VALIDATION = 0.1  # of the training data, if the study picks something and the experiment keeps none
HOLDOUT = 0.2  # of each site's data, if the sites must score a model and the experiment keeps nothing for that
_OF_THE_DATA = ("dataset", "path", "target", "time", "event", "split_seed")
_OF_THE_PARTITION = ("count", "partition", "alpha", "classes", "shards", "path", "options", "holdout", "stratify")


def with_validation(job: Job, picks: bool, picks_for_solver: bool) -> Job:
    """Return the run with validation data, if the study `picks` a best round or setting and the run has none.

    Held-out data is stratified by default, where the privacy settings allow. A solver has no round to pick, so it gives
    up rows for validation only if the study picks one of its settings on them.
    """
    with naming(job.path):
        config = job.asked
        if job.is_solved:
            picks = picks_for_solver
    more: Keys = {}
    if picks and not (config.evaluate.validation or config.clients.validation_users):
        more |= {"evaluate.sites": True} if config.clients.holdout else {"evaluate.validation": VALIDATION}
    holds_out = picks or config.evaluate.validation or config.clients.holdout
    if holds_out and "stratify" not in config.clients.model_fields_set and _may_stratify(config):
        more["clients.stratify"] = True
    return replace(job, changes={**job.changes, **more})


def scored_at_sites(jobs: Sequence[Job], picks: bool) -> list[Job]:
    """Return runs that are to be compared, with settings under which the sites score them all on the same examples.

    A site's own model can be scored only on that site's data, so its baselines must be too. Sites with a test split of
    their own need a holdout only if the study `picks` a round or a setting. A holdout that one run sets serves for all.
    """
    configs = [job.asked for job in jobs]
    holdout = next((config.clients.holdout for config in configs if config.clients.holdout), 0)
    if not holdout and (picks or not all(map(_sites_have_tests, configs))):
        holdout = HOLDOUT
    may_all_stratify = all(map(_may_stratify, configs))
    scored = []
    for job, config in zip(jobs, configs, strict=True):
        given = config.clients.model_fields_set
        more: Keys = {"evaluate.sites": True}
        if holdout and not config.clients.holdout:
            if "holdout" in given:
                raise UsageError(
                    f"The sites score this study's rows on held-out data, and {job.path.parent.name} has "
                    f"clients.holdout = 0. Drop that key, or set it to {holdout:g}.",
                    code="nothing-held-out",
                )
            more["clients.holdout"] = holdout
        if holdout and not may_all_stratify and "stratify" not in given:
            more["clients.stratify"] = False
        scored.append(replace(job, changes={**job.changes, **more}))
    return scored


def require_folds_apart_from_test(jobs: Sequence[Job]) -> None:
    """Refuse to cross-validate runs that the sites test on a holdout, since that is a part of the training rows."""
    if any(job.asked.clients.holdout for job in jobs):
        raise UsageError(
            "This study is tested on the sites' held-out rows, and cross-validation would pick its settings on those "
            "same rows. Drop table.folds, and the sites' validation data picks them.",
            code="folds-with-holdout",
        )


def tested_examples(config: Config, metric: str) -> dict[str, Any]:
    """Return the settings of a stored run that decide which examples its test `metric` is measured on."""
    at_sites = metric.startswith("site_")
    of_users = metric.startswith(USERS)
    task = build_task(config)
    options = config.task.options
    clients = config.clients
    found = {f"task.{key}": options.get(key) for key in (*_OF_THE_DATA, *sorted(task.split_keys))}
    is_held_out = at_sites and clients.holdout
    if is_held_out or of_users or (options.get("test_share") and not options.get("split_column")):
        found["seed"] = FoldChoice.of(config).seed
    if at_sites:
        found["clients.sites"] = clients.sites
    if is_held_out or of_users:
        keys = dotted(config.table())
        dealing = {f"clients.{key}" for key in _OF_THE_PARTITION} - unread_keys(config)
        if of_users:  # a user is scored on all its examples, apart from those that the server has taken
            dealing -= {"clients.holdout"} if config.evaluate.validation else {"clients.holdout", "clients.stratify"}
            dealing |= {"clients.test_users", "evaluate.cohort"}
        found |= {key: value for key, value in keys.items() if ".".join(key.split(".")[:2]) in dealing}
        found["evaluate.validation"] = config.evaluate.validation
    if is_held_out:
        found["privacy"] = privacy_of(config).holdout_draw(None, 0).independent
    return found


def _may_stratify(config: Config) -> bool:
    return privacy_of(config).lets_leave("statistics")  # a balanced split depends on the classes, without noise


def _sites_have_tests(config: Config) -> bool:
    """Return whether the task's test split names the sites. A table's does, and `evaluate.sites` says so too."""
    is_natural = config.clients.partition == "natural"
    return is_natural and (config.evaluate.sites or isinstance(build_task(config), TableTask))
