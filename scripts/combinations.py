"""Print docs/combinations.md, by trying each pair of choices against what the parts declare. `make docs` saves it."""

import itertools
import re
from functools import cache

import torch

from umbel.algorithms import ALGORITHMS
from umbel.common.errors import UsageError
from umbel.experiment import load_experiment
from umbel.tasks.context import ModelContext

NOISE = {"privacy.clip": 0.5, "privacy.noise_multiplier": 1.0}
PROVIDERS = {"task.providers": 40, "privacy.sample_rate": 0.5, "privacy.providers_per_round": 4}
SHARED = {"privacy.noise": "distributed", "secure_aggregation.enabled": True}
BASE = {"task.model": "resnet20", "clients.count": 5, "train.steps": 2, "train.device": "cpu"}
# The choices of one group exclude each other.
GROUPS = {
    "algorithm": {name: {"algorithm.name": name} for name in ALGORITHMS.builtin},
    "strategy": {"FedBuff": {"strategy.name": "fedbuff", "clients.per_round": 4}, "QuAFL": {"strategy.name": "quafl"}},
    "privacy": {
        "client privacy": NOISE | {"privacy.unit": "client", "privacy.batchnorm": "freeze"},
        "provider privacy": NOISE | PROVIDERS | {"privacy.unit": "provider", "privacy.batchnorm": "freeze"},
        "example privacy": NOISE
        | {"privacy.unit": "example", "privacy.sample_rate": 0.01, "privacy.batchnorm": "freeze"},
        "distributed noise": NOISE | SHARED | {"privacy.unit": "client", "privacy.batchnorm": "freeze"},
    },
    "secure": {"secure aggregation": {"secure_aggregation.enabled": True}},
    "rule": {
        "robust rule": {"strategy.aggregate": "median"},
        "mixing": {"strategy.nearest_neighbor_mixing": 1},
        "lora-svd": {"strategy.aggregate": "lora-svd", "lora.rank": 2},
    },
    "server": {"server optimiser": {"strategy.optimizer": "yogi", "strategy.lr": 0.01}},
    "uplink": {
        "lossy uplink": {"uplink.codec": "topk"},
        "error feedback": {"uplink.codec": "topk", "uplink.error_feedback": True},
        "linear codec": {"uplink.codec": "random-k"},
        "3sfc": {"uplink.codec": "3sfc", "uplink.steps": 1},
        "fedsynth": {"uplink.codec": "fedsynth", "uplink.steps": 1, "uplink.batches": 1},
    },
    "downlink": {"lossy downlink": {"downlink.codec": "qsgd"}},
    "local": {
        "AdamW": {"train.optimizer": "adamw", "train.lr": 0.001},
        "kept momentum": {"train.momentum": 0.5, "train.keep_optimizer": True},
        "train.proximal": {"train.proximal": 0.1},
    },
    "faults": {"colluding faults": {"faults.share": 0.2, "faults.kind": "ipm", "faults.scale": 0.1}},
}
CHOICES = {name: keys for group in GROUPS.values() for name, keys in group.items()}
INTRODUCTION = """\
# What combines

This page is made by `make docs` from what the parts declare. A pair either works or is refused before the run, with the
reason that its number leads to and the nearest sound choice. Each pair is tried on a ResNet with `train.steps` set.
The lattice codec is for QuAFL alone, `rotation` and `shared-lowrank` need secure aggregation, and weighting by examples
is refused under privacy. Distributed noise has the same column for both units. Correlated noise and an adaptive
clip combine as their unit does, with [a few more limits](privacy.md#an-adaptive-clip)."""


def pairs():
    """Yield the names of each two choices that can be made together."""
    for first, second in itertools.combinations(GROUPS.values(), 2):
        yield from itertools.product(first, second)


def overrides(first, second):
    return BASE | CHOICES[first] | CHOICES[second]


@cache
def refusal(first, second):
    """Return why the pair is refused, or nothing if it is not."""
    try:
        ModelContext(load_experiment("digits", overrides(first, second)).config, torch.device("cpu"))
    except UsageError as error:
        reason = str(error).partition(" The nearest sound choice")[0]
        return re.sub(f"^({'|'.join(kind.__name__ for kind in ALGORITHMS.builtin.values())})", "The algorithm", reason)
    return ""


def print_table(title, rows, columns, reasons):
    tried = set(pairs())
    print(f"\n## {title}\n\n| | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for row in rows:
        cells = []
        for column in columns:
            pair = next((pair for pair in ((row, column), (column, row)) if pair in tried), None)
            reason = pair and refusal(*pair)
            cells.append(f"no ({reasons.setdefault(reason, len(reasons) + 1)})" if reason else "yes" * bool(pair))
        print(f"| {row} | {' | '.join(cells)} |")


def main():
    algorithms = list(GROUPS["algorithm"])
    others = [name for name in CHOICES if name not in algorithms]
    restrictive = [*GROUPS["strategy"], *GROUPS["privacy"], *GROUPS["secure"]]
    unlisted = [pair for pair in pairs() if not set(pair) & {*algorithms, *restrictive} and refusal(*pair)]
    reasons = {}
    print(INTRODUCTION)
    print_table("Algorithms", others, algorithms, reasons)
    print_table("Strategies and privacy", others, restrictive, reasons)
    print("\nEvery other pair works" + "".join(f"; {a} with {b} does not: {refusal(a, b)}" for a, b in unlisted) + ".")
    print("\n## Reasons\n", *(f"{number}. {reason}" for reason, number in reasons.items()), sep="\n")


if __name__ == "__main__":
    main()
