"""The `local` engine: every site in this process."""

from collections.abc import Iterable, Iterator

from flwr.app import Message

from umbel.tasks.context import Loaded
from umbel.transport.simulated import SimulatedGrid
from umbel.transport.worker import Brief


class LocalGrid(SimulatedGrid):
    """A site works only when its reply is asked for, so that one update at a time is in memory."""

    def __init__(self, sites: Iterable[str], brief: Brief, loaded: Loaded) -> None:
        super().__init__(sites)
        self._runtime = brief.runtime(self.probe, loaded)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterator[Message]:
        messages = [self._waiting[key] for key in message_ids if key in self._waiting]
        answers = self._runtime.answer(map(self._request, messages))
        # A loop's variable, or zip, would keep each answer alive while the next site trains.
        return map(lambda raw, message: self._reply(message, raw), answers, messages)
