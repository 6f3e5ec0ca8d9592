"""The memory and time of rounds with a large model. Run it through scripts/loopback-only.

A peak is given in copies of the model, beyond the same process's peak with a model of one megabyte.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors.torch import load_file
from torch.utils.data import TensorDataset

import umbel
from benchmarks.trials import print_table

ROLES = {
    "flwr-serverapp": "ServerApp",
    "umbel site": "site",
    "flower-superlink": "SuperLink",
    "flower-supernode": "SuperNode",
}
ROUNDS = 2  # only from the second are the weights sent to the sites


class Large(umbel.Task):
    """Weights that one step moves by the site's own number times a known pattern, so that the mean is known."""

    megabytes: int = 500

    def build_model(self) -> torch.nn.Module:
        return torch.nn.ParameterList(torch.zeros(250_000) for _ in range(self.megabytes))

    def load(self, split: str) -> umbel.Data:
        return umbel.Data(TensorDataset(torch.tensor([1.0, 1.0, 1.0, 5.0])), sites=["a", "a", "a", "b"])

    def loss(self, model: torch.nn.ParameterList, batch: list[torch.Tensor]) -> torch.Tensor:
        products = [_Product.apply(part, index) for index, part in enumerate(model)]
        return -batch[0].mean() * torch.stack(products).sum()


class _Product(torch.autograd.Function):
    """A dot product with a pattern that is drawn again for the gradient, since storing it would copy the model."""

    @staticmethod
    def forward(ctx: Any, part: torch.Tensor, index: int) -> torch.Tensor:
        ctx.index = index
        return part @ pattern(index)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient * pattern(ctx.index), None


def pattern(index: int) -> torch.Tensor:
    """Return the direction in which a tensor moves. It is random because Flower sends equal chunks only once."""
    return torch.randn(250_000, generator=torch.Generator().manual_seed(index))


def experiment(megabytes: int) -> dict[str, Any]:
    return {
        "rounds": ROUNDS,
        "import_path": str(Path(__file__).parent),  # an older checkout has a `benchmarks` package of its own
        "task": {"name": "large:Large", "megabytes": megabytes},
        "clients": {"partition": "natural"},
        "train": {"lr": 1.0, "device": "cpu"},
        "evaluate": {"central": False},
    }


def peak_megabytes(pid: int) -> float:
    """Return the most resident memory that a process has ever had, which the kernel keeps."""
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


@contextlib.contextmanager
def peaks() -> Iterator[dict[str, float]]:
    """Follow the largest process in each role."""
    highest = dict.fromkeys(ROLES.values(), 0.0)
    over = threading.Event()

    def watch() -> None:
        while not over.wait(0.25):
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error, OSError, IndexError):
                    for words, role in ROLES.items():
                        if words in " ".join(process.cmdline()):
                            highest[role] = max(highest[role], peak_megabytes(process.pid))

    threading.Thread(target=watch, daemon=True).start()
    yield highest
    over.set()


def require_exact_mean(run: Path) -> None:
    mean = ROUNDS * (3 * 1.0 + 1 * 5.0) / 4
    for name, part in load_file(run / "model.safetensors").items():
        torch.testing.assert_close(part, mean * pattern(int(name)))


def federation(folder: Path, megabytes: int) -> dict[str, float]:
    with peaks() as idle:
        umbel.demo(experiment(1), out=folder / "small")
    with peaks() as highest:
        metrics = umbel.demo(experiment(megabytes), out=folder / "large").metrics
    require_exact_mean(folder / "large")
    return {"Seconds": metrics[-1]["seconds"]} | {role: (highest[role] - idle[role]) / megabytes for role in highest}


def local(folder: Path, megabytes: int) -> dict[str, float]:
    umbel.simulate(experiment(1), overrides={"simulation.engine": "local"}, out=folder / "small")
    idle = peak_megabytes(os.getpid())
    result = umbel.simulate(experiment(megabytes), overrides={"simulation.engine": "local"}, out=folder / "large")
    copies = (peak_megabytes(os.getpid()) - idle) / megabytes
    require_exact_mean(folder / "large")
    return {"Seconds": result.metrics[-1]["seconds"], "The process": copies}


def main() -> None:
    kinds = {kind.__name__: kind for kind in (federation, local)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("--megabytes", type=int, default=500)
    parser.add_argument("--older", type=Path, help="a checkout of another Umbel, to take turns with this one")
    parser.add_argument("--repeats", type=int, default=1, help="turns that each gets")
    parser.add_argument("--json", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.older:
        with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
            measured = kinds[arguments.kind](Path(folder), arguments.megabytes)
        if arguments.json:
            print(json.dumps(measured))
        else:
            print_table(list(measured), [[f"{each:.1f}" for each in measured.values()]])
        return
    root = Path(__file__).parents[1]
    paths = {"This Umbel": [root], "The older": [arguments.older.resolve(), root]}
    command = [sys.executable, "-P", __file__, arguments.kind, f"--megabytes={arguments.megabytes}", "--json"]
    turns: dict[str, list[dict[str, float]]] = {name: [] for name in paths}
    for _ in range(arguments.repeats):
        for name, path in paths.items():
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
            turns[name].append(json.loads(subprocess.check_output(command, env=environment).splitlines()[-1]))
    columns = list(turns["The older"][0])
    rows = [[name, *(spread([turn[key] for turn in own]) for key in columns)] for name, own in turns.items()]
    print_table(["", *columns], rows)


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"


if __name__ == "__main__":
    main()
