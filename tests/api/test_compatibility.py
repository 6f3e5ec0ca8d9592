"""What a released Umbel stored must open and resume for good. Add fixtures for a new format, and never edit these."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import umbel
from tests.support.runs import ROOT, lines
from umbel.client.audit import Audit
from umbel.client.host import Host, Request
from umbel.client.settings import read_site_file
from umbel.common.privacy.ledger import Ledger
from umbel.common.wire import Instruction, Reply, Status

formats = pytest.mark.parametrize(
    "fixtures", sorted((ROOT / "tests" / "fixtures").glob("format-*")), ids=lambda path: path.name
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
    host, first = Host(settings), Instruction.decode((site / "instruction").read_bytes())

    def ask(instruction):
        (raw,) = host.answer([Request(settings.name, instruction.encode(), (site / "body").read_bytes())])
        return raw, Ledger(settings.ledger_path(settings.name)).spent().total()

    assert ask(first) == ((site / "reply").read_bytes(), 1)
    later = [ask(replace(first, round=number, accepted=first.token)) for number in (2, 3)]
    assert [(Reply.decode(raw).status, spent) for raw, spent in later] == [(Status.OK, 2), (Status.REFUSED, 2)]
