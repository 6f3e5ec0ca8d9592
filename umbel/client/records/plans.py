"""The plans that a site has admitted, which it keeps so that it can go on after a restart."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from umbel.common.config.plans import read_plan, run_of
from umbel.common.config.schema import Plan
from umbel.common.errors import UsageError
from umbel.common.storage.files import write_atomic


class StoredPlans:
    """The folder in which a site keeps each admitted plan, in a file named by the plan's digest."""

    def __init__(self, state: Path) -> None:
        self._folder = state / "plans"

    def keep(self, key: bytes, raw: bytes) -> None:
        if not self._path(key).exists():
            write_atomic(self._path(key), raw)

    def raw(self, key: bytes) -> bytes:
        """Return the plan with this digest, or no bytes if the site doesn't hold it."""
        return self._path(key).read_bytes() if self._path(key).exists() else b""

    def of_run(self, run: str) -> Iterator[Plan]:
        for path in sorted(self._folder.glob("*.json")):
            with contextlib.suppress(UsageError):  # a damaged plan vouches for no run
                if (plan := read_plan(path.read_bytes())).run == run:
                    yield plan

    def holds_run(self, plan: Plan) -> bool:
        """Return whether the site has joined this run before, with these settings. A run id alone proves nothing."""
        return any(run_of(stored) == run_of(plan) for stored in self.of_run(plan.run))

    def _path(self, key: bytes) -> Path:
        return self._folder / f"{key.hex()}.json"
