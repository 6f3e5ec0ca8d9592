import json
import math
from pathlib import Path

import peft
import pytest
import torch
import transformers

import umbel
from tests.support.errors import raises
from tests.support.language import KINDS, tiny_language_model
from tests.support.runs import PROVIDER_DP, SEEDED, lines, weights
from umbel.tasks.causal_lm import CausalLmTask

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = [{"user": f"role {n % 8}", "ask": f"why {n}?", "text": f"to be{' or' * (n % 5)} é{n}"} for n in range(40)]
CAUSAL = [kind for kind in KINDS if kind != "bert"]


def keys(kind="gpt2", rows=ROWS, **task):
    Path("texts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    model = tiny_language_model(Path(kind).resolve(), kind)
    return {"path": Path("texts.jsonl").resolve(), "pretrained_path": model, "tokens": 40, "test_share": 0.3} | task


def overrides(task, changes=None):
    small = {"rounds": 2, "clients.count": 2, "clients.per_round": 2, "train.steps": 2, "train.lr": 0.02}
    named = {f"task.{key}": str(value) if isinstance(value, Path) else value for key, value in task.items()}
    return small | {"task.pack": False, "train.device": "cpu", "evaluate.every": 1} | named | (changes or {})


def simulate(task, changes=None):
    return umbel.simulate("llm-lora", overrides=overrides(task, changes))


@torch.no_grad()
def plain_loss(model, folder, rows, prompted=False):
    """The mean of `transformers`' own loss over the texts' tokens, one text at a time."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    total = count = 0
    for row in rows:
        opening = [tokenizer.bos_token_id, *tokenizer(row["ask"] + "\n" if prompted else "").input_ids]
        answer = [*tokenizer(row["text"]).input_ids, tokenizer.eos_token_id]
        ids, labels = torch.tensor([opening + answer]), torch.tensor([[-100] * len(opening) + answer])
        total += model.eval()(input_ids=ids, labels=labels).loss.item() * len(answer)
        count += len(answer)
    return total / count


def held_out(task):
    """Find the test split's rows by their number, which ends each text."""
    task = CausalLmTask(**task)
    tokenizer = transformers.AutoTokenizer.from_pretrained(task.pretrained_path)
    texts = [tokenizer.decode(each.inputs) for each in task.load("test").examples]
    return [ROWS[int(text.rpartition("é")[2])] for text in texts]


@pytest.mark.parametrize("prompted", [False, True])
@pytest.mark.parametrize("kind", CAUSAL)
def test_plain_peft_loads_the_export_and_gives_the_same_loss(kind, prompted):
    task = keys(kind, **{"prompt_column": "ask"} if prompted else {})
    result = simulate(task)
    out = umbel.export(result)
    assert [path.name for path in out.iterdir() if path.is_dir()] == ["adapter"]
    rows = held_out(task)
    tuned = plain_loss(peft.AutoPeftModelForCausalLM.from_pretrained(out / "adapter"), kind, rows, prompted)
    assert tuned == pytest.approx(result.metrics[-1]["test_loss"], abs=1e-5)
    assert math.exp(tuned) == pytest.approx(result.metrics[-1]["test_perplexity"], rel=1e-4)
    assert tuned < plain_loss(transformers.AutoModelForCausalLM.from_pretrained(kind), kind, rows, prompted) - 1e-3


@pytest.mark.parametrize("whole", ["a layer", "merged"])
def test_an_export_has_the_base_weights_that_trained(whole):
    task = keys()
    result = simulate(task, {"lora.train": ["ln_f"]})
    out = umbel.export(result, merged=whole == "merged")
    if whole == "merged":
        model = transformers.AutoModelForCausalLM.from_pretrained(out)
    else:
        model = peft.AutoPeftModelForCausalLM.from_pretrained(out / "adapter")
    assert plain_loss(model, "gpt2", held_out(task)) == pytest.approx(result.metrics[-1]["test_loss"], abs=1e-5)


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_each_token_of_a_response_is_learned_once_and_under_its_own_author(kind, pack):
    rows = [*ROWS, {"user": "sly", "ask": "<end>", "text": "a <end> b"}]
    data = CausalLmTask(**keys(kind, rows, tokens=7, pack=pack, prompt_column="ask", test_share=0)).load("train")
    tokenizer = transformers.AutoTokenizer.from_pretrained(kind)
    for user in {row["user"] for row in rows}:
        own = [each for each, provider in zip(data.examples, data.providers, strict=True) if provider == user]
        learned = [token for each in own for token in each.targets.tolist() if token != -100]
        texts = [row["text"] for row in rows if row["user"] == user]
        assert tokenizer.decode(learned) == "".join(f"{text}<end>" for text in texts)
        assert learned.count(tokenizer.eos_token_id) == len(texts)


def test_checkpointing_changes_nothing_and_bfloat16_little():
    plain = simulate(task := keys("llama"))
    saving = simulate(task | {"checkpointing": True})
    torch.testing.assert_close(weights(saving.folder), weights(plain.folder))
    half = simulate(task | {"dtype": "bfloat16"}, {"train.precision": "bfloat16"})
    assert {tensor.dtype for tensor in weights(half.folder).values()} == {torch.float32}
    assert 0 < abs(half.metrics[-1]["test_loss"] - plain.metrics[-1]["test_loss"]) < 0.02


def test_predict_writes_the_likeliest_tokens():
    result = simulate(keys(new_tokens=3), {"rounds": 6})
    Path("prompts.txt").write_text("to b\n")
    (line,) = lines(umbel.predict(result, "prompts.txt")[0])
    model = peft.AutoPeftModelForCausalLM.from_pretrained(umbel.export(result) / "adapter")
    tokenizer = transformers.AutoTokenizer.from_pretrained("gpt2")
    ids = [0, *tokenizer("to b").input_ids]
    for _ in range(3):
        ids.append(int(model(input_ids=torch.tensor([ids])).logits[0, -1].argmax()))
    assert line == {"prompt": "to b", "text": tokenizer.decode(ids[5:]).partition("<end>")[0]}
    assert line["text"]


@pytest.mark.parametrize(
    ("kind", "task", "code", "name"),
    [("bert", {}, "not-causal", "task.pretrained"), ("gpt2", {"tokens": 65}, "too-many-tokens", "64")],
)
def test_what_cannot_be_learned_is_refused(kind, task, code, name):
    with raises(code, name):
        simulate(keys(kind, **task))


def test_a_missing_prompt_column_is_refused():
    with raises("missing-field", "task.prompt_column"):
        simulate(keys("gpt2", prompt_column="question"))


@pytest.mark.slow
def test_a_codec_and_provider_privacy_over_real_supernodes():
    changes = PROVIDER_DP | SEEDED | {"uplink.codec": "qsgd", "uplink.bits": 8, "train.optimizer": "sgd"}
    real, simulated = umbel.demo("llm-lora", overrides=overrides(keys(), changes)), simulate(keys(), changes)
    torch.testing.assert_close(weights(real.folder), weights(simulated.folder), atol=1e-4, rtol=0)
    last = real.metrics[-1]
    assert (last["clients"], last["epsilon"] > 0, last["bytes_up"] < last["bytes_down"] / 2) == (2, True, True)
