"""Virtual time to 0.80 accuracy: python -m benchmarks.asynchrony [--plot FILE], or --tune, or --memory."""

import argparse
import math
import resource
import statistics
import tempfile
from itertools import accumulate
from typing import Any

from matplotlib.figure import Figure

import umbel
from benchmarks.trials import FASHION_MNIST, Metrics, accuracies, mean_and_spread, print_table, trials

TARGET, SEEDS, RATES = 0.80, (1, 2, 3), (0.05, 0.1, 0.2, 0.3, 0.4)
SETTINGS: dict[str, tuple[str, dict[str, Any]]] = {
    "sync": ("stragglers", {}),
    "FedBuff": ("fedbuff", {}),
    "QuAFL, 8-bit lattice": ("quafl", {}),
    "QuAFL, unquantised": ("quafl", {"uplink.codec": "none", "downlink.codec": "none"}),
}


def time_to_target(run: Metrics, metric: str = "test_accuracy") -> float:
    return next((line["clock"] for line in run if line.get(metric, 0) >= TARGET), math.inf)


def tune(data: dict[str, Any]) -> None:
    """The same rates for each recipe, on seeds of their own and a tenth of the training data."""
    rows, held_out = [], {"evaluate.validation": 0.1, "evaluate.central": False, "evaluate.every": 1}
    for recipe in ("stragglers", "fedbuff", "quafl"):
        grid = [trials(f"tune {recipe} {lr}", recipe, data | held_out | {"train.lr": lr}, (10, 11)) for lr in RATES]
        rows.append(
            [recipe, *(" ".join(f"{time_to_target(run, 'val_accuracy'):.0f}" for run in runs) for runs in grid)]
        )
    print_table(["Recipe", *map(str, RATES)], rows)


def compare(data: dict[str, Any]) -> dict[str, list[Metrics]]:
    results = {
        name: trials(f"asynchrony {name}", recipe, data | changes | {"evaluate.every": 1}, SEEDS)
        for name, (recipe, changes) in SETTINGS.items()
    }
    slowest, rows = statistics.mean(map(time_to_target, results["sync"])), []
    for name, runs in results.items():
        times = list(map(time_to_target, runs))
        sent = [statistics.mean(sum(line[way] for line in run) for run in runs) for way in ("bytes_up", "bytes_down")]
        rows.append(
            [
                name,
                ", ".join(f"{time:,.0f}" for time in times),
                f"{slowest / statistics.mean(times):.1f}",
                mean_and_spread(accuracies(runs)),
                *(f"{size / 1e6:.1f}" for size in sent),
            ]
        )
    print_table(["Strategy", "Time to 0.80, by seed", "Times sooner", "Last accuracy", "MB up", "MB down"], rows)
    return results


def plot(results: dict[str, list[Metrics]], path: str) -> None:
    figure = Figure(figsize=(11, 4), layout="constrained")
    by_time, by_bytes = figure.subplots(1, 2, sharey=True)
    for name, (run, *_) in results.items():
        scores = [line["test_accuracy"] for line in run]
        by_time.plot([line["clock"] for line in run], scores, label=name, linewidth=1)
        by_bytes.plot(
            list(accumulate((line["bytes_up"] + line["bytes_down"]) / 1e6 for line in run)), scores, linewidth=1
        )
    by_time.set(xlabel="virtual time (s)", ylabel=f"test accuracy, seed {SEEDS[0]}", ylim=(0.6, 0.86))
    by_bytes.set(xlabel="traffic both ways (MB)")
    for axes in (by_time, by_bytes):
        axes.axhline(TARGET, color="grey", linewidth=0.7)
    by_time.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=100)


def memory(data: dict[str, Any]) -> None:
    for recipe in ("stragglers", "fedbuff", "quafl"):
        with tempfile.TemporaryDirectory(dir=".") as folder:
            umbel.simulate(
                recipe, overrides=data | {"clients.count": 300, "clients.per_round": 30, "rounds": 40}, out=folder
            )
    print(
        f"300 sites under each strategy: a peak of {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fashion-mnist", default=FASHION_MNIST)
    parser.add_argument("--plot")
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--memory", action="store_true")
    arguments = parser.parse_args()
    data = {"task.path": arguments.fashion_mnist}
    if arguments.tune or arguments.memory:
        (tune if arguments.tune else memory)(data)
        return
    results = compare(data)
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
