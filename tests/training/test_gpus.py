"""`train.gpus` gives the result of one device, or refuses. Real processes stand in for the GPUs, and talk by gloo."""

import copy
import dataclasses
import os
import random
import signal
import subprocess
import sys
from collections import UserDict
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.nn.functional import batch_norm, cross_entropy, dropout, normalize
from torch.utils.data import DataLoader

import umbel
from tests.support.errors import raises
from tests.support.recipes import tiny
from tests.support.runs import ROOT, alive, flat, simulate, wait_for, weights
from tests.support.zoo import INPUTS, LABELS, WORKING, Net, Zoo, with_head
from umbel.common.model.devices import SPLIT_ON_CPU
from umbel.experiment import load_experiment
from umbel.tasks.context import ModelContext
from umbel.tasks.tabular.survival import cox_loss
from umbel.training.gpus.processes import Helpers
from umbel.training.gpus.share import Backward
from umbel.training.job import Job
from umbel.training.loop import Trainer

pytestmark = pytest.mark.filterwarnings("ignore")
CPU = torch.device("cpu")


@pytest.fixture(scope="module", autouse=True)
def helpers():
    """One helper process serves all the tests, since a new one has to import PyTorch."""
    yield (shared := Helpers.shared(CPU, 2))
    shared.close()


@pytest.fixture(autouse=True)
def split_passes(monkeypatch):
    """The backward passes that were shared with the helpers."""
    monkeypatch.setenv(SPLIT_ON_CPU, "1")
    passes = []
    tell = Helpers.tell

    def counting(self, order):
        if isinstance(order, Backward):
            passes.append(order)
        tell(self, order)

    monkeypatch.setattr(Helpers, "tell", counting)
    return passes


def usual_loss(model, batch):
    return cross_entropy(model(batch[0]), batch[1])


def task_of(build, loss=usual_loss, **members):
    """Return a task whose class no other process can import."""
    members |= {"build_model": lambda _: build(), "loss": lambda _, model, batch: loss(model, batch)}
    return type("Local", (Zoo,), members | {"__module__": __name__})


def set_up(task, changes=None, *, examples=11):
    table = {"task": {"name": task, "model": ""}, "train": {"gpus": 2, "lr": 0.2, "weight_decay": 0.1, "steps": 3}}
    context = ModelContext(load_experiment(table, changes).config, CPU)
    job = Job(start=context.initial, data=context.load("train"), indices=np.arange(examples), round=1, owner=("a",))
    return context, Trainer(context), job


def assert_trains_as_a_plain_loop(task, changes=None, *, examples=11):
    """Each step takes all the examples, so their order can't matter."""
    context, trainer, job = set_up(task, changes, examples=examples)
    model = context.task.build_model()
    model.load_state_dict(copy.deepcopy(context.model.state_dict()))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, weight_decay=0.1)
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        loss = context.task.loss(model, context.task.batch(job.data.examples, torch.arange(examples), training=True))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert trainer.train(job).metrics["loss"] == pytest.approx(np.mean(losses), rel=1e-4)
    torch.testing.assert_close(context.model.state_dict(), model.state_dict(), rtol=1e-4, atol=1e-5)


def mlp():
    return nn.Sequential(nn.Linear(8, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3))


def contrastive(model, batch):
    one, other = (normalize(model(view)) for view in (batch[0], batch[0].flip(1)))
    return cross_entropy(one @ other.T, torch.arange(len(one)))


def dice(model, batch):
    chances = model(batch[0]).softmax(1)
    return 1 - 2 * (chances * torch.eye(3)[batch[1]]).sum() / (chances.square().sum() + len(chances))


def adversarial(model, batch):
    inputs = batch[0].requires_grad_()
    (slope,) = torch.autograd.grad(cross_entropy(model(inputs), batch[1]), inputs)
    return cross_entropy(model(inputs.detach() + slope), batch[1])


def with_a_teacher(model, batch):
    with torch.no_grad():
        taught = model(2 * batch[0]).softmax(1) + copy.deepcopy(model)(batch[0]).softmax(1)
    return cross_entropy(model(batch[0]), taught / 2)


LOSSES = {
    "cox": lambda model, batch: cox_loss(model(batch[0])[:, 0], batch[0][:, 0], batch[1] > 0).float(),
    "contrastive": contrastive,
    "dice": dice,
    "weights-and-ignored-labels": lambda model, batch: cross_entropy(
        model(batch[0]), batch[1], torch.tensor([1.0, 9.0, 3.0]), ignore_index=2
    ),
    "module-by-module": lambda model, batch: model[3](model[0](batch[0]).softmax(0)).std(),
    "adversarial": adversarial,
    "teacher": with_a_teacher,
}


@pytest.mark.parametrize("name", LOSSES)
def test_any_loss_trains_as_in_a_plain_loop(name, split_passes):
    assert_trains_as_a_plain_loop(task_of(mlp, LOSSES[name]))
    assert len(split_passes) > 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["conv2d", "cumulative-norm", "lstm", "transformer", "tied", "pruned", "old-spectral-norm", "frozen"]
)
def test_a_model_trains_as_in_a_plain_loop(name, split_passes):
    assert_trains_as_a_plain_loop(task_of(WORKING[name]))
    assert len(split_passes) > 3


class ManyParts(nn.Module):
    """Takes a table that has no examples, and returns outputs of every kind, of which the loss ignores one."""

    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(2, 3, batch_first=True)
        self.ignored = nn.Linear(8, 1)
        self.never_called = nn.Linear(8, 1)
        self.scale = nn.Parameter(torch.tensor(0.3))

    def forward(self, inputs, *, table, names):
        steps, state = self.gru(inputs.view(-1, 4, 2) * table.mean())
        state = state + steps[torch.arange(len(steps)), (inputs[:, 1] > 0).long()]
        chosen = steps[torch.arange(4) <= 2 * (inputs[:, :1] > 0)]
        return {
            "state": state,
            "chosen": chosen,
            "scale": self.scale.exp(),
            "ignored": self.ignored(inputs),
            "no": None,
        }


@dataclasses.dataclass
class Record:
    inputs: torch.Tensor
    labels: torch.Tensor
    table: torch.Tensor
    names: list


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "table_rows"), [(dict, 11), (UserDict, 2), (Record, 3)])
def test_a_batch_may_have_any_form_and_only_its_examples_are_split(kind, table_rows, split_passes):
    """The table is by chance as long as the batch, or as one of those with which the split is checked."""

    def batch(_, examples, indices, *, training):
        names = [f"example {index}" for index in indices]
        return kind(inputs=INPUTS[indices], labels=LABELS[indices], table=torch.arange(table_rows) / 2, names=names)

    def loss(model, batch):
        fields = vars(batch) if kind is Record else batch
        outputs = model(fields["inputs"], table=fields["table"], names=fields["names"])
        return cross_entropy(outputs["state"][0] * outputs["scale"], fields["labels"]) + outputs["chosen"].mean()

    assert_trains_as_a_plain_loop(task_of(ManyParts, loss, batch=batch))
    assert len(split_passes) > 3


def test_batchnorm_works_with_one_example_on_a_gpu(split_passes):
    assert_trains_as_a_plain_loop(task_of(mlp), examples=3)
    assert len(split_passes) > 3


def test_a_batch_with_fewer_examples_than_gpus_stays_on_the_first(split_passes):
    assert_trains_as_a_plain_loop(task_of(WORKING["tied"]), examples=1)
    assert len(split_passes) == 1  # the check's


def test_a_loader_of_the_tasks_own_is_split(split_passes):
    def build_loader(self, data, batch_size):
        return DataLoader(data.examples, batch_size)

    assert_trains_as_a_plain_loop(task_of(mlp, build_loader=build_loader))
    assert len(split_passes) > 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [
        ({"algorithm.name": "fedsam", "train.accumulate": 2, "train.clip_grad_norm": 0.5}, 1e-5),
        ({"algorithm.name": "scaffold"}, 1e-5),
        ({"algorithm.name": "fedrep"}, 1e-5),
        ({"algorithm.name": "ditto"}, 1e-5),
        ({"train.precision": "bfloat16"}, 1e-2),
        ({"train.precision": "float16"}, 1e-3),
    ],
    ids=["fedsam", "scaffold", "fedrep", "ditto", "bfloat16", "float16"],
)
def test_a_run_gives_the_model_of_one_device(changes, tolerance, split_passes):
    changes = {"task.model": "tied", "task.groups": 6, "rounds": 2, "clients.count": 2} | changes
    one, two = (flat(weights(simulate(changes | {"train.gpus": gpus}).folder)) for gpus in (1, 2))
    torch.testing.assert_close(two, one, rtol=tolerance, atol=tolerance)
    assert len(split_passes) > 4


def test_the_helper_computes_in_the_mixed_precision_that_is_asked_for():
    rounded = []

    def loss(model, batch):
        outputs = model(batch[0])
        rounded.append(torch.equal(outputs, outputs.bfloat16().float()))
        return outputs.mean()

    task = task_of(lambda: Net(lambda net, x: net.head(x).float(), head=nn.Linear(8, 3)), loss)
    _, trainer, job = set_up(task, {"train.precision": "bfloat16"})
    trainer.train(job)
    assert rounded[-3:] == [True] * 3


def test_adaptation_and_a_warm_start_use_one_gpu(split_passes):
    context, _, job = set_up(task_of(MIXING["mean"][0]))
    Trainer(context, own=context.config.train).train(job)
    assert not split_passes


def test_dropout_is_drawn_anew_for_each_gpu_and_step_and_repeats_with_the_pass():
    masks = []

    def loss(model, batch):
        masks.append((outputs := model(batch[0])) != 0)
        return outputs.square().mean()

    task = task_of(lambda: nn.Sequential(nn.Linear(8, 500), nn.Dropout(0.3)), loss)
    _, trainer, job = set_up(task, {"algorithm.name": "fedsam", "train.steps": 2}, examples=10)
    first = trainer.train(job).delta
    step, its_second_pass, next_step, _ = masks[-4:]
    assert torch.equal(step, its_second_pass)
    for mask, other in ((step[5:], step[:5]), (step[5:], next_step[5:])):
        assert float(mask.float().mean()) == pytest.approx(0.7, abs=0.04)
        assert float((mask & other).float().mean()) == pytest.approx(0.49, abs=0.04)
    assert torch.equal(trainer.train(job).delta, first)


def test_a_model_without_dropout_leaves_the_augmentation_as_on_one_device():
    def batch(_, examples, indices, *, training):
        return INPUTS[indices] + torch.randn(len(indices), 8), LABELS[indices]

    one, two = (set_up(task_of(mlp, batch=batch), {"train.gpus": gpus})[1:] for gpus in (1, 2))
    torch.testing.assert_close(two[0].train(two[1]).delta, one[0].train(one[1]).delta)


class MixesGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs):
        return inputs.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient - gradient.mean(0)


def after_a_layer(function, **parts):
    return lambda: with_head(lambda net, x: function(net, net.body(x)), body=nn.Linear(8, 8), **parts)


def with_gradient_hook():
    (model := mlp())[0].weight.register_hook(lambda gradient: gradient.clamp(-100, 100))
    return model


def unnoticeable(function, **parts):
    """Return a model in which `function` has no effect on any number, so that only its operations can show it."""
    return after_a_layer(lambda net, x: x + 0 * function(net, x), **parts)


MIXES = "model-mixes-examples"
MIXING = {
    "mean": (unnoticeable(lambda _, x: x.mean(0)), MIXES),
    "pairs": (unnoticeable(lambda _, x: (x @ x.T) @ x), MIXES),
    "softmax": (unnoticeable(lambda _, x: x.T.softmax(-1).T), MIXES),
    "size": (unnoticeable(lambda _, x: x / len(x)), MIXES),
    "first-example": (unnoticeable(lambda _, x: x[0]), MIXES),
    "rare-branch": (unnoticeable(lambda _, x: x / 2 if (x > 1e6).any() else x), MIXES),
    "in-numpy": (unnoticeable(lambda _, x: torch.from_numpy(np.sort(x.detach().numpy(), 0))), MIXES),
    "loop": (unnoticeable(lambda _, x: torch.stack([row.tanh() for row in x])), MIXES),
    "lstm-over-examples": (unnoticeable(lambda net, x: net.lstm(x[:, None])[0][:, 0], lstm=nn.LSTM(8, 8)), MIXES),
    "attention-over-examples": (
        unnoticeable(lambda net, x: net.block(x[:, None])[:, 0], block=nn.TransformerEncoderLayer(8, 2, 4, 0.0)),
        MIXES,
    ),
    "examples-as-channels": (
        unnoticeable(lambda _, x: batch_norm(x[None], None, None, training=True)[0]),
        MIXES,
    ),
    "neighbour": (unnoticeable(lambda _, x: x[torch.arange(len(x)) - 1]), MIXES),
    "reordered": (after_a_layer(lambda _, x: torch.cat(x.chunk(2)[::-1])), MIXES),
    "reordered-with-dropout": (
        after_a_layer(lambda net, x: dropout(torch.cat(x.chunk(2)[::-1]), training=net.training)),
        MIXES,
    ),
    "own-backward": (after_a_layer(lambda _, x: MixesGradients.apply(x)), MIXES),
    "one-draw": (unnoticeable(lambda _, x: torch.rand(8)), "model-shares-a-draw"),
    "mixup": (unnoticeable(lambda _, x: x[torch.randperm(len(x))]), "model-shares-a-draw"),
    "python-draw": (after_a_layer(lambda _, x: x if random.random() < 2 else -x), "model-shares-a-draw"),
    "kept": (WORKING["kept-activation"], "model-keeps-results"),
    "in-place": (lambda: with_head(lambda _, x: x.mul_(2)), "model-changes-arguments"),
    "fixed-size": (after_a_layer(lambda _, x: x + torch.ones(3, 8)[: len(x)]), "model-fails-on-part"),
    "sparse": (WORKING["sparse-embedding"], "gradient-not-plain"),
    "hook": (with_gradient_hook, "gradient-not-plain"),
    "unpicklable": (WORKING["weight-norm"], "model-not-picklable"),
}


def assert_refused(task, code):
    context, trainer, job = set_up(task)
    with raises(code, "train.gpus=1", kind=umbel.UsageError):
        trainer.train(job)
    assert torch.equal(context.layout.read(context.model).vector, job.start.vector)


@pytest.mark.parametrize("name", MIXING)
def test_a_model_that_a_split_would_change_is_refused_before_its_first_step(name):
    build, code = MIXING[name]
    assert_refused(task_of(build), code)


def gradient_penalty(model, batch):
    inputs = batch[0].requires_grad_()
    return torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)[0].square().mean()


def with_a_computed_attribute(model, batch):
    model.shift = model.body.bias.exp()
    return usual_loss(model, batch)


def test_a_loss_that_cant_use_a_split_is_refused_before_its_first_step():
    assert_refused(task_of(mlp, gradient_penalty), "differentiated-twice")
    assert_refused(task_of(mlp, lambda model, batch: (batch[0] @ model[0].weight.T).mean()), "nothing-to-split")
    assert_refused(
        task_of(after_a_layer(lambda net, x: x + net.shift), with_a_computed_attribute), "gradient-not-plain"
    )
    with_size = task_of(
        lambda: Net(lambda net, x: (net.head(x), len(x)), head=mlp()), lambda model, batch: model(batch[0])[0].mean()
    )
    assert_refused(with_size, "output-not-tensors")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("text", {"task.dropout": 0}),
        ("causal-lm", {"lora.rank": 2}),
        ("segmentation", {}),
        ("docvqa", {"task.dropout": 0}),
    ],
)
def test_a_built_in_task_trains_as_on_one_device(name, changes, tmp_path, split_passes):
    changes = tiny(name, tmp_path) | changes | {"train.steps": 2, "train.batch_size": 3}
    deltas = []
    for gpus in (1, 2):
        config = load_experiment({"task": {"name": name}}, changes | {"train.gpus": gpus}).config
        context = ModelContext(config, CPU)
        job = Job(start=context.initial, data=context.load("train"), indices=np.arange(3), round=1, owner=("a",))
        deltas.append(Trainer(context).train(job).delta)
    assert (deltas[1] - deltas[0]).norm() < 1e-3 * deltas[0].norm()
    assert len(split_passes) == 3


def running_helpers(parent=None):
    children = alive((parent or psutil.Process()).children())
    return [child for child in children if "umbel.training.gpus.helper" in child.cmdline()]


@pytest.mark.slow
def test_three_processes_listen_only_on_loopback_and_end_when_closed():
    before = running_helpers()
    kept = Helpers.shared(CPU, 3)
    assert_trains_as_a_plain_loop(task_of(mlp, contrastive), {"train.gpus": 3})
    new = [each for each in running_helpers() if each not in before]
    assert len(new) == 2
    addresses = {each.laddr.ip for process in new for each in process.net_connections()}
    assert addresses in ({"127.0.0.1"}, {"::1"})
    set_up(task_of(mlp), {"train.gpus": 3})[1].close()
    assert not alive(new)
    del kept


def failing_in_a_helper(failure):
    parent = os.getpid()

    def forward(_, inputs):
        if os.getpid() != parent:
            failure()
        return inputs

    return task_of(lambda: nn.Sequential(Net(forward), mlp()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("failure", "words"),
    [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: os.kill(os.getpid(), signal.SIGKILL), "signal 9")],
    ids=["raises", "killed"],
)
def test_a_helper_that_fails_is_reported(failure, words):
    _, trainer, job = set_up(failing_in_a_helper(failure))
    with raises("helper-failed", words, kind=umbel.RunError):
        trainer.train(job)
    assert not running_helpers()


@pytest.mark.slow
def test_a_helper_that_hangs_is_reported_and_ended(helpers):
    assert_trains_as_a_plain_loop(task_of(mlp))  # with a new helper, if an earlier test's has failed
    helpers._processes[0]._socket.settimeout(0.1)
    _, trainer, job = set_up(failing_in_a_helper(signal.pause))
    with raises("helper-hung", kind=umbel.RunError):
        trainer.train(job)
    assert not running_helpers()


SCRIPT = """
import os, signal, torch, umbel
from tests.support.runs import simulate
from tests.support.tasks import Blobs

PARENT = os.getpid()

class Stuck(torch.nn.Linear):
    def forward(self, inputs):
        if os.getpid() != PARENT:
            open(FLAG, "w").close()
            signal.pause()
        return super().forward(inputs)

class InScript(Blobs):
    def build_model(self):
        return Stuck(12, 3)

FLAG = os.path.abspath("stuck")
simulate({"task.name": InScript, "train.gpus": 2})
"""


@pytest.mark.slow
def test_a_helper_runs_a_scripts_own_model_and_ends_when_the_script_is_killed():
    with subprocess.Popen([sys.executable, "-c", SCRIPT], env=os.environ | {"PYTHONPATH": str(ROOT)}) as script:
        try:
            wait_for(lambda: Path("stuck").exists() or script.poll() is not None)
            (helper,) = running_helpers(psutil.Process(script.pid))
            folder = Path(helper.cmdline()[-1])
        finally:
            script.kill()
    wait_for(lambda: not alive([helper]))
    assert not folder.exists()
