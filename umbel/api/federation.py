"""Setting up and running a real federation. Each function imports only what it needs: `status` must be quick."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from umbel.api.arguments import Overrides, PathLike
from umbel.common.errors import UsageError

if TYPE_CHECKING:
    from umbel.api.result import OnRound, Result
    from umbel.experiment import Source

logger = logging.getLogger(__name__)


def demo(
    config: "Source" = None,
    *,
    overrides: Overrides = None,
    out: PathLike | None = None,
    on_round: "OnRound | None" = None,
) -> "Result":
    """Run an experiment as `simulate` does, but over a real SuperLink and a SuperNode for each site, all local.

    Args:
        config: The experiment: a recipe's name, a TOML file or a mapping. None is the recipe `digits`.
        overrides: Settings to change, under dotted keys as `--set` has them, such as `{"train.lr": 0.1}`.
        out: The run's folder. Default: a new folder under runs/.
        on_round: Called after each round with that round's line of metrics.jsonl and the number of rounds planned.
    """
    from umbel.api.result import result_of
    from umbel.common.model.devices import pick_device
    from umbel.compatibility import require_no_simulation_keys
    from umbel.deployment.demo import MAX_SITES, run_demo
    from umbel.experiment import load_experiment, require_importable
    from umbel.server.evaluator import new_run
    from umbel.simulation.trial import try_out

    experiment = load_experiment(config, overrides).for_simulation()
    require_importable(experiment.config)
    require_no_simulation_keys(experiment.config)
    if len(sites := experiment.simulated_sites()) > MAX_SITES:
        raise UsageError(
            f"A demo starts processes for each site, so it takes at most {MAX_SITES}. Lower clients.count.",
            code="too-many-sites",
        )
    pick_device(experiment.config.train.device, gpus=experiment.config.train.gpus)
    run, _ = new_run(experiment, out, trial=try_out)
    run_demo(run, sites, on_round)
    return result_of(run)


def provision(
    folder: PathLike,
    *,
    address: str | None = None,
    sites: Sequence[str] = (),
    revoke: Sequence[str] = (),
    pooled: bool = False,
    identities: Sequence[str] = (),
    transport: str | None = None,
) -> list[str]:
    """Write the keys and settings of a coordinator and its sites, or add and revoke sites.

    The result is a list of lines that say what was done.

    Args:
        folder: The federation's folder. The coordinator and each site get a subfolder.
        address: HOST or HOST:PORT at which the sites reach the coordinator. A new address renews the certificate.
        sites: The names of the sites to add.
        revoke: The names of the sites to shut out.
        pooled: For a trial: the sites site-0, site-1 and so on each take a share of one data set.
        identities: Lines that `site(identity=True)` printed. They go into the roster for secure aggregation.
        transport: "grpc", which needs Flower 1.39 on every machine, or "https", which needs a later Flower. By default
            a new federation takes that of the installed Flower, and an existing one keeps its own.
    """
    from umbel.deployment import provisioning

    return provisioning.provision(
        Path(folder),
        address=address,
        sites=sites,
        revoke=revoke,
        identities=identities,
        pooled=pooled,
        transport=transport,
    )


def serve(coordinator: PathLike, *, insecure: bool = False, metrics: str | int | None = None) -> None:
    """Run the coordinator's SuperLink and the submitted runs until interrupted, and restart any that dies.

    Args:
        coordinator: The coordinator's folder, as `provision` wrote it.
        insecure: Talk to the sites in plain text, with no TLS and no authentication.
        metrics: A port on loopback, or HOST:PORT, at which Prometheus can scrape the coordinator.
    """
    from umbel.deployment.coordinator import CoordinatorFolder
    from umbel.deployment.service import serve_forever

    address = None if metrics is None else str(metrics)
    serve_forever(CoordinatorFolder(Path(coordinator)), insecure=insecure, metrics=address)


def site(
    folder: PathLike,
    *,
    check: bool = False,
    experiment: "Source" = None,
    insecure: bool = False,
    adapt: bool = False,
    identity: bool = False,
    pending: bool = False,
    approve: str | None = None,
    prune: bool = False,
    approved: bool = False,
    unapprove: str | None = None,
    leave: bool = False,
) -> None:
    """Run a site until interrupted, or do one of the operator's jobs and return.

    Give at most one of the arguments that name a job, which are all but `folder`, `experiment` and `insecure`.

    Args:
        folder: The site's folder, or its site.toml.
        check: Log whether the site's data, policy and connection are in order.
        experiment: With `check`, an experiment to try against the site's data and policy.
        insecure: Talk to the coordinator in plain text, with no TLS and no authentication.
        adapt: Do the adaptation that a site with provider-level privacy has put off.
        identity: Print the site's name and public key, for the roster of secure aggregation.
        pending: Print the runs that await the operator's approval.
        approve: Approve the pending run with this id.
        prune: Delete the site's state of the runs that have ended. Privacy ledgers stay.
        approved: Print the studies that the operator has approved.
        unapprove: Take back the approval with this id.
        leave: Take the site out of its federation. It sends nothing more, and a running site ends.
    """
    from umbel.client.settings import read_site_file
    from umbel.deployment.check import check_site
    from umbel.deployment.identities import identity_line
    from umbel.deployment.records.site_operator import SiteOperator
    from umbel.deployment.requests import pending_requests
    from umbel.deployment.resident import adapt_site, run_site, site_file

    if check and adapt:
        raise UsageError("Give --check or --adapt, not both.", code="bad-arguments")
    if identity and (check or adapt):
        raise UsageError("Give --identity alone.", code="bad-arguments")
    if sum([check, adapt, identity, pending, approve is not None, prune, approved, unapprove is not None, leave]) > 1:
        problem = "Give --pending, --approve, --approved, --unapprove, --prune or --leave alone."
        raise UsageError(problem, code="bad-arguments")
    if check:
        for subject, finding in check_site(site_file(Path(folder)), experiment=experiment, insecure=insecure):
            logger.info("%-11s %s", subject, finding)
    elif experiment is not None:
        raise UsageError(
            "--experiment is for --check. A running site gets its experiments from the coordinator.",
            code="bad-arguments",
        )
    elif identity:
        print(identity_line(read_site_file(site_file(Path(folder)))))
    elif pending:
        requests = pending_requests(read_site_file(site_file(Path(folder))), Path(folder))
        print("\n\n".join(requests) or "No run awaits approval.")
    elif approve is not None:
        SiteOperator(site_file(Path(folder))).approve(approve)
    elif approved:
        print(SiteOperator(site_file(Path(folder))).approved())
    elif unapprove is not None:
        SiteOperator(site_file(Path(folder))).unapprove(unapprove)
    elif prune:
        SiteOperator(site_file(Path(folder))).prune()
    elif leave:
        SiteOperator(site_file(Path(folder))).leave()
    elif adapt:
        if not adapt_site(site_file(Path(folder))):
            logger.info("Nothing was adapted. The coordinator asks for that with `umbel adapt`.")
    else:
        run_site(site_file(Path(folder)), insecure=insecure)


def submit(
    config: "Source" = None,
    *,
    coordinator: PathLike,
    overrides: Overrides = None,
    out: PathLike | None = None,
    resume: PathLike | None = None,
    on_round: "OnRound | None" = None,
) -> "Result":
    """Start or resume a run on the real sites, and wait for its end. Call this on the coordinator's machine.

    Args:
        config: The experiment: a recipe's name, a TOML file or a mapping. None is the recipe `digits`.
        coordinator: The coordinator's folder, for which `serve` must be running.
        overrides: Settings to change, under dotted keys as `--set` has them, such as `{"train.lr": 0.1}`.
        out: The run's folder. Default: a new folder under runs/.
        resume: The folder of a run to go on with, in place of `config` and `out`.
        on_round: Called after each round with that round's line of metrics.jsonl and the number of rounds planned.
    """
    from umbel.api.result import result_of
    from umbel.compatibility import require_no_simulation_keys
    from umbel.deployment.coordinator import CoordinatorFolder
    from umbel.deployment.submission import real_survey, require_serving, submit_run
    from umbel.experiment import load_experiment, require_importable
    from umbel.server.evaluator import CentralEvaluator, new_run
    from umbel.server.folder import RunFolder
    from umbel.server.resuming import resumed_experiment

    folder = CoordinatorFolder(Path(coordinator))
    require_serving(folder)  # so that nothing is written if it is down
    if resume is None:
        experiment = load_experiment(config, overrides, survey=partial(real_survey, folder))
        require_importable(experiment.config)
        require_no_simulation_keys(experiment.config)
        run, _ = new_run(experiment, out)
        run.set_status(sites="real")
    elif config is not None or out is not None:
        raise UsageError(
            "--resume takes the experiment and the folder from the run. Drop the other arguments.", code="bad-arguments"
        )
    else:
        run = RunFolder.open(Path(resume))
        if run.status().get("sites") != "real":
            raise UsageError(
                f"{resume} is a simulation. Go on with `umbel resume`, or set start_from in a new run.",
                code="wrong-kind-of-run",
            )
        with run.locked():
            run.write_config(CentralEvaluator(resumed_experiment(run, overrides)).config)
    submit_run(folder, run, on_round=on_round)
    return result_of(run)


def status(coordinator: PathLike) -> dict[str, list[dict[str, Any]]]:
    """Return a coordinator's version, sites and runs, as lists of rows under `coordinator`, `sites` and `runs`.

    Args:
        coordinator: The coordinator's folder, as `provision` wrote it.
    """
    from umbel.deployment.coordinator import CoordinatorFolder
    from umbel.deployment.overview import overview

    return overview(CoordinatorFolder(Path(coordinator)))
