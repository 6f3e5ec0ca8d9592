"""A separate random state for each of the sites that train together, so that each draws what it would draw alone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from umbel.common.seeding import Part, derive_seed, global_generators, seed_globals, torch_generators


class JobGenerators:
    """Keeps a random state for each of the sites that train together, and swaps it in while that site's code runs.

    A site is known by its index, `row`, and its state is seeded from `keys[row]` when first needed.
    """

    def __init__(self, keys: Sequence[Sequence[Part]], device: torch.device) -> None:
        self._keys = keys
        self._device = device
        self._generators = torch_generators(device)
        self._states: dict[int, list[Tensor]] = {}
        self._others: dict[int, Callable[[], None]] = {}

    def state(self, row: int) -> list[Tensor]:
        """Return the states of torch's random generators for the site at index `row`, seeding them on first use."""
        if row not in self._states:
            seed = derive_seed(*self._keys[row])
            self._states[row] = [
                torch.Generator(each.device).manual_seed(seed + offset).get_state()
                for offset, each in enumerate(self._generators)
            ]
        return self._states[row]

    def set_state(self, row: int, state: list[Tensor]) -> None:
        self._states[row] = state

    def write(self, state: Sequence[Tensor]) -> None:
        """Set torch's global random generators to one site's saved states."""
        for generator, each in zip(self._generators, state, strict=True):
            generator.set_state(each)

    @contextmanager
    def torch_only(self, row: int) -> Iterator[None]:
        """Run the block with one site's torch random state, then save that state and restore the earlier one."""
        outer = self._read()
        self.write(self.state(row))
        try:
            yield
            self._states[row] = self._read()
        finally:
            self.write(outer)

    @contextmanager
    def every(self, row: int) -> Iterator[None]:
        """Run the block with one site's random state in torch, Python and NumPy, then restore the earlier state.

        This takes many times longer than `torch_only`.
        """
        outer = global_generators(self._device)
        if row in self._others:
            self._others[row]()
        else:
            seed_globals(*self._keys[row], device=self._device)
        try:
            with self.torch_only(row):
                yield
            self._others[row] = global_generators(self._device)
        finally:
            outer()

    def _read(self) -> list[Tensor]:
        return [generator.get_state() for generator in self._generators]
