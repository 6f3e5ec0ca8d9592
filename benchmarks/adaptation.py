"""What joining gains a site: python -m benchmarks.adaptation images|text|next-word [--shakespeare FILE]."""

import argparse
import json
import math
import statistics
from typing import Any

import torch

import umbel
from benchmarks.trials import FASHION_MNIST, home_of, print_table, trials
from umbel.common.storage.metrics import chose_alone
from umbel.experiment import load_experiment
from umbel.server.adaptation import METHODS
from umbel.tasks import TASKS

SEED = 1  # no setting was tuned on these scores
IMAGES = {"rounds": 100, "clients.count": 50, "clients.per_round": 10, "clients.alpha": 0.3, "clients.holdout": 0.2}
# The roles with the most words, and a smaller model.
TEXT = {"task.min_words": 4500, "task.vocabulary_size": 2000, "task.width": 100, "task.test_share": 0.02}
TEXT |= {"rounds": 30, "clients.per_round": 5, "clients.holdout": 0.25, "adapt.epochs": 3, "adapt.alone_epochs": 12}


def study(name: str, recipe: str, base: dict[str, Any], privacy: dict[str, Any]) -> None:
    count = {"clients.count": load_experiment(recipe, base).config.clients.count}
    private = count | {"privacy.unit": "client", "privacy.epsilon": 8} | privacy
    rows = []
    for rule, changes in {
        "mean": {},
        "client-level privacy": private,
        "median": {"strategy.aggregate": "median"},
    }.items():
        if not trials(f"adaptation {name} {rule}", recipe, base | changes, [SEED]):
            continue
        folder = home_of(f"adaptation {name} {rule}", SEED) / "run"
        done = folder / "adaptation.json"
        summary = json.loads(done.read_text()) if done.exists() else umbel.adapt(folder)
        sites = [site for site in summary["sites"].values() if "scores" in site]
        shares = summary["better_alone_before"], summary["better_alone_after"]
        shares += (statistics.mean(map(clearly_worse_off, sites)),) if name == "images" else ()
        means = [f"{summary['means'][each]:.3f}" for each in METHODS]
        rows.append([rule, *means, ", ".join(f"{share:.0%}" for share in shares), chose_alone(summary)])
    print(f"{len(sites)} of {count['clients.count']} sites have scores")
    print_table(["Server", *METHODS, "Better alone", "Chose alone"], rows)


def clearly_worse_off(site: dict[str, Any]) -> float:
    """By more than two standard errors of the accuracy that it has alone."""
    alone = site["scores"]["alone"]
    return float(alone - site["scores"]["chosen"] > 2 * math.sqrt(alone * (1 - alone) / site["test_examples"]))


def next_word(data: dict[str, Any]) -> None:
    experiment = load_experiment("next-word", data)
    task = TASKS.build(experiment.config.task, section="task")
    rows = (task.load(split).examples.tensors[0][:, task.window + 1 :].long() for split in ("train", "test"))
    train, test = (targets[targets >= 0] for targets in rows)
    counts = torch.bincount(train)
    unigram = math.exp(-(counts / len(train)).log()[test].mean())
    commonest = float((test == counts[1:].argmax() + 1).float().mean())
    (run,) = trials("next-word", "next-word", data, [SEED])
    ours = ["`next-word`", f"{run[-1]['test_perplexity']:.0f}", f"{run[-1]['test_accuracy']:.3f}"]
    print_table(["Model", "Perplexity", "Accuracy"], [["word frequencies", f"{unigram:.0f}", f"{commonest:.3f}"], ours])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["images", "text", "next-word"])
    parser.add_argument("--fashion-mnist", default=FASHION_MNIST)
    parser.add_argument("--shakespeare", default="data/shakespeare.jsonl.gz")
    arguments = parser.parse_args()
    images, text = {"task.path": arguments.fashion_mnist}, {"task.path": arguments.shakespeare}
    match arguments.benchmark:
        case "images":
            study("images", "fashion-mnist", images | IMAGES, {"privacy.clip": 0.25})
        case "text":
            study("text", "next-word", text | TEXT, {"privacy.clip": 0.25})
        case "next-word":
            next_word(text)


if __name__ == "__main__":
    main()
