"""Runs that a benchmark keeps under runs/benchmarks/, so that it can be stopped, shared among processes and resumed."""

import contextlib
import json
import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

import umbel
from umbel.common.storage.files import exclusive

FOLDER = Path("runs", "benchmarks")
FASHION_MNIST = "/usr/share/datasets/fashion-mnist"
Metrics = list[dict[str, Any]]


def home_of(name: str, seed: int) -> Path:
    return FOLDER / re.sub(r"\W+", "-", f"{name} seed {seed}")


def trials(name: str, recipe: str, overrides: Mapping[str, Any], seeds: Sequence[int]) -> list[Metrics]:
    """The metrics for each seed, on one thread. A seed that another process is running is left out."""
    torch.set_num_threads(1)
    found = []
    for seed in seeds:
        home = home_of(name, seed)
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(exclusive(home, "Another benchmark"))
            except umbel.UsageError:
                continue
            if not (home / "metrics.json").exists():
                if (home / "run" / "config.toml").exists():
                    result = umbel.resume(home / "run")
                else:
                    result = umbel.simulate(
                        recipe, overrides={"evaluate.every": 0, **overrides, "seed": seed}, out=home / "run"
                    )
                (home / "metrics.json").write_text(json.dumps(result.metrics))
            found.append(json.loads((home / "metrics.json").read_text()))
    return found


def accuracies(runs: Sequence[Metrics]) -> list[float]:
    return [run[-1]["test_accuracy"] for run in runs]


def mean_and_spread(values: Sequence[float]) -> str:
    spread = f" ± {statistics.stdev(values):.3f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.3f}{spread}"


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
