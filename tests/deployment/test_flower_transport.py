"""The transport to real sites, over a stand-in for Flower's Grid."""

import sys
from types import SimpleNamespace

import pytest
from flwr.app import Error, Message, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.supercore.task_identity import TaskIdentity

from tests.support.errors import raises
from umbel.common.errors import Outage
from umbel.common.wire.frames import NO_TOKEN, Action, Instruction
from umbel.transport.base import Outgoing
from umbel.transport.flower.grid import FlowerTransport
from umbel.transport.flower.messages import unwrap, wrap

TRAIN = Instruction(Action.TRAIN, NO_TOKEN)


@pytest.fixture(autouse=True)
def _as_a_serverapp(monkeypatch):
    """Outside its own runtime, Flower makes no message until the process has an identity."""
    for name, value in {"_task_id": 1, "_run_id": 1, "_node_id": SUPERLINK_NODE_ID}.items():
        monkeypatch.setattr(TaskIdentity, name, value)


def pushed(*outgoing):
    """Return the Flower messages that the transport makes of these instructions."""
    messages = []

    def push(batch):
        messages.extend(batch)
        return ["id"] * len(batch)

    FlowerTransport(SimpleNamespace(push_messages=push)).send(outgoing)
    return messages


def test_an_instruction_without_a_deadline_outlasts_a_round_of_months():
    unlimited, limited = pushed(Outgoing(2, TRAIN, b"model"), Outgoing(3, TRAIN, b"model", 15))
    assert unlimited.metadata.ttl > 100 * 86_400
    assert (limited.metadata.ttl, limited.metadata.dst_node_id) == (15, 3)
    assert unwrap(limited, 2) == [TRAIN.encode(), b"model"]


def test_sites_with_the_same_body_share_one_array_so_that_it_is_hashed_once():
    model, patch = bytes(1000), bytes(10)
    messages = pushed(*(Outgoing(node, TRAIN, body) for node, body in enumerate([model, patch, model], 2)))
    first, second, third = (message.content["umbel"]["1"] for message in messages)
    assert first is third
    assert (first.data, second.data) == (model, patch)


def test_the_transport_keeps_no_model_in_memory_once_it_is_sent():
    transport = FlowerTransport(SimpleNamespace(push_messages=lambda batch: ["id"] * len(batch)))
    model = bytes(1000)
    references = sys.getrefcount(model)
    transport.send([Outgoing(2, TRAIN, model)])
    assert sys.getrefcount(model) == references


def test_only_a_message_that_went_missing_is_worth_sending_again():
    (asked,) = pushed(Outgoing(2, TRAIN, b""))
    codes = [ErrorCode.MESSAGE_UNAVAILABLE, ErrorCode.REPLY_MESSAGE_UNAVAILABLE, ErrorCode.NODE_UNAVAILABLE]
    contents = [wrap([b"reply"]), wrap([b"one", b"two"]), RecordDict(), *(Error(code, "why") for code in codes)]
    replies = [Message(content, reply_to=asked) for content in contents]
    received = FlowerTransport(SimpleNamespace(pull_messages=lambda ids: replies)).receive(["id"])
    assert [each.reply for each in received] == [b"reply", *[b""] * 5]
    assert [bool(each.error) for each in received] == [False, *[True] * 5]
    assert [each.lost for each in received] == [False, False, False, True, True, False]


def test_a_node_that_has_left_gets_no_id_and_a_failing_superlink_is_an_outage():
    def fail(*_):
        raise ConnectionError

    outgoing = [Outgoing(2, TRAIN, b"")]
    assert FlowerTransport(SimpleNamespace(push_messages=lambda batch: [None])).send(outgoing) == [""]
    broken = FlowerTransport(SimpleNamespace(get_nodes=fail, push_messages=fail, pull_messages=fail))
    silent = FlowerTransport(SimpleNamespace(push_messages=lambda batch: []))
    for request in (
        broken.nodes,
        lambda: broken.send(outgoing),
        lambda: broken.receive(["id"]),
        lambda: silent.send(outgoing),
    ):
        with raises("superlink-failed", kind=Outage):
            request()
