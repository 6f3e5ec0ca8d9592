"""What a trainer makes of a job: its mean loss, its count of steps, and an attack on its batches."""

import math
import random
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Subset

from tests.support.errors import raises
from tests.support.runs import EXAMPLE_DP
from tests.support.zoo import INPUTS, LABELS
from tests.tasks.test_script import InOrder, Plain, one_step, task
from umbel.common.model.layout import Weights
from umbel.common.seeding import watching_draws
from umbel.experiment import load_experiment
from umbel.privacy.mechanism import clip
from umbel.tasks.context import ModelContext
from umbel.training import backends
from umbel.training.examples import gradients_one_by_one
from umbel.training.job import Job
from umbel.training.loop import Trainer
from umbel.training.vectorised import Unsuited, clipped_sum, probe, train_client_batch

pytestmark = pytest.mark.filterwarnings("ignore")


def with_dropout(self):
    return nn.Sequential(nn.Linear(8, 6), nn.Dropout(), nn.Linear(6, 3))


def set_up(kind, changes=None):
    table = {"task": {"name": kind}, "train": {"lr": 0.1, "batch_size": 5, "device": "cpu"}}
    context = ModelContext(load_experiment(table, changes).config, torch.device("cpu"))
    job = Job(start=context.initial, data=context.load("train"), indices=np.arange(20, 32), round=1, owner=("a",))
    return context, Trainer(context), job


def test_the_mean_loss_is_that_of_the_given_weights_in_evaluation_mode():
    def loss(self, model, batch):
        assert not torch.is_grad_enabled()
        return cross_entropy(model(batch[0]), batch[1]) + 0 * torch.rand(()) * random.random() * np.random.rand()

    _, trainer, job = set_up(task(Plain, build_model=with_dropout, loss=loss, site_only=lambda self, model: ["2.bias"]))
    model = with_dropout(None).eval()
    vector = nn.utils.parameters_to_vector(model.parameters()).detach()
    job = replace(job, start=Weights(vector[:-3], []), site_only=[vector[-3:]])
    with watching_draws() as drew:
        found = trainer.mean_loss(job)
    assert found == pytest.approx(cross_entropy(model(INPUTS[20:32]), LABELS[20:32]).item(), abs=1e-6)
    assert not drew()
    assert math.isnan(trainer.mean_loss(replace(job, indices=job.indices[:0])))


@pytest.mark.parametrize(("methods", "steps"), [({}, 3), ({"fit": one_step}, None)])
def test_steps_are_reported_only_if_they_were_counted(methods, steps):
    _, trainer, job = set_up(task(Plain, **methods))
    assert trainer.train(job).steps == steps


class Attack:
    """Changes inputs and labels, by random draws and by how many batches it has seen."""

    def __init__(self):
        self.seen = []

    def __call__(self, batch, indices):
        assert torch.equal(batch[0], INPUTS[indices])
        self.seen.append(indices.tolist())
        return [batch[0] + torch.rand(8) * random.random() * np.random.rand(), (batch[1] + len(self.seen)) % 3]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Plain, InOrder])
def test_the_plain_loop_trains_on_what_the_attack_returns(kind, workers):
    context, trainer, job = set_up(kind, {"train.workers": workers})
    attack, returned = Attack(), []
    trained = trainer.train(replace(job, relabel=lambda *both: returned.append(attack(*both)) or returned[-1]))
    assert sorted(np.concatenate(attack.seen)) == job.indices.tolist()
    model = context.task.build_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for inputs, labels in returned:
        optimizer.zero_grad()
        cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    torch.testing.assert_close(job.start.vector + trained.delta, nn.utils.parameters_to_vector(model.parameters()))


def test_the_mean_loss_and_gradient_are_those_of_the_attacked_batches():
    context, trainer, job = set_up(Plain)
    job = replace(job, relabel=lambda batch, indices: [-batch[0], batch[1]])
    model = context.task.build_model()
    loss = cross_entropy(model(-INPUTS[20:32]), LABELS[20:32])
    assert trainer.mean_loss(job) == pytest.approx(loss.item(), abs=1e-6)
    gradient = torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])
    torch.testing.assert_close(trainer.mean_gradient(job), gradient)


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("algorithm", ["fedavg", "fedprox"])
def test_a_client_batch_is_attacked_as_its_jobs_are_alone(algorithm, fails, monkeypatch):
    context, trainer, job = set_up(task(Plain, build_model=with_dropout), {"algorithm.name": algorithm})
    probed, finished = Attack(), []
    findings = probe(context, lambda: replace(job, relabel=probed), jobs_at_once=4)

    def train(*arguments):
        finished.append(train_client_batch(*arguments))
        if fails:
            raise Unsuited
        return finished[0]

    def jobs():
        return [
            replace(job, owner=(site,), indices=np.arange(site, 12 + 2 * site), relabel=Attack() if site % 2 else None)
            for site in range(4)
        ]

    monkeypatch.setattr(backends, "train_client_batch", train)
    together, alone = jobs(), jobs()
    deltas = [each().delta for each in backends.VectorisedBackend(trainer, context, findings).outcomes(together)]
    torch.testing.assert_close(deltas, [trainer.train(each).delta for each in alone])
    assert [each.relabel.seen for each in together[1::2]] == [each.relabel.seen for each in alone[1::2]]
    assert (len(finished), probed.seen) == (1, [])


def test_per_example_gradients_are_attacked_alike_one_by_one_and_together():
    context, trainer, job = set_up(Plain, EXAMPLE_DP)
    findings = probe(context, lambda: job, jobs_at_once=12)
    together = clipped_sum(context, trainer.losses, findings, replace(job, relabel=Attack()), 0.5)
    alone = gradients_one_by_one(context, replace(job, relabel=Attack()), nullcontext)
    torch.testing.assert_close(together, sum(clip(each, 0.5) for each in alone), atol=1e-4, rtol=0)
    assert not torch.allclose(together, clipped_sum(context, trainer.losses, findings, job, 0.5), atol=0.01)


@pytest.mark.parametrize(
    "methods",
    [
        {"fit": one_step},
        {"build_loader": lambda self, data, batch_size: list(DataLoader(data.examples, batch_size))},
        {"build_loader": lambda self, data, batch_size: DataLoader(Subset(data.examples, [3, 1]), batch_size)},
    ],
)
def test_an_attack_that_could_not_reach_the_batches_is_refused(methods):
    _, trainer, job = set_up(task(Plain, **methods))
    with raises("attack-needs-batches", *methods):
        trainer.train(replace(job, relabel=Attack()))


def test_a_float16_step_reads_as_few_numbers_from_the_device_with_many_layers_as_with_one():
    """On a GPU each read waits for all the work that is queued."""

    def reads(layers):
        deep = task(Plain, build_model=lambda self: nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers))))
        _, trainer, job = set_up(deep, {"train.precision": "float16"})
        with torch.autograd.profiler.profile() as profile:
            trainer.train(job)
        return sum(event.name == "aten::item" and not event.cpu_parent for event in profile.function_events)

    assert reads(9) == reads(1) > 0
