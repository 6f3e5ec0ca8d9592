"""A model's memory: whether there is room for it, and whether what is freed goes back to the system or is kept."""

import ctypes
import itertools
import mmap
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress

import psutil
from rich.filesize import decimal
from torch import Tensor

from umbel.common.errors import UsageError

LARGE_BYTES = 64 << 20  # from this size, memory matters more than the time that it takes to touch it again
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_LARGEST_KEPT = 32 << 20  # glibc allows no more
_GLIBC_DEFAULT = 128 << 10  # of both thresholds
_keeps_freed_memory = False


def release(tensors: Sequence[Tensor]) -> None:
    """Give up the memory of `tensors`, which lose their values. Call `reclaim` before writing them again.

    A GPU's memory goes back to PyTorch's allocator. On Linux the host's memory goes back to the operating system, with
    all else that the process has freed.
    """
    for tensor in tensors:
        # A part of a larger block stays, because cuDNN needs a recurrent layer's weights to lie together.
        if tensor.is_cuda and tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes():
            tensor.data = tensor.new_zeros(()).expand(tensor.shape)
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    for tensor in tensors:
        start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        end = (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
        if tensor.is_cpu and tensor.is_contiguous() and start < end:
            libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
    with suppress(AttributeError):  # only glibc has it
        libc.malloc_trim(0)


def reclaim(tensors: Iterable[Tensor]) -> None:
    """Allocate memory for those of `tensors` that `release` has left without any on a GPU."""
    for tensor in tensors:
        if tensor.is_cuda and tensor.numel() > 1 and not any(tensor.stride()):
            tensor.data = tensor.new_empty(tensor.shape)


def keep_freed_memory(keep: bool) -> None:
    """Have glibc reuse the memory of freed tensors and not return it to the system at once, or undo that.

    Training frees and allocates the same few megabytes in every step, and each page that comes back from the system
    costs a fault. The setting lasts for the whole process, and changes no result. A large model must undo it, because
    holes in the heap would add a copy or two of that model to the peak.
    """
    global _keeps_freed_memory
    if sys.platform == "linux" and keep != _keeps_freed_memory:
        _keeps_freed_memory = keep
        with suppress(AttributeError):  # only glibc has it
            libc = ctypes.CDLL(None)
            libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT if keep else _GLIBC_DEFAULT)
            libc.mallopt(_M_TRIM_THRESHOLD, 4 * _LARGEST_KEPT if keep else _GLIBC_DEFAULT)


def require_room(widths: Sequence[int], *, key: str) -> None:
    """Raise `UsageError` if the weights and gradients of an MLP with these layer widths exceed this machine's RAM."""
    needed = 8 * sum(inputs * outputs for inputs, outputs in itertools.pairwise(widths))
    if needed > (memory := psutil.virtual_memory().total):
        raise UsageError(
            f"{key}: that model needs {decimal(needed)}, and this machine has {decimal(memory)}. Lower it.",
            code="too-large",
        )
