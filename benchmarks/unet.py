"""The U-Net: python -m benchmarks.unet dice --data DIR --test DIR, or memory."""

import argparse
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nibabel
import numpy as np
import torch

import umbel
from benchmarks.trials import print_table

CT_SHAPE = (512, 512, 300)
CT_AFFINE = np.diag([0.8, 0.8, 1.5, 1])


def dice(data: Path, test: Path, folder: Path) -> None:
    """Train `unet-small` on one thread, and score it on its own validation volumes and on those in `test`."""
    torch.set_num_threads(1)
    wall, cpu = time.time(), time.process_time()
    changes = {"task.path": str(data), "simulation.engine": "local"}
    result = umbel.simulate("unet-small", overrides=changes, out=folder / "run")
    print(f"{time.process_time() - cpu:.0f} s of CPU, {time.time() - wall:.0f} s in all")
    for way in ("bytes_up", "bytes_down"):
        rounds = [line[way] for line in result.metrics]
        print(f"{way}: {rounds[-1]:,} in the last round, {sum(rounds):,} in all")
    scores = {"validation": result.metrics[-1], "test": umbel.evaluate(result, overrides={"task.path": str(test)})}
    names = [f"{metric}{label}" for metric in ("dice", "hd95") for label in ("", "_1", "_2")]
    rows = [[split, *(f"{line[f'test_{name}']:.3f}" for name in names)] for split, line in scores.items()]
    print_table(["Volumes", *names], rows)


def memory(folder: Path) -> None:
    """Train on a made-up CT with four classes at 1.6 mm, then predict and score it, and print the peak memory."""
    labels = np.zeros(CT_SHAPE, np.uint8)
    for number in range(1, 5):
        labels[90 * number : 90 * number + 70, 150:350, 40 * number : 40 * number + 90] = number
    image = np.random.default_rng(0).integers(-1000, -900, CT_SHAPE, np.int16) + 300 * labels.astype(np.int16)
    for name, voxels in (("images", image), ("masks", labels)):
        (folder / "data" / name).mkdir(parents=True)
        nibabel.save(nibabel.Nifti1Image(voxels, CT_AFFINE), folder / "data" / name / "ct.nii")
    del image, labels, voxels
    shutil.copytree(folder / "data", folder / "other")
    keys = ["rounds=1", "clients.count=1", "train.steps=2", "evaluate.central=false", "simulation.engine=local"]
    keys += ["task.path=data", "task.test_share=0", "task.patch=[96,96,96]", "task.spacing=[1.6,1.6,1.6]"]
    keys += ["task.widths=[4,8,16]"]
    commands = [
        ["simulate", "unet-small", "--out", "run", *(word for key in keys for word in ("--set", key))],
        ["evaluate", "run", "--set", "task.path=other"],
    ]
    for command in commands:
        subprocess.run([sys.executable, "-m", "umbel", *command], cwd=folder, check=True, capture_output=True)
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        print(f"up to {command[0]}: a peak of {usage.ru_maxrss / 2**20:.2f} GiB, {usage.ru_utime:.0f} s of CPU")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["dice", "memory"])
    parser.add_argument("--data", type=Path, default=Path("data/hippocampus"))
    parser.add_argument("--test", type=Path, default=Path("data/hippocampus-test"))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.benchmark == "dice":
            dice(arguments.data.resolve(), arguments.test.resolve(), Path(folder))
        else:
            memory(Path(folder))


if __name__ == "__main__":
    main()
