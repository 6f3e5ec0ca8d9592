import pytest
import torch

from tests.support.runs import CLIENT_DP, PROVIDER_DP, SEEDED, lines, simulate, untimed, weights
from tests.support.sites import Line
from tests.support.tasks import Stackable
from umbel.client.training.backends import choose_backend
from umbel.client.training.stacking import Stack
from umbel.common.storage.state import load_state

STACKED = {"task.name": "tests.support.tasks:Stackable", "clients.count": 7, "clients.partition": "dirichlet"}
# With these sizes the first layer keeps each site's change as factors, and the second keeps it whole.
FEW_ROWS = {"task.width": 200, "task.each": 1, "train.batch_size": 2, "clients.alpha": 5}


def both_ways(changes, monkeypatch):
    used, honest = [], Stack.trained
    monkeypatch.setattr(Stack, "trained", lambda stack, job: used.append(job) or honest(stack, job))
    stacked = simulate(STACKED | changes)
    assert used
    monkeypatch.setattr(Stackable, "stackable", lambda _: False)
    return stacked, simulate(STACKED | changes)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        FEW_ROWS,
        {"train.epochs": 2, "train.schedule": "cosine", "train.warmup_steps": 3, "clients.per_round": 4},
        {"train.steps": 5, "task.dtype": "float64", "uplink.codec": "sign", "downlink.codec": "sign"},
        CLIENT_DP | SEEDED,
        PROVIDER_DP | SEEDED | {"train.batch_size": 3},
        PROVIDER_DP | SEEDED | FEW_ROWS | {"task.nan_groups": [1, 2, 3], "clients.count": 2},
    ],
    ids=["unequal", "factored", "schedules", "codecs", "client", "provider", "bad-providers"],
)
def test_sites_of_unequal_size_train_as_they_do_one_by_one(changes, monkeypatch):
    stacked, plain = both_ways(changes, monkeypatch)
    torch.testing.assert_close(weights(stacked.folder), weights(plain.folder), atol=1e-5, rtol=0)
    assert untimed(stacked.metrics) == [pytest.approx(line, abs=1e-4) for line in untimed(plain.metrics)]


@pytest.mark.parametrize("sizes", [{}, FEW_ROWS])
def test_a_site_that_diverges_takes_no_other_with_it(sizes, monkeypatch):
    stacked, plain = both_ways(sizes | {"task.nan_groups": [0]}, monkeypatch)
    assert [line["set_aside"] for line in stacked.metrics] == [1, 1, 1]
    assert lines(stacked.folder / "events.jsonl") == lines(plain.folder / "events.jsonl")
    torch.testing.assert_close(weights(stacked.folder), weights(plain.folder), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "changes",
    [
        *({"task.model": model} for model in ("dropout", "tied", "frozen", "personal")),
        *({f"train.{key}": 0.1} for key in ("momentum", "weight_decay", "clip_grad_norm", "proximal")),
        {"train.optimizer": "adamw"},
        {"task.dtype": "bfloat16"},
        {"lora.rank": 2},
        {"algorithm.name": "scaffold"},
        CLIENT_DP | {"privacy.project": True},
    ],
    ids=str,
)
def test_what_a_stack_cannot_do_goes_the_plain_way(changes):
    def choice(own):
        context = Line(own).context
        return choose_backend(context, context.load("train"))[1]

    assert choice(STACKED) == "stacked"
    assert choice(STACKED | changes).startswith("the plain loop, since")


class Sequences(Stackable):
    """Its model sees several rows for each example."""

    def example_losses(self, model, batch):
        return super().example_losses(lambda inputs: model(inputs[:, None].expand(-1, 2, -1)).mean(1), batch)


def test_a_task_that_a_stack_would_fail_on_is_found_beforehand(caplog):
    caplog.set_level("INFO")
    assert simulate(STACKED | {"task.name": Sequences}).metrics[-1]["clients"] == 7
    assert caplog.text.count("Training backend: the plain loop, since the task doesn't give the model one row") == 1


def test_a_site_whose_state_cannot_be_read_is_set_aside_alone(monkeypatch):
    def load(path, **options):
        if path.parent.name == "site-0":  # the first of the stack, whose state would give the weights
            raise OSError("Input/output error")
        return load_state(path, **options)

    monkeypatch.setattr("umbel.client.store.load_state", load)
    result = simulate(STACKED | {"uplink.codec": "sign"})
    assert [(line["clients"], line["set_aside"]) for line in result.metrics] == [(7, 0), (6, 1), (6, 1)]
