"""On pretended GPUs, a client batch passes through a codec as its real messages would, and stays on the device."""

import pytest
import torch

from tests.common.codecs.test_round_trips import (
    CASES,
    TENSORS,
    Link,
    assert_matches_real_messages,
    awkward_updates,
    has_shortcut,
    model_of,
)
from tests.support.pretended_gpus import pretended_gpus
from umbel.common.codecs import CODECS
from umbel.common.codecs.base import cosines
from umbel.common.model.layout import Layout


@pytest.mark.parametrize("codec", [case for case in CASES if has_shortcut(case.values[0])])
def test_round_trips_on_a_gpu_equal_real_messages(codec):
    with pretended_gpus():
        model = model_of(TENSORS["half"])
        updates = awkward_updates(Layout(model)).cuda()
        assert assert_matches_real_messages(codec, model.to("cuda"), [(updates, [1] * len(updates))]) >= 7


@pytest.mark.parametrize("name", ["none", "topk", "sign", "ternary", "stc"])
def test_a_client_batch_waits_at_most_once_and_copies_only_its_sizes(name):
    link = Link(CODECS.builtin[name](), model_of(TENSORS["odd"]))
    contexts = link.contexts([1] * 9)
    with pretended_gpus(counting=True) as gpus:
        updates = awkward_updates(link.layout).cuda()
        gpus.take()
        cosines(updates, link.channel.round_trips(updates, contexts).decoded)
        counts = gpus.take()
    assert counts.waits.total() <= 1
    assert counts.bytes_up.total() + counts.bytes_down.total() <= 8 * len(contexts)


def test_cosines_on_a_gpu_equal_those_on_the_cpu():
    rows = awkward_updates(Layout(model_of(TENSORS["odd"])))
    first, second = rows.repeat_interleave(len(rows), 0), rows.repeat(len(rows), 1)
    with pretended_gpus():
        found = cosines(first.cuda(), second.cuda()).cpu()
    torch.testing.assert_close(found, cosines(first, second), rtol=0, atol=1e-6)
