"""What a released Umbel stored must open and resume for good. Add fixtures for a new format, and never edit these."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import umbel
from tests.support import provisioned, tables
from tests.support.errors import raises
from tests.support.hospitals import Server, edit, submit, usual_patients, write_patients
from tests.support.runs import ROOT, lines, untimed
from umbel.client.records.audit import Audit
from umbel.client.records.store import SiteStore
from umbel.client.settings import read_site_file
from umbel.common.config.schema import CONFIG_FORMAT
from umbel.common.storage.migrations.frames import upgrade_instruction
from umbel.common.wire.frames import Instruction, Reply, Status
from umbel.deployment.coordinator import CoordinatorFolder
from umbel.privacy.ledger import Ledger
from umbel.privacy.terms import Terms
from umbel.server.folder import RunFolder

TERMS_BYTES = 1 + len(Terms().encode())  # in each reply of a site that adds noise, since wire version 2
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
    expected["bytes_up"] += last["clients"] * TERMS_BYTES
    assert (kept, {name: last[name] for name in expected}) == (before, pytest.approx(expected, rel=1e-3))
    assert [Ledger(path).spent().total() for path in run.rglob("ledger-*.jsonl")] == [3, 3]
    assert "lost its state" not in caplog.text


@formats
def test_a_stored_reply_is_upgraded_whole_and_keeps_its_token(fixtures):
    site = fixtures / "site"
    settings = read_site_file(site / "site.toml")
    assert Audit(settings.state_path, settings.name).summary().startswith("1 update(s) in 1 run(s), 0 of them")
    instruction = Instruction.decode(upgrade_instruction((site / "instruction").read_bytes()))
    (run,) = (site / "state/runs").iterdir()
    stored = SiteStore(settings.state_path, run.name, settings.name, torch.device("cpu")).load(instruction.token)
    assert bytes(Reply.decode(stored.reply).payload) == (site / "reply").read_bytes()[5:-4]
    assert Ledger(settings.ledger_path(settings.name)).holds(run.name, settings.name, stored.release_id)


@pytest.mark.parametrize(
    "stored", sorted(ROOT.glob("tests/fixtures/*/runs/*")), ids=lambda path: f"{path.parents[1].name}-{path.name}"
)
def test_each_kind_of_run_opens_and_goes_on_as_its_release_went_on(stored, caplog):
    run = shutil.copytree(stored, Path("project")) / "run"
    before, plans = lines(run / "metrics.jsonl"), list(run.rglob("plans/*"))
    assert umbel.evaluate(run)["test_loss"] == pytest.approx(before[-1]["test_loss"], rel=1e-4)
    assert "Finished at round 2 of 2" in umbel.report(run).read_text()
    assert list(umbel.export(run).rglob("model.safetensors"))
    metrics = umbel.resume(run, overrides={"rounds": 4}).metrics
    expected = json.loads((stored / "expected.json").read_text())
    assert metrics[:2] == before
    if "terms" in json.loads((run / "run.json").read_text()):
        expected = [line | {"bytes_up": line["bytes_up"] + line["clients"] * TERMS_BYTES} for line in expected]
    if "site_test_loss" in expected[-1]:
        # That release sent each site's metrics and took their mean. Sites now send sums, which are longer and give the
        # pooled metrics. The loss is the same both ways.
        changed = {name for name in expected[-1] if name.startswith("site_")} - {"site_test_loss"} | {"bytes_up"}
        expected = [{name: value for name, value in line.items() if name not in changed} for line in expected]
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
    stored = next((release / "federation/north").rglob("run.json"), None)  # the first release kept no such record
    secret = json.loads(stored.read_text())["secret"] if stored else ""
    assert json.loads(next(Path("north").rglob("run.json")).read_text())["secret"] == secret
    assert ("the sites of its first rounds" in " ".join(run.status()["guarantee"])) == (stored is None)
    assert umbel.export(run.path).exists()
    assert umbel.report(run.path).exists()
    with raises("too-few-sites", "policy.epsilon"):
        submit(files, {"rounds": 9}, resume="run")


@releases
def test_a_stored_residual_stays_bound_to_the_plan_that_was_stored_with_it(release):
    site = shutil.copytree(release / "federation/north", Path("north").resolve())
    write_patients(site / "data", usual_patients("north"))
    (run,) = (site / "state/runs").iterdir()
    other = Server(site / "site.toml", {"uplink.codec": "topk", "privacy.noise_multiplier": 2.0}, run=run.name)
    assert "made under another privacy.noise_multiplier" in other.join().reason


RELEASED = ROOT / "tests/fixtures/2c1c7ae"


@pytest.mark.parametrize("kind", ["sync", "fedbuff"])
def test_a_release_that_was_paid_for_and_never_acknowledged_is_not_charged_again(kind):
    shutil.copytree(RELEASED / f"unacknowledged-{kind}", Path.cwd(), dirs_exist_ok=True)
    files = [Path(name, "site.toml").resolve() for name in ("north", "south")]
    for file in files:
        write_patients(file.parent / "data", usual_patients(file.parent.name))
    ledgers = {path: path.read_text() for path in Path.cwd().rglob("ledger.jsonl")}
    run = submit(files, {}, resume="run")
    assert [line["round"] for line in run.metrics()] == [1, 2]
    assert len(ledgers) == 3
    assert {path: path.read_text() for path in ledgers} == ledgers


@pytest.fixture
def hospitals():
    root = shutil.copytree(RELEASED / "hospitals", Path("federation").resolve())
    return root, provisioned.Hospitals(sorted(root.glob("sites/*/site.toml")))


def test_sites_of_format_1_finish_their_approved_secure_study_on_the_same_test_patients(hospitals):
    root, sites = hospitals
    run = RunFolder.open(root / "run")
    before = run.site_results()
    (run.path / "sites.json").unlink()
    sites.work(run, "assess")
    for name, then in before["sites"].items():
        now = run.site_results()["sites"][name]["metrics"]
        for metric, entry in then["metrics"].items():  # under masks a site rounds its own metrics to two decimals
            if metric in ("f1", "sensitivity", "specificity"):  # these would show its counts, so they are only pooled
                assert (metric in now, metric in run.site_results()["overall"]["metrics"]) == (False, True)
            else:
                assert now[metric]["value"] == pytest.approx(entry["value"], abs=0.00501), (name, metric)
    run.write_config(run.config().model_copy(update={"rounds": 4}))
    sites.work(run)
    assert [line["clients"] for line in run.metrics()] == [3] * 4
    assert (umbel.export(run.path) / "coefficients.csv").exists()
    assert len(list(root.glob("sites/*/state/approvals/pending/*"))) == 1  # the one that was there


def test_a_sites_stored_model_is_scored_on_the_rows_that_its_run_kept_out(hospitals):
    root, _ = hospitals
    (model,) = root.glob("sites/north/state/models/*")
    found = umbel.evaluate(
        model, overrides={"task.path": str(root / "sites/north/patients.csv"), "task.test_share": 0.2}
    )
    then = RunFolder.open(root / "run").site_results()["sites"]["north"]["metrics"]["loss"]["value"]
    assert found["test_loss"] == pytest.approx(then, rel=1e-4)


def test_a_queued_run_waits_for_sites_of_format_1_to_choose_and_then_gets_the_new_defaults(hospitals):
    root, sites = hospitals
    (entry,) = CoordinatorFolder(root / "coordinator").queue.entries()
    run = RunFolder.open(root / entry.folder.name)
    with raises("sites-missing", "stored_runs_only"):
        sites.work(run)
    with raises("no-statistics", "stored_runs_only"):
        sites.stats(provisioned.study({"task.target": "ill"}))
    offer = {name: {} for name in ("age", "marker", "smoker", "ill")}
    for file in sites.files:
        edit(file, {"format": 2, "policy.approval": False, "task.offer": offer, "task.one_row_per_patient": True})
    sites.work(run)
    assert (len(run.metrics()), run.config().clients.split, run.config().format) == (2, "folds", CONFIG_FORMAT)
    stored = RunFolder.open(root / "run")
    stored.write_config(stored.config().model_copy(update={"rounds": 3}))
    sites.work(stored)
    assert (len(stored.metrics()), stored.config().clients.split) == (3, "by-seed")


def test_a_stored_run_id_lets_no_other_settings_in(hospitals):
    root, sites = hospitals
    run = RunFolder.open(root / "run")
    config = run.config()
    forged = config.model_copy(update={"train": config.train.model_copy(update={"batch_size": 1, "steps": 1})})
    assert sites.join("north", forged, run=run.status()["id"]).status is Status.REFUSED
    assert sites.join("north", config, run=run.status()["id"]).status is Status.OK


def test_a_stored_sweep_is_not_made_again():
    out = shutil.copytree(RELEASED / "sweep", Path("sweep"))
    before = next(out.glob("*/*/metrics.jsonl")).read_text()
    grid = {"rounds": 1, "task": {"name": "image", "hidden": [4]}, "clients": {"count": 2}, "train": {"steps": 1}}
    (row,) = umbel.sweep(grid, grid={"train.lr": [0.1]}, seeds=[0], out=out)
    assert (row["runs"], next(out.glob("*/*/metrics.jsonl")).read_text()) == (1, before)
    assert not (out / "outdated").exists()


def test_a_stored_study_that_gains_a_run_does_not_mix_two_splits():
    out = Path("sweep")
    path = tables.write_table("table.csv", tables.study())
    experiment = tables.experiment(path, {"rounds": 1})
    umbel.sweep(experiment, seeds=[0], out=out)
    (config,) = out.glob("*/*/config.toml")
    edit(config, {"clients.split": "by-seed"})  # as the migration leaves a run of format 1
    umbel.sweep(experiment, seeds=[0], out=out)
    assert not (out / "outdated").exists()
    umbel.sweep(experiment, seeds=[0, 1], out=out)
    assert {RunFolder(path.parent).config().clients.split for path in out.glob("*/*/config.toml")} == {"folds"}
