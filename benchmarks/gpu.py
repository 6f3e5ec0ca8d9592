"""Umbel on a GPU, beside pfl-research, stock Flower and pooled training. `make bench-gpu` runs it.

The images are random, with Fashion-MNIST's shape, so that it needs no data.
"""

import argparse
import struct
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.simulators import MANY, RIVALS, Simulator, Start, Work, compare, flower, pfl, prepared, umbel
from benchmarks.trials import print_table

WORKLOADS = {
    "A user's MLP": {**MANY, "model": "mlp", "own": True, "rounds": 12},
    "A user's transformer": {**MANY, "model": "transformer", "own": True, "rounds": 6},
    "The built-in CNN": {**MANY, "model": "cnn", "rounds": 10},
}
RESNET = {"model": "resnet18", "clients": 10, "cohort": 10, "batch": 128, "rounds": 4}


def write_images(folder: Path, count: int = 60_000) -> None:
    random = np.random.default_rng(0)
    pixels = random.integers(256, size=(count, 28, 28), dtype=np.uint8)
    labels = random.integers(10, size=count, dtype=np.uint8)
    for name, values in {"images-idx3": pixels, "labels-idx1": labels}.items():
        header = struct.pack(f">{1 + values.ndim}I", 0x800 + values.ndim, *values.shape)
        (folder / f"train-{name}-ubyte").write_bytes(header + values.tobytes())


def pooled(start: Start, work: Work) -> None:
    start(sys.executable, RIVALS / "pooled.py").wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pfl", required=True, type=Path, help="the Python of an environment that has pfl")
    parser.add_argument("--without", default=[], nargs="*", help="the names of simulators to leave out")
    parser.add_argument("--repeats", type=int, default=3, help="turns that each simulator gets")
    parser.add_argument("--only", default="", help="words in the names of the workloads to run")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device, and PyTorch finds none.")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}", flush=True)
    simulators: dict[str, Simulator] = {"Umbel": umbel, "pfl": pfl(arguments.pfl.absolute(), 1), "Stock Flower": flower}
    simulators = {name: each for name, each in simulators.items() if name not in arguments.without}
    with tempfile.TemporaryDirectory() as source:
        write_images(Path(source))
        here = {"device": "cuda", "source": source}
        with prepared(source) as root:
            for name, work in WORKLOADS.items():
                if arguments.only in name:
                    cells = compare(simulators, work | here, root, arguments.repeats)
                    print_table(["Seconds a round", *cells], [[name, *cells.values()]])
            if arguments.only in "ResNet-18":
                cells = compare({"Umbel": umbel, "Pooled": pooled}, RESNET | here, root, arguments.repeats)
                print_table(["Seconds for all the examples", *cells], [["ResNet-18", *cells.values()]])


if __name__ == "__main__":
    main()
