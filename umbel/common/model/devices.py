"""Choosing where tensors live, and how many threads work on them."""

import ctypes
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, cast

import torch

from umbel.common.errors import UsageError

logger = logging.getLogger(__name__)

# Lets `train.gpus` start processes on the CPU, to test a split. It is a variable, so that no server can ask for that.
SPLIT_ON_CPU = "UMBEL_SPLIT_ON_CPU"


@cache
def usable_cards() -> int:
    """Return the number of CUDA devices, which is 0 if the driver is too old for this PyTorch."""
    if not torch.cuda.device_count():
        return 0
    if not torch.cuda.is_available():
        logger.warning(
            "There is a GPU that this PyTorch can't use. Its driver may be too old.", extra={"code": "gpu-unusable"}
        )
        return 0
    return torch.cuda.device_count()


def pick_device(name: str, *, gpus: int = 1) -> torch.device:
    """Return the torch device for `train.device`, and check that `gpus` consecutive GPUs exist from that one on."""
    available = 0 if name == "cpu" else usable_cards()
    if name in ("cpu", "auto") and not available:
        if gpus > 1 and os.environ.get(SPLIT_ON_CPU) != "1":
            raise UsageError(
                f"train.gpus = {gpus}, but training runs on the CPU here. Set train.gpus=1.", code="no-gpu"
            )
        return torch.device("cpu")
    first = int(name.partition(":")[2] or 0)
    if first + gpus > available:
        raise UsageError(
            f"train.device = {name!r} with train.gpus = {gpus} needs {first + gpus} CUDA device(s), and there are "
            f"{available}. Ask for fewer, or set train.device=cpu.",
            code="too-few-gpus",
        )
    torch.cuda.init()
    torch.cuda.set_device(first)  # where a task's own `.cuda()` puts things
    return torch.device("cuda", first)


def server_device(name: str) -> torch.device:
    """Return the server's device: the one that `train.device` names if this machine has it, or else what it has."""
    lacking = name != "cpu" and int(name.partition(":")[2] or 0) >= usable_cards()
    return pick_device("auto" if lacking else name)


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Let torch use `count` CPU threads during the block."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def exact_convolutions() -> Iterator[None]:
    """Keep cuDNN from rounding float32 to TF32, as PyTorch lets it by default, so that a GPU agrees with a CPU."""
    settings = cast(Any, torch.backends.cudnn).conv
    before = settings.fp32_precision
    settings.fp32_precision = "ieee"
    try:
        yield
    finally:
        settings.fp32_precision = before


def release_threads() -> None:
    """End OpenMP's worker threads. OpenMP starts new ones, with this thread's settings, when it next needs them."""
    with suppress(OSError, AttributeError):
        ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all(1)


@contextmanager
def denormals_flushed() -> Iterator[None]:
    """Treat denormal floats as zero during the block, because a CPU computes with them many times more slowly."""
    torch.set_flush_denormal(True)
    release_threads()
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        release_threads()
