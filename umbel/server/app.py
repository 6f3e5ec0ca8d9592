"""The Flower ServerApp.

Its run config has these keys:
    out: The run folder.
    experiment: A recipe or a file, which is used if `out` holds no run yet.
    ledger: The coordinator's privacy ledger. Unset: a ledger inside the run folder.
    adapt: Whether to adapt the trained model to each site, in place of training.
    job: "assess" for a final evaluation at the sites, "evaluate" for one at external sites or against another model,
        "survey" or "cohort" for statistics of their tables, or "poll" to ask which of them demand the secure sum.
"""

import contextlib
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from umbel.common.config.catalog import import_from
from umbel.common.errors import UsageError
from umbel.common.storage.notices import STATE_VARIABLE, Notices
from umbel.common.storage.run_status import job_key
from umbel.compatibility import require_no_simulation_keys
from umbel.experiment import load_experiment
from umbel.privacy.units import privacy_of
from umbel.server.adaptation import adapt_sites
from umbel.server.assessment import assess_stored
from umbel.server.callbacks import RealSites
from umbel.server.cohort import cohort_into
from umbel.server.demands import as_sites_demand, poll_into
from umbel.server.evaluator import CentralEvaluator, new_run
from umbel.server.folder import RunFolder
from umbel.server.loop import Coordinator
from umbel.server.resuming import resumed_experiment
from umbel.server.scoring.requests import answer_request
from umbel.server.sites.recorder import Event, log_event
from umbel.server.sites.watched import WatchedTransport
from umbel.server.statistics import survey_into, survey_sites
from umbel.transport.base import Transport
from umbel.transport.flower.arrays import join_chunks_once
from umbel.transport.flower.grid import FlowerTransport

app = ServerApp()
_JOBS_WITHOUT_MODEL = {"survey": survey_into, "cohort": cohort_into, "poll": poll_into}


@app.main()
def main(grid: Grid, context: Context) -> None:
    out, source, ledger = (str(context.run_config.get(key, "")) for key in ("out", "experiment", "ledger"))
    if not out:
        raise UsageError("""Name the run folder: flwr run --run-config 'out="/absolute/path"'.""", code="no-out")
    join_chunks_once()
    job = "adapt" if context.run_config.get("adapt") else str(context.run_config.get("job", ""))
    try:
        with _transport(grid, Path(out)) as transport:
            work(transport, job, out, source, ledger)
    except Exception as error:
        run = RunFolder(Path(out))
        if run.status().get(job_key(job, "state")) in ("submitted", "running"):  # else it looks like a crash
            run.note_end(job, error)
        raise


@contextlib.contextmanager
def _transport(grid: Grid, out: Path) -> Iterator[Transport]:
    """Yield the transport to the sites. Under `umbel serve` it also keeps the coordinator's notices."""
    if state := os.environ.get(STATE_VARIABLE):
        with contextlib.closing(WatchedTransport(FlowerTransport(grid), Notices(Path(state)), out)) as transport:
            yield transport
    else:
        yield FlowerTransport(grid)


def work(transport: Transport, job: str, out: str, source: str, ledger: str) -> None:
    """Do the ServerApp's work on the run folder `out`: train, or adapt, or a `job` that this module lists.

    `source` is the experiment for a folder with no run yet, and `ledger` the path of the privacy ledger, or "".
    """
    if job in _JOBS_WITHOUT_MODEL:
        run = RunFolder.open(Path(out))
        import_from(run.config().import_path)
        with run.locked():
            _JOBS_WITHOUT_MODEL[job](run, transport)
        return
    if (Path(out) / "config.toml").exists():
        run = RunFolder.open(Path(out))
    else:
        run, _ = new_run(load_experiment(source, survey=partial(survey_sites, transport)), out)
        run.set_status(sites="real")
    import_from(run.config().import_path)
    with run.locked():
        if not job and not run.has_begun():
            _meet_demands(run, transport)
        evaluator = CentralEvaluator(resumed_experiment(run, None))
        require_no_simulation_keys(evaluator.config)
        if job == "adapt":
            adapt_sites(run, evaluator, transport)
            return
        if job == "assess":
            with run.job("assess"):
                assess_stored(run, evaluator, transport).store(run)
            return
        if job == "evaluate":
            with run.job("evaluate"):
                answer_request(run, evaluator, transport)
            return
        ledger_path = Path(ledger) if ledger else None
        Coordinator(run, evaluator, transport, ledger_path=ledger_path, callbacks=[RealSites()]).run()


def _meet_demands(run: RunFolder, transport: Transport) -> None:
    """Turn secure aggregation on in a new run's stored config, if a site's policy demands it."""
    config = run.config()
    run.set_status(state="running", message="")

    def notify(event: Event) -> None:
        run.log_event(event, secret=not privacy_of(config).publishes("sample"))
        log_event(event)

    if (demanded := as_sites_demand(config, transport, notify)) is not config:
        run.write_config(demanded)
