"""A whole run on 10,000 columns against one on 1,000, in time and memory: python -m benchmarks.wide_tables."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import tomli_w

from benchmarks.trials import print_table

_ROWS = 300


def cost(columns: int, scratch: Path) -> tuple[float, float]:
    """Return the CPU seconds and the peak MB of a command that reads, checks and trains on so many columns."""
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.lognormal(size=(_ROWS, columns)).round(2)).add_prefix("ENSG000000")
    ill = (frame.iloc[:, 0] * generator.lognormal(size=_ROWS) > 1).astype(int)
    frame = pd.concat([frame, pd.DataFrame({"hospital": np.arange(_ROWS) % 3, "ill": ill})], axis=1)
    frame.to_csv(table := scratch / f"{columns}.csv", index=False)
    experiment = {
        "rounds": 3,
        "task": {"name": "tabular", "path": str(table), "target": "ill", "site_column": "hospital"},
        "clients": {"partition": "natural"},
        "train": {"lr": 0.001},
        "simulation": {"engine": "local"},
    }
    (file := table.with_suffix(".toml")).write_text(tomli_w.dumps(experiment))
    command = [sys.executable, "-m", "umbel", "simulate", str(file), f"--out={table.with_suffix('')}"]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        raise SystemExit(f"{' '.join(command)} failed.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--columns", type=int, nargs="+", default=[1000, 10_000])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        costs = {columns: cost(columns, Path(scratch)) for columns in arguments.columns}
    least_seconds, least_mb = costs[arguments.columns[0]]
    rows = [
        [f"{columns:,}", f"{seconds:.1f}", f"{seconds / least_seconds:.1f}", f"{mb:.0f}", f"{mb / least_mb:.1f}"]
        for columns, (seconds, mb) in costs.items()
    ]
    print_table(["Columns", "CPU seconds", "Ratio", "Peak MB", "Ratio"], rows)


if __name__ == "__main__":
    main()
