"""Write what a release stores and offers into a new folder: python -m scripts.release_fixtures tests/fixtures/COMMIT

Run it once, on the released commit. Later releases must open and continue all of it.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import umbel
from tests.support.hospitals import STRICT, submit, write_hospital
from tests.support.surface import surface

SMALL = {"rounds": 2, "task.hidden": [4], "clients.count": 3, "train.steps": 3, "train.device": "cpu"}
UNEVEN = {"clients.count": 4, "clients.per_round": 2, "speed.distribution": "exponential", "speed.slow_share": 0.25}
PRIVATE = {"privacy.clip": 0.5, "privacy.noise_multiplier": 1.0, "privacy.seeded": True}
PROVIDERS = {"task.providers": 30, "privacy.sample_rate": 0.5, "privacy.providers_per_round": 5}
RUNS = {
    "sync": {"strategy.optimizer": "adam", "strategy.lr": 0.01, "train.keep_optimizer": True, "train.momentum": 0.9},
    "fedbuff": UNEVEN | {"strategy.name": "fedbuff", "strategy.momentum": 0.5, "uplink.codec": "topk"},
    "quafl": UNEVEN | {"strategy.name": "quafl", "uplink.codec": "lattice", "downlink.codec": "lattice"},
    "client-privacy": PRIVATE | {"privacy.unit": "client", "clients.per_round": 2},
    "provider-privacy": PRIVATE | PROVIDERS | {"privacy.unit": "provider", "clients.holdout": 0.2},
    "lora": {"lora.rank": 2, "lora.adapters": 2, "strategy.aggregate": "lora-svd"},
    "error-feedback": {"uplink.codec": "topk", "downlink.codec": "sign", "clients.per_round": 2},
    "adaptation": {"clients.holdout": 0.3, "train.proximal": 0.1, "adapt.epochs": 1, "adapt.alone_epochs": 1},
}


def write_runs(root):
    """Each run stops after round 2. `expected.json` has the lines of its next two rounds."""
    for name, changes in RUNS.items():
        run = umbel.simulate("digits", overrides=SMALL | changes, out=root / name / "run").folder
        if name == "adaptation":
            umbel.adapt(run)
        with tempfile.TemporaryDirectory() as scratch:
            longer = umbel.resume(shutil.copytree(run, Path(scratch, "run")), overrides={"rounds": 4})
        (root / name / "expected.json").write_text(json.dumps(longer.metrics[2:], indent=1) + "\n")


def write_federation(root):
    """A site that demands provider privacy and one that doesn't, two rounds into a run."""
    root.mkdir()
    with contextlib.chdir(root):
        files = [write_hospital("north", STRICT | {"epsilon": 9.0}), write_hospital("south", {})]
        submit(files, {"uplink.codec": "topk", "clients.holdout": 0.3, "strategy.quorum": 2}, out="run")
        for file in files:
            shutil.rmtree(file.parent / "data")  # the tests write the same images again


def main(root):
    root.mkdir()
    write_runs(root / "runs")
    write_federation(root / "federation")
    (root / "surface.json").write_text(json.dumps(surface(), indent=1) + "\n")
    for pattern in ("report.html", "*.lock"):
        for path in root.rglob(pattern):
            path.unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
