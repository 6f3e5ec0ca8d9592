"""What a site lets a server do, and learn."""

import contextlib
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.errors import raises
from tests.support.runs import CLIENT_DP, PROVIDER_DP, ROOT
from tests.support.sites import Line
from tests.support.tasks import SECRET, Blobs
from tests.tasks.test_image import write_images
from umbel.client.policy.admission import admit
from umbel.common.config.schema import AlgorithmConfig, FaultsConfig, LinkConfig, QueryConfig, TaskConfig
from umbel.common.failures import Failure
from umbel.common.wire.frames import Action, Reply, Status
from umbel.privacy.accounting import Release, filter_epsilon
from umbel.privacy.ledger import Ledger

PROVIDER = {"unit": "provider", "epsilon": 50.0}


def releases():
    return Ledger(Path("state/ledger.jsonl")).spent()


@pytest.mark.parametrize(
    ("changes", "policy", "rule"),
    [
        ({}, {"unit": "client"}, "policy.unit"),
        (CLIENT_DP, PROVIDER, "policy.unit"),
        ({**PROVIDER_DP, "privacy.seeded": True}, PROVIDER, "privacy.seeded"),
        (PROVIDER_DP, {**PROVIDER, "min_noise_multiplier": 1.1}, "policy.min_noise_multiplier"),
        ({}, {"figures": ["loss"]}, "policy.figures"),
    ],
)
def test_a_plan_against_the_policy_is_refused_by_its_rule(changes, policy, rule):
    line = Line(changes, policy=policy)
    reply = line.join()
    assert reply.status is Status.REFUSED
    assert rule in reply.reason
    assert line.train().status is Status.NEEDS_PLAN


@pytest.mark.parametrize(
    ("update", "rule"),
    [
        ({"task": TaskConfig(name="intruder:Task")}, "allow.tasks"),
        ({"uplink": LinkConfig(codec="intruder:Codec")}, "allow.codecs"),
        ({"algorithm": AlgorithmConfig(name="intruder:Algorithm")}, "allow.algorithms"),
        ({"query": QueryConfig(name="intruder:Query")}, "allow.queries"),
        ({"faults": FaultsConfig(share=0.5, kind="intruder:Attack")}, "faults.share"),
        ({"task": TaskConfig(name="tests.support.tasks:Blobs", path="elsewhere")}, "task.path"),
    ],
)
def test_a_plan_cannot_name_a_module_or_a_path(update, rule, monkeypatch, tmp_path):
    Path("intruder.py").write_text("open('trace', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    reply = Line(forged=lambda plan: plan.model_copy(update=update)).join()
    assert (reply.status, rule in reply.reason) == (Status.REFUSED, True)
    assert not Path("trace").exists()


@pytest.mark.parametrize("share", [0, 0.5])
def test_a_pooled_site_imports_no_attack_that_it_does_not_list(share, monkeypatch, tmp_path):
    Path("intruder.py").write_text("open('trace', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    faults = FaultsConfig(share=share, kind="intruder:Attack")
    line = Line(forged=lambda plan: plan.model_copy(update={"faults": faults}))
    line.settings = line.settings.model_copy(update={"pooled": True})
    line.restart()
    assert ("allow.attacks" in line.join().reason, Path("trace").exists()) == (bool(share), False)


@pytest.mark.parametrize(("pooled", "allowed"), [(False, True), (True, False), (True, True)])
def test_only_a_pooled_site_that_allows_it_takes_an_unsound_plan(pooled, allowed):
    line = Line({"algorithm.name": "scaffold", "strategy.name": "fedbuff", "simulation.allow_unsound": True})
    allow = line.settings.allow.model_copy(update={"unsound": allowed})
    settings = line.settings.model_copy(update={"pooled": pooled, "allow": allow})
    with contextlib.nullcontext() if pooled and allowed else raises("unsound-plan", "strategy.name"):
        admit(line.plan, settings)


def test_a_server_cannot_regroup_a_sites_providers_or_slip_in_an_unsound_codec():
    image = {"task.name": "image", "task.providers": 50, **PROVIDER_DP}
    regrouped = Line(image, forged=lambda plan: plan.model_copy(update={"task": TaskConfig(name="image", providers=9)}))
    assert "task.providers" in regrouped.join().reason
    leaky = Line(PROVIDER_DP, forged=lambda plan: plan.model_copy(update={"uplink": LinkConfig(codec="fedsynth")}))
    assert "raw data" in leaky.join().reason


def test_only_the_allowed_facts_leave():
    line = Line({"strategy.weighting": "uniform", "uplink.codec": "sign"}, policy={"figures": ["cosine"]})
    line.join()
    reply = line.train()
    assert (reply.examples, list(reply.metrics)) == (1, ["cosine"])
    assert line.send(line.instruction(action=Action.EVALUATE)).failure is Failure.SCORES_WITHHELD


def test_a_failure_leaves_as_a_code_and_its_text_stays_in_the_sites_log(caplog):
    failing = Line({"task.raising_groups": [0]})
    failing.join()
    assert failing.train() == Reply.failed(Failure.OTHER)
    assert SECRET in caplog.text


@pytest.mark.parametrize(
    ("allowed", "sent"),
    [(["cosine", "examples"], {"cosine"}), (["loss"], {"loss", "lr", "cosine_loss", "steps_loss"})],
)
def test_a_part_of_the_loss_cannot_pass_for_another_fact(allowed, sent, monkeypatch):
    loss = Blobs.loss
    monkeypatch.setattr(Blobs, "loss", lambda *given: dict.fromkeys(["loss", "cosine", "steps"], loss(*given)["loss"]))
    line = Line({"strategy.weighting": "uniform", "uplink.codec": "sign"}, policy={"figures": allowed})
    line.join()
    assert set(line.train().metrics) == sent


def test_under_provider_privacy_every_byte_but_the_noised_update_is_the_same_whatever_the_data(monkeypatch):
    """Sites with much, little, poisoned and no data are asked the same things, and their bytes are compared."""
    sent, load = [], Blobs.load
    for index, data in enumerate(
        [{}, {"groups": 3, "each": 37}, {"nan_groups": [0, 1], "raising_groups": [2, 3]}, None]
    ):
        line = Line({**PROVIDER_DP, "privacy.sample_rate": 1.0}, state=f"state-{index}")
        monkeypatch.setattr(
            Blobs, "load", lambda self, split, data=data: None if data is None else load(Blobs(**data), split)
        )
        line.join(), line.train(1), line.train(2)
        update_bytes = 4 * line.context.layout.size
        for reply in map(Reply.decode, line.sent[1:]):
            assert (reply.status, reply.examples, reply.metrics, len(reply.payload)) == (Status.OK, 1, {}, update_bytes)
        sent.append([line.sent[0], *(raw[: -update_bytes - 4] for raw in line.sent[1:])])
    assert all(transcript == sent[0] for transcript in sent)


def test_under_provider_privacy_no_exception_text_leaves(monkeypatch):
    def load(self, split):
        raise OSError(f"can't open the file of {SECRET}")

    line = Line(PROVIDER_DP)
    monkeypatch.setattr(Blobs, "load", load)
    assert line.join() == Reply.failed(Failure.OTHER)


def test_a_repeat_is_free_and_any_other_instruction_is_charged():
    line = Line(PROVIDER_DP, policy=PROVIDER)
    line.join()
    first = line.train(1)
    line.restart()
    assert (line.train(1), releases().total()) == (first, 1)
    line.downlink.publish(1, type(line.context.initial)(line.context.initial.vector + 1e-3, []))
    assert line.train(1) != first  # the same round number, with other weights
    assert releases().total() == 2


@pytest.mark.usefixtures("no_time_passes")
def test_the_total_holds_across_runs_with_different_settings():
    policy, statuses = {**PROVIDER, "epsilon": 9.0, "reply_seconds": 1}, []
    for run, noise in (("a" * 16, 2.0), ("b" * 16, 1.2)):
        line = Line({**PROVIDER_DP, "privacy.noise_multiplier": noise}, policy=policy, run=run)
        line.join()
        replies = [line.train(number) for number in range(1, 9)]
        statuses.append({reply.status for reply in replies})
    assert statuses == [{Status.OK}, {Status.OK, Status.REFUSED}]
    assert "policy.epsilon" in replies[-1].reason
    one_more = releases() + type(releases())([Release(1.2, 0.5)])
    assert filter_epsilon(releases(), delta=1e-5) <= 9 < filter_epsilon(one_more, delta=1e-5)


@pytest.mark.usefixtures("no_time_passes")
@pytest.mark.parametrize(("timing", "rate"), [({}, 1.0), ({"reply_seconds": 1}, 0.5)])
def test_only_a_fixed_reply_time_earns_the_ledger_credit_for_sampling(timing, rate):
    line = Line(PROVIDER_DP, policy=PROVIDER | timing)
    line.join(), line.train()
    assert Ledger(Path("state/ledger.jsonl")).enforced("provider") == {Release(1.0, rate): 1}


def test_a_site_holds_the_server_to_the_runs_own_budget():
    line = Line({**PROVIDER_DP, "privacy.noise_multiplier": None, "privacy.epsilon": 2.0})
    line.join()
    assert [line.train(number).status for number in (1, 2, 3, 4)] == [Status.OK] * 3 + [Status.REFUSED]


def test_a_corrupt_ledger_stops_the_site():
    line = Line(PROVIDER_DP)
    line.join(), line.train(1)
    Path("state/ledger.jsonl").write_text("")
    assert line.train(2).status is Status.REFUSED
    line.restart()
    assert "ledger is corrupt" in line.join().reason


def test_a_reply_that_fails_after_the_noise_is_charged_and_its_repeat_draws_no_new_noise():
    """A divisor this small overflows float32 for about half of all draws, so failing depends on the noised sum."""
    line = Line({**PROVIDER_DP, "uplink.codec": "topk", "privacy.providers_per_round": 4.3e-39})
    line.join()
    statuses = [[line.train(number).status for _ in range(3)] for number in range(1, 41)]
    assert {tuple(repeats) for repeats in statuses} == {(Status.OK,) * 3, (Status.FAILED,) * 3}
    assert releases().total() == 40


def test_a_site_that_demands_provider_privacy_fixes_how_its_images_are_loaded():
    write_images("d", inner="patient")
    image = {"task.name": "image", "task.dataset": "folder", "task.path": "d", "task.providers": "folders"}
    line = Line(image | PROVIDER_DP, policy=PROVIDER)
    assert "task.classes, task.size, task.channels" in line.join().reason
    for classes, status in ((["dark", "light"], Status.OK), (["light", "dark"], Status.REFUSED)):
        fixed = {"classes": classes, "size": [8, 10], "channels": 3}
        line.settings = line.settings.model_copy(update={"task": line.settings.task | fixed})
        line.restart()
        assert line.join().status is status


def test_a_site_that_demands_provider_privacy_never_scores_a_holdout_of_the_servers_choosing():
    def scores(holdout):
        line = Line({**PROVIDER_DP, "clients.holdout": holdout}, policy={**PROVIDER, "figures": ["evaluation"]})
        line.join()
        return line.send(line.instruction(action=Action.EVALUATE)).metrics

    assert scores(0.5) == scores(0) != {}


KILLED_SITE = """
import os, signal, sys
from tests.support.runs import PROVIDER_DP
from tests.support.sites import Line

for limit in range(1, 100):  # a child for each moment at which something reaches the disk
    os.makedirs(str(limit))
    if not (child := os.fork()):
        os.chdir(str(limit))
        line = Line({**PROVIDER_DP, "uplink.codec": "topk"})
        line.join()
        calls, fsync = iter(range(1, 100)), os.fsync
        os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == limit else fsync(file)
        line.train()
        open("sent", "wb").write(line.sent[-1])
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    print(status, flush=True)
    if status != -signal.SIGKILL:
        break
"""


def test_a_site_killed_at_any_write_has_sent_no_more_than_its_ledger_says(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    statuses = subprocess.run([sys.executable, "-c", KILLED_SITE], capture_output=True, text=True).stdout.split()
    assert set(statuses[:-1]) == {str(-signal.SIGKILL)}
    outcomes = []
    for moment in range(1, len(statuses) + 1):
        monkeypatch.chdir(tmp_path / str(moment))
        outcomes.append((releases().total(), int(Path("sent").exists())))
        line = Line({**PROVIDER_DP, "uplink.codec": "topk"})
        assert line.train() == line.train()
        assert releases().total() == 1
    assert set(outcomes) == {(0, 0), (1, 0), (1, 1)}  # charged and never sent happens; sent and not charged never does
