"""Today's Umbel in one federation with the first release, which is installed from the repository's history."""

import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch

from tests.support.data import require
from tests.support.federation import GATED, Federation
from tests.support.runs import PROVIDER_DP, ROOT, lines, simulate, wait_for, weights, write_experiment

pytestmark = pytest.mark.slow

RELEASE = "34a47ad"
RUNS = {
    "sync": {"uplink.codec": "topk", "downlink.codec": "sign", "clients.holdout": 0.3, "evaluate.sites": True},
    "private": PROVIDER_DP | {"privacy.seeded": True, "uplink.codec": "qsgd"},
    "fedbuff": {"strategy.name": "fedbuff"},
}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The environment in which `python -P -m umbel` is the release."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "-C", ROOT, "archive", "--output", folder / "source.tar", RELEASE])
    require(archive.returncode == 0, f"this needs a clone that holds commit {RELEASE}")
    with tarfile.open(folder / "source.tar") as file:
        file.extractall(folder / "source", filter="data")
    install = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--target"]
    subprocess.run([*install, folder / "installed", folder / "source"], check=True)
    return {"PYTHONPATH": folder / "installed"}


@pytest.mark.parametrize("old", ["site-1", "coordinator"])
def test_a_released_party_trains_with_todays(old, released, tmp_path):
    federation = Federation(tmp_path / "federation")

    def start(name, party, *arguments):
        program = [sys.executable, "-P", "-m", "umbel"]
        return federation.start(name, *arguments, program=program, environment=released if party == old else None)

    with federation.children:
        start("serve", "coordinator", "serve", federation.coordinator)
        wait_for(lambda: "Serving" in federation.log("serve").read_text())
        for name in ("site-0", "site-1"):
            start(name, name, "site", federation.folder(name))
        for name, changes in RUNS.items():
            changes = GATED | changes | {"rounds": 2, "strategy.quorum": 2}
            start(
                "submit",
                "coordinator",
                "submit",
                write_experiment(changes),
                "--coordinator",
                federation.coordinator,
                "--out",
                name,
            )
            federation.ends_with(0)
            assert [line["clients"] for line in lines(Path(name, "metrics.jsonl"))] == [2, 2]
            torch.testing.assert_close(weights(name), weights(simulate(changes).folder), atol=2e-3, rtol=0)
    # Each party really was the version that it was meant to be: only today's writes these.
    assert (federation.folder("site-1") / "site.witness").exists() == (old != "site-1")
    assert ('"terms"' in Path("private/run.json").read_text()) == (old != "coordinator")
