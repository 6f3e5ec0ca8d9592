"""Which LoRA factors should learn in `docvqa-private`: python -m benchmarks.docvqa_factors DIR [--final DIR].

Each candidate trains on four fifths of the training file's providers, and is scored on the others. With `--final`, the
same models are also scored once on the `test.jsonl` in that folder.
Runs are kept under runs/benchmarks/, so the script can be stopped and started again.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import umbel
from benchmarks.docvqa import STILL, WITHOUT_NOISE
from benchmarks.trials import home_of, mean_and_spread, print_table, trials

RECIPE = "docvqa-private"
B_ONLY = {"lora.alternate": False, "uplink.codec": "subset", "uplink.tensors": ["lora_B"]}
CANDIDATES: dict[str, dict[str, Any]] = {"B only": B_ONLY, "alternate": {}}
HELD_OUT = {"evaluate.validation": 0.2, "evaluate.central": False}
FEWER_PROVIDERS = {"privacy.providers_per_round": 7.6}  # a site then has 30 providers in place of 38


def warm_start(data: Path, seed: int) -> tuple[Path, dict[str, Any]]:
    """Return the folder of a run that has only had the warm start, which all candidates share, and its metrics."""
    name = "docvqa factors warm start"
    (metrics,) = trials(name, RECIPE, {"task.path": str(data)} | STILL | WITHOUT_NOISE | HELD_OUT, [seed])
    return home_of(name, seed) / "run", metrics[-1]


def train(name: str, changes: dict[str, Any], data: Path, seed: int) -> tuple[Path, dict[str, Any]]:
    start = {"task.path": str(data), "start_from": str(warm_start(data, seed)[0]), "warm_start.steps": 0}
    before = time.process_time()
    (metrics,) = trials(name, RECIPE, start | {"simulation.engine": "local"} | changes, [seed])
    print(f"{name}, seed {seed}: {time.process_time() - before:.0f} CPU seconds", flush=True)
    return home_of(name, seed) / "run", metrics[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder with train.jsonl.")
    parser.add_argument("--final", type=Path, help="The folder with the final test.jsonl.")
    parser.add_argument("--only", nargs="+", choices=CANDIDATES, default=list(CANDIDATES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    arguments = parser.parse_args()
    data, seeds = arguments.data, arguments.seeds
    starts = [warm_start(data, seed) for seed in seeds]
    print(f"The warm start alone, held-out providers: {mean_and_spread([last['val_anls'] for _, last in starts])}")
    rows = []
    for name in arguments.only:
        changes = CANDIDATES[name] | HELD_OUT | FEWER_PROVIDERS
        runs = [train(f"docvqa factors {name}", changes, data, seed) for seed in seeds]
        row = [name, mean_and_spread([last["val_anls"] for _, last in runs]), "", ""]
        if arguments.final:
            scores = [umbel.evaluate(folder, overrides={"task.path": str(arguments.final)}) for folder, _ in runs]
            row[2:] = [mean_and_spread([each[key] for each in scores]) for key in ("test_anls", "test_exact_match")]
        rows.append(row)
    print_table(["Factors that learn", "ANLS, held-out providers", "ANLS, final test", "Exact match"], rows)


if __name__ == "__main__":
    main()
