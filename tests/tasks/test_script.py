"""A task with parts of its own script learns what that script learns."""

import os
import random
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn.functional import cross_entropy
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

import umbel
from tests.support.errors import raises
from tests.support.runs import PROVIDER_DP, ROOT, SEEDED, same_bits, weights
from tests.support.zoo import INPUTS, LABELS

pytestmark = pytest.mark.filterwarnings("ignore")
PAIRS = TensorDataset(INPUTS, LABELS)


def new_model():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(8, 6, bias=False), nn.Tanh(), nn.Linear(6, 3, bias=False))


class Plain(umbel.Task):
    def build_model(self):
        return new_model()

    def load(self, split):
        return umbel.Data(PAIRS, labels=LABELS, providers=torch.arange(48) // 2)

    def loss(self, model, batch):
        return cross_entropy(model(batch[0]), batch[1])


class InOrder(Plain):
    def build_loader(self, data, batch_size):
        return DataLoader(data.examples, batch_size)


class Bare(Plain, umbel.ScriptTask):
    pass


def task(base=InOrder, **methods):
    return type("Mine", (base,), {"__module__": __name__, **methods})


def simulate(kind, changes=None):
    train = {"lr": 0.05, "batch_size": 10, "device": "cpu"}
    table = {"rounds": 3, "task": {"name": kind}, "clients": {"count": 1}, "train": train}
    return umbel.simulate(table, overrides=changes)


def script(batches, optimizer=optim.SGD, scheduler=None, every=1):
    model = new_model()
    optimizer = optimizer(model.parameters(), 0.05)
    scheduler = scheduler and scheduler(optimizer)
    for number, (inputs, labels) in enumerate(batches, 1):

        def closure(inputs=inputs, labels=labels):
            optimizer.zero_grad()
            (loss := cross_entropy(model(inputs), labels)).backward()
            return loss

        optimizer.step(closure)
        if scheduler and number % every == 0:
            scheduler.step()
    return dict(model.state_dict())


def epochs(loader, count=3):
    for epoch in range(count):
        getattr(getattr(loader, "sampler", None), "set_epoch", int)(epoch)
        yield from loader


def assert_learned(result, expected):
    torch.testing.assert_close(weights(result.folder), expected, atol=2e-5, rtol=0)


def side_of_diff(number, sign):
    diff = re.findall(r"```diff\n(.*?)```", (ROOT / "docs/own-script.md").read_text(), re.DOTALL)[number]
    names = {"__name__": __name__}
    exec("\n".join(line[1:] for line in diff.split("\n") if line[:1] in ("", " ", sign)), names)
    return names


def test_the_port_in_the_docs_gives_the_scripts_weights():
    assert_learned(side_of_diff(0, "+")["result"], dict(side_of_diff(0, "-")["model"].state_dict()))


QUICKSTART = """
import torch
from tests.support.zoo import INPUTS, LABELS
from tests.tasks.test_script import new_model as Net

def dataset(split):
    return [{"img": row, "label": label} for row, label in zip(INPUTS, LABELS)]

def train(model, loader, epochs, lr, device):
    optimizer = torch.optim.SGD(model.to(device).parameters(), lr)
    for batch in [*loader] * epochs:
        optimizer.zero_grad()
        (loss := torch.nn.functional.cross_entropy(model(batch["img"]), batch["label"])).backward()
        optimizer.step()
    return loss.item()
"""


def test_the_port_of_a_flower_quickstart_is_fedavg(monkeypatch):
    Path("quickstart.py").write_text(QUICKSTART)
    monkeypatch.syspath_prepend(Path.cwd())
    result = simulate(side_of_diff(1, "+")["Quickstart"], {"clients.count": 3, "train.batch_size": 16})
    del sys.modules["quickstart"]
    assert_learned(result, script([PAIRS.tensors] * 3))  # the mean of the sites' steps is one step on all the data


OPTIMIZERS = [name for name in optim.__all__ if name[0].isupper() and name not in ("Optimizer", "SparseAdam")]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimiser_of_torch_is_carried_over_rounds_and_a_resume(name):
    def build(parameters, lr):
        return getattr(optim, name)(parameters, lr, **{"max_iter": 3} if name == "LBFGS" else {})

    kind = task(build_optimizer=lambda self, model, lr: build(model.parameters(), lr))
    kept = {"train.keep_optimizer": True}
    whole = simulate(kind, kept)
    resumed = umbel.resume(simulate(kind, kept | {"rounds": 1}), overrides={"rounds": 3})
    assert same_bits(weights(resumed.folder), weights(whole.folder))
    close = 3e-3 if name == "Muon" else 2e-5  # it rounds to bfloat16
    torch.testing.assert_close(weights(whole.folder), script(epochs(DataLoader(PAIRS, 10)), build), atol=close, rtol=0)


SCHEDULERS = {
    "one-cycle": lambda optimizer, steps: lr_scheduler.OneCycleLR(optimizer, 0.2, steps),
    "step": lambda optimizer, steps: lr_scheduler.StepLR(optimizer, 2, 0.5),
    "restarts": lambda optimizer, steps: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 2),
    "sequence": lambda optimizer, steps: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.8)], [2]
    ),
}


@pytest.mark.parametrize(("interval", "every"), [("step", 1), ("epoch", 5)])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_spans_the_run(name, interval, every):
    kind = task(
        build_optimizer=lambda self, model, lr: optim.Adam(model.parameters(), lr),
        build_scheduler=lambda self, optimizer, steps: SCHEDULERS[name](optimizer, steps),
        scheduler_interval=interval,
    )
    expected = script(epochs(DataLoader(PAIRS, 10)), optim.Adam, lambda o: SCHEDULERS[name](o, 15 // every), every)
    assert_learned(simulate(kind, {"train.keep_optimizer": True}), expected)


@pytest.mark.parametrize("own", [False, True])
def test_the_exponential_schedule_decays_once_a_round(own):
    kind = task(build_optimizer=lambda self, model, lr: optim.SGD(model.parameters(), lr)) if own else InOrder
    expected = script(epochs(DataLoader(PAIRS, 10)), scheduler=lambda o: lr_scheduler.ExponentialLR(o, 0.5), every=5)
    assert_learned(simulate(kind, {"train.schedule": "exponential", "train.gamma": 0.5}), expected)


class Stream(IterableDataset):
    def __init__(self, examples):
        self.examples = examples

    def __iter__(self):
        return (self.examples[index] for index in range(len(self.examples)))


class Rotating:
    """A sampler that remembers where it was."""

    start = 0

    def __iter__(self):
        self.start += 7
        return iter(np.roll(np.arange(48), self.start).tolist())

    def __len__(self):
        return 48


LOADERS = {
    "shuffled": lambda rows: DataLoader(rows, 10, shuffle=True, generator=torch.Generator().manual_seed(3)),
    "set-epoch": lambda rows: DataLoader(rows, 10, sampler=DistributedSampler(rows, 1, 0)),
    "stateful": lambda rows: DataLoader(rows, 10, sampler=Rotating()),
    "batch-sampler": lambda rows: DataLoader(rows, batch_sampler=[[1, 2], [5, 6, 7], [0], [9, 30], [40, 3]]),
    "workers": lambda rows: DataLoader(rows, 10, num_workers=2),
    "stream": lambda rows: DataLoader(Stream(rows), 10),
    "list": lambda rows: list(DataLoader(rows, 10)),
}


@pytest.mark.parametrize("length", [{}, {"rounds": 5, "train.steps": 3}], ids=["epochs", "steps"])
@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_goes_on_where_the_last_round_left_it(name, length):
    kind = task(build_loader=lambda self, data, batch_size: LOADERS[name](data.examples))
    assert_learned(simulate(kind, length), script(epochs(LOADERS[name](PAIRS))))


def test_accumulating_equal_batches_is_one_large_batch():
    assert_learned(simulate(Plain, {"train.batch_size": 12, "train.accumulate": 4}), script([PAIRS.tensors] * 3))


@pytest.mark.parametrize("part", ["build_loader", "fit"])
@pytest.mark.parametrize(("changes", "size"), [({}, 16), (PROVIDER_DP | SEEDED, 2)], ids=["site", "provider"])
def test_a_loader_and_a_loop_are_given_their_own_examples_alone(part, changes, size):
    seen = set()

    def note(data):
        assert torch.equal(data.examples.tensors[1], data.labels)
        seen.add(frozenset(INPUTS[:, 0].tolist().index(value) for value in data.examples.tensors[0][:, 0].tolist()))
        return DataLoader(data.examples, 10)

    def fit(self, model, data, config):
        note(data)

    methods = {"fit": fit} if part == "fit" else {"build_loader": lambda self, data, batch_size: note(data)}
    simulate(task(Plain, **methods), changes | {"clients.count": 3})
    assert (len(seen) >= 3, set(map(len, seen)), len(frozenset().union(*seen))) == (True, {size}, size * len(seen))


def noisy(self, examples, indices, *, training):
    inputs, labels = examples[indices]
    return inputs + training * (torch.rand(8) + random.random() + np.random.rand()), labels


def with_workers(counts, base, **methods):
    kind = task(base, build_model=lambda self: nn.Sequential(nn.Dropout(), nn.Linear(8, 3)), **methods)
    return [weights(simulate(kind, {"clients.count": 2, "rounds": 2, "train.workers": n}).folder) for n in counts]


@pytest.mark.parametrize(("base", "methods"), [(Plain, {}), (Bare, {"batch": noisy}), (InOrder, {"batch": noisy})])
def test_workers_change_no_bit(base, methods):
    assert same_bits(*with_workers([0, 2], base, **methods))


def test_workers_load_a_plain_tasks_random_batches_with_a_seed_for_each():
    trainer = os.getpid()

    def elsewhere(self, examples, indices, *, training):
        assert not training or os.getpid() != trainer
        return noisy(self, examples, indices, training=training)

    (helped,) = with_workers([2], Plain, batch=elsewhere)
    assert same_bits(helped, *with_workers([0], Plain, batch=noisy, seeds_each_batch=True))
    assert not same_bits(helped, *with_workers([0], Plain, batch=noisy))


def test_a_script_task_is_a_task_that_seeds_each_batch():
    assert same_bits(
        *with_workers([0], Bare, batch=noisy), *with_workers([0], Plain, batch=noisy, seeds_each_batch=True)
    )


class Helpers:
    def fit(self, model, data, config):
        pass


@pytest.mark.parametrize(
    ("bases", "members", "name"),
    [
        ((Plain,), {"fit": lambda self, inputs: None}, "fit"),
        ((Plain,), {"build_loader": lambda self, split, shuffle: None}, "build_loader"),
        ((Plain,), {"build_optimizer": property(lambda self: None)}, "build_optimizer"),
        ((Plain,), {"__annotations__": {"fit": bool}}, "fit"),
        ((Plain,), {"site_folds": 5, "__annotations__": {"site_folds": int}}, "site_folds"),
        ((Plain, Helpers), {}, "fit"),
    ],
)
def test_a_member_that_only_shares_a_hooks_name_is_refused(bases, members, name):
    with raises("hook-name-clash", "Mine", name):
        simulate(type("Mine", bases, {"__module__": __name__, **members}))


def test_a_script_task_may_name_a_hooks_arguments_as_it_likes():
    kind = task(Bare, build_loader=lambda self, rows, size: DataLoader(rows.examples, size))
    assert_learned(simulate(kind), script(epochs(DataLoader(PAIRS, 10))))


@pytest.mark.parametrize("wrap", [Stream, lambda rows: iter(Stream(rows))], ids=["iterable", "generator"])
def test_a_stream_of_examples_is_dealt_and_learned_as_their_list_is(wrap):
    streamed, listed = (
        simulate(task(Plain, load=lambda self, split, kind=kind: umbel.Data(kind(PAIRS))), {"clients.count": 3})
        for kind in (wrap, list)
    )
    assert same_bits(weights(streamed.folder), weights(listed.folder))


def sgd(self, model, lr):
    return optim.SGD(model.parameters(), lr)


def one_step(self, model, data, config):
    optimizer = sgd(self, model, config["lr"])
    self.loss(model, data.examples.tensors).backward()
    optimizer.step()


@pytest.mark.parametrize(
    "changes",
    [
        {"uplink.codec": "topk", "uplink.fraction": 0.5},
        {"algorithm.name": "fedper"},
        {"strategy.name": "fedbuff", "clients.per_round": 2},
        PROVIDER_DP | SEEDED,
    ],
    ids=str,
)
def test_an_own_loop_combines_with_the_rest(changes):
    changes = changes | {"clients.count": 3, "train.batch_size": 48}
    assert_learned(simulate(task(Plain, fit=one_step), changes), weights(simulate(Bare, changes).folder))


@pytest.mark.parametrize("changes", [{}, PROVIDER_DP | SEEDED], ids=["site", "provider"])
def test_fit_gets_its_sites_name_and_a_seed_for_each_call_that_follows_from_the_runs(changes):
    def calls(seed):
        given = []

        def fit(self, model, data, config):
            given.append((config["site"], config["seed"]))
            np.random.seed(config["seed"])
            assert torch.manual_seed(7).initial_seed() == 7  # the task's own seeding is left alone

        simulate(task(Plain, fit=fit), changes | {"clients.count": 2, "rounds": 2, "seed": seed})
        return given[1:]  # the first call is the trial before the run

    first = calls(0)
    sites, seeds = zip(*first, strict=True)
    assert (set(sites), len(set(seeds)), calls(0)) == ({"site-0", "site-1"}, len(seeds), first)
    assert not set(first) & set(calls(1))


FIT = {"fit": one_step}
PLATEAU = {"build_optimizer": sgd, "build_scheduler": lambda self, o, steps: lr_scheduler.ReduceLROnPlateau(o)}
STEPPED = ("fedprox", "scaffold", "feddyn", "fednova", "fedsam", "ditto", "fedrep")


@pytest.mark.parametrize(
    ("methods", "changes", "named"),
    [
        *((FIT, {"algorithm.name": name}, name) for name in STEPPED),
        (FIT, PROVIDER_DP | {"privacy.project": True}, "privacy.project"),
        (FIT, {"train.clip_grad_norm": 1}, "train.clip_grad_norm"),
        ({"build_optimizer": sgd}, {"train.momentum": 0.9}, "train.momentum"),
        ({"build_optimizer": sgd}, {"algorithm.name": "scaffold"}, "scaffold"),
    ],
)
def test_what_would_be_ignored_is_refused_before_anything_is_written(methods, changes, named):
    with raises("unsound-combination") as caught:
        simulate(task(Bare, **methods), changes)
    assert named in str(caught.value).lower()
    assert not list(Path().rglob("config.toml"))


@pytest.mark.parametrize(
    ("methods", "code"),
    [
        ({"fit": lambda self, model, data, config: model}, "bad-fit-result"),
        ({"build_optimizer": lambda self, model, lr: sgd(self, new_model(), lr)}, "optimizer-of-other-tensors"),
        (PLATEAU, "scheduler-needs-metric"),
        (
            {"build_loader": lambda self, data, size: DataLoader(data.examples, collate_fn=list)},
            "loader-collates-alone",
        ),
    ],
)
def test_a_hook_that_umbel_cannot_follow_is_refused_before_anything_is_written(methods, code):
    with raises(code, "Mine", kind=umbel.UsageError):
        simulate(task(Bare, **methods))
    assert not list(Path().rglob("config.toml"))
