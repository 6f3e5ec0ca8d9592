"""Write what a release stores and offers into a new folder: python -m scripts.release_fixtures FOLDER

Run it once, on the released commit, and copy the folder to tests/fixtures/COMMIT. Later releases must open and continue
all of it. A run records where it was made, so choose a folder whose path says nothing of you, such as /srv/fixtures.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image

import umbel
from tests.support import provisioned, tables
from tests.support.hospitals import STRICT, edit, submit, write_hospital
from tests.support.surface import surface
from umbel.deployment.coordinator import CoordinatorFolder
from umbel.server.folder import RunFolder

SMALL = {"rounds": 2, "task.hidden": [4], "clients.count": 3, "train.steps": 3, "train.device": "cpu"}
UNEVEN = {"clients.count": 4, "clients.per_round": 2, "speed.distribution": "exponential", "speed.slow_share": 0.25}
PRIVATE = {"privacy.clip": 0.5, "privacy.noise_multiplier": 1.0, "privacy.seeded": True}
PROVIDERS = {"task.providers": 30, "privacy.sample_rate": 0.5, "privacy.providers_per_round": 5}
SECURE = {"secure_aggregation.enabled": True}
RUNS = {
    "sync": {"strategy.optimizer": "adam", "strategy.lr": 0.01, "train.keep_optimizer": True, "train.momentum": 0.9},
    "fedbuff": UNEVEN | {"strategy.name": "fedbuff", "strategy.momentum": 0.5, "uplink.codec": "topk"},
    "quafl": UNEVEN | {"strategy.name": "quafl", "uplink.codec": "lattice", "downlink.codec": "lattice"},
    "client-privacy": PRIVATE | {"privacy.unit": "client", "clients.per_round": 2},
    "provider-privacy": PRIVATE | PROVIDERS | {"privacy.unit": "provider", "clients.holdout": 0.2},
    "lora": {"lora.rank": 2, "lora.adapters": 2, "strategy.aggregate": "lora-svd"},
    "error-feedback": {"uplink.codec": "topk", "downlink.codec": "sign", "clients.per_round": 2},
    "adaptation": {"clients.holdout": 0.3, "train.proximal": 0.1, "adapt.epochs": 1, "adapt.alone_epochs": 1},
    "scaffold": {"algorithm.name": "scaffold", "clients.per_round": 2},
    "ditto": {"algorithm.name": "ditto", "clients.holdout": 0.3},
    "codec-state": {"uplink.codec": "lowrank", "strategy.aggregate": "centered-clipping"},
    "secure-sum": SECURE | {"uplink.codec": "random-k"},
    "example-privacy": PRIVATE | {"privacy.unit": "example", "privacy.sample_rate": 0.1, "clients.holdout": 0.2},
    "adaptive-clip": PRIVATE
    | PROVIDERS
    | {"privacy.unit": "provider", "privacy.clip_quantile": 0.5, "privacy.noise_multiplier": 0.3},
    "distributed-noise": PRIVATE | SECURE | {"privacy.unit": "client", "privacy.noise": "distributed"},
    "correlated-noise": PRIVATE
    | {"privacy.unit": "client", "privacy.noise": "correlated", "clients.count": 4, "clients.per_round": 2},
}
PUBLIC = {"task.public": True, "task.classes": ["0", "1"], "task.ranges": {"age": [30, 80], "marker": [0, 10]}}


def write_run(folder, experiment, changes):
    """The run stops after round 2. `expected.json` has the lines of its next two rounds."""
    run = umbel.simulate(experiment, overrides=changes, out=folder / "run").folder
    if folder.name == "adaptation":
        umbel.adapt(run)
    with tempfile.TemporaryDirectory() as scratch:
        longer = umbel.resume(shutil.copytree(run, Path(scratch, "run")), overrides={"rounds": 4})
    (folder / "expected.json").write_text(json.dumps(longer.metrics[2:], indent=1) + "\n")


def write_runs(root):
    for name, changes in RUNS.items():
        write_run(root / name, "digits", SMALL | changes)
    visits = tables.study(120).assign(patient=[f"p{row % 60}" for row in range(120)])
    for name, frame, changes in (
        ("table", visits, {"task.provider_column": "patient", "clients.holdout": 0.2}),
        ("public-table", visits[["hospital", "age", "marker", "ill"]], PUBLIC),
    ):
        (root / name).mkdir()
        path = tables.write_table(root / name / "table.csv", frame)
        write_run(root / name, tables.experiment(path), {"rounds": 2, "evaluate.sites": True} | changes)
    generator = np.random.default_rng(0)
    for number in range(36):  # the run leaves out the class "other", and takes no subfolder for a patient
        split = "test" if number < 6 else "train"
        label = "other" if number > 32 else ("dark", "light")[number % 2]
        path = root / "image-folder" / "data" / split / label / f"p{number % 5}" / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(256, size=(4, 4), dtype=np.uint8)).save(path)
    task = {"name": "image", "dataset": "folder", "path": str(root / "image-folder" / "data")}
    changes = {"task.classes": ["dark", "light"], "clients.holdout": 0.3, "evaluate.sites": True}
    changes |= {"task.subfolders": "plain", "task.other_classes": "skip"}
    write_run(root / "image-folder", {"task": task}, SMALL | changes)


def write_federation(root):
    """A site that demands provider privacy and one that doesn't, two rounds into a run."""
    root.mkdir()
    with contextlib.chdir(root):
        files = [write_hospital("north", STRICT | {"epsilon": 9.0}), write_hospital("south", {})]
        submit(files, {"uplink.codec": "topk", "clients.holdout": 0.3, "strategy.quorum": 2}, out="run")
        for file in files:
            shutil.rmtree(file.parent / "data")  # the tests write the same images again


def write_unacknowledged(root, changes):
    """Two strict sites that have paid for round 2 and answered, and a coordinator that died before it committed."""
    root.mkdir()
    commit = RunFolder.write_checkpoint

    def dying(self, path, state, accepted):
        if state["round"] == 2:
            raise KeyboardInterrupt
        commit(self, path, state, accepted)

    with contextlib.chdir(root), patch.object(RunFolder, "write_checkpoint", dying):
        files = [write_hospital(name) for name in ("north", "south")]
        with contextlib.suppress(KeyboardInterrupt):
            submit(files, changes, out="run")
        for file in files:
            shutil.rmtree(file.parent / "data")


def write_hospitals(root):
    """The tutorial's study at three provisioned sites with a roster, of which one asks for approval.

    `run` has ended after round 2, `pending` awaits that approval, and `queued` has not begun.
    """
    sites = provisioned.provision(root=root)
    run = sites.submit(provisioned.study(), root / "run")
    edit(sites.files[0], {"policy.approval": True})
    with contextlib.suppress(umbel.RunError):
        sites.work(run)
    sites.approve()
    pending = RunFolder.create(root / "pending", run.config().model_copy(update={"seed": 1}))
    with contextlib.suppress(umbel.RunError):
        sites.work(pending)
    queued = RunFolder.create(root / "queued", run.config())
    queued.set_status(sites="real", state="submitted")
    CoordinatorFolder(root / "coordinator").queue.add(queued.path, "", own_ledger=False)
    for path in [root / "ca.key", *root.glob("*/server.key"), *root.glob("sites/*/site.key")]:
        path.unlink()  # no test connects with these


def main(root):
    root.mkdir()
    write_runs(root / "runs")
    write_federation(root / "federation")
    write_unacknowledged(root / "unacknowledged-sync", {})
    write_unacknowledged(root / "unacknowledged-fedbuff", {"strategy.name": "fedbuff", "clients.per_round": 1})
    write_hospitals(root / "hospitals")
    grid = {"rounds": 1, "task": {"name": "image", "hidden": [4]}, "clients": {"count": 2}, "train": {"steps": 1}}
    umbel.sweep(grid, grid={"train.lr": [0.1]}, seeds=[0], out=root / "sweep")
    (root / "surface.json").write_text(json.dumps(surface(), indent=1) + "\n")
    for pattern in ("*.html", "*.lock"):
        for path in root.rglob(pattern):
            path.unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
