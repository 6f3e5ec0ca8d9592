"""The manual's backup in mid-run and its restore, with the real commands, after the coordinator is lost."""

import shutil
from pathlib import Path

import pytest

import umbel
from tests.support.federation import Federation
from tests.support.manual import umbel_commands_under
from tests.support.runs import cli, flat, lines, participation, simulate, wait_for, weights

pytestmark = pytest.mark.slow

STUDY = {"rounds": 6, "clients.count": 2, "algorithm.name": "scaffold", "strategy.quorum": 2}


def test_a_run_goes_on_from_a_backup_of_its_middle_while_the_sites_keep_running(tmp_path):
    federation = Federation(tmp_path / "federation", ("site-0", "site-1", "site-2"))
    places = {"--coordinator": "--coordinator", "coordinator": federation.coordinator}
    places |= {"north": "site-0", "south": "site-1"}
    (making,) = umbel_commands_under("backup.md", "Making a backup", places)
    restoring, serving, resuming = umbel_commands_under("backup.md", "Restoring", places)
    out = tmp_path / "runs/study"
    out.parent.mkdir()
    with federation.children:
        (federation.folder("site-1") / "data/pause").write_text("0.1")  # so that the test can catch a round
        for name in ("site-0", "site-1"):
            federation.start(name, "site", federation.folder(name))
        federation.serve()
        federation.submit(STUDY, tmp_path / "study", out)
        wait_for(lambda: lines(out / "metrics.jsonl"), 400)
        federation.hold("site-1")
        backed_up = len(lines(out / "metrics.jsonl"))
        assert (done := cli(*making)).returncode == 0, done.stderr

        # The coordinator plays on, revokes a site, and is then lost with all its files.
        federation.release("site-1")
        wait_for(lambda: len(lines(out / "metrics.jsonl")) > backed_up)
        federation.hold("site-1")
        umbel.provision(federation.root, revoke=["site-2"])
        for name in ("submit", "serve"):
            federation.kill(name)
        for folder in (federation.coordinator, out):
            shutil.rmtree(folder)
        (federation.folder("site-1") / "data/pause").unlink()
        federation.release("site-1")

        assert (done := cli(*restoring)).returncode == 0, done.stderr
        federation.coordinator = Path("restored").resolve()
        out = federation.coordinator / "runs/study"
        assert len(lines(out / "metrics.jsonl")) == backed_up < STUDY["rounds"]
        federation.start("serve", *serving)
        wait_for(lambda: "Serving" in federation.log("serve").read_text())
        federation.start("submit", *resuming)
        federation.ends_with(0)
        found = umbel.status(federation.coordinator)

    assert [site["name"] for site in found["sites"]] == ["site-0", "site-1"]
    assert found["coordinator"] == [{"version": umbel.__version__, "installed": umbel.__version__}]
    assert len(participation(out)) == 2 * STUDY["rounds"]
    undisturbed = simulate(STUDY | {"simulation.engine": "local"}).folder
    assert flat(weights(out)) == pytest.approx(flat(weights(undisturbed)), abs=1e-5)
