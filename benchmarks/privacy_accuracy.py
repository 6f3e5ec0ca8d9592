"""Accuracy at epsilon 1, 4 and 8: python -m benchmarks.privacy_accuracy."""

import argparse

from benchmarks.trials import FASHION_MNIST, accuracies, mean_and_spread, print_table, trials

SEEDS = {"dp-client": (1, 2), "dp-provider": (1,)}
# More noise wants a smaller clip. The first two were chosen with seed 0, on a tenth of the training data.
CLIPS = {1: 0.25, 4: 0.5, 8: 0.5}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fashion-mnist", default=FASHION_MNIST)
    data = {"task.path": parser.parse_args().fashion_mnist}
    plain = trials("dp-client off", "dp-client", data | {"privacy.unit": "none"}, SEEDS["dp-client"])
    rows = []
    for epsilon, clip in CLIPS.items():
        changes = data | {"privacy.epsilon": epsilon, "privacy.clip": clip}
        runs = [trials(f"{recipe} {epsilon}", recipe, changes, seeds) for recipe, seeds in SEEDS.items()]
        rows.append([epsilon, clip, *(mean_and_spread(accuracies(each)) for each in runs)])
    print_table(["Epsilon", "Clip", *SEEDS], [*rows, ["no privacy", "", mean_and_spread(accuracies(plain)), ""]])


if __name__ == "__main__":
    main()
