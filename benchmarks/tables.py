"""The heart study, and a million rows against a tenth: python -m benchmarks.tables --data DIR."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import tomli_w

import umbel
from benchmarks.trials import mean_and_spread, print_table
from tests.support.federation import Federation


def heart(data: Path, scratch: Path) -> None:
    found = [
        umbel.compare("heart", overrides={"task.path": str(data / "heart.csv"), "seed": seed}, out=scratch / str(seed))
        for seed in range(5)
    ]
    rows = {name: [each[name] for each in found] for name in ("federated", "pooled")}
    rows |= {f"{site} alone": [each["alone"][site] for each in found] for site in found[0]["alone"]}
    areas = {name: [each["summary"]["auroc"]["overall"] for each in seeds] for name, seeds in rows.items()}
    print_table(["Trained", "AUROC, all test rows"], [[name, mean_and_spread(each)] for name, each in areas.items()])


def hospitals(data: Path, scratch: Path) -> None:
    """The heart study over four real SuperNodes, each with a file of its own, and with no data at the coordinator."""
    tables = dict(list(pd.read_csv(data / "heart.csv").groupby("hospital")))
    federation = Federation(scratch / "federation", tables)
    for name, rows in tables.items():
        rows.drop(columns="hospital").to_csv(federation.folder(name) / "own.csv", index=False)
        offer = {column: {} for column in rows.columns.drop("hospital")}
        own = {"task.path": "own.csv", "task.offer": offer, "task.one_row_per_patient": True}
        federation.edit(name, own | {"pooled": False, "allow.tasks": ["tabular"]})
    changes = {"task.path": None, "clients.count": len(tables), "evaluate.central": False}
    with federation.children:
        federation.serve()
        federation.start_sites(*tables)
        result = umbel.submit("heart", coordinator=federation.coordinator, overrides=changes, out=scratch / "real")
    print_table(["Sites", "AUROC, all test rows"], [[len(tables), f"{result.metrics[-1]['site_test_auroc']:.3f}"]])


def cost(count: int, scratch: Path) -> tuple[float, float]:
    """Return the seconds and the peak MB of a whole command that fits a logistic regression to `count` rows."""
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.normal(size=(count, 10)).round(3)).add_prefix("x")
    frame["ward"] = generator.choice(list("abcdef"), count)
    frame["hospital"] = generator.integers(4, size=count)
    frame["disease"] = (frame["x0"] + generator.normal(size=count) > 0).astype(int)
    frame.to_csv(path := scratch / f"{count}.csv", index=False)
    task = {"name": "tabular", "path": str(path), "target": "disease", "site_column": "hospital"}
    (study := path.with_suffix(".toml")).write_text(tomli_w.dumps({"task": task}))
    command = [sys.executable, "-m", "umbel", "simulate", str(study), f"--out={scratch / f'run-{count}'}"]
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(command)} failed.")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def scale(_: Path, scratch: Path) -> None:
    costs = {count: cost(count, scratch) for count in (1000, 100_000, 1_000_000)}
    print_table(["Rows", "Seconds", "Peak MB"], [[f"{n:,}", f"{s:.1f}", f"{mb:.0f}"] for n, (s, mb) in costs.items()])


def main() -> None:
    parts = {each.__name__: each for each in (scale, heart, hospitals)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.only:
            parts[name](arguments.data, Path(scratch))


if __name__ == "__main__":
    main()
