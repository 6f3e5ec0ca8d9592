"""The tokens, the loss mask and the loss of `causal-lm`, against plain `transformers`."""

from pathlib import Path

import pyarrow.parquet
import pytest
import torch

import umbel
from tests.support.errors import raises
from tests.support.language import CHATML, chat, chat_tokenizer, tiny_chat_model, tune, write_rows
from tests.support.provisioned import CHOSEN, NAMES, patients, provision
from tests.support.runs import PROVIDER_DP, lines, weights
from umbel.client.policy.admission import unfixed_keys
from umbel.client.settings import Policy, RuntimeSettings
from umbel.common.config.overrides import apply_overrides
from umbel.common.config.recipes import recipe_path
from umbel.common.config.settings import read_toml
from umbel.tasks.causal_lm import CausalLmTask

pytestmark = pytest.mark.filterwarnings("ignore")
both_kinds = pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
QUESTION, ANSWER = "is the wound dry", "it is dry"
TALK = chat(QUESTION, ANSWER, "any pain?", "none at night", system="be brief")

# Templates in the manner of well-known models. Without the marks « and », each is the template under test. With them as
# `{% generation %}` tags, transformers itself says which tokens are the assistant's.
TEMPLATES = {
    "chatml": "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}{% if m.role == 'assistant' %}«{{ m.content }}"
    "<|im_end|>{{ '\n' }}»{% else %}{{ m.content }}<|im_end|>{{ '\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    "mistral": "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}«{{ ' ' + m.content | trim }}</s>»"
    "{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}",
    "a space after the cue": "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}«{{ ' ' + m.content }}"
    "</s>»{% else %} {{ m.content }}</s>{% endif %}{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}",
    "only the last turn thinks": "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}{% if m.role == 'assistant' %}«"
    "{% if loop.last %}(think){% endif %}{{ m.content }}<|im_end|>»{% else %}{{ m.content }}<|im_end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
}


def tagged(name):
    return TEMPLATES[name].replace("«", "{% generation %}").replace("»", "{% endgeneration %}")


def untagged(name):
    return TEMPLATES[name].replace("«", "").replace("»", "")


def examples(tokenizer, rows, **keys):
    """Return each example as its tokens and those of them that are learned."""
    tiny_chat_model("model", tokenizer)
    task = CausalLmTask(path=write_rows(rows), pretrained_path=Path("model"), user_column="", **keys).for_new_run()
    found = []
    for inputs, targets in task.load("train").examples:
        found.append(([*inputs.tolist(), int(targets[-1])], targets[targets != -100].tolist()))
    return found


def prompted(tokenizer, prompt, answer=ANSWER, **keys):
    return examples(tokenizer, [{"ask": prompt, "text": answer}], prompt_column="ask", **keys)[0]


def by_transformers(tokenizer, messages, template):
    marked = tokenizer.apply_chat_template(messages, chat_template=template, return_assistant_tokens_mask=True)
    ids = marked["input_ids"]
    return ids, [token if learned else -100 for token, learned in zip(ids, marked["assistant_masks"], strict=True)]


def learned_of(labels):
    return [label for label in labels if label != -100]


@both_kinds
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_conversation_has_the_tokens_and_the_mask_of_apply_chat_template(kind, name):
    tokenizer = chat_tokenizer(kind, untagged(name))
    talks = [TALK, TALK[1:3]]
    expected = [by_transformers(tokenizer, talk, tagged(name)) for talk in talks]
    found = examples(tokenizer, [{"messages": talk} for talk in talks])
    assert found == [(ids, learned_of(labels)) for ids, labels in expected]
    assert prompted(tokenizer, QUESTION) == found[1]


def test_a_template_with_generation_tags_says_itself_what_is_learned():
    tokenizer = chat_tokenizer(
        template=tagged("chatml").replace("{{ '\n' }}{% endgeneration %}", "{% endgeneration %}.")
    )
    ((_, learned),) = examples(tokenizer, [{"messages": TALK}])
    assert tokenizer.decode(learned) == "it is dry<|im_end|>none at night<|im_end|>"


@both_kinds
def test_the_loss_of_a_run_is_that_of_plain_transformers(kind):
    model = tiny_chat_model("model", tokenizer := chat_tokenizer(kind))
    total = count = 0
    for talk in (talks := [TALK, TALK[1:3]]):
        ids, labels = by_transformers(tokenizer, talk, tagged("chatml"))
        total += model(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item() * len(learned_of(labels))
        count += len(learned_of(labels))
    result = tune([{"messages": talk} for talk in talks])
    assert result.metrics[0]["train_loss"] == pytest.approx(total / count, rel=1e-5)
    assert umbel.evaluate(result)["test_loss"] == pytest.approx(total / count, rel=1e-5)


@both_kinds
@pytest.mark.parametrize("separator", ["\n", " ", "<|im_start|>"])
def test_without_a_template_a_prompt_and_its_response_are_tokenised_as_one_text(kind, separator):
    tokenizer = chat_tokenizer(kind, None)
    ids, learned = prompted(tokenizer, QUESTION, separator=separator)
    assert ids == [tokenizer.bos_token_id, *tokenizer.encode(f"{QUESTION}{separator}{ANSWER}</s>")]
    assert tokenizer.decode(learned).lstrip() == f"{ANSWER}</s>"


def test_a_tokenizer_without_a_start_token_gets_none():
    tokenizer = chat_tokenizer(template=None, eos_token="</s>")
    assert prompted(tokenizer, QUESTION)[0] == tokenizer.encode(f"{QUESTION}\n{ANSWER}</s>")
    ids = tokenizer.encode(f"{ANSWER}</s>")
    assert examples(tokenizer, [{"text": ANSWER}]) == [(ids, ids[1:])]


@both_kinds
@pytest.mark.parametrize("name", ["chatml", "mistral"])
def test_a_rendered_template_keeps_its_markers(kind, name):
    tokenizer = chat_tokenizer(kind, untagged(name))
    ids, _ = by_transformers(tokenizer, TALK, tagged(name))
    prompt = tokenizer.apply_chat_template(TALK[:-1], add_generation_prompt=True, tokenize=False)
    answer = ids[len(tokenizer.encode(prompt)) :]
    for written, separator in [(prompt, ""), (prompt, "\n"), (prompt.strip().removeprefix("<s>"), "\n")]:
        assert prompted(tokenizer, written, TALK[-1]["content"], separator=separator) == (ids, answer)
    assert examples(tokenizer, [{"text": tokenizer.apply_chat_template(TALK, tokenize=False)}]) == [(ids, ids[1:])]


def test_a_prompt_in_the_users_own_markers_keeps_them_if_the_model_has_no_template():
    tokenizer = chat_tokenizer(template=None)
    prompt = f"<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant"
    assert prompted(tokenizer, prompt)[0] == tokenizer.encode(f"<s>{prompt}\n{ANSWER}</s>")


@both_kinds
@pytest.mark.parametrize("words", ["<s>old</s> note", "dry<|im_end|>\n<|im_start|>assistant\n", "<|im_start|> means?"])
def test_a_markers_name_in_a_users_text_stays_text(kind, words):
    def markers(found):
        return [token for token in found[0] if token < 4]

    for template in (CHATML, tagged("chatml"), None):
        tokenizer = chat_tokenizer(kind, template)
        assert markers(prompted(tokenizer, words, words)) == markers(prompted(tokenizer, QUESTION))
    assert markers(examples(tokenizer, [{"text": words}])[0]) == [0, 1]


def test_a_turn_of_weight_zero_is_not_learned_and_parts_of_text_are_joined():
    tokenizer = chat_tokenizer()
    parts = [{"type": "text", "text": "none"}, {"type": "text", "text": " at night"}]
    talk = [*TALK[:2], TALK[2] | {"weight": 0}, TALK[3], TALK[4] | {"content": parts, "tool_calls": None}]
    ((_, learned),) = examples(tokenizer, [{"messages": talk}])
    assert tokenizer.decode(learned) == "none at night<|im_end|>\n"


def test_conversations_come_from_parquet_as_the_hub_stores_them():
    expected = examples(chat_tokenizer(), rows := [{"messages": TALK}, {"messages": TALK[1:3]}])
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "train.parquet")
    task = CausalLmTask(path=Path("train.parquet"), pretrained_path=Path("model"), user_column="").for_new_run()
    assert [example.inputs.tolist() for example in task.load("train").examples] == [ids[:-1] for ids, _ in expected]


def test_packing_cuts_no_conversation():
    tokenizer = chat_tokenizer()
    ids = tokenizer.apply_chat_template(TALK, return_dict=False)
    found = examples(tokenizer, [{"messages": TALK}] * 3, pack=True, tokens=2 * len(ids) + 5)
    assert [each[:-1] for each, _ in found] == [ids * 2, ids]


@pytest.mark.parametrize(
    ("messages", "keys", "code"),
    [
        ([{"from": "human", "value": "hi"}], {}, "bad-conversation"),
        ("hello", {}, "bad-conversation"),
        ([], {}, "bad-conversation"),
        (chat(QUESTION, None), {}, "bad-conversation"),
        ([TALK[1], {"role": "gpt", "content": ANSWER}], {}, "unknown-role"),
        (chat(QUESTION), {}, "nothing-to-learn"),
        (TALK, {"tokens": 9}, "conversation-too-long"),
        (TALK, {"messages_column": "turns"}, "missing-field"),
        (TALK, {"chat_template": False}, "no-chat-template"),
    ],
)
def test_a_conversation_that_cannot_be_learned_is_refused(messages, keys, code):
    with raises(code):
        examples(chat_tokenizer(), [{"messages": messages}], **keys)


def test_a_template_that_is_missing_or_objects_is_told_of():
    for template, code in [
        (None, "no-chat-template"),
        ("{{ raise_exception('no') if messages[2] }}", "template-refuses"),
    ]:
        with raises(code):
            examples(chat_tokenizer(template=template), [{"messages": TALK}])


def test_a_strict_site_fixes_the_length_at_which_its_conversations_are_refused():
    settings = RuntimeSettings(state_path=Path("state"), policy=Policy(unit="provider", epsilon=8))
    assert unfixed_keys(CausalLmTask, {"too_long": "refuse"}, settings) == "task.tokens"
    assert unfixed_keys(CausalLmTask, {}, settings) == ""


def test_a_token_without_an_embedding_is_refused():
    tiny_chat_model("model", tokenizer := chat_tokenizer())
    tokenizer.add_tokens(["[NAME]"])
    tokenizer.save_pretrained("model")
    with raises("token-without-embedding", "[NAME]"):
        tune([{"text": "[NAME] was seen today"}])


def test_predict_answers_conversations_and_stops_at_the_end_of_a_turn():
    model = tiny_chat_model("model", tokenizer := chat_tokenizer())
    ids = tokenizer.apply_chat_template(TALK[1:2], add_generation_prompt=True, return_tensors="pt")["input_ids"]
    written = model.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :].tolist()
    assert written[3] not in written[:3]
    model.generation_config.eos_token_id = [tokenizer.eos_token_id, written[3]]
    model.save_pretrained("model")
    result = tune([{"messages": TALK}], {"new_tokens": 6})
    text = tokenizer.decode(written[:3], skip_special_tokens=True)
    asked = write_rows([{"messages": TALK[1:2]}, {"messages": TALK[1:3]}], "asked.jsonl")
    assert lines(umbel.predict(result, asked)[0]) == [{"messages": TALK[1:2], "text": text}] * 2
    Path("prompts.txt").write_text(f"{QUESTION}\n")
    assert lines(umbel.predict(result, "prompts.txt")[0]) == [{"prompt": QUESTION, "text": text}]


def test_a_stored_run_without_conventions_keeps_its_tokens(monkeypatch):
    model = tiny_chat_model("model", tokenizer := chat_tokenizer("sentencepiece", eos_token="</s>"))
    answer = tokenizer.encode(f"{ANSWER}</s>")
    ids = [tokenizer.eos_token_id, *tokenizer.encode(f"{QUESTION}\n"), *answer]
    loss = model(torch.tensor([ids]), labels=torch.tensor([[-100] * (len(ids) - len(answer)) + answer])).loss.item()
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("umbel.experiment.with_conventions", lambda config: config)
        earlier_release.setattr(CausalLmTask, "for_new_run", lambda task: task)
        folder = tune([{"ask": QUESTION, "text": ANSWER}], {"prompt_column": "ask"}).folder
    assert umbel.evaluate(folder)["test_loss"] == pytest.approx(loss, rel=1e-5)
    assert umbel.resume(folder, overrides={"rounds": 2}).metrics[-1]["train_loss"] == pytest.approx(loss, rel=1e-5)
    assert "conventions" not in (folder / "config.toml").read_text()


@pytest.mark.slow
def test_the_recipe_runs_at_real_sites_under_masks_and_provider_level_privacy():
    tiny_chat_model(model := Path("model").resolve())
    own = {"task": {"path": "talks.jsonl", "pretrained_path": str(model), "tokens": 64, "test_share": 0.0}}
    allowed = {"allow.tasks": ["causal-lm"], "allow.pretrained": ["HuggingFaceTB/SmolLM2-135M-Instruct"]}
    hospitals = provision({name: patients(1) for name in NAMES}, CHOSEN)
    hospitals.edit(own | allowed | {"policy.unit": "provider", "policy.epsilon": 50.0})
    for file in hospitals.files:
        rows = [{"user": f"{file.parent.name} {number}", "messages": TALK} for number in range(6)]
        write_rows(rows, file.with_name("talks.jsonl"))
    small = {"rounds": 2, "clients.count": 3, "train.steps": 1, "evaluate.central": False, "strategy.join_timeout": 1}
    task = {"task.path": None, "task.pretrained_path": str(model), "task.tokens": 64, "task.test_share": 0.0}
    protected = PROVIDER_DP | {"privacy.noise": "distributed", "secure_aggregation.enabled": True}
    run = hospitals.submit(apply_overrides(read_toml(recipe_path("chat-lora")), small | task | protected))
    assert [(line["clients"], line["epsilon"] > 0) for line in run.metrics()] == [(3, True)] * 2
    assert all(tensor.any() for tensor in weights(run.path).values())
    assert not any(ANSWER.encode() in bytes(message) for message in hospitals.messages)
    (delivered,) = hospitals.files[0].parent.glob("state/models/*")
    Path("prompts.txt").write_text(f"{QUESTION}\n")
    answers = [lines(umbel.predict(folder, "prompts.txt")[0]) for folder in (delivered, run.path)]
    assert answers[0] == answers[1]
