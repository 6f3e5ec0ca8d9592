"""The `llm-lora` recipe, scored again by plain transformers and peft: python -m benchmarks.language TEXTS."""

import math
import sys
import tempfile
import time
from typing import Any

import peft
import torch
import transformers

import umbel
from benchmarks.trials import print_table
from umbel.experiment import load_experiment
from umbel.tasks.causal_lm import CausalLmTask


@torch.no_grad()
def perplexities(model: Any, examples: Any, end: int) -> list[float]:
    """Return the perplexity of all the tokens, and of all but the end tokens, which a base model doesn't expect."""
    losses = []
    for example in examples:
        inputs, targets = (torch.from_numpy(each).long() for each in example)
        scores = model.eval()(input_ids=inputs[None]).logits[0]
        losses.append(torch.nn.functional.cross_entropy(scores, targets, reduction="none"))
    every = torch.cat(losses)
    targets = torch.cat([torch.from_numpy(example.targets) for example in examples])
    return [math.exp(every[chosen].mean()) for chosen in (targets >= 0, (targets >= 0) & (targets != end))]


def main(path: str) -> None:
    overrides = {"task.path": path}
    task = CausalLmTask(**load_experiment("llm-lora", overrides).config.task.options)
    test = task.load("test")
    assert test
    end = transformers.AutoTokenizer.from_pretrained(task.pretrained).eos_token_id
    with tempfile.TemporaryDirectory(dir=".") as folder:
        started = time.monotonic()
        result = umbel.simulate("llm-lora", overrides=overrides, out=f"{folder}/run")
        minutes = (time.monotonic() - started) / 60
        tuned = peft.AutoPeftModelForCausalLM.from_pretrained(umbel.export(result, out=f"{folder}/model") / "adapter")
    base = transformers.AutoModelForCausalLM.from_pretrained(task.pretrained)
    rows = [
        [name, *(f"{each:.2f}" for each in perplexities(model, test.examples, end))]
        for name, model in {"the base model": base, "the export, loaded by peft": tuned}.items()
    ]
    rows.append(["the run's own metric", f"{result.metrics[-1]['test_perplexity']:.2f}", ""])
    print_table(["Perplexity", "All tokens", "Without end tokens"], rows)
    print(f"{len(test)} test examples. The run took {minutes:.1f} minutes.")


if __name__ == "__main__":
    main(sys.argv[1])
