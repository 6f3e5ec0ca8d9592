"""ANLS on receipts from unseen providers: python -m benchmarks.docvqa --data DIR."""

import argparse
from pathlib import Path

from benchmarks.trials import print_table, trials

SEED = 1  # the private setting was chosen with seed 0, on validation providers
# Noise grows with the number of weights, so only B trains. The large rate makes a provider's one step reach the clip.
PRIVATE = {
    "rounds": 5,
    "task.layout": False,
    "lora.freeze_a": True,
    "train.optimizer": "sgd",
    "train.lr": 100.0,
    "train.steps": 1,
    "train.batch_size": 2,
    "privacy.unit": "provider",
    "privacy.clip": 2.0,
    "privacy.sample_rate": 0.5,
    "privacy.providers_per_round": 25,
}
ONE_STEP = {"rounds": 1, "train.steps": 1, "clients.count": 1}
SETTINGS = {
    "no privacy": {},
    "untrained": ONE_STEP | {"train.lr": 0},
    "full fine-tuning, for its bytes": ONE_STEP | {"lora.rank": None, "evaluate.central": False},
    "epsilon 8": PRIVATE | {"privacy.epsilon": 8},
    "epsilon 4": PRIVATE | {"privacy.epsilon": 4},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data/receipts"))
    parser.add_argument("--only", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    arguments, rows = parser.parse_args(), []
    for name in arguments.only:
        for run in trials(
            f"docvqa {name}", "docvqa-small", {"task.path": str(arguments.data)} | SETTINGS[name], [SEED]
        ):
            scores = [f"{run[-1][key]:.3f}" if key in run[-1] else "" for key in ("test_anls", "test_exact_match")]
            total = sum(line["bytes_up"] for line in run)
            rows.append([name, *scores, f"{run[-1]['bytes_up'] // run[-1]['clients']:,}", f"{total / 1e6:.1f}"])
    print_table(["Training", "ANLS", "Exact match", "Bytes an update", "MB up in all"], rows)


if __name__ == "__main__":
    main()
