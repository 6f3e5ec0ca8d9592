"""Rounding to a few bits with the least squared error."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from umbel.common.codecs.packing import pack, unpack
from umbel.common.wire.binary import Reader, to_bytes

CHUNK = 1 << 18  # entries that stay in the processor's cache through several passes
_SAMPLE = 4096
_RANGES = 12


def mean_magnitude(values: Tensor) -> Tensor:
    """Return the mean absolute value as a float32 scalar, without overflow however large the entries."""
    total = torch.stack([part.abs().sum(dtype=torch.float64) for part in values.split(CHUNK)]).sum()
    return (total / max(1, len(values))).float()


def nearest_levels(values: Tensor, bits: int) -> Tensor:
    """Quantise `values` to `bits` bits: return odd integers below 2**bits in magnitude, proportional to the values.

    The step between levels is the best of several, tried on a sample: at few bits it pays to clip the largest entries.
    """
    half = 2 ** (bits - 1)
    largest = values.abs().max()
    if largest == 0:
        return torch.ones_like(values)
    values = values / largest
    sample = values[:: len(values) // _SAMPLE | 1]
    steps = (0.8 ** torch.arange(_RANGES if bits < 8 else 1, device=values.device) / (half - 0.5))[:, None]
    tried = (sample / steps).floor_().clamp_(-half, half - 1).add_(0.5)
    step = steps[((tried @ sample).square() / tried.square().sum(1)).argmax()]
    return values.div_(step).floor_().clamp_(-half, half - 1).mul_(2).add_(1)


def pack_levels(levels: Tensor, bits: int) -> bytes:
    return pack(((levels.reshape(-1) + (2**bits - 1)) / 2).to(torch.int32), bits)


def read_levels(reader: Reader, count: int, bits: int) -> Tensor:
    return unpack(reader, count, bits).float().mul_(2).sub_(2**bits - 1)


def pack_rounded(values: Tensor, bits: int) -> bytes:
    """Round a flat tensor to levels of `bits` bits, and pack them with their least-squares scale."""
    levels = nearest_levels(values, bits)
    scale = (levels.double() @ values.double()) / levels.square().sum(dtype=torch.float64)
    return to_bytes(scale.float()) + pack_levels(levels, bits)


def read_rounded(reader: Reader, count: int, bits: int) -> Tensor:
    scale = reader.tensor(1)
    return read_levels(reader, count, bits).mul_(scale)


def uniform_source(generator: torch.Generator, device: torch.device) -> Callable[[int], Tensor]:
    """Return a function that draws a given count of uniform numbers in [0, 1) on `device`, seeded from `generator`.

    On a CPU the function uses NumPy, which is about twice as fast as torch.
    """
    seed = int(torch.randint(2**62, (), generator=generator))
    if device.type == "cpu":
        source = np.random.default_rng(seed)
        return lambda count: torch.from_numpy(source.random(count, dtype=np.float32))
    on_device = torch.Generator(device).manual_seed(seed)
    return lambda count: torch.rand(count, generator=on_device, device=device)
