"""The steps of a study across sites: their statistics, their results, and what federating gained them."""

import json
import logging
import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from umbel.api.arguments import Overrides, PathLike
from umbel.api.federation import submit
from umbel.api.result import OnRound
from umbel.api.runs import resume, simulate
from umbel.common.config.schema import Config
from umbel.common.config.settings import parse
from umbel.common.errors import RunError, UsageError, as_run_error
from umbel.common.storage.files import csv_text, safe_name, write_atomic
from umbel.common.storage.migrations.experiments import upgrade_config
from umbel.common.storage.run_status import Record
from umbel.data.tables.dialect import column_key
from umbel.data.tables.disagreements import disagreements
from umbel.data.tables.frames import ENDINGS
from umbel.experiment import Source, Surveyor, read_experiment
from umbel.reports import write_report
from umbel.reports.baselines import baseline_table, write_baselines
from umbel.reports.statistics import write_statistics
from umbel.server.assessment import assess_stored
from umbel.server.evaluator import CentralEvaluator
from umbel.server.folder import RunFolder
from umbel.server.resuming import resumed_experiment
from umbel.simulation.engines import engine_ready, open_grid
from umbel.tasks.context import build_task
from umbel.tasks.survey import simulated_survey

logger = logging.getLogger(__name__)

MAX_COMPARED_SITES = 100


def stats(
    config: Source, *, overrides: Overrides = None, coordinator: PathLike | None = None, out: PathLike | None = None
) -> dict[str, Any]:
    """Return the statistics of a table's `columns`, those of each of its `sites`, and their `disagreements`.

    `config` is an experiment with a table, or the table itself. With a `coordinator` the real sites are asked. `out`
    names a page of charts to write.
    """
    if out is not None and (Path(out).suffix.lower() not in (".html", ".htm") or Path(out).is_dir()):
        raise UsageError(f"--out {out}: name a file that ends in .html.")
    if not isinstance(config, Mapping | None) and str(config).lower().endswith(ENDINGS):
        config = {"task": {"name": "tabular", "path": str(config)}, "clients": {"count": 1}}
    settings = read_experiment(config, overrides).config
    if settings.privacy.on:
        raise UsageError(
            "Statistics have no noise, so a private run goes by the public task.ranges in their place. To see them "
            "outside any guarantee, set privacy.unit=none."
        )
    survey: Surveyor = simulated_survey
    if coordinator is not None:
        from umbel.deployment.coordinator import CoordinatorFolder
        from umbel.deployment.submission import real_survey

        survey = partial(real_survey, CoordinatorFolder(Path(coordinator)))
    with as_run_error():
        told = survey(settings, build_task(settings), False)
    names = {column_key(each.name): each.name for each in told.overall}
    found = {
        "columns": {each.name: each.described() for each in told.overall},
        "sites": {
            site: {
                "rows": columns[0].count + columns[0].missing if columns else None,
                "columns": {names[column_key(each.name)]: each.described() for each in columns},
            }
            for site, columns in told.sites.items()
        },
        "disagreements": [each._asdict() for each in disagreements(told.sites)],
    }
    if out is not None:
        write_statistics(found, Path(out))
    return found


def compare(
    config: Source,
    *,
    out: PathLike,
    overrides: Overrides = None,
    coordinator: PathLike | None = None,
    on_round: OnRound | None = None,
) -> dict[str, Any]:
    """Train federated, at each site alone and, in a simulation, pooled. Score each on every site's test examples.

    The result has `federated`, `alone` and perhaps `pooled`, in the form of sites.json. Give `out` again to go on.
    """
    root = Path(out)
    if (root / "config.toml").exists() or root.is_file():
        raise UsageError(f"{root} is a run or a file. Choose another --out.")
    changes = {**(overrides or {}), "evaluate.sites": True}
    given = read_experiment(config, changes).config
    if given.secure_aggregation.enabled or given.privacy.on or not given.round_kind.synchronous:
        raise UsageError(
            "A comparison shows each site's own model. Run it in sync, without privacy or secure aggregation."
        )
    asked = json.dumps(given.table(), sort_keys=True).encode()
    if (record := root / "experiment.json").exists() and not _is_comparison_of(given, json.loads(record.read_bytes())):
        raise UsageError(f"{root} holds the comparison of another experiment. Choose another --out.")

    def trained(path: Path, source: Source, own: Mapping[str, Any]) -> RunFolder:
        logger.info("Training %s.", path.relative_to(root))
        started = (path / "config.toml").exists() and not RunFolder(path).failed_at_once()
        if not started:
            start = simulate if coordinator is None else partial(submit, coordinator=coordinator)
            start(source, overrides=own, out=path, on_round=on_round)
            write_atomic(record, asked)
        elif coordinator is None:
            resume(path, on_round=on_round)
        elif not RunFolder(path).ended_well():
            submit(coordinator=coordinator, resume=path, on_round=on_round)
        return RunFolder(path)

    federated = trained(root / "federated", config, changes)
    found: Record = {"federated": federated.site_results(), "alone": {}}
    sites = list(found["federated"]["sites"])
    if len(sites) > MAX_COMPARED_SITES:
        raise UsageError(f"A comparison trains each site alone, so it takes at most {MAX_COMPARED_SITES} sites.")
    same = federated.config().table()  # with the shared preprocessing, so the sites aren't asked for it again
    if federated.config().secure_aggregation.enabled:
        raise UsageError(
            "The sites demand secure aggregation, so none sends a model of its own to compare. The federated run is "
            f"in {federated.path}."
        )
    for site in sites:
        alone = {"strategy.only_site": site, "strategy.quorum": None, "evaluate.every": 0}
        try:
            found["alone"][site] = trained(root / "alone" / safe_name(site), same, alone).site_results()
        except RunError as error:
            logger.warning("%s failed to train alone: %s", site, error)
            found["alone"][site] = {"failed": str(error)}
    if given.clients.holdout:
        logger.warning("There is no pooled row: with clients.holdout, one site would hold out other examples.")
    elif coordinator is None:
        pooled = trained(root / "pooled", same, {"clients.count": 1, "evaluate.sites": False, "evaluate.every": 0})
        found["pooled"] = _simulated_results(federated, None, pooled.model_path)
    header, rows = baseline_table(found)
    write_atomic(root / "comparison.csv", csv_text([header, *rows]).encode())
    write_atomic(root / "comparison.json", json.dumps(found, indent=2).encode())
    write_baselines(found, root / "comparison.html")
    return found


def _is_comparison_of(given: Config, stored: Record) -> bool:
    before = upgrade_config(stored, begun=False) | {"task": stored["task"], "site_keys": given.site_keys}
    return parse(Config, before).table() == given.table()


def evaluate_at_sites(run: RunFolder, overrides: Overrides, coordinator: PathLike | None) -> dict[str, float]:
    """Have each site score the run's last model, keep their results in the run, and return the summaries."""
    if coordinator is not None:
        from umbel.deployment.coordinator import CoordinatorFolder
        from umbel.deployment.submission import submit_run

        with run.locked():
            run.write_config(resumed_experiment(run, overrides).config)
        submit_run(CoordinatorFolder(Path(coordinator)), run, job="assess")
    elif run.status().get("sites") == "real":
        raise UsageError(f"{run.path} was run on real sites. Give --coordinator DIR.")
    else:
        run.write_site_results(_simulated_results(run, overrides))
    write_report(run, run.config(), run.status())
    summary = run.site_results()["summary"]
    if not summary:
        raise RunError(f"No site gave scores. {run.path / 'sites.csv'} says why.")
    found = {
        name: own.get("overall", own.get("weighted_mean", own.get("unweighted_mean"))) for name, own in summary.items()
    }
    return {f"site_test_{name}": math.nan if value is None else value for name, value in found.items()}


def _simulated_results(run: RunFolder, overrides: Overrides, model: Path | None = None) -> Record:
    with run.locked(), as_run_error():
        experiment = resumed_experiment(run, {**(overrides or {}), "evaluate.sites": True})
        context = CentralEvaluator(experiment).context
        sites = experiment.simulated_sites()
        with (
            engine_ready(experiment.config),
            open_grid(experiment, context, sites, run.sites_path, rounds=False) as grid,
        ):
            return assess_stored(run, experiment.config, context, grid, model)
