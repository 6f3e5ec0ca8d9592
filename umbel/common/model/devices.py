"""Choosing where tensors live, and how many threads work on them."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from umbel.common.errors import UsageError


def pick_device(name: str, *, gpus: int = 1) -> torch.device:
    """Return the device for `name`, and check that there are `gpus` neighbouring cards starting at it."""
    cards = 0 if name == "cpu" else torch.cuda.device_count()
    if name in ("cpu", "auto") and not cards:
        if gpus > 1:
            raise UsageError(f"train.gpus = {gpus}, but training runs on the CPU here. Set train.gpus=1.")
        return torch.device("cpu")
    first = int(name.partition(":")[2] or 0)
    if first + gpus > cards:
        raise UsageError(
            f"train.device = {name!r} with train.gpus = {gpus} needs {first + gpus} CUDA device(s), and there are "
            f"{cards}. Ask for fewer, or set train.device=cpu."
        )
    torch.cuda.init()
    return torch.device("cuda", first)


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def release_threads() -> None:
    """End OpenMP's threads. It starts new ones from this thread when it next needs them."""
    with suppress(OSError, AttributeError):
        ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all(1)


@contextmanager
def denormals_flushed() -> Iterator[None]:
    """Treat the tiniest floats as zero, on which a CPU is many times slower. Each new thread inherits the setting."""
    torch.set_flush_denormal(True)
    release_threads()
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        release_threads()
