"""What a site's operator can read afterwards: who decided what, and which values left."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import umbel
from tests.support.errors import raises
from tests.support.hospitals import TRUSTING, Server, edit, write_hospital
from tests.support.provisioned import CHOSEN, IN_THE_CLEAR, patients, provision, study
from tests.support.runs import ROOT
from umbel.cli.main import app
from umbel.client.records.sent_values import MOST_NUMBERS, describe_parts
from umbel.common.failures import Failure
from umbel.common.wire.frames import Status
from umbel.deployment.resident import _Housekeeping
from umbel.queries.solve import Solve

PLAIN = {"privacy": None}
STATE = Path("north/state")


def trail(detail="noticed"):
    found = umbel.audit("north")
    assert found["intact"]
    return [(line["action"], line["details"].get(detail)) for line in found["entries"]]


def approve(server):
    assert server.join().failure is Failure.AWAITS_APPROVAL
    (request,) = STATE.glob("approvals/pending/*.json")
    umbel.site("north", approve=request.stem)
    assert server.join().status is server.train().status is Status.OK
    return request.stem


def test_an_approval_that_is_taken_back_either_way_is_recorded_and_halts_the_loaded_run(capsys):
    server = Server(write_hospital("north", TRUSTING | {"approval": True}), PLAIN)
    request = approve(server)
    umbel.site("north", approved=True)
    assert capsys.readouterr().out.startswith(request)
    umbel.site("north", unapprove=request)
    assert server.train(2).failure is Failure.AWAITS_APPROVAL
    (STATE / f"approvals/granted/{approve(server)}.json").unlink()
    assert server.train(2).failure is Failure.AWAITS_APPROVAL
    assert trail()[1:] == [("approve", None), ("unapprove", None), ("approve", None), ("unapprove", True)]
    with raises("not-approved"):
        umbel.site("north", unapprove="../pending/" + request)


def test_an_edit_of_the_sites_file_is_recorded_with_its_keys_before_anything_leaves_under_it():
    server = Server(file := write_hospital("north", TRUSTING), PLAIN)
    server.join()
    edit(file, {"policy.min_cell_size": 2, "policy.share_own_model": None})
    server.join()
    server.join()
    good = file.read_text()
    file.write_text("not toml")
    assert server.join().failure is Failure.SITE_FILE
    file.write_text(good)
    server.join()
    changes = [changed for _, changed in trail("changed")]
    assert changes[0]["policy.unit"] == "none"
    assert changes[1:] == [{"policy.min_cell_size": 2, "policy.share_own_model": None}, None, {}]
    (STATE / "audit.jsonl").unlink()
    (STATE / "audit.jsonl").mkdir()
    edit(file, {"policy.min_cell_size": 1})
    assert server.train().failure is Failure.STORAGE


def test_a_running_site_records_its_pruning_and_ends_once_it_has_left():
    server = Server(write_hospital("north", TRUSTING | {"approval": True}, prune_after_days=1), PLAIN)
    approve(server)
    for path in STATE.glob("runs/**/*"):
        os.utime(path, (0, 0))
    with _Housekeeping(server.site) as housekeeping:
        housekeeping.step()
    umbel.site("north", leave=True)
    assert server.train(2).failure is server.join().failure is Failure.LEFT
    with _Housekeeping(server.site) as housekeeping, raises("site-has-left"):
        housekeeping.step()
    (STATE / "left").unlink()
    assert Server(server.site, PLAIN, run="1" * 16).join().failure is Failure.AWAITS_APPROVAL
    assert trail("automatic")[2:] == [("prune", True), ("leave", None), ("unapprove", None), ("return", None)]


def test_an_update_that_was_in_the_making_when_the_site_left_is_not_sent(monkeypatch):
    server = Server(write_hospital("north", TRUSTING), PLAIN)
    server.join()
    monkeypatch.setattr(server.site.environment, "keep_values", lambda *_: umbel.site("north", leave=True))
    assert server.train().failure is Failure.LEFT
    assert [line["action"] for line in umbel.audit("north", sent=True)["sent"]] == ["join"]


def test_an_update_has_a_digest_and_its_metrics_as_sent_also_when_it_leaves_again():
    server = Server(write_hospital("north", TRUSTING), PLAIN)
    server.join()
    reply = server.train()
    Server(Path("north/site.toml"), PLAIN).train()
    _, first, again = (line["values"] for line in umbel.audit("north", sent=True)["sent"])
    assert (first["metrics"], again) == (reply.metrics, first)
    assert first["parts"]["update"].keys() == {"bytes", "sha256"}
    assert first["parts"]["update"]["bytes"] == len(reply.payload)


@pytest.mark.slow
@pytest.mark.parametrize("masked", [False, True])
def test_the_statistics_and_scores_that_left_are_those_of_the_sites_table(masked):
    tables = {name: patients(80, seed) for seed, name in enumerate(["east", "north", "south"])}
    sites = provision(tables, CHOSEN if masked else CHOSEN | IN_THE_CLEAR)
    run = sites.submit(study({"rounds": 1}))
    sent = {}
    for name, file in zip(tables, sites.files, strict=True):
        sent[name] = {line["action"]: line for line in umbel.audit(file, sent=True)["sent"]}
    north = sent["north"]
    survey = north["survey"]["values"]["parts"]
    assert ("columns" in survey) is not masked  # what the gate withheld is not in the record
    columns = north["table_totals"]["values"]["legend"]["columns"] if masked else survey["columns"]["columns"]
    (age,) = (column for column in columns if column["name"] == "age")
    assert (age["count"], age["mean"]) == (80, pytest.approx(tables["north"].age.mean()))
    told = north["assess"]["values"]["metrics"]["test_auroc"]
    assert told == pytest.approx(run.site_results()["sites"]["north"]["metrics"]["auroc"]["value"], rel=1e-5)
    action = "score_sums" if masked else "assess"
    counts = [own[action]["values"]["parts"]["sums"]["test/examples"] for own in sent.values()]
    assert sum(map(float, map(torch.tensor, counts))) == run.site_results()["overall"]["n"]
    assert north[action]["before_masking"] is north["train"]["before_masking"] is masked
    shown = CliRunner().invoke(app, ["audit", str(sites.files[1]), "--sent", "--run", run.status()["id"]]).stdout
    assert (f"test_auroc = {told}" in shown, "before masking" in shown) == (True, masked)
    assert set(re.findall(r"run (\w+), round", shown)) == {run.status()["id"]}
    shown = CliRunner().invoke(app, ["audit", str(sites.files[1]), "--sent"]).stdout
    assert ("outside any run" in shown, "run None" in shown) == (True, False)


def test_a_large_tensor_is_abridged_and_a_sparse_one_is_exact():
    sparse = torch.zeros(2, 10**5, dtype=torch.int64)
    sparse[1, 7] = 3
    sums = {"large": torch.ones(MOST_NUMBERS + 1), "sparse": sparse, "small": torch.tensor([0.1], dtype=torch.float64)}
    found = describe_parts(Solve, {"sums": sums})["sums"]
    assert (found["small"], found["sparse"]) == ([0.1], {"shape": [2, 10**5], "non_zero": {"1,7": 3}})
    assert (found["large"]["abridged"], found["large"]["total"]) == (True, MOST_NUMBERS + 1)
    assert len(json.dumps(found)) < 400


@pytest.mark.parametrize("release", ["34a47ad", "2c1c7ae"])
def test_the_log_of_an_earlier_release_opens_and_says_that_it_has_no_values(release):
    shutil.copytree(ROOT / "tests/fixtures" / release / "federation/north", "north")
    assert {line["values"] for line in umbel.audit("north", sent=True)["sent"]} == {None}
    assert "not kept" in CliRunner().invoke(app, ["audit", "north", "--sent"]).stdout
    assert umbel.audit("north")["entries"] == []
