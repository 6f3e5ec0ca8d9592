"""This Umbel's rounds beside those of another commit, by default the last release. It needs git and the history."""

import argparse
import compileall
import subprocess
import tarfile
from pathlib import Path

from benchmarks.simulators import WORKLOADS, compare, prepared
from benchmarks.trials import FASHION_MNIST, print_table
from benchmarks.variants import changed

RELEASE = "2c1c7ae"
USERS_MLP, *_, LARGE_SITES = WORKLOADS.values()
ROWS = {
    "FedAvg": (USERS_MLP, []),
    "`topk`": (USERS_MLP, ["uplink.codec=topk"]),
    "`fedprox`": (USERS_MLP, ["algorithm.name=fedprox"]),
    "`scaffold`": (USERS_MLP, ["algorithm.name=scaffold"]),
    "10 large sites": (LARGE_SITES, []),
}


def check_out(commit: str, folder: Path) -> None:
    archive = folder.with_suffix(".tar")
    subprocess.run(["git", "archive", "--output", archive, commit], check=True)
    with tarfile.open(archive) as files:
        files.extractall(folder, filter="data")
    compileall.compile_dir(folder / "umbel", quiet=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default=RELEASE)
    parser.add_argument("--only", default="", help="words in the names of the rows to run")
    parser.add_argument("--repeats", type=int, default=5, help="turns that each side gets")
    arguments = parser.parse_args()
    rows = []
    with prepared(FASHION_MNIST) as root:
        check_out(arguments.commit, root / "other")
        for name, (work, changes) in ROWS.items():
            if arguments.only in name:
                sides = {"Umbel": changed(*changes), arguments.commit: changed(*changes, PYTHONPATH=root / "other")}
                rows.append([name, *compare(sides, work, root, arguments.repeats).values()])
    print_table(["Seconds a round", "Umbel", arguments.commit], rows)


if __name__ == "__main__":
    main()
