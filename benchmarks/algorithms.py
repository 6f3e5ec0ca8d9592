"""What the algorithms and the robust rules gain on Fashion-MNIST, with three seeds each."""

import argparse
import statistics
from dataclasses import replace

from torch.utils.data import TensorDataset

from benchmarks.trials import FASHION_MNIST, accuracies, mean_and_spread, print_table, trials
from umbel.tasks.image import ImageTask

SEEDS = (0, 1, 2)
RULES = {
    "mean": {},
    "median": {"strategy.aggregate": "median"},
    "trimmed-mean": {"strategy.aggregate": "trimmed-mean", "strategy.trim": 0.2},
    "krum": {"strategy.aggregate": "krum", "strategy.faulty": 2},
    "multi-krum": {"strategy.aggregate": "multi-krum", "strategy.faulty": 2},
    "geometric-median": {"strategy.aggregate": "geometric-median"},
    "centered-clipping": {"strategy.aggregate": "centered-clipping"},
    "mixing, then median": {"strategy.aggregate": "median", "strategy.nearest_neighbor_mixing": 2},
}
FAULTS = {
    "flipped": {"faults.kind": "flipped"},
    "scaled": {"faults.kind": "scaled"},
    "random": {"faults.kind": "random"},
    "alie": {"faults.kind": "alie", "faults.deviations": 1.5},
    "ipm 0.1": {"faults.kind": "ipm", "faults.scale": 0.1},
    "ipm 10": {"faults.kind": "ipm"},
    "min-max": {"faults.kind": "min-max"},
    "label-flip": {"faults.kind": "label-flip"},
}


class FirstImages(ImageTask):
    """The first 12,000 training images."""

    def load(self, split):
        data = super().load(split)
        if split == "test":
            return data
        return replace(data, examples=TensorDataset(*data.examples[:12_000]), labels=data.labels[:12_000])


def drift(data: dict[str, object]) -> None:
    setting = data | {"task.name": "benchmarks.algorithms:FirstImages", "task.dataset": "fashion-mnist"}
    setting |= {"task.hidden": [], "clients.count": 20, "clients.per_round": 5, "clients.partition": "shards"}
    setting |= {"train.epochs": 2, "train.batch_size": 50, "train.lr": 0.03, "evaluate.every": 1}
    rows = []
    for name in ("fedavg", "fedprox", "fednova", "fedsam", "feddyn", "scaffold"):
        changes = {"algorithm.name": name} | ({"algorithm.alpha": 0.1} if name == "feddyn" else {})
        runs = trials(f"drift {name}", "fashion-mnist", setting | changes, SEEDS)
        last_five = [statistics.mean(line["test_accuracy"] for line in run[-5:]) for run in runs]
        rows.append([name, mean_and_spread(last_five)])
    print_table(["Algorithm", "Accuracy"], rows)


def personal(data: dict[str, object]) -> None:
    setting = data | {"clients.count": 20, "clients.alpha": 0.1, "clients.holdout": 0.2, "evaluate.sites": True}
    choices = {name: {"algorithm.name": name} for name in ("fedavg", "ditto", "fedper", "fedrep")}
    choices["alone"] = {"algorithm.name": "ditto", "algorithm.pull": 0}
    rows = []
    for name, changes in choices.items():
        runs = trials(f"personal {name}", "fashion-mnist", setting | changes, SEEDS)
        rows.append([name, mean_and_spread([run[-1]["site_test_accuracy"] for run in runs])])
    print_table(["Algorithm", "Accuracy"], rows)


def robust(data: dict[str, object]) -> None:
    setting = data | {"rounds": 20, "train.steps": 30, "simulation.engine": "local", "strategy.quorum": 0}
    rows = []
    for rule, own in RULES.items():
        clean = accuracies(trials(f"robust {rule}", "fashion-mnist", setting | own, SEEDS))
        faulty = [
            accuracies(
                trials(f"robust {rule} {name}", "fashion-mnist", setting | own | {"faults.share": 0.2} | fault, SEEDS)
            )
            for name, fault in FAULTS.items()
        ]
        worst = 100 * (statistics.mean(clean) - min(map(statistics.mean, faulty)))
        rows.append(
            [rule, mean_and_spread(clean), *(f"{statistics.mean(each):.3f}" for each in faulty), f"{worst:.1f}"]
        )
    print_table(["Rule", "No faults", *FAULTS, "Worst loss"], rows)


def main() -> None:
    studies = {study.__name__: study for study in (drift, personal, robust)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("--fashion-mnist", default=FASHION_MNIST)
    arguments = parser.parse_args()
    studies[arguments.study]({"task.path": arguments.fashion_mnist})


if __name__ == "__main__":
    main()
