"""What joining gains a site: python -m benchmarks.adaptation images|text|next-word [--servers ...] [--seeds ...]."""

import argparse
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

import umbel
from benchmarks.trials import FASHION_MNIST, home_of, print_table, trials
from umbel.experiment import load_experiment
from umbel.server.adaptation import METHODS
from umbel.tasks import TASKS

SEED = 1  # no setting was tuned on the scores of seeds 1, 2 and 3
PRIVATE = {"privacy.unit": "client", "privacy.epsilon": 8}
NOT_PRIVATE = dict.fromkeys(["privacy.unit", "privacy.epsilon", "privacy.delta", "privacy.clip"])
SERVERS = {"private": PRIVATE, "median": NOT_PRIVATE | {"strategy.aggregate": "median"}, "mean": NOT_PRIVATE}
# The roles with the most words, and a smaller model.
TEXT = {"task.min_words": 4500, "task.vocabulary_size": 2000, "task.width": 100, "task.test_share": 0.02}
TEXT |= {"rounds": 30, "clients.per_round": 5, "clients.holdout": 0.25, "adapt.epochs": 3, "adapt.alone_epochs": 12}
# For `--small`: a fifth of the recipe's sites, and still fewer roles with a still smaller model.
SMALL_IMAGES = {"clients.sites": [f"site-{number}" for number in range(100)], "clients.per_round": 10}
SMALL_TEXT = {"task.min_words": 6000, "task.vocabulary_size": 1000, "task.width": 50}


def study(name: str, recipe: str, base: dict[str, Any], servers: Sequence[str], seeds: Sequence[int]) -> None:
    """Print each method's mean score over the sites, for each kind of server and each seed."""
    rows = []
    for server, seed in itertools.product(servers, seeds):
        if not trials(f"adaptation {name} {server}", recipe, base | SERVERS[server], [seed]):
            continue
        summary = umbel.adapt(home_of(f"adaptation {name} {server}", seed) / "run")
        choices = Counter(site["chosen"] for site in summary["sites"].values() if "scores" in site)
        means = [f"{summary['means'][each]:.3f}" for each in METHODS]
        shares = f"{summary['better_alone_before']:.1%}, {summary['better_alone_after']:.1%}"
        rows.append([server, seed, *means, shares, f"{choices['fine-tune']} of {choices.total()}", choices["alone"]])
    print_table(["Server", "Seed", *METHODS, "Better alone", "Kept fine-tune", "Chose alone"], rows)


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
    parser.add_argument("--servers", nargs="+", choices=list(SERVERS), default=list(SERVERS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[SEED])
    parser.add_argument("--small", action="store_true", help="A size that takes about a minute a run on one core.")
    arguments = parser.parse_args()
    name = f"small {arguments.benchmark}" if arguments.small else arguments.benchmark
    images, text = {"task.path": arguments.fashion_mnist}, {"task.path": arguments.shakespeare}
    match arguments.benchmark:
        case "images":
            base = images | (SMALL_IMAGES if arguments.small else {})
            study(name, "salvage-private", base, arguments.servers, arguments.seeds)
        case "text":
            base = text | TEXT | (SMALL_TEXT if arguments.small else {})
            count = load_experiment("next-word", base).config.clients.count  # privacy needs it stated
            base |= {"clients.count": count, "privacy.clip": 0.25}
            study(name, "next-word", base, arguments.servers, arguments.seeds)
        case "next-word":
            next_word(text)


if __name__ == "__main__":
    main()
