"""`umbel compare --folds` and `--leave-one-out`: testing an experiment on one fold, or at one site, after another."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from umbel.api.external import evaluate_externally
from umbel.api.result import OnRound
from umbel.common.errors import RunError, UsageError, as_run_error
from umbel.common.storage.files import safe_name, write_atomic
from umbel.common.storage.run_status import Record
from umbel.compatibility import Choices
from umbel.experiment import load_experiment
from umbel.metrics.averages import weighted_mean
from umbel.metrics.performance import Metric, read_performance
from umbel.privacy.secure_sum.mode import sum_mode
from umbel.reports.scores.validation import write_validation
from umbel.reports.troubles import UNSCORED
from umbel.server.folder import RunFolder
from umbel.server.sites.exchange import listed
from umbel.studies.jobs import Job, fold_jobs
from umbel.studies.runner import open_runner
from umbel.tasks.context import build_task
from umbel.tasks.splits.folds import FOLDS, MOST_FOLDS

MOST_SITES_LEFT_OUT = 100
_REVEALS = "Sums with and without one site reveal that site's own, so leaving sites out needs"


def cross_validate(whole: Job, folds: int, on_round: OnRound | None) -> Record:
    """Train the experiment of `whole` without each fold of the patients, and test it on that fold.

    `whole.path` is the output folder.
    """
    is_real = whole.coordinator is not None
    if not 2 <= folds <= MOST_FOLDS:
        raise UsageError(f"--folds {folds}: take from 2 to {MOST_FOLDS}.", code="fold-count")
    if is_real and FOLDS % folds:
        raise UsageError(f"A real site gives whole folds of its {FOLDS}. Take --folds 2, 5 or 10.", code="fold-count")
    if whole.asked.clients.holdout:
        raise UsageError(
            "With clients.holdout the sites test on their held-out share, and not on a fold. Drop that key.",
            code="folds-with-holdout",
        )
    # A simulation's server scores the whole fold, with the rows of a small site that has none left to train on.
    at_sites = bool(is_real or whole.asked.clients.sites or Choices.of(whole.asked).algorithm.personalises)
    scored = {"evaluate.sites": at_sites, "evaluate.central": not at_sites}
    jobs = [
        replace(job, changes={**job.changes, **scored, "task.test_share": 0})
        for job in fold_jobs(whole, folds, whole.path)
    ]
    with open_runner(whole.path, on_round) as runner:
        runner.run(jobs)
        tests = {f"fold {number}": _fold_results(job) for number, job in enumerate(jobs, 1)}
        return _store(whole, "cross-validation", tests)


def leave_sites_out(whole: Job, on_round: OnRound | None) -> Record:
    """Train the experiment of `whole` without each site, and test it on all that site's examples.

    `whole.path` is the output folder.
    """
    asked = whole.asked
    if asked.evaluate.validation:
        raise UsageError(
            "evaluate.validation would take examples of the site that is left out. Drop it, or set clients.holdout.",
            code="validation-has-left-out-site",
        )
    unsplit = {f"task.{key}": value for key, value in build_task(asked).unsplit_values.items()}
    changes = {**whole.changes, **unsplit, "evaluate.central": False}
    if not asked.clients.holdout:
        changes["evaluate.sites"] = False
    if whole.coordinator is None and "partition" not in asked.clients.model_fields_set:
        changes["clients.partition"] = "natural"
    whole = replace(whole, changes=changes)
    with open_runner(whole.path, on_round) as runner:
        sites = _simulated_sites(whole) if whole.coordinator is None else _consenting_sites(whole, whole.coordinator)
        if not 2 <= len(sites) <= MOST_SITES_LEFT_OUT:
            raise UsageError(
                f"Leaving out each site takes from 2 to {MOST_SITES_LEFT_OUT} sites, and the study has {len(sites)}.",
                code="site-count",
            )
        jobs = {site: _job_without(whole, site, sites) for site in sites}
        runner.run(list(jobs.values()))
        return _store(whole, "leave-one-out", {site: _external_results(job, site) for site, job in jobs.items()})


def _simulated_sites(whole: Job) -> list[str]:
    if whole.asked.clients.partition != "natural":
        raise UsageError(
            "Only a site that the data names can be left out. Set clients.partition=natural.", code="no-site-names"
        )
    with as_run_error():
        sites = load_experiment(whole.source, whole.changes).for_simulation().simulated_sites()
    return [site for site in sites if site in (whole.asked.clients.sites or sites)]


def _consenting_sites(whole: Job, coordinator: Path) -> list[str]:
    """Return the names of the real sites, if all of them send sums in the clear. No site reads its data for this."""
    from umbel.deployment.coordinator import CoordinatorFolder
    from umbel.deployment.submission import real_demands

    if sum_mode(whole.asked).turned_on(whole.asked) is None:
        raise UsageError(
            f"{_REVEALS} their consent to clear sums, and masks would only hide that from their operators. Drop "
            "secure_aggregation.enabled.",
            code="needs-clear-sums",
        )
    demands = real_demands(CoordinatorFolder(coordinator), whole.asked)
    if unwilling := [site for site, demanded in demands.items() if demanded is not False]:
        raise UsageError(
            f"{_REVEALS} each one's consent to clear sums. That is missing from {listed(unwilling)}, whose policy has "
            "secure_aggregation = true or who didn't answer. Use --folds, which keeps all the sites in each sum.",
            code="needs-clear-sums",
        )
    return sorted(demands)


def _job_without(whole: Job, site: str, sites: list[str]) -> Job:
    others = [name for name in sites if name != site]
    changes = {**whole.changes, "clients.sites": others}
    for key, value in (
        ("clients.per_round", whole.asked.clients.per_round),
        ("strategy.quorum", whole.asked.strategy.quorum),
    ):
        if value:
            changes[key] = min(value, len(others))
    return replace(whole, path=whole.path / "without" / safe_name(site), changes=changes)


def _fold_results(job: Job) -> Record:
    if not job.is_done():
        return job.failure()
    if not (found := read_performance(job.path)):
        return {"failed": f"no site gave the sums of its scores. {job.path / 'sites.csv'} says why"}
    notes = [f"{site} is missing: {reason}" for site, reason in found.left_out.items()]
    notes += [found.threshold.sentence()] if found.threshold else []
    notes += [note for note in job.notes() if note != UNSCORED]  # the table has no single site's scores
    metrics = {name: each.entry() for name, each in found.metrics.items()}
    return {"n": found.n, "events": found.events, "metrics": metrics, "notes": notes}


def _external_results(job: Job, site: str) -> Record:
    """Return the scores of a job's model at the site that it has left out. A site that gave them isn't asked again."""
    if not job.is_done():
        return job.failure()
    if not (name := job.origin().get("external")) or not (job.path / name).is_dir():
        try:
            folder = evaluate_externally(job.run, [site], coordinator=job.coordinator).folder
        except RunError as error:
            return {"failed": str(error)}
        name = folder.relative_to(job.run.path).as_posix()
    own = RunFolder(job.path / name).site_results()["sites"].get(site, {})
    if "metrics" not in own:
        return {"failed": own.get("note", "it gave no scores")}
    job.note(external=name)
    found = read_performance(job.path / name)
    notes = [found.threshold.sentence()] if found and found.threshold else []
    return {"n": own["n"], "events": found and found.events, "metrics": own["metrics"], "notes": notes + job.notes()}


def _store(whole: Job, design: str, tests: Mapping[str, Record]) -> Record:
    """Add the mean over the test sets to their results, and write the files that are named after the `design`.

    There is no mean if a test set has no results, since the models that fail may be those of the hardest sets.
    """
    found: Record = {"design": design, "figure": build_task(whole.asked).headline, "tests": dict(tests)}
    sizes = [own.get("n") or 0 for own in tests.values()]
    if all(sizes):
        means = {}
        for name in dict.fromkeys(name for own in tests.values() for name in own["metrics"]):
            metrics = [Metric(**own["metrics"].get(name, {"value": None})) for own in tests.values()]
            means[name] = weighted_mean(metrics, sizes).entry()
        events = [own["events"] for own in tests.values()]
        found["mean"] = {"n": sum(sizes), "events": None if None in events else sum(events), "metrics": means}
    write_atomic(whole.path / f"{design}.json", json.dumps(found, indent=2).encode())
    write_validation(found, whole.path)
    return found
