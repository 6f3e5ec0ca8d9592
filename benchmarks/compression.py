"""Accuracy against real bytes: python -m benchmarks.compression [--cifar DIR] [--plot FILE]."""

import argparse
import statistics
from typing import Any

from matplotlib.figure import Figure

from benchmarks.trials import FASHION_MNIST, Metrics, accuracies, mean_and_spread, print_table, trials

SEEDS = (1, 2, 3)  # the settings were chosen with seed 0, on a tenth of the training data


def uplink(codec: str, **options: Any) -> dict[str, Any]:
    return {"uplink.codec": codec, **{f"uplink.{key}": value for key, value in options.items()}}


def lowrank(rank: int, bits: int, share: float) -> dict[str, Any]:
    return uplink("lowrank", rank=rank, bits=bits, train_from_residual=share)


MLP = {
    "dense": {},
    "lowrank 4, 2 bits": lowrank(4, 2, 0.25),
    "lowrank 2, 2 bits": lowrank(2, 2, 0.5),
    "lowrank 1, 3 bits": lowrank(1, 3, 0.5),
    "lowrank both ways": lowrank(4, 2, 0.25) | {"downlink.codec": "lowrank", "downlink.rank": 16, "downlink.bits": 4},
    "3sfc": uplink("3sfc", samples=4, bits=8),
    "ternary 1%": uplink("ternary", fraction=0.01),
    "topk 1%": uplink("topk", fraction=0.01),
    "sign": uplink("sign"),
    "stc 1%": uplink("stc", fraction=0.01),
    "qsgd 4 bits": uplink("qsgd", bits=4),
    "fedsynth, 10 steps": uplink("fedsynth", steps=10),
}
CNN = {name: MLP[name] for name in ("dense", "lowrank 4, 2 bits", "ternary 1%")}
# The mild codecs end next to dense, and fedsynth takes five times as long as the rest. --all-seeds runs them in full.
ONE_SEED = {"topk 1%", "sign", "stc 1%", "qsgd 4 bits", "fedsynth, 10 steps"}


def total(runs: list[Metrics], *names: str) -> float:
    return statistics.mean(sum(line[name] for line in run for name in names) for run in runs)


def tabulate(results: dict[str, list[Metrics]]) -> None:
    dense, rows = results["dense"], []
    for name, runs in results.items():
        points = 100 * (statistics.mean(accuracies(runs)) - statistics.mean(accuracies(dense[: len(runs)])))
        less = [total(dense, *names) / total(runs, *names) for names in (["bytes_up"], ["bytes_up", "bytes_down"])]
        each = total(runs, "bytes_up") / total(runs, "clients")
        rows.append(
            [
                name,
                f"{each:,.0f}",
                f"{less[0]:,.0f}",
                f"{less[1]:.0f}",
                mean_and_spread(accuracies(runs)),
                f"{points:+.2f}",
                len(runs),
            ]
        )
    print_table(
        ["Setting", "Bytes an update", "Times less uplink", "Times less in all", "Test accuracy", "Points", "Seeds"],
        rows,
    )


def plot(workloads: dict[str, dict[str, list[Metrics]]], path: str) -> None:
    figure, colours = Figure(figsize=(6 * len(workloads), 4.2), layout="constrained"), {}
    for axes, (title, results) in zip(
        figure.subplots(1, len(workloads), squeeze=False)[0], workloads.items(), strict=True
    ):
        for name, runs in results.items():
            index, scores = colours.setdefault(name, len(colours)), accuracies(runs)
            style = {"color": f"C{index}", "marker": "os"[index // 10], "capsize": 3, "linestyle": "", "label": name}
            axes.errorbar(
                total(runs, "bytes_up") / 1e6,
                statistics.mean(scores),
                statistics.stdev(scores) if len(scores) > 1 else None,
                **style,
            )
        axes.axhline(statistics.mean(accuracies(results["dense"])), color="grey", linewidth=0.7)
        axes.set(title=title, xscale="log", xlabel="uplink of the whole run (MB)", ylabel="test accuracy")
        axes.legend(fontsize=8, frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fashion-mnist", default=FASHION_MNIST)
    parser.add_argument("--cifar", help="a folder with CIFAR-10 images in {train,test}/CLASS/")
    parser.add_argument("--plot")
    parser.add_argument("--all-seeds", action="store_true")
    arguments = parser.parse_args()
    plans = {"Fashion-MNIST, MLP": (MLP, {"task.path": arguments.fashion_mnist})}
    if arguments.cifar:
        task = {"task.dataset": "folder", "task.path": arguments.cifar, "task.model": "cnn"}
        plans["CIFAR-10 subset, CNN"] = CNN, {**task, "rounds": 15, "train.batch_size": 32}
    workloads = {
        title: {
            name: trials(
                f"{title} {name}",
                "fashion-mnist",
                base | changes,
                SEEDS[: 1 if name in ONE_SEED and not arguments.all_seeds else None],
            )
            for name, changes in settings.items()
        }
        for title, (settings, base) in plans.items()
    }
    for title, results in workloads.items():
        print(f"\n{title}\n")
        tabulate(results)
    if arguments.plot:
        plot(workloads, arguments.plot)


if __name__ == "__main__":
    main()
