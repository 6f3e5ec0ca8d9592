"""The transport of a job under `umbel serve`, which keeps the coordinator's notices."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from umbel.common.failures import Failure
from umbel.common.storage.notices import Admissions, Notices
from umbel.common.wire.frames import Status, kind_of
from umbel.server.sites.exchange import open_reply
from umbel.transport.base import Incoming, Node, Outgoing, Transport


class WatchedTransport(Transport):
    """Wraps a transport to post which sites await their operators' approval, and to tell which sites are revoked.

    Every kind of job sends all its messages through here, so `umbel status` and the submitter learn of each one's wait.

    Args:
        inner: Carries the messages.
        notices: The coordinator's notices.
        folder: The run folder that the job works on.
    """

    def __init__(self, inner: Transport, notices: Notices, folder: Path) -> None:
        super().__init__()
        self.clock = inner.clock
        self.holds_replies = inner.holds_replies
        self._inner = inner
        self._notices = notices
        self._folder = folder
        self._names: dict[int, str] = {}
        self._recipients: dict[str, int] = {}  # by message id
        self._undecided: set[int] = set()
        self._post()

    def close(self) -> None:
        """Withdraw the notice of the awaited sites, since the job is over."""
        self._notices.post_awaited(self._folder, ())

    def admissions(self) -> Admissions:
        return self._notices.admissions()

    def nodes(self) -> Sequence[Node]:
        found = self._inner.nodes()
        self._names |= {node.id: node.name or f"node {node.id}" for node in found}
        if self._undecided:  # one of them may have been revoked
            self._post()
        return found

    def send(self, messages: Sequence[Outgoing]) -> list[str]:
        ids = self._inner.send(messages)
        self._recipients |= {key: message.node for key, message in zip(ids, messages, strict=True)}
        return ids

    def receive(self, ids: Sequence[str]) -> Iterable[Incoming]:
        return map(self._note, self._inner.receive(ids))

    def _note(self, incoming: Incoming) -> Incoming:
        if (node := self._recipients.pop(incoming.id, None)) is None or incoming.error:
            return incoming
        has_failed = kind_of(incoming.reply) == Status.FAILED  # checked first, so that no large update is decoded
        is_undecided = has_failed and open_reply(incoming).failure is Failure.AWAITS_APPROVAL
        if is_undecided != (node in self._undecided):
            self._undecided ^= {node}
            self._post()
        return incoming

    def _post(self) -> None:
        awaited = self._undecided - self.admissions().revoked.keys()
        self._notices.post_awaited(self._folder, [self._names[node] for node in awaited])
