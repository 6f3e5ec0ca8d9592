"""Real SuperNodes: python -m benchmarks.federation speed|flat. Run it through scripts/loopback-only."""

import argparse
import contextlib
import itertools
import json
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil

import umbel
from benchmarks.large import ROLES
from benchmarks.trials import print_table
from umbel.deployment.coordinator import CoordinatorFolder
from umbel.deployment.processes import Children, free_ports
from umbel.deployment.provisioning import provision, template
from umbel.deployment.superlink import running_superlink

TWO_SITES = {"clients.count": 2, "clients.partition": "iid", "evaluate.every": 0}


def memory() -> dict[str, float]:
    """Resident megabytes of the largest process in each role."""
    found: dict[str, float] = defaultdict(float)
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            for words, role in (ROLES | {"flower-superexec": "executor"}).items():
                if words in " ".join(process.cmdline()):
                    found[role] = max(found[role], process.memory_info().rss / 1e6)
    return found


def stock_rounds(root: Path, rounds: int) -> list[float]:
    """Over the same TLS and database, with SuperNodes in their default mode."""
    fleet, control_port, *ports = free_ports(4)
    provision(root, address=f"127.0.0.1:{fleet}", sites=["0", "1"], control_port=control_port)
    coordinator = CoordinatorFolder(root / "coordinator")
    project = (
        template("app.toml")
        .replace("umbel.server.app:app", "stock_app:server")
        .replace("umbel.client.app:app", "stock_app:client")
    )
    with running_superlink(coordinator), Children() as children:
        for index, port in enumerate(ports):
            site = root / "sites" / str(index)
            command = [
                "flower-supernode",
                "--superlink",
                f"127.0.0.1:{fleet}",
                "--port",
                port,
                "--node-config",
                f"partition-id={index}",
            ]
            keys = ["--root-certificates", site / "ca.pem", "--auth-supernode-private-key", site / "site.key"]
            children.start([*command, *keys], log=site / "log", environment={"FLWR_HOME": site, "OMP_NUM_THREADS": 1})
        files = {
            "pyproject.toml": project.encode(),
            "stock_app.py": (Path(__file__).parent / "rivals" / "stock_app.py").read_bytes(),
        }
        control = coordinator.control()
        run = control.start(files, {"out": str(root / "ends"), "experiment": str(rounds)})
        while not control.runs(run)[0].finished:
            time.sleep(2)
    ends = json.loads((root / "ends").read_text())
    return [after - before for before, after in itertools.pairwise(ends)]


def speed(folder: Path) -> None:
    stock = statistics.mean(stock_rounds(folder / "stock", 5)[1:])
    metrics = umbel.demo("digits", overrides=TWO_SITES | {"rounds": 11}, out=folder / "run").metrics
    ours = statistics.mean(line["seconds"] for line in metrics[1:])
    print_table(
        ["Stock Flower (s)", "Umbel (s)", "Times faster"], [[f"{stock:.1f}", f"{ours:.1f}", f"{stock / ours:.1f}"]]
    )


def database_megabytes() -> float:
    """The size of the SuperLink's database with its write-ahead log and the files of its large objects."""
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "--database" in (words := process.cmdline()):
                path = Path(words[words.index("--database") + 1])
                files = [*path.parent.glob(f"{path.name}*"), *path.parent.glob(f"{path.name}-objects/*")]
                return sum(each.stat().st_size for each in files) / 1e6
    return 0.0


def flat(folder: Path) -> None:
    spans = [range(101, 121), range(491, 511), range(981, 1001)]
    samples: dict[int, dict[str, float]] = {}

    def sample(line: dict[str, float], _: int) -> None:
        if any(line["round"] in span for span in spans):
            own = {"coordinator": psutil.Process().memory_info().rss / 1e6, "database": database_megabytes()}
            samples[int(line["round"])] = memory() | own

    umbel.demo("digits", overrides=TWO_SITES | {"rounds": 1005}, out=folder / "run", on_round=sample)
    rows = [
        [role, *(f"{statistics.median(samples[n][role] for n in span):.1f}" for span in spans)] for role in samples[101]
    ]
    print_table(["Process", *(f"Rounds {span[0]}-{span[-1]} (MB)" for span in spans)], rows)


def main() -> None:
    benchmarks = {benchmark.__name__: benchmark for benchmark in (speed, flat)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
        benchmarks[parser.parse_args().benchmark](Path(folder))


if __name__ == "__main__":
    main()
