"""Deleting a site's results from a run's folder."""

import json
import shutil
import statistics
from pathlib import Path

import safetensors.torch
import tomli_w

from umbel.common.config.settings import read_toml
from umbel.common.storage.files import remove_leftovers, safe_name, write_atomic
from umbel.common.storage.metrics import SCORED_AT_SITES
from umbel.common.storage.run_status import VERSIONS_NAME, read_json
from umbel.common.storage.state import dump_tensors
from umbel.deployment.withdrawal.run_logs import erase_from_logs
from umbel.deployment.withdrawal.site import NOTE, WithdrawnSite, rewrite
from umbel.metrics.performance import read_performance
from umbel.reports import write_report
from umbel.reports.cohort import read_cohort, write_cohort
from umbel.reports.cohort.files import COHORT_TABLES
from umbel.reports.scores.performance import write_performance
from umbel.server.folder import RunFolder
from umbel.statistics.regression.fit import FIT_NOTE, fit_in
from umbel.tasks.models import read_notes

# What is deleted of a run that the site trained alone. Its settings, its ledger and other sites' scores stay.
_OF_TRAINING = (
    "model.safetensors",
    "best.safetensors",
    "query.safetensors",
    "snapshots",
    "tensorboard",
    "overlays",
    "metrics.jsonl",
    "traffic.csv",
    "participation.csv",
    "coefficients*.csv",
    "ratios.csv",
    "forest.svg",
    "importances.csv",
    "checkpoint/*.safetensors",
    "checkpoint/accepted.jsonl",
    "checkpoint/plan.json",
)
_FROM_THE_DATA = ("statistics", "accepted_findings", "words")


def erase_from_run(run: RunFolder, site: WithdrawnSite, *, is_own: bool) -> None:
    """Delete the site's results from a run, and rebuild its report. If this is cut short, call it again.

    With `is_own` the site has trained the run's model alone. The model is then one of its results, and is deleted too.
    """
    with run.locked():
        _mark(run, site)  # first, since it is how a second call finds the run
        remove_leftovers(run.path)
        scored_alone = site.is_alone_in(run.site_results())
        if is_own:
            _erase_own_model(run)
        erase_from_logs(run, site, scored_alone=scored_alone)
        if scored_alone and run.status().get("best", {}).get("figure", "").startswith(SCORED_AT_SITES):
            run.set_status(best={})
        for folder in [run.path, *filter(Path.is_dir, run.path.glob("evaluations/*"))]:
            _erase_scores(RunFolder(folder), site)
        _erase_adaptation(run, site)
        _erase_cohort(run, site)
        for path in [run.model_path, run.best_path, *run.path.glob("snapshots/*.safetensors")]:
            _erase_from_fit(path, site)
        if site.name in (versions := read_json(run.path / VERSIONS_NAME)):
            del versions[site.name]
            rewrite(run.path / VERSIONS_NAME, json.dumps(versions))
        if (run.path / "report.html").exists():
            write_report(run, run.config(), run.status())


def _mark(run: RunFolder, site: WithdrawnSite) -> None:
    """Note in run.json that the site has withdrawn, and the round from which the model holds its updates.

    That round comes from the public log. So a run whose sample is secret gets the same mark whether or not it drew
    the site.
    """
    status = run.status()
    messages = {key: site.without_message(text) for key, text in status.items() if key.endswith("message")}
    run.set_status(withdrawn=status.get("withdrawn", {}) | {site.name: run.first_rounds().get(site.name)}, **messages)


def _erase_own_model(run: RunFolder) -> None:
    config = run.config()
    if config.clients.taking_part == 1:  # so the preprocessing is made of this site's statistics too
        table = read_toml(run.path / "config.toml")
        table["task"] = {key: value for key, value in table["task"].items() if key not in _FROM_THE_DATA}
        rewrite(run.path / "config.toml", tomli_w.dumps(table))
    message = "Its only training site has withdrawn, and its model is deleted."
    run.set_status(state="withdrawn", message=message, round=0, best={}, threshold={})
    for pattern in _OF_TRAINING:
        for path in run.path.glob(pattern):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def _erase_scores(folder: RunFolder, site: WithdrawnSite) -> None:
    """Delete the site's scores from a run's folder, or from that of one of its further evaluations."""
    if performance := read_performance(folder.path):
        before = performance.model_copy(deep=True)
        performance.left_out = site.without_reason(performance.left_out)
        for subgroup in performance.subgroups:
            subgroup.left_out = list(map(site.unnamed, subgroup.left_out))
            subgroup.note = site.unnamed(subgroup.note)
        if performance.sites == [site.name]:
            write_performance(folder.path, None)
        elif performance != before:
            write_performance(folder.path, performance)
    if site.name in (results := folder.site_results()).get("sites", ()):
        folder.write_site_results(site.without_scores(results))
    if differences := read_json(path := folder.path / "differences.json"):
        if (kept := site.without_differences(differences)) is None:
            path.unlink()
        elif kept != differences:
            rewrite(path, json.dumps(kept, indent=2) + "\n")


def _erase_adaptation(run: RunFolder, site: WithdrawnSite) -> None:
    for path in run.path.glob("checkpoint/adaptation/*/*.json"):
        if path.stem == safe_name(site.name):
            path.unlink()
    if site.name not in (summary := run.adaptation()).get("sites", ()):
        return
    if "scores" in summary["sites"][site.name]:  # these shares would tell whether the site did better alone
        summary["better_alone_before"] = summary["better_alone_after"] = None
    summary["sites"][site.name] = {"note": NOTE}
    rows = [(name, *pair) for name, own in summary["sites"].items() for pair in own.get("scores", {}).items()]
    columns = {method: [score for _, each, score in rows if each == method] for method in summary["means"]}
    summary["means"] = {method: statistics.mean(scores) for method, scores in columns.items() if scores}
    run.write_adaptation(summary, rows)


def _erase_cohort(run: RunFolder, site: WithdrawnSite) -> None:
    if (cohort := read_cohort(run.path)) is None or (kept := site.without_cohort(cohort)) == cohort:
        return
    for name in COHORT_TABLES:
        (run.path / name).unlink(missing_ok=True)
    write_cohort(kept, run.path)


def _erase_from_fit(path: Path, site: WithdrawnSite) -> None:
    """Delete from a regression's model file the site's reason for declining the fit. The weights don't change."""
    notes = read_notes(path)
    if (fit := fit_in(notes)) and (declined := site.without_reason(fit.declined)) != fit.declined:
        notes[FIT_NOTE] = fit.model_copy(update={"declined": declined}).model_dump_json()
        write_atomic(path, dump_tensors(safetensors.torch.load(path.read_bytes()), **notes))
