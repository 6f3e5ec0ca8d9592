"""A real site, whose file is edited while it runs, and its record of what it sent."""

from dataclasses import replace
from pathlib import Path

import pytest
import tomli_w

from tests.support.hospitals import STRICT, TRUSTING
from tests.support.runs import PROVIDER_DP, lines
from tests.support.sites import Line
from umbel.client.records.audit import Audit
from umbel.client.site import Site
from umbel.common.failures import Failure
from umbel.common.wire.frames import Action, Reply, Status

FILE = Path("site.toml")


class Running:
    def __init__(self, changes=None, run="0" * 16):
        self.line = Line(changes, run=run)
        self.edit()
        self.site, self.sizes = Site(FILE.resolve()), []
        self.send(replace(self.line.instruction(0), action=Action.JOIN), self.line.plan.model_dump_json().encode())

    def edit(self, **changes):
        FILE.write_text(tomli_w.dumps(self.line.settings.table() | {"name": "north"} | changes))

    def send(self, instruction, body):
        raw = self.site.answer(instruction.encode(), body)
        self.sizes.append(len(raw))
        return Reply.decode(raw)

    def train(self, number):
        return self.send(self.line.instruction(number), self.line.downlink.body())


def test_a_tightened_policy_binds_the_run_that_is_under_way():
    running = Running()
    assert "loss" in running.train(1).metrics
    running.edit(policy=TRUSTING | {"figures": ["examples"]})
    assert running.train(1).metrics == {}  # a repeat, from the store
    assert running.train(2).metrics == {}
    running.edit(policy=STRICT)
    refusal = running.train(3)
    assert (refusal.status, refusal.reason.startswith("policy.unit")) == (Status.REFUSED, True)


@pytest.mark.parametrize(
    "mistake", [{"policy": {"unti": "provider"}}, {"state_path": "elsewhere"}, {"name": "south"}, {"pooled": True}]
)
def test_no_update_leaves_while_the_file_needs_attention(mistake):
    running = Running()
    running.edit(**mistake)
    assert running.train(1).status is Status.FAILED
    running.edit()
    assert running.train(1).status is Status.OK


def test_the_audit_log_has_every_message_and_counts_those_without_noise():
    plain = Running()
    plain.train(1)
    plain.train(2)
    sent = lines("state/sent.jsonl")
    assert [(line["action"], line["round"], line["bytes"]) for line in sent] == list(
        zip(["join", "train", "train"], range(3), plain.sizes, strict=True)
    )
    assert {line["run"] for line in sent} == {"0" * 16}
    assert set(sent[1]["figures"]) == {"loss", "half", "lr"}
    with Path("state/sent.jsonl").open("a") as file:
        file.write('{"format": 1, "ti')  # a crash
    Running(PROVIDER_DP, run="1" * 16).train(1)
    Running(PROVIDER_DP | {"privacy.seeded": True}, run="2" * 16).train(1)
    assert Audit(Path("state"), "north").summary().startswith("4 update(s) in 3 run(s), 3 of them without noise")
    assert Audit(Path("state"), "south").summary() == "no update has left this site"


def test_nothing_leaves_that_the_log_cannot_take():
    running = Running()
    Path("state/sent.jsonl").unlink()
    Path("state/sent.jsonl").mkdir()
    assert running.train(1) == Reply.failed(Failure.STORAGE)
