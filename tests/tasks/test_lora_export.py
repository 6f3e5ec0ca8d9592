"""LoRA on a pretrained model: which layers train whole, and what the hub's tools make of the export."""

import json
import os
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import TensorDataset

import umbel
from tests.support.language import CHATML, chat, tiny_chat_model, tune, write_rows
from tests.support.runs import lines, simulate, weights
from umbel.tasks.lora import RandomWeights

pytestmark = pytest.mark.filterwarnings("ignore")
IDS = torch.randint(4, 50, (12, 6), generator=torch.Generator().manual_seed(0))
LORA = {"lora.rank": 2, "rounds": 1, "clients.count": 2}


class Classifier(umbel.Task):
    """A user's own task, which puts a new head on the model in the folder `model`."""

    change: str = ""

    def build_model(self):
        settings = {"rms_norm_eps": 0.1} if self.change == "setting" else {}
        model = transformers.AutoModelForSequenceClassification.from_pretrained("model", pad_token_id=1, **settings)
        if self.change == "weight":
            model.model.norm.weight.data *= 2
        return model

    def load(self, split):
        return umbel.Data(TensorDataset(IDS, IDS[:, 0] % 2))

    def loss(self, model, batch):
        return model(input_ids=batch[0], labels=batch[1]).loss


def new_layers(build):
    with RandomWeights() as random:
        model = build()
    return random.new_layers(model)


def test_new_layers_are_found_however_the_weights_were_loaded():
    def network():
        return nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Linear(4, 2))

    def with_new_head(**options):
        torch.manual_seed(0)
        model = network()
        model.load_state_dict(torch.load("weights.pt"), **options)
        model[2] = nn.Linear(4, 5)
        model.token = nn.Parameter(torch.randn(4) * 0.02)
        return model.double()

    def from_scratch():
        model = network()
        model[0].weight = nn.Parameter(torch.zeros(4, 3))
        return model

    torch.save(network().state_dict(), "weights.pt")
    assert new_layers(with_new_head) == new_layers(lambda: with_new_head(assign=True)) == ["token", "2"]
    assert new_layers(lambda: with_new_head().requires_grad_(False)) == new_layers(from_scratch) == []
    tiny_chat_model("model")
    assert new_layers(lambda: transformers.AutoModelForCausalLM.from_pretrained("model")) == []
    assert new_layers(lambda: nn.Sequential(transformers.AutoModel.from_pretrained("model"), nn.Linear(16, 2))) == ["1"]


@pytest.mark.parametrize(
    ("changes", "head"),
    [
        ({}, ["score.weight"]),
        ({"lora.targets": ["q_proj"], "lora.train": ["norm"]}, ["score.weight"]),
        ({"lora.targets": ["q_proj"], "lora.train": []}, []),
        ({"lora.targets": ["q_proj"], "conventions": 1}, []),
    ],
)
def test_a_new_head_trains_whole(changes, head):
    tiny_chat_model("model")
    trained = weights(simulate(LORA | {"task.name": Classifier} | changes).folder)
    assert [name for name in trained if "score" in name] == head


@pytest.mark.parametrize("change", ["", "weight", "setting"])
def test_a_users_task_exports_an_adapter_for_its_true_base_with_the_tokenizer(change):
    tiny_chat_model("model")
    result = simulate(LORA | {"task.name": Classifier, "task.change": change})
    out = umbel.export(result)
    base = json.loads((out / "adapter/adapter_config.json").read_text())["base_model_name_or_path"]
    assert Path(base) == (out / "base" if change else Path("model").resolve())
    loaded = peft.AutoPeftModelForSequenceClassification.from_pretrained(out / "adapter", pad_token_id=1)
    own_base = transformers.AutoModelForSequenceClassification.from_pretrained(out / "base")
    for model in (loaded, peft.PeftModel.from_pretrained(own_base, out / "adapter")):
        loss = model(input_ids=IDS, labels=IDS[:, 0] % 2).loss.item()
        assert loss == pytest.approx(result.metrics[-1]["test_loss"], rel=1e-5)
    for folder in ("adapter", "base"):
        assert transformers.AutoTokenizer.from_pretrained(out / folder).chat_template == CHATML


def test_plain_peft_writes_what_predict_does_from_files_that_others_can_read():
    tiny_chat_model("model")
    rows = [{"messages": chat("any pain?", "none at night")}]
    result = tune(rows, {"new_tokens": 8}, {"lora.rank": 2, "train.lr": 0.3, "train.steps": 5})
    mask = os.umask(0o022)
    try:
        out, merged = umbel.export(result), umbel.export(result, merged=True)
    finally:
        os.umask(mask)
    assert {file.stat().st_mode & 0o777 for each in (out, merged) for file in each.rglob("*.*")} == {0o644}
    assert "distilgpt2" not in (out / "model_card.md").read_text() + (out / "adapter/README.md").read_text()
    tokenizer = transformers.AutoTokenizer.from_pretrained(out / "adapter")
    prompt = tokenizer.apply_chat_template(rows[0]["messages"][:1], add_generation_prompt=True, return_tensors="pt")
    written = peft.AutoPeftModelForCausalLM.from_pretrained(out / "adapter").generate(**prompt, max_new_tokens=8)
    text = tokenizer.decode(written[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    assert lines(umbel.predict(result, write_rows(rows))[0])[0]["text"] == text != ""
