"""Umbel beside stock Flower and pfl-research, on the same work. `make bench` runs it."""

import argparse
import itertools
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import TimeoutExpired
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from benchmarks.trials import FASHION_MNIST, print_table
from umbel.deployment.processes import Children, free_ports
from umbel.deployment.provisioning import template
from umbel.simulation.ray_cluster import private_home
from umbel.tasks.image import ImageTask

RIVALS = Path(__file__).with_name("rivals")
MANY = {"clients": 1200, "cohort": 50, "batch": 10}
WORKLOADS = {
    "MLP, 1,200 clients, 50 a round, batch 10": {**MANY, "model": "mlp", "rounds": 20},
    "MLP, 10 clients, batch 64": {"model": "mlp", "clients": 10, "cohort": 10, "batch": 64, "rounds": 8},
    "CNN, 1,200 clients, 50 a round, batch 10": {**MANY, "model": "cnn", "rounds": 8},
}
PATIENCE = 600  # seconds for one run of Flower
Start = Callable[..., Any]
Work = dict[str, Any]


def umbel(start: Start, work: Work, *changes: str) -> None:
    keys = {
        "task.path": work["source"],
        "task.model": work["model"],
        "rounds": work["rounds"],
        "train.batch_size": work["batch"],
    }
    keys |= {"clients.count": work["clients"], "clients.per_round": work["cohort"], "clients.partition": "iid"}
    sets = [
        f"--set={each}"
        for each in (*(f"{key}={value}" for key, value in keys.items()), "evaluate.central=false", *changes)
    ]
    out = Path(work["ends"]).with_name("run")
    process, ends = start("umbel", "simulate", "fashion-mnist", *sets, "--out", out), []
    while not ends and process.poll() is None:
        time.sleep(0.02)
        ends = [time.time()] if (out / "model.safetensors").exists() else []
    process.wait()
    later = [json.loads(line)["seconds"] for line in (out / "metrics.jsonl").read_text().splitlines()[1:]]
    Path(work["ends"]).write_text("\n".join(map(str, itertools.accumulate(ends + later))))


def flower(start: Start, work: Work) -> None:
    """Its own runtime, with an actor on each core."""
    home, (port,) = Path(work["ends"]).parent, free_ports(1)
    project = template("app.toml").replace("umbel.server.app:app", "flower_simulation:server")
    (app := home / "app").mkdir()
    (app / "pyproject.toml").write_text(project.replace("umbel.client.app:app", "flower_simulation:client"))
    for name in ("work.py", "flower_simulation.py"):
        shutil.copy(RIVALS / name, app)
    (home / "config.toml").write_text(f'[superlink.here]\naddress = "127.0.0.1:{port}"\ninsecure = true\n')
    own = {"FLWR_HOME": home, **private_home(home), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_ADDRESS": "local"}
    link = start("flower-superlink", "--insecure", "--port", port, "--simulation", **own)
    while "Uvicorn running" not in (home / "log").read_text() and link.poll() is None:
        time.sleep(0.02)
    federation = f"num-supernodes={work['clients']} client-resources-num-cpus=1"
    start("flwr", "run", app, "here", "--stream", "--federation-config", federation, **own).wait(PATIENCE)


@contextmanager
def prepared(source: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
        task = ImageTask(dataset="fashion-mnist", path=Path(source))
        data = task.load("train")
        pixels, labels = task.batch(data.examples, torch.randperm(len(data)), training=False)
        save_file({"pixels": pixels, "labels": labels}, Path(folder, "data"))
        yield Path(folder)


def timed(simulator: Callable[[Start, Work], None], work: Work, root: Path) -> tuple[float, float]:
    """The median seconds of a round after the first two, and the seconds from launch to the end of the first."""
    with tempfile.TemporaryDirectory(dir=root) as folder, Children() as children:
        ends_path, log = Path(folder, "ends"), Path(folder, "log")
        work = work | {"data": str(root / "data"), "ends": str(ends_path)}

        def start(*command: object, **environment: object) -> Any:
            return children.start(command, log=log, environment={"WORK": json.dumps(work), **environment})

        launched = time.time()
        with suppress(TimeoutExpired):
            simulator(start, work)
        ends = list(map(float, ends_path.read_text().split())) if ends_path.exists() else []
        if len(ends) != work["rounds"]:
            sys.exit(f"Only {len(ends)} rounds ended:\n{log.read_text()[-3000:]}")
    return statistics.median(after - before for before, after in itertools.pairwise(ends[1:])), ends[0] - launched


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fashion-mnist", default=FASHION_MNIST)
    parser.add_argument("--pfl", required=True, help="the Python of an environment that has pfl")
    parser.add_argument("--only", default="", help="words in the names of the workloads to run")
    parser.add_argument("--repeats", type=int, default=3, help="turns that each simulator gets; the median counts")
    arguments = parser.parse_args()
    python, script = Path(arguments.pfl).absolute(), RIVALS / "pfl_simulation.py"
    torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--nproc-per-node={os.cpu_count()}"]
    simulators: dict[str, Callable[[Start, Work], None]] = {
        "Umbel": umbel,
        "Umbel, `local`": lambda start, work: umbel(start, work, "simulation.engine=local"),
        "Umbel, `ray`": lambda start, work: umbel(start, work, "simulation.engine=ray"),
        "Stock Flower": flower,
        "pfl, one process": lambda start, work: start(python, script).wait(),
        "pfl, a process a core": lambda start, work: start(python, *torchrun, script, GLOO_SOCKET_IFNAME="lo").wait(),
    }
    rows = []
    with prepared(arguments.fashion_mnist) as root:
        for name, work in WORKLOADS.items():
            if arguments.only in name:
                work = work | {"source": arguments.fashion_mnist}
                turns = [[timed(each, work, root) for each in simulators.values()] for _ in range(arguments.repeats)]
                times = np.median(turns, axis=0)
                rows.append([name, *(f"{each:.3f} ({each / times[0][0]:.1f}x)" for each, _ in times)])
                rows.append(["launch to the end of round 1", *(f"{each:.1f}" for _, each in times)])
                print(name, np.round(turns, 3)[:, :, 0], sep="\n", file=sys.stderr, flush=True)
    print_table(["Seconds", *simulators], rows)


if __name__ == "__main__":
    main()
