"""Examples that weigh differently, and weights in half precision, against one step of plain PyTorch on pooled data."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import umbel
from tests.support.errors import raises
from tests.support.language import chat, chat_tokenizer, tiny_chat_model, tune
from tests.support.runs import CLIENT_DP, SEEDED, flat, simulate, weights
from tests.support.secure import SECURE
from umbel.common.model.precision import hold_in_float32

pytestmark = pytest.mark.filterwarnings("ignore")
ANSWERS = {"east": ["dry"], "north": ["it is dry and clean " * 4, "none"], "south": ["none at night", "a", "be brief"]}
ROWS = [{"user": site, "messages": chat("any pain?", text)} for site, texts in ANSWERS.items() for text in texts]
SITES = {"clients.count": 3, "clients.partition": "natural"}


@pytest.mark.parametrize(
    "changes",
    [
        SITES,
        SITES | SECURE,
        {"train.batch_size": 1, "train.accumulate": 6},
        SITES | {"train.batch_size": 2, "train.accumulate": 4},
    ],
    ids=["sites", "masks", "accumulated", "both"],
)
def test_one_full_batch_round_is_the_pooled_step(changes):
    model = tiny_chat_model("model", tokenizer := chat_tokenizer())
    losses = []
    for row in ROWS:
        ids = torch.tensor(tokenizer.apply_chat_template(row["messages"], return_dict=False))
        first = len(tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True, return_dict=False))
        losses.append(
            nn.functional.cross_entropy(model(ids[None]).logits[0, first - 1 : -1], ids[first:], reduction="none")
        )
    (loss := torch.cat(losses).mean()).backward()
    result = tune(ROWS, {"user_column": "user"}, changes | {"train.lr": 1.0})
    expected = {name: (each - each.grad).detach() for name, each in model.named_parameters()}
    torch.testing.assert_close(weights(result.folder), expected, atol=1e-5, rtol=0)
    assert result.metrics[0]["train_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert result.metrics[0]["local_steps"] == changes.get("clients.count", 1)


class Visits(umbel.Task):
    """Each patient has up to four visits, and the loss is a mean over visits."""

    weighed: bool = True

    def build_model(self):
        return nn.Linear(3, 1)

    def load(self, split):
        inputs = torch.randn(24, 4, 3, generator=torch.Generator().manual_seed(0))
        counts = 1 + torch.arange(24) // 6
        examples = TensorDataset(inputs, (torch.arange(4) < counts[:, None]).float())
        return umbel.Data(examples, sites=torch.arange(24) // 3, weights=counts if self.weighed else None)

    def loss(self, model, batch):
        inputs, present = batch
        return ((model(inputs)[..., 0] - inputs.sum(2)).square() * present).sum() / present.sum()


class LoadedVisits(Visits):
    def build_loader(self, data, batch_size):
        return DataLoader(data.examples, batch_size)


class StreamedVisits(Visits):
    def build_loader(self, data, batch_size):
        return list(DataLoader(data.examples, batch_size))


def visit(kind, changes):
    return simulate({"task.name": kind, "rounds": 2, "train.batch_size": 24, "evaluate.central": False} | changes)


def test_a_users_task_says_what_its_examples_weigh():
    pooled = visit(Visits, {"clients.count": 1})
    sites = {"clients.count": 8, "clients.partition": "natural"}
    accumulated = {"clients.count": 1, "train.batch_size": 5, "train.accumulate": 5}
    for kind, changes in [
        (Visits, sites),
        (Visits, sites | {"algorithm.name": "fednova"}),
        (LoadedVisits, accumulated),
    ]:
        result = visit(kind, changes)
        torch.testing.assert_close(weights(result.folder), weights(pooled.folder))
        assert result.metrics[-1]["train_loss"] == pytest.approx(pooled.metrics[-1]["train_loss"], rel=1e-5)
    with raises("weights-need-batches"):
        visit(StreamedVisits, accumulated)


def test_under_privacy_every_site_weighs_the_same():
    private = CLIENT_DP | SEEDED | {"clients.count": 8, "clients.partition": "natural"}
    runs = [visit(Visits, private | {"task.weighed": weighed}) for weighed in (True, False)]
    torch.testing.assert_close(*(weights(run.folder) for run in runs))


@pytest.mark.parametrize("column", [[1, 0], [1, 0.5], [1, np.nan], ["a", "b"], [[1], [2]]])
def test_weights_that_are_no_counts_are_refused(column):
    with raises("bad-weights"):
        umbel.Data([0, 1], weights=column)


@pytest.mark.parametrize("lora", [{}, {"lora.rank": 2, "lora.train": ["norm", "q_proj", "embed_tokens"]}], ids=len)
def test_in_bfloat16_the_weights_move_as_far_as_in_float32(lora):
    tiny_chat_model("model", spread=0.02).bfloat16().save_pretrained("model")
    start = weights(tune(ROWS, {}, lora).folder)
    changes = lora | {"train.optimizer": "adamw", "train.lr": 2e-5, "train.steps": 5}
    full, half = (weights(tune(ROWS, {"dtype": dtype}, changes).folder) for dtype in ("float32", "bfloat16"))
    assert {tensor.dtype for tensor in half.values()} == {torch.float32}
    for name in [name for name in start if "lora_A" not in name]:
        assert (half[name] - start[name]).abs().sum() > 0.9 * (full[name] - start[name]).abs().sum() > 0, name


def test_a_users_model_in_bfloat16_trains_in_float32():
    half = {"task.dtype": "bfloat16", "rounds": 1, "train.lr": 1e-5}
    for changes in (half, half | {"lora.rank": 2}, half | {"task.model": "frozen"}):
        start, end = (weights(simulate(changes | rate).folder) for rate in ({"train.lr": 0}, {}))
        trained = [name for name in end if end[name].dtype == torch.float32 and "lora_A" not in name]
        assert flat({name: end[name] != start[name] for name in trained}).float().mean() > 0.9


def test_frozen_layers_stay_in_half_precision_around_those_that_train():
    model = nn.TransformerEncoderLayer(4, 2, 8, dropout=0).bfloat16().requires_grad_(False)
    inputs = torch.randn(3, 2, 4).bfloat16()
    before = model(inputs)
    model.self_attn.requires_grad_(True)
    hold_in_float32(model, lambda name: False)
    assert (model.self_attn.in_proj_weight.dtype, model.linear1.weight.dtype) == (torch.float32, torch.bfloat16)
    torch.testing.assert_close(model(inputs), before, atol=0.1, rtol=0)
