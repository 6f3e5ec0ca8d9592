"""The Flower ServerApp.

Its run config has four keys. `out` is the run folder. `experiment` is a recipe or a file, used if `out` holds no run
yet. `ledger` is the coordinator's privacy ledger, which otherwise belongs to the run folder. `adapt` asks
for adaptation in place of training.
"""

from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from umbel.common.errors import UsageError
from umbel.common.protocol.clock import WallClock
from umbel.common.protocol.flower_arrays import join_chunks_once
from umbel.experiment import load_experiment
from umbel.server.adaptation import adapt_sites
from umbel.server.evaluator import CentralEvaluator, new_run
from umbel.server.folder import RunFolder
from umbel.server.loop import Coordinator
from umbel.server.resuming import resumed_experiment

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    out, source, ledger = (str(context.run_config.get(key, "")) for key in ("out", "experiment", "ledger"))
    if not out:
        raise UsageError("""Name the run folder: flwr run --run-config 'out="/absolute/path"'.""")
    join_chunks_once()
    if (Path(out) / "config.toml").exists():
        run = RunFolder.open(Path(out))
        evaluator = CentralEvaluator(resumed_experiment(run, None))
    else:
        run, evaluator = new_run(load_experiment(source), out)
        run.set_status(sites="real")
    with run.locked():
        if context.run_config.get("adapt"):
            adapt_sites(run, evaluator, grid)
            return
        ledger_path = Path(ledger) if ledger else None
        Coordinator(run, evaluator, clock=WallClock(), ledger_path=ledger_path, superlink=True).run(grid)
