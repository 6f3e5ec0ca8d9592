"""A whole `umbel simulate` of one round, from launch to exit, against `import torch`: python -m benchmarks.start."""

import argparse
import compileall
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import umbel
from benchmarks.trials import print_table

ONE_ROUND = ["-m", "umbel", "simulate", "--set", "rounds=1"]
COMMANDS = {
    "`import torch`": ["-c", "import torch"],
    "One round on the digits": ONE_ROUND,
    "One round of `umbel init`'s task": [*ONE_ROUND, "experiment.toml"],
}


def timed(arguments: Sequence[str], folder: str) -> tuple[float, float]:
    """The seconds that a Python process takes, and the CPU seconds that it and its workers use."""
    before, launched = os.times(), time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    seconds, after = time.perf_counter() - launched, os.times()
    if done.returncode:
        sys.exit(done.stderr)
    return seconds, after.children_user + after.children_system - before.children_user - before.children_system


def cells(turns: np.ndarray) -> list[str]:
    """Each command's median, and its ratio to the first's in the same turn: the median, the least and the largest."""
    ratios = (turns / turns[:, :1]).T
    spreads = [f" ({np.median(each):.2f}x, {min(each):.2f} to {max(each):.2f})" for each in ratios[1:]]
    return [f"{median:.2f}{spread}" for median, spread in zip(np.median(turns, axis=0), ["", *spreads], strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9, help="turns that each command gets")
    repeats = parser.parse_args().repeats
    # pip compiles the packages that it installs, such as PyTorch, but not an editable checkout.
    compileall.compile_dir(Path(umbel.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        umbel.init(folder)
        turns = np.array([[timed(each, folder) for each in COMMANDS.values()] for _ in range(1 + repeats)])
    turns = turns[1:]  # the first turn fills the system's file cache
    rows = zip(COMMANDS, cells(turns[:, :, 0]), cells(turns[:, :, 1]), strict=True)
    print_table(["From launch to exit", "Seconds", "CPU seconds"], list(rows))


if __name__ == "__main__":
    main()
