"""The `local` engine, which plays every site in the server's own process."""

from collections.abc import Iterable, Iterator, Sequence

from umbel.tasks.context import Loaded
from umbel.transport.base import Incoming
from umbel.transport.simulated import SimulatedTransport
from umbel.transport.worker import WorkerConfig


class LocalTransport(SimulatedTransport):
    """Plays the sites in this process, each only when its reply is fetched, so one update at a time is in memory."""

    def __init__(self, sites: Iterable[str], setup: WorkerConfig, loaded: Loaded) -> None:
        super().__init__(sites)
        self._runtime = setup.runtime(self.probe, loaded)

    def receive(self, ids: Sequence[str]) -> Iterator[Incoming]:
        ids = [key for key in ids if key in self.waiting]
        replies = self._runtime.answer([self.waiting[key] for key in ids])
        # A loop's variable, or zip, would keep each reply alive while the next site trains.
        return map(lambda reply, key: self.answered(key, reply), replies, ids)
