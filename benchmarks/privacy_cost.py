"""What client-level privacy adds to a round: python -m benchmarks.privacy_cost."""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import umbel
from benchmarks.trials import FASHION_MNIST, print_table

WORKLOADS = {
    "1,200 sites, 50 a round, batch 10": {"task.hidden": [200, 200], "clients.per_round": 50, "rounds": 21},
    "10 sites, batch 64": {"task.hidden": [200, 200], "clients.count": 10, "train.batch_size": 64, "rounds": 4},
}


def seconds_for_a_round(changes: dict[str, object]) -> float:
    """Scaled to the expected cohort, since a Poisson sample's size varies. The first round warms up."""
    with tempfile.TemporaryDirectory(dir=".") as folder:
        result = umbel.simulate(
            "dp-client", overrides={**changes, "evaluate.every": 0, "evaluate.central": False}, out=folder
        )
        own = Path(folder, "coordinator-only", "metrics.jsonl")
        samples = [json.loads(line) for line in own.read_text().splitlines()] if own.exists() else result.metrics
    expected = int(str(changes.get("clients.per_round") or changes["clients.count"]))
    return expected * sum(line["seconds"] for line in samples[1:]) / sum(line["clients"] for line in samples[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fashion-mnist", default=FASHION_MNIST)
    data, rows = {"task.path": parser.parse_args().fashion_mnist}, []
    for name, changes in WORKLOADS.items():
        # Turn about, so that a drift in the machine's speed hits both. Each repeat has its own noise level, so that
        # none finds the accountant's results cached.
        pairs = [
            [
                seconds_for_a_round(data | changes | privacy)
                for privacy in ({"privacy.unit": "none"}, {"privacy.noise_multiplier": noise})
            ]
            for noise in (1.0, 1.01, 1.02, 1.03, 1.04)
        ]
        plain, private = map(statistics.median, zip(*pairs, strict=True))
        added = sorted(100 * (second / first - 1) for first, second in pairs)
        rows.append([name, f"{plain:.3f}", f"{private:.3f}", f"{added[2]:+.0f}% ({added[0]:+.0f} to {added[-1]:+.0f})"])
    print_table(["Workload", "Plain (s)", "Private (s)", "Added: median (range)"], rows)


if __name__ == "__main__":
    main()
