import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from umbel import WireError
from umbel.common.wire.binary import Reader, varint
from umbel.common.wire.frames import Action, Instruction, Reply, Status, seal

REPLY = Reply(examples=300, metrics={"loss": 0.5}, payload=b"update").encode()


def test_messages_come_back_as_they_went():
    instruction = Instruction(Action.TRAIN, b"p" * 16, 7, b"m" * 16, b"a" * 16)
    assert Instruction.decode(instruction.encode()) == instruction
    assert Reply.decode(REPLY) == Reply(Status.OK, 300, {"loss": 0.5}, b"update")


def test_every_cut_and_every_flipped_bit_is_caught():
    cuts = [REPLY[:length] for length in range(len(REPLY))]
    flips = [(int.from_bytes(REPLY) ^ 1 << bit).to_bytes(len(REPLY)) for bit in range(8 * len(REPLY))]
    for damaged in [*cuts, *flips, REPLY + b"\0"]:
        with pytest.raises(WireError):
            Reply.decode(damaged)


def test_another_wire_version_is_told_in_words():
    with pytest.raises(WireError, match=r"wire version 9 .* install the same Umbel"):
        Reply.decode(REPLY[:1] + b"\x09" + REPLY[2:])


@given(st.binary(max_size=60))
def test_a_well_framed_lie_gives_a_wire_error_or_a_printable_reply(content):
    with contextlib.suppress(WireError):
        reply = Reply.decode(seal(Status.FAILED, [content]))
        assert (reply.reason + "".join(reply.metrics)).isprintable()


@given(st.integers(0, 2**63 - 1))
def test_varints_round_trip(number):
    assert Reader(varint(number)).varint() == number
