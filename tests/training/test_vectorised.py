"""The vectorised backend gives the plain loop's result, or isn't chosen."""

import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import umbel
from tests.support.both_ways import FEW_ROWS, RAGGED
from tests.support.errors import raises
from tests.support.runs import CLIENT_DP, PROVIDER_DP, SEEDED, blobs, weights
from tests.support.secure import DISTRIBUTED
from tests.support.tasks import Blobs
from tests.support.zoo import INPUTS, LABELS, WORKING, Net, Zoo, shaped, with_head
from umbel.common.model.updates import Products
from umbel.common.storage.state import load_state
from umbel.training.vectorised import linear, optimizer

pytestmark = pytest.mark.filterwarnings("ignore")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
# What vmap has no rule for, what reads a tensor's value into Python, and what keeps state outside its tensors.
PLAIN = {
    *("cumulative-norm", "lstm", "packed-gru", "old-spectral-norm", "kept-activation"),
    *("extra-state", "checkpointed", "scripted", "spectral-norm", "unsaved-sparse", "sparse-embedding"),
}


def zoo(name, task=Zoo):
    train = {"lr": 0.1, "batch_size": 4, "device": "cpu", "momentum": 0.5, "weight_decay": 0.01}
    return {"rounds": 2, "task": {"name": task, "model": name}, "clients": {"count": 5}, "train": train}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", WORKING)
def test_the_backends_agree_on_every_model_of_the_zoo(name, device, both_ways):
    batches = both_ways(zoo(name), {"train.device": device}, atol=1e-4 if device == "cpu" else 1e-2)
    assert len(batches) == (0 if name in PLAIN else 2)


@pytest.mark.parametrize("sizes", [{}, FEW_ROWS], ids=["many-rows", "few-rows"])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"train.momentum": 0.9, "train.weight_decay": 0.05, "train.epochs": 2},
        {"train.epochs": 2, "train.schedule": "cosine", "train.warmup_steps": 3, "clients.per_round": 5},
        {"train.optimizer": "adamw", "train.lr": 0.01, "train.weight_decay": 0.1, "train.schedule": "cosine"},
        {"train.clip_grad_norm": 0.3},
        {"train.proximal": 0.5, "train.keep_optimizer": True, "train.momentum": 0.5},
        {"train.steps": 5, "task.dtype": "float64", "uplink.codec": "sign", "downlink.codec": "sign"},
        {"uplink.codec": "topk", "uplink.fraction": 0.5, "uplink.train_from_residual": 0.5, "task.dtype": "float64"},
        {"task.model": "dropout"},
        {"task.model": "personal", "clients.holdout": 0.3, "evaluate.sites": True},
        {"task.model": "frozen"},
        {"task.name": "tests.support.tasks:Stackable"},
        {"lora.rank": 2, "lora.dropout": 0.2},
        {"faults.kind": "label-flip", "faults.share": 0.3},
        CLIENT_DP | SEEDED | {"privacy.project": True, "privacy.clip": 0.1},
        CLIENT_DP | SEEDED | DISTRIBUTED | {"task.dtype": "float64", "clients.alpha": 5},
        PROVIDER_DP | SEEDED | {"train.batch_size": 3, "clients.count": 1},
        PROVIDER_DP | SEEDED | {"task.nan_groups": [20, 21], "clients.count": 1, "task.groups": 40},
    ],
    ids=str,
)
def test_sites_of_unequal_size_train_as_they_do_one_by_one(changes, sizes, both_ways):
    assert len(both_ways(blobs(RAGGED | sizes | changes))) == 2


@pytest.mark.parametrize(
    "changes", [{}, {"algorithm.name": "fedprox"}, CLIENT_DP | SEEDED | {"privacy.clip": 0.1}], ids=str
)
def test_a_layer_with_few_rows_is_never_built(changes, both_ways, monkeypatch):
    built = []
    monkeypatch.setattr(
        Products, "write", lambda self, out, real=Products.write: (built.append(len(out)), real(self, out))
    )
    batches = both_ways(blobs(RAGGED | FEW_ROWS | changes))
    assert [batch.factored for batch in batches] == [1, 1]
    assert built == [3]  # the probe's trial jobs


def linear_of(width=64, **options):
    return nn.Linear(width, width, **options)


def wide(function, **parts):
    return with_head(lambda net, x: function(net, x.repeat(1, 8)), 64, **parts)


def late_reader(net, inputs):
    """Only a batch of two, which the probe doesn't try, reads the weight without `F.linear`."""
    return inputs @ net.body.weight if len(inputs) == 2 else net.body(inputs)


def keeping(layer):
    """Its penalty is too small for a comparison of weights to see."""
    kept = list(layer.parameters())
    return Net(lambda net, x: net.head(x) + 1e-9 * kept[0].square().sum(1), head=layer)


def late(function):
    """Only a batch of two, which the probe doesn't try, goes through `function`."""
    return lambda net, inputs: function(net, inputs) if len(inputs) == 2 else net.body(inputs)


def hook_on_activation(net, inputs):
    hidden = net.body(inputs)
    if hidden.requires_grad:
        hidden.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
    return hidden


def penalty_if_it_learns(net, inputs):
    return net.body(inputs) + (net.head.bias.abs().sum() if net.head.bias.requires_grad else 0)


def clamp(name, bound=0.05):
    def forward(net, inputs):
        with torch.no_grad():
            getattr(net.body, name).clamp_(-bound, bound)
        return net.body(inputs)

    return forward


def clamp_of_data(net, inputs):
    net.body.bias.data = net.body.bias.data.clamp(-0.05, 0.05)
    return net.body(inputs)


def guarded_branch(net, inputs):
    try:
        return net.body(inputs) * (2 if inputs.abs().sum() > 0 else 1)
    except Exception:
        return net.body(inputs)


def channels_last(*between):
    """A CNN on images of 2 by 4 by 4, with groups in its second convolution and no bias there."""
    layers = [nn.Conv2d(2, 4, 3, padding="same"), *between, nn.Conv2d(4, 6, 2, groups=2, bias=False), nn.Flatten()]
    body = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    return with_head(lambda net, x: net.body(torch.cat([x, -x, x * x, x.flip(1)], 1).view(-1, 2, 4, 4)), 6, body=body)


class Doubling(nn.Module):
    def forward(self, maps):
        return torch.cat([maps, -maps], 1)


def boosting(net, inputs):
    net.boost += 1e-9
    return net.body(inputs)


def marked(model):
    model.head.bias.gain = 1.0005
    return model


def aliased(layer):
    """The alias shares the weight's memory, so in the plain loop it follows the training."""
    alias = layer.bias.detach()
    return Net(lambda net, x: net.head(x) + 1e-9 * alias, head=layer)


def hooked(layer):
    layer.weight.register_hook(lambda gradient: gradient.clamp(-9, 9))
    return layer


STACKED = {
    "in-place": lambda: wide(lambda net, x: net.body(x).relu_(), body=linear_of(bias=False)),
    "called-twice": lambda: wide(lambda net, x: net.body(net.body(x).tanh()), body=linear_of()),
    "also-read": lambda: wide(lambda net, x: net.body(x) / net.body.weight.detach().norm(), body=linear_of()),
    "without-gradient": lambda: wide(lambda net, x: net.body(x) * torch.no_grad()(net.body)(x), body=linear_of()),
    "by-keyword": lambda: wide(lambda net, x: F.linear(input=x, weight=net.body.weight), body=linear_of()),
    "sequences": lambda: wide(lambda net, x: net.body(torch.stack([x, -x], 1)).relu().mean(1), body=linear_of()),
    "dropout-in-place": lambda: wide(lambda net, x: net.drop(x + 1), drop=nn.Dropout(0.3, inplace=True)),
    "channel-dropout": lambda: shaped((2, 2, 2), nn.Conv2d(2, 4, 1), nn.Dropout2d(), nn.Dropout(), width=16),
    "noise": lambda: with_head(lambda net, x: x + torch.randn_like(x) * torch.rand(())),
    "asks-for-parameters": lambda: wide(
        lambda net, x: net.body(x) * (1 + 1e-4 * sum(isinstance(each, nn.Parameter) for each in net.parameters())),
        body=linear_of(),
    ),
    "channels-last-pooled": lambda: channels_last(nn.MaxPool2d(2), nn.ReLU(), nn.Dropout(0.2)),
    "channels-last-averaged": lambda: channels_last(nn.BatchNorm2d(4), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(2)),
    "marked-parameter": lambda: marked(with_head(lambda net, x: x * getattr(net.head.bias, "gain", 1))),
    "attention-dropout": lambda: shaped((2, 4), nn.TransformerEncoderLayer(4, 2, 16, batch_first=True), width=8),
}
NOT_STACKED = {
    "numpy-in-forward": lambda: with_head(lambda net, x: x * np.random.rand()),
    "branches-on-values": lambda: with_head(lambda net, x: x if x.sum() > 0 else -x),
    "gradient-penalty": lambda: Net(
        lambda net, x: (
            net.head(x) + torch.autograd.grad(net.head(x.requires_grad_()).sum(), x, create_graph=True)[0].sum()
        ),
        head=nn.Linear(8, 3),
    ),
    "kept-reference": lambda: keeping(nn.Linear(8, 3)),
    "rare-hook": lambda: hooked(nn.Linear(8, 3)),
    "renormed": lambda: with_head(lambda net, x: x + net.words(torch.arange(1)), words=nn.Embedding(1, 8, max_norm=9)),
    "late-reader": lambda: wide(late_reader, body=linear_of()),
    "kept-alias": lambda: aliased(nn.Linear(8, 3)),
    "asks-for-gradient": lambda: with_head(
        lambda net, x: x + 1e-9 * sum(each.requires_grad for each in net.parameters())
    ),
    "late-hook": lambda: wide(late(hook_on_activation), body=linear_of()),
    "late-penalty": lambda: wide(late(penalty_if_it_learns), body=linear_of()),
    "late-linear-clamp": lambda: wide(late(clamp("weight")), body=linear_of()),
    "late-bias-clamp": lambda: wide(late(clamp("bias")), body=linear_of()),
    "late-clamp-of-data": lambda: wide(late(clamp_of_data), body=linear_of()),
    "late-caught-error": lambda: wide(late(guarded_branch), body=linear_of()),
    "late-attribute": lambda: wide(late(boosting), body=linear_of(), boost=1.0),
    "late-empty-input": lambda: wide(late(lambda net, x: net.body(x) + net.body(x[:0]).sum()), body=linear_of()),
    "own-autocast": lambda: wide(lambda net, x: torch.autocast("cpu")(net.body)(x).float(), body=linear_of()),
    "one-bias": lambda: wide(lambda net, x: F.linear(x, net.body.weight, net.body.bias[0]), body=linear_of()),
    "rare-dropout-after-cat": lambda: channels_last(Doubling(), nn.Dropout(1e-3), nn.Conv2d(8, 4, 3)),
    "idle-clamp": lambda: wide(lambda net, x: clamp("bias", 9)(net, x), body=linear_of()),
}


class Oddities(Zoo):
    def build_model(self):
        return (STACKED | NOT_STACKED)[self.model]()


@pytest.mark.parametrize("name", STACKED | NOT_STACKED)
def test_models_that_a_client_batch_could_get_wrong(name, both_ways):
    assert len(both_ways(zoo(name, Oddities), {"evaluate.central": False})) == 2 * (name in STACKED)


class Augmented(Zoo):
    def batch(self, examples, indices, *, training):
        inputs, labels = super().batch(examples, indices, training=training)
        return {"x": inputs + torch.randn_like(inputs) * np.random.rand() * random.random(), "y": labels, "kind": "a"}

    def loss(self, model, batch):
        return F.cross_entropy(model(batch["x"]), batch.pop("y"))


class Padded(Zoo):
    """A batch is as wide as its own longest example, so one call for many sites would give other batches."""

    def load(self, split):
        return umbel.Data(TensorDataset(INPUTS, LABELS, torch.arange(48) % 12 == 0))

    def batch(self, examples, indices, *, training):
        inputs, labels, long = super().batch(examples, indices, training=training)
        return inputs[:, : 8 if long.any() else 6], labels

    def loss(self, model, batch):
        return F.cross_entropy(model(F.pad(batch[0], (0, 8 - batch[0].shape[1]))), batch[1])


class ByteLabels(Zoo):
    """As a byte, the label that a loss ignores by default, -100, is the class 156."""

    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]).repeat(1, 60), (batch[1] * 78).byte())


class WithConstant(Zoo):
    def stackable(self):
        return True

    def batch(self, examples, indices, *, training):
        return [*super().batch(examples, indices, training=training), torch.ones(3)]


@pytest.mark.parametrize("task", [ByteLabels, WithConstant])
def test_unusual_batches_take_the_plain_loop(task, both_ways):
    assert not both_ways(zoo("conv3d", task), {"evaluate.central": False})


class Unlabelled(Zoo):
    """A third of the labels are left out of the loss, so each site's mean has its own divisor."""

    smoothing: float = 0

    def loss(self, model, batch):
        labels = batch[1].masked_fill((batch[1] == 2) & (torch.arange(len(batch[1])) > 0), -100)
        return F.cross_entropy(model(batch[0]), labels, label_smoothing=self.smoothing)


@pytest.mark.parametrize("smoothing", [0, 0.001])
def test_the_options_of_cross_entropy_hold(smoothing, both_ways):
    assert (
        len(both_ways(zoo("conv3d", Unlabelled), {"task.smoothing": smoothing, "evaluate.central": False}, 1e-6)) == 2
    )


def test_a_tasks_own_batches_are_those_of_the_plain_loop(both_ways):
    assert len(both_ways(zoo("conv2d", Augmented))) == 2
    both_ways(zoo("conv2d", Padded))


@pytest.mark.parametrize("sizes", [{}, FEW_ROWS])
def test_a_site_that_diverges_takes_no_other_with_it(sizes, both_ways):
    table = blobs(RAGGED | sizes | {"task.nan_groups": [22 if sizes else 23]})
    assert len(both_ways(table)) == 2
    assert [line["set_aside"] for line in umbel.simulate(table).metrics] == [1, 1]


def test_bfloat16_trains_in_client_batches(both_ways):
    changes = {"train.precision": "bfloat16", "task.model": "dropout"}
    assert len(both_ways(blobs(RAGGED | changes), atol=5e-3)) == 2
    rounded, full = (
        weights(umbel.simulate(blobs(RAGGED | each)).folder) for each in (changes, {"task.model": "dropout"})
    )
    assert max(float((rounded[name] - full[name]).abs().max()) for name in full) > 1e-5


@pytest.mark.parametrize(
    ("owner", "name"), [(optimizer.BatchedOptimizer, "step"), (linear.Factored, "forward")], ids=["outside", "within"]
)
def test_a_bug_in_the_backend_stops_the_run_and_is_shown(owner, name, monkeypatch):
    """The second is raised within the user's forward pass. Both spare the probe, whose trial has three jobs."""
    honest = getattr(owner, name)
    monkeypatch.setattr(linear, "_LEAST_WEIGHTS", 0)
    monkeypatch.setattr(
        owner, name, lambda self, rows, *rest: honest(self, rows, *rest) if len(rows) < 4 else {}["bug"]
    )
    with pytest.raises(umbel.RunError, match="KeyError: 'bug'"):
        umbel.simulate(blobs(RAGGED | FEW_ROWS))


class OneBadRecord(Blobs):
    def batch(self, examples, indices, *, training):
        if training and 0 in indices:
            raise ValueError("a bad record")
        return super().batch(examples, indices, training=training)


def test_an_exception_in_a_client_batch_names_the_site_that_raises_it_alone(monkeypatch):
    messages = []
    for _ in range(2):
        with raises("exception", "a bad record") as caught:
            umbel.simulate(blobs({"task.name": OneBadRecord, "clients.count": 7}))
        messages.append(str(caught.value))
        monkeypatch.setattr("umbel.simulation.engines.choose_backend", lambda *_: None)
    assert messages[0] == messages[1]


@pytest.mark.parametrize(
    ("changes", "choice"),
    [
        ({}, "vectorised"),
        ({"clients.per_round": 3}, "the plain loop, since fewer than 4"),
        ({"task.dtype": "bfloat16", "conventions": 1}, "the plain loop, since the weights are not all float32"),
        ({"task.raising_groups": [99]}, "the plain loop, since training under torch.func.vmap ended in RuntimeError"),
        ({"train.precision": "float16"}, "the plain loop, since each job needs a loss scale"),
        ({"task.width": 300_000}, "the plain loop, since the model is too large"),
    ],
    ids=str,
)
def test_the_choice_is_logged_once_with_its_reason(changes, choice, caplog):
    caplog.set_level("INFO")
    umbel.simulate(blobs(RAGGED | {"rounds": 1, "evaluate.central": False} | changes))
    assert caplog.text.count("Training backend: ") == caplog.text.count(f"Training backend: {choice}") == 1


def test_a_site_whose_state_cannot_be_read_stops_the_run_and_is_named(monkeypatch):
    def load(path, **options):
        if path.parent.name == "site-0":
            raise OSError("Input/output error")
        return load_state(path, **options)

    monkeypatch.setattr("umbel.client.records.store.load_state", load)
    with pytest.raises(umbel.RunError, match="site-0 failed: Input/output error"):
        umbel.simulate(blobs(RAGGED | {"uplink.codec": "sign", "rounds": 3}))


def test_a_client_batchs_states_are_on_the_disk_before_the_checkpoint_that_names_them(monkeypatch):
    synced, fsync = [], os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda each: (synced.append(str(Path(f"/proc/self/fd/{each}").readlink())), fsync(each))
    )
    folder = umbel.simulate(blobs(RAGGED | {"uplink.codec": "topk", "rounds": 1})).folder.resolve()
    before = synced[: next(place for place, path in enumerate(synced) if Path(path).match("checkpoint/.server*"))]
    states = list(folder.rglob("0000000001-*.safetensors"))
    assert len(states) == 7
    assert {str(path) for state in states for path in (state, state.parent, state.parents[1])} <= set(before)
