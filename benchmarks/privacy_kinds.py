"""Accuracy under DP-SGD, an adaptive clip and correlated noise: python -m benchmarks.privacy_kinds."""

import argparse
from unittest.mock import patch

from benchmarks.trials import FASHION_MNIST, accuracies, mean_and_spread, print_table, trials
from umbel.privacy import banded

ADAPTIVE = {"privacy.clip_quantile": 0.5}
ROTA = {"privacy.noise": "correlated", "privacy.epsilon": 1.0, "privacy.clip": 0.25}
# Each has its recipe, its overrides and the most bands of its noise. One band is independent noise on the same rota.
SETTINGS = {
    "dp-example, epsilon 3": ("dp-example", {}, None),
    "dp-client, tuned clip of 0.5": ("dp-client", {}, None),
    "adaptive from 0.05": ("dp-client", ADAPTIVE | {"privacy.clip": 0.05}, None),
    "adaptive from 0.005": ("dp-client", ADAPTIVE | {"privacy.clip": 0.005}, None),
    "adaptive from 5": ("dp-client", ADAPTIVE | {"privacy.clip": 5.0}, None),
    "fixed at 0.05": ("dp-client", {"privacy.clip": 0.05}, None),
    "rota, correlated, epsilon 1": ("dp-client", ROTA, None),
    "rota, independent, epsilon 1": ("dp-client", ROTA, 1),
    "rota, independent, epsilon 1, clip 0.1": ("dp-client", ROTA | {"privacy.clip": 0.1}, 1),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=FASHION_MNIST)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    rows = []
    for name, (recipe, overrides, bands) in SETTINGS.items():
        with patch.object(banded, "_MOST_BANDS", bands or banded._MOST_BANDS):
            runs = trials(name, recipe, {"task.path": arguments.data} | overrides, range(1, 1 + arguments.seeds))
        clips = [run[-1]["clip"] for run in runs if "clip" in run[-1]]
        rows.append([name, mean_and_spread(accuracies(runs)), mean_and_spread(clips) if clips else ""])
    print_table(["Run", "Test accuracy", "Last clip"], rows)


if __name__ == "__main__":
    main()
