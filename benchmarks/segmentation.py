"""SAM on the hippocampus data: python -m benchmarks.segmentation dice|traffic --data DIR, or svd."""

import argparse
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import torch
from sklearn.utils.extmath import randomized_svd

import umbel
from benchmarks.trials import FOLDER, print_table, trials
from umbel.data.folders import Remarks
from umbel.experiment import load_experiment
from umbel.strategies.aggregators.lora_svd import best_pair
from umbel.tasks.segmentation.cases import find_cases
from umbel.tasks.splits.partition import partition

SEED = 1  # the recipe was chosen with seed 0, on validation volumes
MEAN = {"strategy.aggregate": "mean"}


def dice(data: Path) -> None:
    base = {"task.path": str(data), "task.classes": 2}
    experiment = load_experiment("flap-sam-small", base | {"seed": SEED})
    config, volumes = experiment.config, experiment.training_data()
    pooled = MEAN | {"clients.count": 1, "train.steps": config.clients.count * (config.train.steps or 0)}
    settings = {"federated, lora-svd": {}, "federated, mean of factors": MEAN, "pooled, as many steps in all": pooled}
    test_share = config.task.options["test_share"]
    cases = find_cases(data, Remarks(), channels=[0], table=None, patient_column=None, test_share=test_share)
    for site, share in partition(volumes, config.clients, seed=SEED).sites.items():
        names = [volumes.examples[index].name for index in share] + [c.name for c in cases if c.split == "test"]
        (table := FOLDER / f"hippocampus-{site}.csv").parent.mkdir(parents=True, exist_ok=True)
        table.write_text("site_ids,case_ids,train_test_split\n" + "".join(f"{site},{name},train\n" for name in names))
        settings[f"{site} alone"] = MEAN | {"clients.count": 1, "task.sites_path": str(table)}
    rows = [
        [name, *(f"{run[-1][f'test_dice{label}']:.3f}" for label in ("", "_1", "_2"))]
        for name, changes in settings.items()
        for run in trials(f"segmentation {name}", "flap-sam-small", base | changes, [SEED])
    ]
    print(f"{len(volumes)} training and {len(cases) - len(volumes)} test volumes")
    print_table(["Training", "Mean Dice", "Anterior", "Posterior"], rows)


def traffic(data: Path) -> None:
    """The second round's, since with a downlink codec the first needs no model. One small step changes no length."""
    base = {"task.path": str(data), "task.classes": 2, "rounds": 2, "evaluate.central": False}
    base |= {"clients.count": 1, "clients.partition": "iid", "train.precision": "full"}
    base |= {"train.steps": 1, "train.batch_size": 1, "task.slices": 1, "train.keep_optimizer": False}
    settings = {
        "full fine-tuning": MEAN | {"task.tune": "all", "lora.rank": None},
        "`flap-sam`": {},
        "with `qsgd` at 8 bits both ways": {
            f"{way}.{key}": value for way in ("uplink", "downlink") for key, value in (("codec", "qsgd"), ("bits", 8))
        },
    }
    sent = {}
    for name, changes in settings.items():
        with tempfile.TemporaryDirectory(dir=".") as folder:
            line = umbel.simulate("flap-sam", overrides=base | changes, out=folder).metrics[-1]
        sent[name] = line["bytes_up"], line["bytes_down"]
    full = sum(sent["full fine-tuning"])
    rows = [[name, f"{up:,}", f"{down:,}", f"{full / (up + down):.0f}"] for name, (up, down) in sent.items()]
    print_table(["Setting", "Bytes up", "Bytes down", "Times fewer"], rows)


def svd(_: Path) -> None:
    def seconds(work: Callable[[], object]) -> float:
        time.sleep(1)  # NumPy's and torch's idle threads spin for a while, and would slow each other
        return statistics.median(timeit.repeat(work, number=1, repeat=9))

    def dense() -> object:
        product = torch.cat([b / 6 for b, _ in pairs], dim=1) @ torch.cat([a for _, a in pairs])
        return randomized_svd(product.numpy(), 32, random_state=0)

    def ours() -> object:
        return best_pair(wide, [1 / 6] * 6, wide[0])

    pairs = [(torch.randn(4096, 32), torch.randn(32, 4096)) for _ in range(6)]
    wide = [(b.double(), a.double()) for b, a in pairs]  # as the aggregator holds them
    slow, fast = seconds(dense), seconds(ours)
    print_table(
        ["Dense (ms)", "lora-svd (ms)", "Times faster"],
        [[f"{1e3 * slow:.0f}", f"{1e3 * fast:.0f}", f"{slow / fast:.1f}"]],
    )


def main() -> None:
    benchmarks = {benchmark.__name__: benchmark for benchmark in (dice, traffic, svd)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--data", type=Path, default=Path("data/hippocampus"))
    arguments = parser.parse_args()
    benchmarks[arguments.benchmark](arguments.data.resolve())


if __name__ == "__main__":
    main()
