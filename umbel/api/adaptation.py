"""Personalising a finished model at each site."""

from pathlib import Path
from typing import Any

from umbel.api.arguments import Overrides, PathLike
from umbel.common.errors import UsageError
from umbel.server.adaptation import adapt_sites, adaptable
from umbel.server.evaluator import CentralEvaluator
from umbel.server.folder import RunFolder
from umbel.server.resuming import resumed_experiment
from umbel.simulation.engines import engine_ready, open_transport


def adapt(folder: PathLike, *, overrides: Overrides = None, coordinator: PathLike | None = None) -> dict[str, Any]:
    """Adapt a run's last model to each site's own data, and return the summary that goes into adaptation.json.

    Each site fine-tunes the shared model in several ways, and also trains a model alone. The summary has each site's
    test scores under `sites` and their `means`, which show what joining has gained the sites. The run needs
    `clients.holdout`, so that each site has examples to pick a method on and to test it on.

    Args:
        folder: The run's folder, or its `Result`.
        overrides: Settings to change, under dotted keys as `--set` has them, such as `{"adapt.epochs": 10}`.
        coordinator: The coordinator's folder, which a run on real sites needs.

    Example:
        result = umbel.simulate("digits", overrides={"rounds": 2, "clients.count": 3, "clients.holdout": 0.3})
        print(umbel.adapt(result, overrides={"adapt.epochs": 2})["means"])
    """
    run = RunFolder.open(Path(folder))
    if (run.status().get("sites") == "real") != (coordinator is not None):
        remedy = (
            "is a simulation. Drop --coordinator" if coordinator else "was run on real sites. Give --coordinator DIR"
        )
        raise UsageError(f"{folder} {remedy}.", code="wrong-kind-of-run")
    with run.locked():
        adaptable(run)
        experiment = resumed_experiment(run, overrides)
        evaluator = CentralEvaluator(experiment)
        run.write_config(experiment.config)
        if coordinator is None:
            sites = experiment.simulated_sites()
            with (
                engine_ready(experiment.config),
                open_transport(experiment, evaluator.context, sites, run.sites_path, rounds=False) as transport,
            ):
                adapt_sites(run, evaluator, transport)
    if coordinator is not None:
        from umbel.deployment.coordinator import CoordinatorFolder
        from umbel.deployment.submission import submit_run

        submit_run(CoordinatorFolder(Path(coordinator)), run, job="adapt")
    return run.adaptation()
