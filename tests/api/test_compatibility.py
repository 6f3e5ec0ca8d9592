"""What a released Umbel stored must open and resume for good. Add fixtures for a new format, and never edit these."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import umbel
from tests.support.hospitals import Server, submit, usual_patients, write_patients
from tests.support.runs import ROOT, lines, untimed
from umbel.client.audit import Audit
from umbel.client.runtime import ClientRuntime, Request
from umbel.client.settings import read_site_file
from umbel.common.protocol.wire import Instruction, Reply, Status
from umbel.privacy.ledger import Ledger

formats = pytest.mark.parametrize(
    "fixtures", sorted((ROOT / "tests" / "fixtures").glob("format-*")), ids=lambda path: path.name
)
releases = pytest.mark.parametrize(
    "release", sorted(path.parent for path in ROOT.glob("tests/fixtures/*/surface.json")), ids=lambda path: path.name
)


@formats
def test_a_stored_run_opens_and_resumes(fixtures, caplog):
    """Its noise is seeded, and `expected.json` has what the version that wrote it got in the next round."""
    run = shutil.copytree(fixtures / "run", Path("run"))
    before = lines(run / "metrics.jsonl")
    assert umbel.evaluate(run)["test_loss"] == pytest.approx(before[-1]["test_loss"], rel=1e-4)
    assert umbel.report(run).exists()
    assert umbel.export(run).exists()
    *kept, last = umbel.resume(run, overrides={"rounds": 3, "train.device": "cpu"}).metrics
    expected = json.loads((fixtures / "expected.json").read_text())
    assert (kept, {name: last[name] for name in expected}) == (before, pytest.approx(expected, rel=1e-3))
    assert [Ledger(path).spent().total() for path in run.rglob("ledger-*.jsonl")] == [3, 3]
    assert "lost its state" not in caplog.text


@formats
def test_a_stored_site_repeats_its_reply_for_free_and_goes_on_until_its_budget_is_spent(fixtures):
    site = shutil.copytree(fixtures / "site", Path("site").resolve())
    settings = read_site_file(site / "site.toml")
    assert Audit(settings.state_path, settings.name).summary().startswith("1 update(s) in 1 run(s), 0 of them")
    runtime, first = ClientRuntime(settings), Instruction.decode((site / "instruction").read_bytes())

    def ask(instruction):
        (raw,) = runtime.answer([Request(settings.name, instruction.encode(), (site / "body").read_bytes())])
        return raw, Ledger(settings.ledger_path(settings.name)).spent().total()

    assert ask(first) == ((site / "reply").read_bytes(), 1)
    later = [ask(replace(first, round=number, accepted=first.token)) for number in (2, 3)]
    assert [(Reply.decode(raw).status, spent) for raw, spent in later] == [(Status.OK, 2), (Status.REFUSED, 2)]


@pytest.mark.parametrize(
    "stored", sorted(ROOT.glob("tests/fixtures/*/runs/*")), ids=lambda path: f"{path.parents[1].name}-{path.name}"
)
def test_each_kind_of_run_opens_and_goes_on_as_its_release_went_on(stored, caplog):
    run = shutil.copytree(stored / "run", Path("run"))
    before, plans = lines(run / "metrics.jsonl"), list(run.rglob("plans/*"))
    assert umbel.evaluate(run)["test_loss"] == pytest.approx(before[-1]["test_loss"], rel=1e-4)
    assert "Finished at round 2 of 2" in umbel.report(run).read_text()
    assert list(umbel.export(run).rglob("model.safetensors"))
    metrics = umbel.resume(run, overrides={"rounds": 4}).metrics
    expected = json.loads((stored / "expected.json").read_text())
    assert metrics[:2] == before
    known = [{name: line[name] for name in then} for line, then in zip(metrics[2:], expected, strict=True)]
    assert untimed(known) == [pytest.approx(line, rel=1e-3) for line in untimed(expected)]
    assert list(run.rglob("plans/*")) == plans
    assert "lost its state" not in caplog.text


@releases
def test_stored_adaptation_is_used_and_not_done_again(release, monkeypatch):
    run = shutil.copytree(release / "runs/adaptation/run", Path("run"))
    summary = json.loads((run / "adaptation.json").read_text())
    monkeypatch.delattr("umbel.client.adaptation.Adaptation.choose")
    assert umbel.adapt(run) == summary
    assert umbel.evaluate(run, site="site-1")["test_loss"] > 0
    assert (umbel.export(run, site="site-1") / "model.safetensors").exists()


@releases
def test_stored_sites_go_on_with_their_run_their_holdout_and_their_ledgers(release, caplog):
    shutil.copytree(release / "federation", Path.cwd(), dirs_exist_ok=True)
    files = [Path(name, "site.toml").resolve() for name in ("north", "south")]
    for file in files:
        write_patients(file.parent / "data", usual_patients(file.parent.name))
    charges = Path("north/state/ledger.jsonl").read_text()
    run = submit(files, {"rounds": 3}, resume="run")
    assert [line["clients"] for line in run.metrics()] == [2, 2, 2]
    assert "lost" not in caplog.text
    assert Path("north/state/ledger.jsonl").read_text().startswith(charges)
    assert json.loads(next(Path("north").rglob("run.json")).read_text())["secret"] == ""
    assert "the sites of its first rounds" in " ".join(run.status()["guarantee"])
    assert umbel.export(run.path).exists()
    assert umbel.report(run.path).exists()
    with pytest.raises(umbel.RunError, match=r"policy\.epsilon"):
        submit(files, {"rounds": 9}, resume="run")


@releases
def test_a_stored_residual_stays_bound_to_the_plan_that_was_stored_with_it(release):
    site = shutil.copytree(release / "federation/north", Path("north").resolve())
    write_patients(site / "data", usual_patients("north"))
    (run,) = (site / "state/runs").iterdir()
    other = Server(site / "site.toml", {"uplink.codec": "topk", "privacy.noise_multiplier": 2.0}, run=run.name)
    assert "made under another privacy.noise_multiplier" in other.join().reason
