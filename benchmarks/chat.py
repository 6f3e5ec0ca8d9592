"""Tuning on dialogue from Shakespeare's plays: python -m benchmarks.chat {data,recipe,study} SPEECHES.

`data` only writes the conversations. `recipe` runs `chat-lora`, and checks it with plain transformers and peft. `study`
pretrains a tiny model on half of the plays, and runs the study `lora-methods` on the other half.
"""

import argparse
import json
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import tokenizers
import torch
import transformers

import umbel
from benchmarks.trials import FOLDER, print_table
from umbel.data.tables.lines import read_json_lines, write_json_lines
from umbel.experiment import Experiment, load_experiment
from umbel.tasks.context import build_task

HOME = FOLDER / "chat"
LONGEST_SPEECH = 120  # characters
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
Speech = dict[str, str]


def play_of(speech: Speech) -> str:
    return speech["user"].partition("/")[0]


def conversations(speeches: list[Speech]) -> Iterator[dict[str, Any]]:
    """Yield exchanges of two or four short speeches, in which the assistant plays one role. No speech is in two."""
    place = 0
    while place < len(speeches) - 3:
        four = speeches[place : place + 4]
        roles = [speech["user"] for speech in four]
        turns = four if roles[:2] == roles[2:] else four[:2]
        if play_of(four[0]) != play_of(four[1]) or any(len(turn["text"]) > LONGEST_SPEECH for turn in turns):
            place += 1
            continue
        messages = [{"role": "system", "content": f"You are {roles[1].partition('/')[2].title()}."}]
        messages += [{"role": ("user", "assistant")[n % 2], "content": turn["text"]} for n, turn in enumerate(turns)]
        yield {"user": roles[1], "play": play_of(four[1]), "messages": messages}
        place += len(turns)


def write_conversations(speeches: list[Speech], count: int, name: str) -> Path:
    HOME.mkdir(parents=True, exist_ok=True)
    return write_json_lines(HOME / name, random.Random(0).sample(list(conversations(speeches)), count)).resolve()


@torch.no_grad()
def plain_loss(model: Any, experiment: Experiment) -> float:
    """Return the mean loss over the learned tokens of the test split, by a plain loop."""
    test = build_task(experiment.config).load("test")
    assert test
    losses = []
    for example in test.examples:
        inputs, targets = (torch.from_numpy(each).long() for each in example)
        scores = model.eval()(input_ids=inputs[None]).logits[0]
        losses.append(torch.nn.functional.cross_entropy(scores, targets, reduction="none")[targets >= 0])
    print(f"{len(test)} test conversations, with {sum(map(len, losses))} learned tokens.")
    return float(torch.cat(losses).mean())


def recipe(speeches: list[Speech]) -> None:
    path = write_conversations(speeches, 2000, "conversations.jsonl")
    overrides = {"task.path": str(path), "simulation.engine": "local"}
    wall, processor = time.monotonic(), time.process_time()
    result = umbel.simulate("chat-lora", overrides=overrides, out=HOME / "run")
    print(
        f"The run took {time.monotonic() - wall:.0f} s, and {time.process_time() - processor:.0f} s of CPU.", flush=True
    )
    adapter = umbel.export(result, out=HOME / "model") / "adapter"
    tuned = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter)
    experiment = load_experiment("chat-lora", overrides)
    with tuned.disable_adapter():
        rows = [["the base model", f"{plain_loss(tuned, experiment):.4f}"]]
    rows.append(["the export, loaded by peft", f"{plain_loss(tuned, experiment):.4f}"])
    print_table(["Model", "Test loss"], [*rows, ["the run's own metric", f"{result.metrics[-1]['test_loss']:.4f}"]])
    asked = write_json_lines(HOME / "asked.jsonl", [record for _, record in read_json_lines(path)][:5])
    (written,) = umbel.predict(result, asked, out=HOME / "predictions", overrides={"task.new_tokens": 20})
    same = 0
    for line in map(json.loads, written.read_text().splitlines()):
        prompt = tokenizer.apply_chat_template(line["messages"], add_generation_prompt=True, return_tensors="pt")
        tokens = tuned.generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
        same += tokenizer.decode(tokens, skip_special_tokens=True) == line["text"]
    print(f"Plain peft writes what `umbel predict` does for {same} of 5 conversations.")


def pretrain(texts: list[str], folder: Path) -> None:
    """Save a Llama of 150,000 weights that has read these texts, and has never seen a conversation."""
    core = tokenizers.ByteLevelBPETokenizer()
    core.train_from_iterator(texts, vocab_size=1024, special_tokens=["<|im_start|>", "<|im_end|>"], show_progress=False)
    core = tokenizers.Tokenizer.from_str(core.to_str())
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", chat_template=CHATML
    )
    stream = torch.tensor([token for ids in tokenizer(texts)["input_ids"] for token in (*ids, tokenizer.eos_token_id)])
    windows = stream.unfold(0, 96, 96)
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    ends = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, **sizes, **ends)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.005)
    for _ in range(800):
        batch = windows[torch.randint(len(windows), (12,))]
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def study(speeches: list[Speech]) -> None:
    public = sorted(set(map(play_of, speeches)))[::2]
    if not (model := HOME / "tiny").exists():
        pretrain([speech["text"] for speech in speeches if play_of(speech) in public], model)
    path = write_conversations([speech for speech in speeches if play_of(speech) not in public], 1000, "plays.jsonl")
    overrides = {"task.path": str(path), "task.pretrained_path": str(model.resolve()), "simulation.engine": "local"}
    umbel.study("lora-methods", overrides=overrides | {"task.user_column": "play"}, out=HOME / "study", workers=1)
    print((HOME / "study/table.md").read_text())
    print(f"It took {time.process_time():.0f} s of CPU in this process.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["data", "recipe", "study"])
    parser.add_argument("speeches", type=Path, help='JSON Lines of {"user": "PLAY/ROLE", "text": ...}, in order.')
    arguments = parser.parse_args()
    speeches = [record for _, record in read_json_lines(arguments.speeches)]
    if arguments.part == "data":
        print(write_conversations(speeches, 2000, "conversations.jsonl"))
    else:
        {"recipe": recipe, "study": study}[arguments.part](speeches)


if __name__ == "__main__":
    main()
