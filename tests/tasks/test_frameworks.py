"""The examples of docs/frameworks.md, run as the page has them and held against plain PyTorch loops."""

import importlib
import re
import socket
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch.nn.functional import cross_entropy

import umbel
from tests.support.runs import ROOT, weights

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
FILES = re.findall(r"```(?:toml|python)\n(# ([\w.]+)\n.*?)```", (ROOT / "docs/frameworks.md").read_text(), re.DOTALL)
WORDS = ["[PAD]", "[UNK]", "fever", "cough", "well", "today", "no"]
TEXTS = ["fever today", "well today", "cough", "no cough today", "fever cough", "well"] * 2
LABELS = [1, 0, 1, 0, 1, 0] * 2
LOCAL = {"simulation.engine": "local", "train.device": "cpu"}


@pytest.fixture(autouse=True)
def page(monkeypatch):
    """The page's files, with a tiny encoder and notes. Nothing may connect, or write outside the run's folder."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    for text, name in FILES:
        Path(name).write_text(text)
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]").save_pretrained("encoder")
    sizes = {"dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 2, "vocab_size": len(WORDS), "initializer_range": 0.3}
    still = dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), 0.0)
    torch.manual_seed(0)
    transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig(**sizes, **still)).save_pretrained(
        "encoder"
    )
    Path("notes").mkdir()
    for split in ("train", "test"):
        pd.DataFrame({"text": TEXTS, "label": LABELS}).to_csv(f"notes/{split}.csv", index=False)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that what Lightning sets is undone
    calls = []
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: calls.append(address))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: calls.append(address))
    before = set(Path().iterdir())
    yield
    for _, name in FILES:
        sys.modules.pop(name.removesuffix(".py"), None)
    assert (set(Path().iterdir()) - before, calls) == ({Path("runs")}, [])


def plain_encoder(optimizer_of, steps, clip=None):
    """Train the tiny encoder on all the notes at once, with a new optimiser for each step as for each round."""
    import transformers

    model = transformers.AutoModelForSequenceClassification.from_pretrained("encoder")
    tokens = transformers.AutoTokenizer.from_pretrained("encoder")(TEXTS, padding=True, return_tensors="pt")
    for _ in range(steps):
        model.zero_grad()
        cross_entropy(model(**tokens).logits, torch.tensor(LABELS)).backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer_of(model.parameters()).step()
    return model, model(**tokens).logits.detach()


def test_the_lightning_module_learns_what_a_plain_loop_learns_on_the_pooled_data():
    first = umbel.simulate("lightning.toml", overrides=LOCAL | {"rounds": 1, "train.lr": 0, "train.batch_size": 500})
    result = umbel.simulate("lightning.toml", overrides=LOCAL | {"train.batch_size": 500})
    images, labels = importlib.import_module("digits").dataset("train").tensors
    expected = {name: value.requires_grad_() for name, value in weights(first.folder).items()}
    optimizer = torch.optim.SGD(expected.values(), 0.5)
    for _ in range(3):  # the mean of three equal sites' full-batch steps is one step on all the data
        optimizer.zero_grad()
        cross_entropy(images @ expected["layer.weight"].T + expected["layer.bias"], labels).backward()
        optimizer.step()
    torch.testing.assert_close(weights(result.folder), expected, atol=1e-5, rtol=0)


def test_the_text_classifier_learns_and_scores_as_a_plain_loop_does():
    result = umbel.simulate("notes.toml", overrides=LOCAL | {"train.optimizer": "sgd", "train.lr": 0.3})
    model, logits = plain_encoder(lambda parameters: torch.optim.SGD(parameters, 0.3), steps=3)
    torch.testing.assert_close(weights(result.folder), dict(model.state_dict()), atol=1e-5, rtol=0)
    assert result.metrics[-1]["test_accuracy"] == pytest.approx((logits.argmax(1).numpy() == LABELS).mean())
    adapted = umbel.simulate("notes.toml", overrides=LOCAL | {"rounds": 1, "lora.rank": 1})
    assert adapted.metrics[0]["bytes_up"] < result.metrics[0]["bytes_up"]


def test_the_trainer_learns_what_a_plain_loop_with_its_optimiser_learns():
    result = umbel.simulate("trainer.toml", overrides=LOCAL | {"clients.count": 1, "train.lr": 0.01})
    _, logits = plain_encoder(lambda parameters: torch.optim.AdamW(parameters, 0.01, weight_decay=0), steps=3, clip=1)
    losses = [line["test_loss"] for line in result.metrics]
    assert losses[0] > losses[-1] == pytest.approx(cross_entropy(logits, torch.tensor(LABELS)).item(), abs=1e-4)


@pytest.mark.parametrize("example", ["trainer", "trainer with its own seed", "lightning with its own seed"])
def test_each_site_and_round_has_an_order_of_its_own_which_repeats(example, monkeypatch):
    framework = example.split()[0]
    path = Path(f"{framework}_task.py")
    if "own seed" in example:
        seeded = "lightning.seed_everything(42)\n        model.lr ="
        path.write_text(path.read_text().replace('seed=config["seed"],', "").replace("model.lr =", seeded))
        assert 'config["seed"]' not in path.read_text()
    pd.DataFrame({"text": TEXTS * 5, "label": LABELS * 5}).to_csv("notes/train.csv", index=False)
    orders = []
    shuffle = torch.utils.data.RandomSampler.__iter__

    def watched(sampler):
        orders.append((tuple(order := list(shuffle(sampler))), torch.rand(1).item()))  # the draw is as dropout's
        return iter(order)

    monkeypatch.setattr(torch.utils.data.RandomSampler, "__iter__", watched)
    changes = LOCAL | {"rounds": 2, "clients.count": 2, "train.batch_size": 1000}
    runs = []
    for _ in range(2):
        umbel.simulate(f"{framework}.toml", overrides=changes)
        runs.append(orders[-4:])
    assert runs[0] == runs[1]
    assert [len(set(each)) for each in zip(*runs[0], strict=True)] == [4, 4]
