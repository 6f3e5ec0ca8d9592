"""Memory and time as a federation grows: python -m benchmarks.scale. Each row comes from a process of its own."""

import multiprocessing
import resource
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch.utils.data import TensorDataset

import umbel
from benchmarks.trials import print_table
from umbel.strategies.aggregators.robust import Median
from umbel.tasks.image import ImageTask


class Generated(ImageTask):
    """A million random images of 8 by 8 pixels."""

    fork_safe = True

    def load(self, split: str) -> umbel.Data:
        return umbel.Data(
            TensorDataset(torch.randint(17, (10**6, 1, 8, 8), dtype=torch.uint8), torch.randint(10, (10**6,)))
        )


def run(clients: int, cohort: int, rounds: int, codec: str = "none") -> float:
    config = {
        "rounds": rounds,
        "task": {"name": "benchmarks.scale:Generated", "hidden": [400, 400]},
        "clients": {"count": clients, "per_round": cohort},
        "train": {"steps": 1, "batch_size": 10},
        "uplink": {"codec": codec},
        "evaluate": {"central": False},
    }
    with tempfile.TemporaryDirectory(dir=".") as folder:
        return statistics.median(line["seconds"] for line in umbel.simulate(config, out=folder).metrics[1:])


def median() -> float:
    accumulator, update = Median().begin(), torch.randn(11_000_000)
    for shift in range(100):
        accumulator.add(update + shift, 1)
    torch.testing.assert_close(accumulator.result()[::1000].float(), update[::1000] + 49.5)
    return 0.0


def with_peak(work: Callable[..., float], *arguments: Any) -> tuple[float, float, float]:
    """The work's result, then the peak GB of this process and of its largest worker."""
    seconds = work(*arguments)
    own, worker = (resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return seconds, own * 1.024e-6, worker * 1.024e-6


def main() -> None:
    cases = {
        "10,000 clients, 100 a round": (run, 10_000, 100, 16),
        "10,000 clients, 1,000 a round": (run, 10_000, 1000, 3),
        "100,000 clients, 100 a round": (run, 100_000, 100, 16),
        "the same with `sign` and error feedback": (run, 100_000, 100, 16, "sign"),
        "the median of 100 updates of 11M parameters": (median,),
    }
    rows = []
    for name, case in cases.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, own, worker = pool.submit(with_peak, *case).result()
        rows.append([name, f"{seconds:.3f}" if seconds else "", f"{own:.2f}", f"{worker:.2f}" if seconds else ""])
    print_table(["Work", "Seconds a round", "Server's peak (GB)", "A worker's (GB)"], rows)


if __name__ == "__main__":
    main()
