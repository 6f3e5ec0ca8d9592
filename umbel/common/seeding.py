"""Random generators seeded by their purpose, such as (seed, round, site), so that no result depends on work order."""

import hashlib
import json
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
import torch

Part = int | str


def derive_key(*parts: Part) -> bytes:
    """Hash `parts` to a key of 32 bytes. The parts are usually the run's seed, the round, the site and a purpose."""
    return hashlib.sha256(json.dumps(parts).encode()).digest()


def derive_seed(*parts: Part) -> int:
    """Hash `parts`, such as the run's seed, the round and the site, to a random seed of 63 bits."""
    return int.from_bytes(derive_key(*parts)[:8], "little") >> 1


def torch_generator(*parts: Part) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*parts))


def numpy_generator(*parts: Part) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*parts))


def global_generators(device: torch.device | None) -> Callable[[], None]:
    """Save the states of the global generators of torch, NumPy and `random`. Return a function that restores them."""
    states = [(generator, generator.get_state()) for generator in torch_generators(device)]
    python_state = random.getstate()
    numpy_state = np.random.get_state()

    def rewind() -> None:
        for generator, state in states:
            generator.set_state(state)
        random.setstate(python_state)
        np.random.set_state(numpy_state)

    return rewind


def seed_globals(*parts: Part, device: torch.device | None) -> None:
    """Seed the global generators of torch, NumPy and `random` from a hash of `parts`, such as a seed and a round."""
    seed = derive_seed(*parts)
    for offset, generator in enumerate(torch_generators(device)):
        generator.manual_seed(seed + offset)
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextmanager
def seeded_globals(*parts: Part, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators for a block of code that takes no generator, such as dropout. Restore them after."""
    rewind = global_generators(device)
    seed_globals(*parts, device=device)
    try:
        yield
    finally:
        rewind()


@contextmanager
def watching_draws(device: torch.device | None = None) -> Iterator[Callable[[], bool]]:
    """Yield a function that tells, once the block has ended, whether the block drew from a global random generator."""
    states = [_global_states(device)]
    yield lambda: states[0] != states[1]
    states.append(_global_states(device))


def torch_generators(device: torch.device | None) -> list[torch.Generator]:
    """Return torch's global generators: the CPU's, and every GPU's too if `device` is a GPU."""
    gpus = range(torch.cuda.device_count() if device is not None and device.type == "cuda" else 0)
    return [torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)]


def _global_states(device: torch.device | None) -> tuple[object, ...]:
    _, keys, *rest = cast(tuple[Any, ...], np.random.get_state())
    of_torch = [generator.get_state().numpy().tobytes() for generator in torch_generators(device)]
    return of_torch, random.getstate(), keys.tobytes(), *rest
