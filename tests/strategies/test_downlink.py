import shutil

import pytest
import torch

from tests.support.runs import UPDATE_CODECS, same_bits, simulate, simulate_through, traffic, weights
from tests.support.sites import Line
from umbel.client.receiver import NeedsModel, Receiver
from umbel.common.model.layout import Weights

WHOLE = 4 * (12 * 16 + 16 + 16 * 3 + 3)


@pytest.fixture
def separate_sites(monkeypatch):
    """Sites of one process share a decoded model. Without that, each must follow the patches itself."""
    receive = Receiver.weights
    monkeypatch.setattr(
        Receiver, "weights", lambda self, *given, **own: receive(Receiver(self._components), *given, **own)
    )


def sizes_to(site, folder):
    return {int(row["round"]): int(row["bytes"]) for row in traffic(folder) if row["receiver"] == site}


@pytest.mark.parametrize("name", [name for name, kind in UPDATE_CODECS.items() if kind.lossy and not kind.reads_data])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_site_at_any_version_reaches_the_servers_bits_by_the_smaller_way(name, dtype):
    line = Line({"downlink.codec": name, "task.model": "tied", "task.dtype": dtype, "conventions": 1})
    downlink, target, history = line.downlink, line.context.initial, []
    for version in range(1, 7):
        history.append(downlink.reference.vector)
        step = torch.randn(len(target.vector), generator=torch.Generator().manual_seed(version)) / 50
        target = Weights(target.vector + step, [buffer + 1 for buffer in target.buffers])
        downlink.publish(version, target)
    for held, vector in enumerate(history):
        assert len(downlink.body(held)) <= len(downlink.body())
        received = Receiver(line.components).weights(
            downlink.body(held), downlink.digest, vector, version=downlink.version
        )
        assert torch.equal(received.vector, downlink.reference.vector)
    with pytest.raises(NeedsModel):
        Receiver(line.components).weights(downlink.body(5), downlink.digest, history[0] + 1, version=downlink.version)


def test_the_servers_error_feedback_sends_everything_in_the_end():
    line = Line({"downlink.codec": "topk", "downlink.fraction": 0.25})
    target = Weights(line.context.initial.vector + 1, [])
    for version in range(1, 5):
        line.downlink.publish(version, target)
    torch.testing.assert_close(line.downlink.reference.vector, target.vector)


def test_without_feedback_what_a_patch_leaves_out_is_dropped():
    kept, dropped = (
        simulate({"downlink.codec": "topk", "downlink.error_feedback": on, "rounds": 8}) for on in (True, False)
    )
    assert kept.metrics[-1]["test_loss"] < dropped.metrics[-1]["test_loss"]


def test_sites_that_skip_rounds_pay_only_for_the_patches_they_missed(separate_sites):
    changes = {"downlink.codec": "sign", "clients.count": 6, "clients.per_round": 2, "rounds": 14}
    result = simulate(changes | {"uplink.codec": "3sfc", "uplink.steps": 2})
    patch, last = 4 * 4 + 33 + 1, 1
    for number, size in sizes_to("site-0", result.folder).items():
        assert size == 67 + patch * (number - last)
        last = number
    assert {line["set_aside"] for line in result.metrics} == {0}
    assert result.metrics[-1]["test_accuracy"] > 0.75


def test_a_site_that_lost_its_model_gets_it_whole_within_the_round(separate_sites, tmp_path):
    def wipe(site, number, raw):
        if (site, number) == ("site-2", 2):
            shutil.rmtree(next(tmp_path.glob("runs/*/checkpoint/sites/runs/*/site-1")))
        return raw

    run, clean = simulate_through(wipe, {"downlink.codec": "sign"}), simulate({"downlink.codec": "sign"})
    assert same_bits(weights(run.path), weights(clean.folder))
    assert sizes_to("site-1", run.path)[3] > WHOLE > sizes_to("site-0", run.path)[3]


def test_a_start_from_saved_weights_goes_whole_once(separate_sites):
    sizes = sizes_to("site-0", simulate({"downlink.codec": "sign", "start_from": str(simulate().folder)}).folder)
    assert sizes[1] > WHOLE > 5 * sizes[2]
