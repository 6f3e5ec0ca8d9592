"""The warm start, and the codec that keeps a part of it as it is."""

import pytest
import torch
from torch.utils.data import TensorDataset

import umbel
from tests.support.errors import raises
from tests.support.runs import same_bits, simulate, weights
from tests.support.tasks import Blobs


class Generating(Blobs):
    def generated_examples(self, count):
        labels = torch.randint(3, (count,))
        return TensorDataset(torch.randn(count, 12) + 2.5 * torch.eye(3, 12)[labels], labels, labels)


WARM = {"task.name": f"{__name__}:Generating", "warm_start.steps": 40, "warm_start.lr": 0.03}


def test_the_sites_go_on_from_it_and_a_resume_does_not_repeat_it():
    still = {"train.lr": 0, "rounds": 1}
    assert simulate(still).metrics[0]["test_accuracy"] < 0.6 < 0.85 < simulate(WARM | still).metrics[0]["test_accuracy"]
    resumed = umbel.resume(simulate(WARM | {"rounds": 1}).folder, overrides={"rounds": 3})
    assert same_bits(weights(simulate(WARM).folder), weights(resumed.folder))


@pytest.mark.parametrize("secure", [False, True])
def test_tensors_outside_the_subset_keep_their_warm_values(secure):
    start = weights(simulate(WARM | {"train.lr": 0, "rounds": 1}).folder)
    subset = {"uplink.codec": "subset", "uplink.tensors": ["bias"], "secure_aggregation.enabled": secure}
    trained = weights(simulate(WARM | subset).folder)
    assert [name for name in sorted(start) if not torch.equal(start[name], trained[name])] == ["0.bias", "2.bias"]


def test_mistakes_are_named():
    with raises("missing-method", "generated_examples"):
        simulate({"warm_start.steps": 1})
    with raises("unknown-tensor", "lora_B"):
        simulate({"uplink.codec": "subset", "uplink.tensors": ["lora_B"]})
