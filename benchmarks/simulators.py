"""Umbel beside stock Flower, pfl-research and FedJAX, on the same work. `make bench` runs it."""

import argparse
import itertools
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import TimeoutExpired
from typing import Any

import numpy as np
import tomli_w
import torch
from safetensors.torch import save_file

from benchmarks.trials import FASHION_MNIST, print_table
from umbel.deployment.processes import Children, free_ports
from umbel.deployment.provisioning import template
from umbel.tasks.image import ImageTask
from umbel.transport.ray_cluster import private_home

RIVALS = Path(__file__).with_name("rivals")
MANY = {"clients": 1200, "cohort": 50, "batch": 10}
WORKLOADS = {
    "A user's MLP": {**MANY, "model": "mlp", "own": True, "rounds": 30},
    "A user's transformer": {**MANY, "model": "transformer", "own": True, "rounds": 10},
    "The built-in CNN": {**MANY, "model": "cnn", "rounds": 10},
    "The built-in MLP, 10 clients, batch 64": {"model": "mlp", "clients": 10, "cohort": 10, "batch": 64, "rounds": 8},
}
PATIENCE = 600  # seconds for one run of Flower
Start = Callable[..., Any]
Work = dict[str, Any]
Simulator = Callable[[Start, Work], None]


def umbel(start: Start, work: Work, *changes: str, **environment: object) -> None:
    task = {"name": "image", "dataset": "fashion-mnist", "path": work["source"]}
    if work.get("own"):
        task = {"name": "benchmarks.own_task:OwnTask", "path": work["data"]}
    table = {
        "rounds": work["rounds"],
        "task": task | {"model": work["model"]},
        "clients": {"count": work["clients"], "per_round": work["cohort"]},
        "train": {"lr": 0.05, "batch_size": work["batch"], "device": work["device"]},
        "evaluate": {"central": False},
    }
    experiment = Path(work["ends"]).with_name("experiment.toml")
    experiment.write_text(tomli_w.dumps(table))
    out = experiment.with_name("run")
    sets = [f"--set={each}" for each in changes]
    process = start(sys.executable, "-P", "-m", "umbel", "simulate", experiment, *sets, "--out", out, **environment)
    ends: list[float] = []
    while not ends and process.poll() is None:
        time.sleep(0.02)
        ends = [time.time()] if (out / "model.safetensors").exists() else []
    process.wait()
    later = [json.loads(line)["seconds"] for line in (out / "metrics.jsonl").read_text().splitlines()[1:]]
    Path(work["ends"]).write_text("\n".join(map(str, itertools.accumulate(ends + later))))


def flower(start: Start, work: Work, module: str = "flower_simulation") -> None:
    """Run the work in Flower's own simulation runtime, with an actor on each core."""
    home, (port,) = Path(work["ends"]).parent, free_ports(1)
    project = template("app.toml").replace("umbel.server.app:app", f"{module}:server")
    (app := home / "app").mkdir()
    (app / "pyproject.toml").write_text(project.replace("umbel.client.app:app", f"{module}:client"))
    for name in ("work.py", "models.py", f"{module}.py"):
        shutil.copy(RIVALS / name, app)
    (home / "config.toml").write_text(f'[superlink.here]\naddress = "127.0.0.1:{port}"\ninsecure = true\n')
    own = {"FLWR_HOME": home, **private_home(home), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_ADDRESS": "local"}
    link = start("flower-superlink", "--insecure", "--port", port, "--simulation", **own)
    while "Uvicorn running" not in (home / "log").read_text() and link.poll() is None:
        time.sleep(0.02)
    federation = f"num-supernodes={work['clients']} client-resources-num-cpus=1"
    if work["device"] != "cpu":
        federation += " client-resources-num-gpus=0.125"
    start("flwr", "run", app, "here", "--stream", "--federation-config", federation, **own).wait(PATIENCE)


@contextmanager
def prepared(source: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
        task = ImageTask(dataset="fashion-mnist", path=Path(source))
        data = task.load("train")
        pixels, labels = task.batch(data.examples, torch.randperm(len(data)), training=False)
        save_file({"pixels": pixels, "labels": labels}, Path(folder, "data"))
        yield Path(folder)


def timed(simulator: Simulator, work: Work, root: Path) -> tuple[float, float]:
    """The median seconds of a round after the first two, and the seconds from launch to the end of the first."""
    with tempfile.TemporaryDirectory(dir=root) as folder, Children() as children:
        ends_path, log = Path(folder, "ends"), Path(folder, "log")
        work = {"device": "cpu", "source": FASHION_MNIST} | work | {"data": str(root / "data"), "ends": str(ends_path)}

        def start(*command: object, **environment: object) -> Any:
            return children.start(command, log=log, environment={"WORK": json.dumps(work), **environment})

        launched = time.time()
        with suppress(TimeoutExpired):
            simulator(start, work)
        ends = list(map(float, ends_path.read_text().split())) if ends_path.exists() else []
        if len(ends) != work["rounds"]:
            sys.exit(f"Only {len(ends)} rounds ended:\n{log.read_text()[-3000:]}")
    return statistics.median(after - before for before, after in itertools.pairwise(ends[1:])), ends[0] - launched


def pfl(python: Path, processes: int) -> Simulator:
    torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--nproc-per-node={processes}"]
    command = [python, *(torchrun if processes > 1 else []), RIVALS / "pfl_simulation.py"]
    return lambda start, work: start(*command, GLOO_SOCKET_IFNAME="lo", PFL_PYTORCH_DEVICE=work["device"]).wait()


def compare(simulators: Mapping[str, Simulator], work: Work, root: Path, repeats: int) -> dict[str, str]:
    """Give the simulators turns. Return each one's median seconds, and its ratio to the first's in the same turn.

    The ratio has its median, and then its least and its largest.
    """
    turns = np.array([[timed(each, work, root) for each in simulators.values()] for _ in range(repeats)])
    print(np.round(turns.T, 3), file=sys.stderr, flush=True)
    seconds = turns[:, :, 0]
    ratios = seconds / seconds[:, :1]
    cells: dict[str, str] = {}
    for name, own, ratio in zip(simulators, seconds.T, ratios.T, strict=True):
        against_first = f" ({np.median(ratio):.2f}x, {min(ratio):.2f} to {max(ratio):.2f})" if cells else ""
        cells[name] = f"{np.median(own):.3f}{against_first}"
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fashion-mnist", default=FASHION_MNIST)
    parser.add_argument("--pfl", required=True, type=Path, help="the Python of an environment that has pfl")
    parser.add_argument("--fedjax", type=Path, help="the Python of an environment that has FedJAX")
    parser.add_argument("--only", default="", help="words in the names of the workloads to run")
    parser.add_argument("--without", default=[], nargs="*", help="the names of simulators to leave out")
    parser.add_argument("--repeats", type=int, default=3, help="turns that each simulator gets")
    arguments = parser.parse_args()
    simulators: dict[str, Simulator] = {
        "Umbel": umbel,
        "pfl, one process": pfl(arguments.pfl.absolute(), 1),
        "pfl, a process a core": pfl(arguments.pfl.absolute(), os.cpu_count() or 1),
        "Stock Flower": flower,
    }
    if arguments.fedjax:
        simulators["FedJAX"] = lambda start, _: start(
            arguments.fedjax.absolute(), RIVALS / "fedjax_simulation.py"
        ).wait()
    rows = []
    with prepared(arguments.fashion_mnist) as root:
        for name, work in WORKLOADS.items():
            if arguments.only in name:
                left_out = [*arguments.without, "FedJAX"] if work["model"] == "transformer" else arguments.without
                chosen = {key: each for key, each in simulators.items() if key not in left_out}
                cells = compare(chosen, work | {"source": arguments.fashion_mnist}, root, arguments.repeats)
                rows.append([name, *(cells.get(key, "") for key in simulators)])
    print_table(["Seconds a round", *simulators], rows)


if __name__ == "__main__":
    main()
