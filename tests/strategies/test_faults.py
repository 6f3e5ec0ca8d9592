from dataclasses import replace

import pytest

import umbel
from tests.support.errors import logged, raises
from tests.support.runs import same_bits, simulate, simulate_through, weights
from umbel.common.failures import Failure
from umbel.common.wire.frames import Reply, Status
from umbel.transport.simulated import LocalTransport

NAN = b"\0\0\xc0\x7f"
TIED = {"task.model": "tied", "strategy.deadline": 1.0}


def edited(change):
    return lambda raw: replace(reply := Reply.decode(raw), **change(bytes(reply.payload))).encode()


FAULTS = {
    "truncated": (lambda raw: raw[:-9], "truncated"),
    "garbage": (lambda raw: b"\x80\x04pickle", "not an Umbel message"),
    "oversized": (edited(lambda payload: {"payload": payload + bytes(4000)}), "oversized"),
    "wrong-shape": (edited(lambda payload: {"payload": payload[:-4]}), "truncated"),
    "not-finite": (edited(lambda payload: {"payload": payload[:-4] + NAN}), "not finite"),
    "bad-buffer": (edited(lambda payload: {"payload": NAN + payload[4:]}), "buffers are not finite"),
    "zero-weight": (edited(lambda payload: {"examples": 0}), "zero weight"),
    "other-version": (lambda raw: raw[:1] + b"\x07" + raw[2:], "wire version 7"),
    "silent": (lambda raw: None, "in time"),
}


def at_site_1_in_round_2(fault):
    return lambda site, number, raw: fault(raw) if (site, number) == ("site-1", 2) else raw


@pytest.mark.parametrize("name", FAULTS)
def test_a_bad_update_is_set_aside_by_name_and_touches_nothing(name):
    fault, reason = FAULTS[name]
    run = simulate_through(at_site_1_in_round_2(fault), TIED)
    without = simulate_through(at_site_1_in_round_2(lambda raw: Reply(Status.NO_DATA).encode()), TIED)
    assert same_bits(weights(run.path), weights(without.path))
    assert [line["clients"] for line in run.metrics()] == [3, 2, 3]
    (event,) = [event for event in run.events() if event.kind == "set aside"]
    assert (event.round, event.site) == (2, "site-1")
    assert reason in event.detail


def test_a_round_short_of_its_quorum_fails_and_can_be_resumed(tmp_path):
    changes = {"strategy.quorum": 3, "uplink.codec": "topk"}
    with raises("no-quorum", "Round 2", "strategy.quorum", "site-1", kind=umbel.RunError):
        simulate_through(at_site_1_in_round_2(lambda raw: raw[:-1]), changes)
    (folder,) = (tmp_path / "runs").iterdir()
    assert same_bits(weights(umbel.resume(folder).folder), weights(simulate(changes).folder))


def test_a_site_that_refuses_is_asked_no_more_and_the_others_go_on():
    run = simulate_through(at_site_1_in_round_2(lambda raw: Reply.problem(Status.REFUSED, "policy.epsilon").encode()))
    assert [(line["clients"], line["set_aside"]) for line in run.metrics()] == [(3, 0), (2, 1), (2, 0)]


def test_a_refusal_that_breaks_the_quorum_has_the_round_sampled_again():
    refusal = Reply.problem(Status.REFUSED, "policy.epsilon").encode()
    run = simulate_through(
        lambda site, number, raw: refusal if number and site != "site-2" else raw, {"clients.per_round": 1, "rounds": 8}
    )
    assert [line["clients"] for line in run.metrics()] == [1] * 8
    assert sorted(event.site for event in run.events() if event.kind == "refused") == ["site-0", "site-1"]


def test_a_run_does_not_start_without_a_site_whose_joining_failed():
    failures = [Reply.failed(Failure.STORAGE).encode()]
    with raises("sites-missing", "clients.count", "site-0", Reply.failed(Failure.STORAGE).reason, kind=umbel.RunError):
        simulate_through(lambda site, number, raw: failures.pop() if failures else raw)


def test_a_site_whose_joining_failed_in_mid_run_is_greeted_again(monkeypatch):
    monkeypatch.setattr("umbel.server.sites.roster.RETRY_SECONDS", 0)
    troubles = [Reply(Status.NEEDS_PLAN).encode(), Reply.failed(Failure.STORAGE).encode()]

    def tamper(site, number, raw):
        has_lost_its_plan = number == 2 or len(troubles) == 1
        return troubles.pop(0) if site == "site-0" and troubles and has_lost_its_plan else raw

    run = simulate_through(tamper, {"rounds": 5})
    assert ([line["clients"] for line in run.metrics()][1], run.metrics()[-1]["clients"], troubles) == (2, 3, [])


def test_a_site_with_no_data_is_skipped(caplog):
    result = simulate({"task.groups": 2})
    assert [line["clients"] for line in result.metrics] == [2, 2, 2]
    assert ["site-2" in message for message in logged(caplog, "skipped")] == [True]


def test_a_site_with_nan_data_is_named_and_the_rest_learn(caplog):
    result = simulate({"task.nan_groups": [0], "clients.partition": "natural"})
    assert result.metrics[-1]["test_accuracy"] > 0.75
    assert [("clinic 0" in each, "NaN" in each) for each in logged(caplog, "set-aside")] == [(True, True)] * 3


def test_the_order_in_which_replies_arrive_changes_no_bit(monkeypatch):
    in_order, receive = simulate({"clients.count": 6}), LocalTransport.receive
    monkeypatch.setattr(LocalTransport, "receive", lambda self, ids: list(receive(self, ids))[::-1])
    assert same_bits(weights(simulate({"clients.count": 6}).folder), weights(in_order.folder))
