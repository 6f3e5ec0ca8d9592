"""What a user's own model, another optimiser or a codec costs, beside the built-in MLP with plain SGD."""

import argparse

from benchmarks.simulators import MANY, Simulator, compare, prepared, umbel
from benchmarks.trials import FASHION_MNIST, print_table

VARIANTS = {
    "momentum and weight decay": ["train.momentum=0.9", "train.weight_decay=0.0005"],
    "`topk`": ["uplink.codec=topk"],
    "`qsgd`": ["uplink.codec=qsgd"],
    "`lowrank`": ["uplink.codec=lowrank"],
    "AdamW": ["train.optimizer=adamw", "train.lr=0.001"],
    "`fedprox`": ["algorithm.name=fedprox"],
    "`scaffold`": ["algorithm.name=scaffold"],
    "sites of unequal size": ["clients.partition=dirichlet"],
    "the `local` engine": ["simulation.engine=local"],
}


def changed(*changes: str, **environment: object) -> Simulator:
    return lambda start, work: umbel(start, work, *changes, **environment)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    simulators = {"the built-in MLP": changed(), "a user's module": lambda start, work: umbel(start, work | {"own": 1})}
    simulators |= {name: changed(*changes) for name, changes in VARIANTS.items()}
    with prepared(FASHION_MNIST) as root:
        cells = compare(simulators, {**MANY, "model": "mlp", "rounds": 30}, root, arguments.repeats)
    print_table(["With", "Seconds a round"], list(cells.items()))


if __name__ == "__main__":
    main()
