"""Peak memory of a run on an image folder, and on one ten times larger: python -m benchmarks.image_folder."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

import umbel
from benchmarks.scale import with_peak
from benchmarks.trials import print_table

SIDE = 128


def write_images(folder: Path, count: int) -> None:
    generator = np.random.default_rng(0)
    for number in range(count):
        path = folder / ("train" if number >= 100 else "test") / str(number % 4) / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(256, size=(8, 8, 3), dtype=np.uint8)).resize((SIDE, SIDE), 0).save(path)


def run(folder: Path) -> float:
    """Train on every image once, and return the seconds of that round."""
    task = {"name": "image", "dataset": "folder", "path": str(folder), "size": [SIDE, SIDE], "hidden": [16]}
    config = {"rounds": 1, "task": task, "clients": {"count": 4}, "simulation": {"engine": "local"}}
    return umbel.simulate(config, out=folder.with_suffix(".run")).metrics[-1]["seconds"]


def main() -> None:
    rows = []
    first = 0.0
    for count in (4_000, 40_000):
        with tempfile.TemporaryDirectory(dir=".") as home:
            folder = Path(home, "images").resolve()
            write_images(folder, count)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                _, peak, _ = pool.submit(with_peak, run, folder).result()
        first = first or peak
        rows.append([f"{count:,}", f"{count * 3 * SIDE**2 / 1e9:.2f}", f"{peak:.3f} ({peak / first:.2f}x)"])
    print_table(["Images", "Their pixels (GB)", "Peak memory (GB)"], rows)


if __name__ == "__main__":
    main()
