"""Print docs/combinations.md, by trying each pair of choices against what the parts declare. `make docs` saves it."""

import itertools
import re
from functools import cache

import torch

from umbel.algorithms import ALGORITHMS
from umbel.compatibility import UnsoundCombination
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

This page is made by `make docs` from what the components declare. A pair of choices either works or is refused before
the run. One error lists all of a run's conflicts, each with its reason and the nearest sound choice. Only the two
conflicts of weights that stay at a site come later, once the model is built. In Python the error's `code` is
`unsound-combination`, and each of its `conflicts` has a `code`, a `reason` and a `fix`. The `fix` is a dict to pass as
`overrides`, or words where no setting can mend the conflict.

| Cell | Meaning |
|---|---|
| yes | The pair works. |
| theory (N) | Only theory rules the pair out. `simulation.allow_unsound = true` lets a simulation run it. |
| no (N) | The pair would weaken privacy or the masks, can't run, or would ignore a setting. No key lifts this. |

N leads to the [reason](#reasons). Each pair is tried on a ResNet with `train.steps` set.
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
def conflicts(first, second):
    """Return the conflicts for which the pair of choices is refused. A pair that works has none."""
    try:
        ModelContext(load_experiment("digits", overrides(first, second)).config, torch.device("cpu"))
    except UnsoundCombination as error:
        return error.conflicts
    return []


def general_reason(conflict):
    """Return a conflict's reason without the algorithm's name, so that all the algorithms can share one note."""
    names = "|".join(kind.__name__ for kind in ALGORITHMS.builtin.values())
    return re.sub(f"^({names})", "The algorithm", conflict.reason)


def cell(pair, reasons):
    """Return the verdict on a pair. `reasons` holds the number of each note so far, and gains any new note."""
    found = conflicts(*pair)
    if not found:
        return "yes"
    binding = [conflict for conflict in found if not conflict.liftable]
    number = reasons.setdefault(general_reason((binding or found)[0]), len(reasons) + 1)
    return f"no ({number})" if binding else f"theory ({number})"


def print_table(title, rows, columns, reasons):
    tried = set(pairs())
    print(f"\n## {title}\n\n| | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for row in rows:
        cells = []
        for column in columns:
            pair = next((pair for pair in ((row, column), (column, row)) if pair in tried), None)
            cells.append(cell(pair, reasons) if pair else "")
        print(f"| {row} | {' | '.join(cells)} |")


def main():
    algorithms = list(GROUPS["algorithm"])
    others = [name for name in CHOICES if name not in algorithms]
    restrictive = [*GROUPS["strategy"], *GROUPS["privacy"], *GROUPS["secure"]]
    unlisted = [pair for pair in pairs() if not set(pair) & {*algorithms, *restrictive} and conflicts(*pair)]
    reasons = {}
    print(INTRODUCTION)
    print_table("Algorithms", others, algorithms, reasons)
    print_table("Strategies and privacy", others, restrictive, reasons)
    exceptions = "".join(f"; {' with '.join(pair)}: {cell(pair, reasons)}" for pair in unlisted)
    print(f"\nEvery other pair works{exceptions}.")
    print("\n## Reasons\n", *(f"{number}. {reason}" for reason, number in reasons.items()), sep="\n")


if __name__ == "__main__":
    main()
