"""Whole rounds against an independent plain-PyTorch FedAvg."""

import copy

import pytest
import torch
from safetensors.torch import save_file

from tests.support.runs import flat, lines, simulate, traffic, weights
from tests.support.tasks import Blobs

# Three clinics with 30, 30 and 20 records. Each batch is a clinic's whole data, so the order of records can't matter.
CLINICS = {"task.groups": 8, "clients.partition": "natural", "train.batch_size": 999, "train.epochs": 3, "rounds": 1}


def start_model(**task):
    torch.manual_seed(1)
    model = Blobs(**task).build_model()
    save_file({name: value.clone() for name, value in model.state_dict().items()}, "start.safetensors")
    return model


def local_states(model):
    inputs, labels, owners = Blobs(groups=8).load("train").examples.tensors
    for clinic in range(3):
        local, mine = copy.deepcopy(model), owners % 3 == clinic
        optimizer = torch.optim.SGD(local.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(local(inputs[mine]), labels[mine]).backward()
            optimizer.step()
        yield local.state_dict()


def average(model, shares=(3 / 8, 3 / 8, 2 / 8)):
    states = list(local_states(model))
    mean = {
        name: sum(share * state[name].double() for share, state in zip(shares, states, strict=True))
        for name in states[0]
    }
    return {name: value.to(states[0][name].dtype) for name, value in mean.items()}


@pytest.mark.parametrize("kind", ["mlp", "tied"])
def test_one_round_equals_plain_fedavg_with_batchnorm_counters_and_ties(kind):
    model = start_model(model=kind)
    result = weights(simulate(CLINICS | {"task.model": kind, "start_from": "start.safetensors"}).folder)
    torch.testing.assert_close(result, average(model), atol=1e-6, rtol=1e-5)
    model.load_state_dict(result)


def test_uniform_weights_and_the_median_equal_theirs():
    model, changes = start_model(), CLINICS | {"start_from": "start.safetensors"}
    uniform = simulate(changes | {"strategy.weighting": "uniform"})
    torch.testing.assert_close(weights(uniform.folder), average(model, [1 / 3] * 3))
    median = torch.stack([flat(state) for state in local_states(model)]).median(0).values
    torch.testing.assert_close(
        flat(weights(simulate(changes | {"strategy.aggregate": "median"}).folder)), median, atol=1e-6, rtol=0
    )


@pytest.mark.parametrize(
    ("changes", "make_optimizer"),
    [
        ({"strategy.lr": 0.7, "strategy.momentum": 0.9}, lambda p: torch.optim.SGD(p, 0.7, 0.9)),
        ({"strategy.optimizer": "adam", "strategy.lr": 0.02}, lambda p: torch.optim.Adam(p, 0.02, (0.9, 0.99), 1e-3)),
    ],
    ids=["momentum", "adam"],
)
def test_server_optimizers_equal_torchs(changes, make_optimizer):
    model = start_model()
    optimizer = make_optimizer(model.parameters())
    for _ in range(3):
        mean = average(model)
        for name, parameter in model.named_parameters():
            parameter.grad = parameter.detach() - mean[name]
        optimizer.step()
    result = simulate(CLINICS | changes | {"rounds": 3, "start_from": "start.safetensors"})
    torch.testing.assert_close(weights(result.folder), model.state_dict(), atol=1e-5, rtol=0)


def test_no_codec_and_no_server_optimizer_touches_a_buffer():
    model = start_model(model="tied")
    lossy = {"uplink.codec": "sign", "strategy.lr": 3.0, "task.model": "tied", "start_from": "start.safetensors"}
    result, expected = weights(simulate(CLINICS | lossy).folder), average(model)
    for name in ("norm.running_mean", "norm.running_var", "norm.num_batches_tracked", "mask"):
        torch.testing.assert_close(result[name], expected[name])


@pytest.mark.parametrize(
    ("task", "size"),
    [
        ({}, 4 * (12 * 16 + 16 + 16 * 3 + 3)),
        ({"model": "frozen"}, 4 * (16 * 3 + 3)),
        ({"dtype": "bfloat16"}, 2 * (12 * 16 + 16 + 16 * 3 + 3)),
        ({"dtype": "float64"}, 8 * (12 * 16 + 16 + 16 * 3 + 3)),
        ({"model": "tied"}, 4 * (12 * 12 + 4 * 12 + 12 * 3 + 3) + 4 * (2 * 12 + 2) + 8),
    ],
)
def test_each_tensor_that_must_travel_does_so_once_in_its_own_dtype(task, size):
    changes = {f"task.{key}": value for key, value in task.items()} | {"conventions": 1}  # which keep half precision
    result, start = simulate(changes), weights(simulate(changes | {"train.lr": 0, "rounds": 1}).folder)
    assert all(size < int(row["bytes"]) <= size + 66 for row in traffic(result.folder))
    trained = weights(result.folder)
    assert {name: (value.dtype, value.shape) for name, value in trained.items()} == {
        name: (value.dtype, value.shape) for name, value in Blobs(**task).build_model().state_dict().items()
    }
    assert result.metrics[-1]["test_loss"] < 0.9 * result.metrics[0]["test_loss"]
    if task.get("model") == "frozen":
        assert torch.equal(trained["0.weight"], start["0.weight"])


def test_sampling_follows_the_seed_and_reaches_every_site():
    def asked(seed):
        result = simulate({"clients.count": 6, "clients.per_round": 2, "rounds": 15, "seed": seed, "evaluate.every": 0})
        assert {line["clients"] for line in lines(result.folder / "metrics.jsonl")} == {2}
        return [row["receiver"] for row in traffic(result.folder) if row["sender"] == "server"]

    assert asked(0) == asked(0) != asked(1)
    assert len(set(asked(0))) == 6
