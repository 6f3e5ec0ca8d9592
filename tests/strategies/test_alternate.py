"""`lora.alternate`: B trains in odd rounds and A in even ones."""

import pytest
import torch

import umbel
from tests.support.errors import raises
from tests.support.runs import CLIENT_DP, EXAMPLE_DP, PROVIDER_DP, SEEDED, same_bits, simulate, weights
from tests.support.secure import DISTRIBUTED, SECURE
from tests.support.tasks import Blobs

ALTERNATE = {
    "lora.rank": 2,
    "lora.alternate": True,
    "rounds": 4,
    "evaluate.snapshots": [1, 2, 3, 4],
    "evaluate.every": 0,
}
MOMENTUM = {"strategy.momentum": 0.9}
SETTINGS = {
    "plain": {"train.optimizer": "adamw", "train.weight_decay": 0.1, "train.keep_optimizer": True},
    "adam at the server": {"strategy.optimizer": "adam", "strategy.lr": 0.01, "algorithm.name": "fedsam"},
    "codec": {"uplink.codec": "qsgd", "uplink.error_feedback": True} | MOMENTUM,
    "masks": SECURE | {"uplink.codec": "shared-lowrank"} | MOMENTUM,
    "client": CLIENT_DP | SEEDED | MOMENTUM,
    "correlated": CLIENT_DP | SEEDED | {"privacy.noise": "correlated", "clients.per_round": 1},
    "provider": PROVIDER_DP | SEEDED | {"uplink.codec": "qsgd"},
    "example": EXAMPLE_DP | SEEDED,
    "distributed": PROVIDER_DP | DISTRIBUTED | SEEDED | MOMENTUM,
}


def snapshots(folder):
    return [weights(path.parent, path.name) for path in sorted(folder.glob("snapshots/*"))]


@pytest.mark.slow
@pytest.mark.parametrize("changes", SETTINGS.values(), ids=SETTINGS)
def test_only_the_factor_whose_turn_it_is_moves_and_a_resume_changes_nothing(changes):
    folder = simulate(ALTERNATE | changes).folder
    history = snapshots(folder)
    for before, after, moving in zip(history[:-1], history[1:], ["lora_A", "lora_B", "lora_A"], strict=True):
        assert [name for name in after if not torch.equal(before[name], after[name])] == [
            name for name in after if moving in name
        ]
    if "secure_aggregation.enabled" in changes or "strategy.optimizer" in changes:
        resumed = umbel.resume(simulate(ALTERNATE | changes | {"rounds": 2}), overrides={"rounds": 4})
        assert same_bits(weights(resumed.folder), weights(folder))


@pytest.mark.parametrize("changes", [{}, SECURE], ids=["clear", "masks"])
def test_the_rounds_are_those_of_a_plain_loop_on_the_pooled_data(changes):
    full_batch = ALTERNATE | changes | {"lora.targets": ["0"], "lora.train": ["2"], "train.batch_size": 1000}
    start = weights(simulate(full_batch | {"train.lr": 0, "rounds": 1}).folder)
    base = umbel.export(simulate(full_batch | {"train.lr": 0, "rounds": 1})) / "base"
    first = weights(base)
    inputs, labels, _ = Blobs().load("train").examples.tensors
    own = {name: tensor.clone().requires_grad_() for name, tensor in start.items()}
    for resting in ["lora_A", "lora_B"] * 2:
        weight = first["0.weight"] + own["0.lora_B.default.weight"] @ own["0.lora_A.default.weight"]
        hidden = torch.tanh(inputs @ weight.T + first["0.bias"])
        loss = torch.nn.functional.cross_entropy(hidden @ own["2.weight"].T + own["2.bias"], labels)
        moving = [tensor for name, tensor in own.items() if resting not in name]
        for tensor, gradient in zip(moving, torch.autograd.grad(loss, moving), strict=True):
            tensor.data -= 0.1 * gradient
    torch.testing.assert_close(weights(simulate(full_batch).folder), own, atol=1e-5, rtol=0)


@pytest.mark.parametrize("changes", [{}, PROVIDER_DP | DISTRIBUTED], ids=["clear", "distributed noise"])
def test_the_uplink_halves(changes):
    wide = ALTERNATE | changes | {"task.width": 1024, "lora.rank": 8, "rounds": 2}
    half, whole = (simulate(wide | {"lora.alternate": each}).metrics for each in (True, None))
    assert sum(line["bytes_up"] for line in half) / sum(line["bytes_up"] for line in whole) == pytest.approx(
        0.5, abs=0.05
    )


def test_a_factor_that_never_trains_cannot_take_turns():
    with raises("invalid-setting", "lora.freeze_a"):
        simulate(ALTERNATE | {"lora.freeze_a": True})
