"""The Grid of a real SuperLink, whose failures are outages and not faults of the run."""

from typing import Any, cast

from flwr.serverapp import Grid

from umbel.common.errors import Outage
from umbel.transport.flower.patience import be_patient


class _Guarded:
    def __init__(self, grid: Grid) -> None:
        self._grid = grid

    def __getattr__(self, name: str) -> Any:
        def call(*arguments: Any) -> Any:
            try:
                return getattr(self._grid, name)(*arguments)
            except Exception as error:
                raise Outage(f"The SuperLink failed a request: {error!r:.300}") from None

        return call


def guarded(grid: Grid) -> Grid:
    """Return `grid` so that its methods wait for a busy SuperLink, and raise `Outage` when it fails."""
    if hasattr(type(grid), "_runtime_client"):  # the Grid of Flower's simulation runtime has none
        be_patient(cast(Any, grid)._runtime_client)
        return cast(Grid, _Guarded(grid))
    return grid
