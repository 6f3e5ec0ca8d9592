import shutil

import pytest
import torch

from tests.support.runs import simulate, weights
from tests.support.sites import Line
from umbel.common.failures import Failure
from umbel.common.model.layout import Weights
from umbel.common.wire.frames import NO_TOKEN, Status
from umbel.training.loop import Trainer

TOPK = {"uplink.codec": "topk", "uplink.fraction": 0.1}


def joined(*arguments, **keywords):
    line = Line(*arguments, **keywords)
    assert line.join().status is Status.OK
    return line


def test_a_repeated_instruction_gets_the_stored_reply_even_after_a_restart(monkeypatch):
    line = joined(TOPK)
    first = line.train()
    line.restart()
    monkeypatch.setattr(Trainer, "train", lambda *arguments: pytest.fail("it trained again"))
    assert line.train() == first


def test_an_update_that_the_server_never_used_leaves_no_trace():
    direct, detour = joined(TOPK, state="direct"), joined(TOPK, state="detour")
    used = direct.instruction(1).token
    direct.train(1), detour.train(1)
    detour.train(2, used)
    assert detour.train(3, used) == direct.train(3, used)
    assert direct.train(3, used).payload != joined(TOPK, state="fresh").train(3).payload  # the residual is in it


def test_a_site_whose_loss_turns_nan_says_so_and_keeps_its_state():
    line, twin = joined(TOPK), joined(TOPK, state="twin")
    used, good = line.instruction(1).token, line.context.initial
    line.train(1), twin.train(1)
    line.downlink.publish(1, Weights(good.vector * torch.nan, []))
    reply = line.train(2, used)
    assert reply.failure is Failure.DIVERGED
    line.downlink.publish(2, good)
    assert line.train(3, used) == twin.train(3, used)


def test_only_two_states_are_kept():
    line, accepted = joined(TOPK), NO_TOKEN
    for number in range(1, 6):
        line.train(number, accepted)
        accepted = line.instruction(number, accepted).token
    assert len(list(line.settings.state_path.rglob("*.safetensors"))) == 2


def test_a_site_that_lost_its_disk_asks_for_the_plan():
    line = joined()
    shutil.rmtree(line.settings.state_path)
    line.restart()
    assert line.train().status is Status.NEEDS_PLAN


@pytest.mark.parametrize("share", [True, 0.25])
def test_training_from_the_residual_starts_there(monkeypatch, share):
    line, starts, train = joined(TOPK | {"uplink.train_from_residual": share}), [], Trainer.train
    dense = joined(state="dense")
    residual = dense.decode(dense.train(1)) - line.decode(line.train(1))
    monkeypatch.setattr(Trainer, "train", lambda self, job: starts.append(job.start.vector) or train(self, job))
    line.train(2, line.instruction(1).token)
    torch.testing.assert_close(starts[0], line.context.initial.vector + share * residual)


def test_site_only_weights_train_at_the_site_and_never_travel():
    personal = {"task.model": "personal", "clients.count": 1, "train.batch_size": 999}
    once, thrice = simulate(personal | {"rounds": 1, "train.steps": 3}), simulate(personal)
    torch.testing.assert_close(weights(thrice.folder), weights(once.folder))  # so the bias was carried along
    assert torch.equal(weights(thrice.folder)["2.bias"], Line().context.model[2].bias)
    assert thrice.metrics[0]["bytes_up"] == simulate({"clients.count": 1}).metrics[0]["bytes_up"] - 3 * 4
