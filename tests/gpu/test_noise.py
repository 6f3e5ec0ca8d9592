"""On a GPU, DP-SGD's noise is drawn in a thread, unless that could show in a site's fixed reply time."""

import threading

import pytest

from tests.support.pretended_gpus import pretended_gpus
from tests.support.runs import EXAMPLE_DP
from tests.support.sites import Line
from umbel.privacy.randomness import SecureGenerator


@pytest.mark.usefixtures("no_time_passes")
@pytest.mark.parametrize(("policy", "in_thread"), [({}, True), ({"reply_seconds": 1e6}, False)], ids=["free", "fixed"])
def test_noise_is_drawn_ahead_only_where_the_reply_time_is_free(policy, in_thread, monkeypatch):
    threads, draw = [], SecureGenerator.normal
    monkeypatch.setattr(
        SecureGenerator, "normal", lambda *call: threads.append(threading.current_thread()) or draw(*call)
    )
    with pretended_gpus():
        line = Line(
            EXAMPLE_DP | {"task.each": 1, "train.device": "cuda"}, policy={"unit": "example", "epsilon": 99.0} | policy
        )
        line.join()
        assert line.train().payload
    assert [thread is not threading.current_thread() for thread in threads] == [in_thread] * EXAMPLE_DP["train.steps"]
