"""A coordinator's folder whose runs are played in this process, over real sites, so that a test can back it up."""

from pathlib import Path

import umbel
from umbel.deployment.coordinator import CoordinatorFolder
from umbel.experiment import load_experiment
from umbel.server.callbacks import RealSites
from umbel.server.evaluator import CentralEvaluator, new_run
from umbel.server.folder import RunFolder
from umbel.server.loop import Coordinator
from umbel.server.resuming import resumed_experiment

from .hospitals import HospitalTransport, study

NO_PRIVACY = {"privacy": {}}


def provisioned(names=("north", "south")):
    umbel.provision("federation", address="localhost", sites=names)
    return CoordinatorFolder(Path("federation/coordinator"))


def queue_run(coordinator, changes, out="runs/study"):
    run, _ = new_run(load_experiment(study(changes)), out)
    run.set_status(sites="real", state="submitted")
    coordinator.queue.add(run.path, "", own_ledger=False)
    return run


def play(coordinator, run, files, *, after_round=lambda number: None, transport=HospitalTransport):
    """Do what the coordinator's ServerApp does with a queued run, and return the run's status."""
    evaluator = CentralEvaluator(resumed_experiment(run, None))
    loop = Coordinator(run, evaluator, transport(files), ledger_path=coordinator.ledger_path, callbacks=[RealSites()])
    loop.run(on_round=lambda line, _: after_round(line["round"]))
    return run.status()


def restored(file, target="restored", **options):
    """Restore a backup, and return the new coordinator and its copy of the run."""
    umbel.restore(file, target, **options)
    return CoordinatorFolder(Path(target)), RunFolder.open(Path(target, "runs/study"))
