"""Memory and time as a federation grows: python -m benchmarks.scale [on-demand]. Each row has a process of its own."""

import itertools
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch.utils.data import TensorDataset

import umbel
from benchmarks.trials import print_table
from umbel.strategies.aggregators.robust import Median
from umbel.tasks.image import ImageTask

MOST_RATIO = 1.5  # of a round's time and memory with a million sites on demand to those with 10,000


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


def on_demand(sites: int, private: bool) -> dict[str, float]:
    """Return what a run of 100 of `sites` synthetic sites a round costs, in CPU time and in memory.

    The process's peak is mostly PyTorch's libraries, which would hide a list of the sites. So a further run is traced,
    for the peak of what Python and NumPy allocate in its second round, with all that they still hold from its start.
    """

    traced: list[int] = []

    def simulate(count: int, rounds: int) -> list[float]:
        config = {
            "rounds": rounds,
            "task": {"name": "synthetic"},
            "clients": {"partition": "on-demand", "count": count, "per_round": 100},
            "train": {"lr": 0.1, "batch_size": 10},
            "privacy": {"unit": "client", "clip": 0.5, "noise_multiplier": 1.0} if private else {},
            "evaluate": {"central": False},
            "simulation": {"engine": "local"},  # so that this process does all the work
        }
        times = [time.process_time()]

        def note(*_: object) -> None:
            times.append(time.process_time())
            traced.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.reset_peak()

        with tempfile.TemporaryDirectory(dir=".") as folder:
            umbel.simulate(config, out=folder, on_round=note)
        return [after - before for before, after in itertools.pairwise(times)]

    simulate(1000, 1)  # imports the libraries
    first, *later = simulate(sites, 21)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1.024e-3
    tracemalloc.start()
    simulate(sites, 2)
    return {
        "A round (CPU ms)": 1e3 * statistics.median(later),
        "Start-up and round 1 (CPU ms)": 1e3 * first,
        "The process's peak (MB)": peak,
        "Python's and NumPy's peak in a round (MB)": traced[-1] / 1e6,
    }


def in_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def compare_populations() -> None:
    """Print the cost of a million sites on demand beside that of 10,000, and fail if it is over `MOST_RATIO` times."""
    rows = []
    ratios = []
    for privacy, private in (("none", False), ("client", True)):
        few, many = (in_new_process(on_demand, sites, private) for sites in (10_000, 1_000_000))
        for name in few:
            ratios.append(many[name] / few[name])
            rows.append([privacy, name, f"{few[name]:.1f}", f"{many[name]:.1f}", f"{ratios[-1]:.2f}"])
    print_table(["Privacy", "Cost", "10,000 sites", "1,000,000 sites", "Ratio"], rows)
    if max(ratios) > MOST_RATIO:
        sys.exit(f"A million sites cost {max(ratios):.2f} times as much as 10,000, and the most is {MOST_RATIO}.")


def pooled_data() -> None:
    cases = {
        "10,000 clients, 100 a round": (run, 10_000, 100, 16),
        "10,000 clients, 1,000 a round": (run, 10_000, 1000, 3),
        "100,000 clients, 100 a round": (run, 100_000, 100, 16),
        "the same with `sign` and error feedback": (run, 100_000, 100, 16, "sign"),
        "the median of 100 updates of 11M parameters": (median,),
    }
    rows = []
    for name, case in cases.items():
        seconds, own, worker = in_new_process(with_peak, *case)
        rows.append([name, f"{seconds:.3f}" if seconds else "", f"{own:.2f}", f"{worker:.2f}" if seconds else ""])
    print_table(["Work", "Seconds a round", "Server's peak (GB)", "A worker's (GB)"], rows)


if __name__ == "__main__":
    if sys.argv[1:] != ["on-demand"]:
        pooled_data()
    compare_populations()
