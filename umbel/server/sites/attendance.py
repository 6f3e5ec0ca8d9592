"""Which of an experiment's sites are connected, which are still to come, and which never will because of revocation."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from umbel.common.config.schema import Config
from umbel.common.errors import RunError
from umbel.common.round import Member
from umbel.common.wire.clock import POLL_SECONDS
from umbel.server.sites.exchange import listed
from umbel.server.sites.recorder import Event
from umbel.transport.base import Node, Transport

NOTICE_SECONDS = 30  # until the log says whom the server waits for


class ShutOut(NamedTuple):
    """The revoked sites that an experiment would need, and the number of its places that no other site can take."""

    sites: list[str]
    places: int

    def __str__(self) -> str:
        return f"The coordinator has revoked {listed(self.sites)}." if self.sites else ""


def shut_out(transport: Transport, config: Config) -> ShutOut:
    """Return the revoked sites for want of which the experiment can't have all its sites."""
    admitted, revoked = transport.admissions()
    names = set(revoked.values()) - admitted
    if config.clients.sites:
        names &= set(config.clients.sites)
        places = len(names)
    else:
        places = min(len(names), config.clients.taking_part - len(admitted))
    return ShutOut(sorted(names), places) if places > 0 else ShutOut([], 0)


def wanted_nodes(nodes: Sequence[Node], config: Config) -> Sequence[Node]:
    """Return the connected nodes whose sites `clients.sites` lists, and those not yet named. Without that key, all."""
    names = set(config.clients.sites or ())
    return [node for node in nodes if not node.name or node.name in names] if names else nodes


def connected(transport: Transport, config: Config, notify: Callable[[Event], None]) -> list[Member]:
    """Wait until all the experiment's sites are connected, and return them without having them join a run."""
    count = config.clients.taking_part
    timeout = config.strategy.join_timeout
    start = time.monotonic()
    notified = False
    while len(nodes := wanted_nodes(transport.nodes(), config)) < count:
        if (revoked := shut_out(transport, config)).places:
            key = "clients.sites" if config.clients.sites else "clients.count"
            raise RunError(f"{revoked} Change {key} to go on with the other sites.", code="site-revoked")
        waited = time.monotonic() - start
        progress = f"{len(nodes)} of {count} sites have connected"
        if absent := _absent(transport, config, (node.name for node in nodes)):
            progress += f", but not {listed(absent)}"
        if waited > timeout:
            raise RunError(f"strategy.join_timeout ({timeout:g} s) is over, and {progress}.", code="sites-missing")
        if waited > NOTICE_SECONDS and not notified:
            notify(Event(0, "waiting", "", progress))
            notified = True
        time.sleep(POLL_SECONDS)
    return [Member(node.name or f"node {node.id}", node.id, node.connected_at) for node in nodes]


def _absent(transport: Transport, config: Config, present: Iterable[str]) -> set[str]:
    return set(config.clients.sites or transport.admissions().admitted) - set(present)
