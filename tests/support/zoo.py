"""Models of every kind that plain PyTorch trains. Each takes rows of 8 numbers, and gives 3 scores."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parametrizations, prune, rnn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import umbel

INPUTS = torch.randn(48, 8, generator=torch.Generator().manual_seed(0))
LABELS = INPUTS[:, :3].argmax(1)


def scripted(model):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch can't make TorchScript")
    return torch.jit.script(model)


class Net(nn.Module):
    """A module of the given parts, whose forward pass is `function(self, inputs)`."""

    def __init__(self, function, buffers=None, unsaved=None, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)
        for name, value in (buffers or {}).items():
            self.register_buffer(name, value)
        for name, value in (unsaved or {}).items():
            self.register_buffer(name, value, persistent=False)

    def forward(self, inputs):
        return self.function(self, inputs)


class Scaled(nn.Linear):
    """Divides by a running scale, which is its extra state."""

    scale = 1.0

    def forward(self, inputs):
        if self.training:
            self.scale = 0.5 * self.scale + float(inputs.std())
        return super().forward(inputs / self.scale)

    def get_extra_state(self):
        return torch.tensor(self.scale, dtype=torch.float64)

    def set_extra_state(self, state):
        self.scale = float(state)


class ScaledInDict(Scaled):
    def get_extra_state(self):
        return {"scale": self.scale}


class Versioned(nn.Linear):
    def get_extra_state(self):
        return {"version": 1}


class Doubled(nn.Linear):
    def forward(self, inputs):
        return 2 * super().forward(inputs)


def shaped(shape, *layers, width):
    return nn.Sequential(nn.Unflatten(1, shape), *layers, nn.Flatten(), nn.Linear(width, 3))


def with_head(function, width=8, **parts):
    return Net(lambda net, x: net.head(function(net, x)), head=nn.Linear(width, 3), **parts)


def tokens(inputs):
    return (inputs * 2 + 4).clamp(0, 7).long()


def tied():
    first, second = nn.Linear(8, 8), nn.Linear(8, 8)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second, nn.Linear(8, 3))


def packed(net, inputs):
    lengths = (inputs[:, 0] > 0).long().cpu() + 3
    return net.gru(rnn.pack_padded_sequence(inputs.view(-1, 4, 2), lengths, True, False))[1][0]


def encoded(net, inputs):
    padding = torch.arange(2, device=inputs.device) > (inputs[:, :1] > 0)
    return net.encoder(inputs.view(-1, 2, 4), src_key_padding_mask=padding)[:, 0]


def running_mean(net, inputs):
    if net.training:
        net.mean = 0.5 * net.mean + inputs.mean(0) + 0.3
    return inputs - net.mean


def counted(net, inputs):
    net.calls += net.training
    return inputs * (1 + net.calls if net.training else 1)


def remembered(net, inputs):
    net.last = inputs.detach()
    return inputs


def grown(net, inputs):
    net.seen = torch.cat([net.seen, inputs[:1, 0]])
    return inputs


def teacher(net, inputs):
    if net.training:
        net.average.data.lerp_(inputs.mean(0), 0.5)
    return inputs - net.average


def pruned():
    prune.l1_unstructured(layer := nn.Linear(8, 3), "weight", 0.3)
    return nn.Sequential(layer)


def run_once(model):
    model(torch.ones(2, 8))
    return model


def block(**options):
    return nn.TransformerEncoderLayer(4, 2, 16, dropout=0.0, batch_first=True, **options)


def hiding(model):
    model.register_state_dict_post_hook(lambda module, state, *_: state.__delitem__("bias"))
    return model


WORKING = {
    "conv1d": lambda: shaped((2, 4), nn.Conv1d(2, 3, 2), nn.PReLU(), width=9),
    "conv2d": lambda: shaped((1, 2, 4), nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), width=6),
    "conv3d": lambda: shaped((1, 2, 2, 2), nn.Conv3d(1, 4, 2), nn.Tanh(), width=4),
    "channels-last": lambda: shaped((2, 2, 2), nn.Conv2d(2, 4, 2), width=4).to(memory_format=torch.channels_last),
    "grouped": lambda: shaped((2, 2, 2), nn.Conv2d(2, 4, 2, groups=2), width=4),
    "dilated": lambda: shaped((1, 8), nn.Conv1d(1, 2, 3, dilation=2), width=8),
    "circular": lambda: shaped((1, 2, 4), nn.Conv2d(1, 1, 3, padding=1, padding_mode="circular"), width=8),
    "transposed": lambda: shaped((2, 4), nn.ConvTranspose1d(2, 1, 2), width=5),
    "cumulative-norm": lambda: nn.Sequential(nn.BatchNorm1d(8, momentum=None), nn.Linear(8, 3)),
    "instance-norm": lambda: shaped((2, 4), nn.InstanceNorm1d(2, affine=True, track_running_stats=True), width=8),
    "lstm": lambda: with_head(
        lambda net, x: net.lstm(x.view(-1, 4, 2))[0][:, -1], 4, lstm=nn.LSTM(2, 4, 1, True, True)
    ),
    "packed-gru": lambda: with_head(packed, 4, gru=nn.GRU(2, 4)),
    "transformer-layer": lambda: shaped((2, 4), block(), width=8),
    "transformer": lambda: with_head(encoded, 4, encoder=nn.TransformerEncoder(block(), 2)),
    "embedding": lambda: with_head(lambda net, x: net.words(tokens(x)).flatten(1), 16, words=nn.Embedding(8, 2, 0)),
    "sparse-embedding": lambda: with_head(lambda net, x: net.bag(tokens(x)), bag=nn.EmbeddingBag(8, 8, sparse=True)),
    "tied": tied,
    "twice": lambda: nn.Sequential(*[nn.Linear(8, 8), nn.Tanh()] * 2, nn.Linear(8, 3)),
    "weight-norm": lambda: nn.Sequential(parametrizations.weight_norm(nn.Linear(8, 3))),
    "old-weight-norm": lambda: nn.Sequential(nn.utils.weight_norm(nn.Linear(8, 3))),
    "spectral-norm": lambda: nn.Sequential(parametrizations.spectral_norm(nn.Linear(8, 3))),
    "old-spectral-norm": lambda: nn.Sequential(nn.utils.spectral_norm(nn.Linear(8, 3))),
    "orthogonal": lambda: nn.Sequential(parametrizations.orthogonal(nn.Linear(8, 8)), nn.Linear(8, 3)),
    "pruned": pruned,
    "subclass": lambda: nn.Sequential(Doubled(8, 3)),
    "scalar": lambda: with_head(lambda net, x: x * net.scale, scale=nn.Parameter(torch.tensor(2.0))),
    "parameter-list": lambda: with_head(lambda net, x: x * net.all[0], all=nn.ParameterList([torch.ones(8)])),
    "frozen": lambda: nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 3)),
    "unused-last": lambda: Net(lambda net, x: net.head(x), head=nn.Linear(8, 3), spare=nn.Linear(8, 2)),
    "masks": lambda: with_head(
        lambda net, x: (x * net.keep + net.far).softmax(1),
        buffers={"keep": torch.arange(8) < 6, "far": torch.tensor([0.0] * 7 + [-torch.inf])},
    ),
    "rebound-buffer": lambda: with_head(running_mean, buffers={"mean": torch.zeros(8)}),
    "unsaved-sparse": lambda: with_head(
        lambda net, x: (net.edges @ x.T).T, unsaved={"edges": torch.eye(8).to_sparse()}
    ),
    "kept-activation": lambda: with_head(remembered),
    "extra-state": lambda: nn.Sequential(Scaled(8, 3)),
    "double": lambda: Net(lambda net, x: net.head(x.double()), head=nn.Linear(8, 3).double()),
    "checkpointed": lambda: with_head(
        lambda net, x: checkpoint(net.body, x, use_reentrant=False), body=nn.Linear(8, 8)
    ),
    "scripted": lambda: scripted(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))),
    "traced": lambda: torch.fx.symbolic_trace(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3))),
    "compiled": lambda: torch.compile(nn.Sequential(nn.Linear(8, 3)), backend="eager"),
    "lazy-run-once": lambda: run_once(nn.Sequential(nn.LazyLinear(6), nn.LazyBatchNorm1d(), nn.Linear(6, 3))),
}
# Each with the name that its refusal must give.
REFUSED = {
    "lazy": (lambda: nn.Sequential(nn.LazyLinear(3)), "lazy-tensor", "0.weight"),
    "meta": (lambda: nn.Linear(8, 3, device="meta"), "meta-tensor", "weight"),
    "complex": (lambda: nn.Linear(8, 3, dtype=torch.cfloat), "complex-tensor", "weight"),
    "sparse": (lambda: with_head(remembered, buffers={"edges": torch.eye(8).to_sparse()}), "sparse-tensor", "edges"),
    "hidden": (lambda: hiding(nn.Linear(8, 3)), "hidden-parameter", "bias"),
    "growing": (lambda: with_head(grown, buffers={"seen": torch.zeros(1)}), "buffer-resized", "seen"),
    "late-buffer": (lambda: with_head(remembered, buffers={"last": None}), "training-changes-layout", "last"),
    "teacher": (
        lambda: with_head(teacher, average=nn.Parameter(torch.zeros(8), False)),
        "training-changes-frozen",
        "average",
    ),
    "attribute": (lambda: with_head(running_mean, mean=0.0), "hidden-state", "mean"),
    "unsaved-statistic": (lambda: with_head(running_mean, unsaved={"mean": torch.zeros(8)}), "hidden-state", "mean"),
    "extra-dict": (lambda: nn.Sequential(ScaledInDict(8, 3)), "hidden-state", "0._extra_state"),
}
OTHERS = {
    "counter": lambda: with_head(counted, calls=0),
    "versioned": lambda: Versioned(8, 3),
    "half": lambda: Net(lambda net, x: net.head(x.half()).float(), head=nn.Linear(8, 3).half()),
    "weight-read": lambda: with_head(lambda net, x: x @ net.body.weight, body=nn.Linear(8, 8)),
}


class Zoo(umbel.Task):
    model: str

    def build_model(self):
        torch.manual_seed(1)
        return (WORKING | OTHERS | {name: build for name, (build, *_) in REFUSED.items()})[self.model]()

    def load(self, split):
        return umbel.Data(TensorDataset(INPUTS, LABELS), labels=LABELS, providers=torch.arange(48) // 2)

    def loss(self, model, batch):
        return cross_entropy(model(batch[0]), batch[1])

    def logits(self, model, batch):
        return model(batch[0])


def simulate_zoo(model, changes=None, task=Zoo):
    """One site takes two steps a round, each on all the data, so the order of the examples can't matter."""
    train = {"lr": 0.2, "batch_size": 48, "steps": 2, "device": "cpu"}
    table = {"rounds": 3, "task": {"name": task, "model": model}, "clients": {"count": 1}, "train": train}
    return umbel.simulate(table, overrides=changes)


def loss_of(model):
    with torch.no_grad():
        return cross_entropy(model.eval()(INPUTS), LABELS).item()
