"""ANLS on receipts from unseen providers: python -m benchmarks.docvqa --data DIR."""

import argparse
from pathlib import Path

from benchmarks.trials import mean_and_spread, print_table, trials

ONE_STEP = {"rounds": 1, "train.steps": 1, "clients.count": 1}
STILL = ONE_STEP | {"train.lr": 0}
WITHOUT_NOISE = {"privacy.unit": "none", "secure_aggregation.enabled": False}
# Each has its recipe, its overrides and its seeds.
SETTINGS = {
    "docvqa-small": ("docvqa-small", {}, [1]),
    "t5-small, untrained": ("docvqa-small", STILL, [1]),
    "full fine-tuning, for its bytes": ("docvqa-small", ONE_STEP | {"lora.rank": None, "evaluate.central": False}, [1]),
    "docvqa-private": ("docvqa-private", {}, [1, 2]),
    "its warm start alone": ("docvqa-private", STILL | WITHOUT_NOISE, [1, 2]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data/receipts"))
    parser.add_argument("--only", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    arguments = parser.parse_args()
    rows = []
    for name in arguments.only:
        recipe, overrides, seeds = SETTINGS[name]
        runs = trials(f"docvqa {name}", recipe, {"task.path": str(arguments.data)} | overrides, seeds)
        keys = ("test_anls", "test_exact_match")
        scores = [mean_and_spread([run[-1][key] for run in runs]) if key in runs[0][-1] else "" for key in keys]
        last = runs[0][-1]
        minutes = sum(line["seconds"] for line in runs[0]) / 60
        rows.append([name, *scores, f"{last['bytes_up'] // last['clients']:,}", f"{minutes:.0f}"])
    print_table(["Training", "ANLS", "Exact match", "Bytes an update", "Minutes in rounds"], rows)


if __name__ == "__main__":
    main()
