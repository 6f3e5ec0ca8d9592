"""Asking real sites what they demand of any run, and turning the secure sum on where they demand that."""

import contextlib
import time
from collections.abc import Callable

from flwr.serverapp import Grid

from umbel.common.config.schema import Config
from umbel.common.errors import RunError, UsageError, WireError
from umbel.common.wire.clock import POLL_SECONDS, WallClock
from umbel.common.wire.details import Demands
from umbel.common.wire.frames import NO_TOKEN, Action, Instruction, Status
from umbel.experiment import Experiment, resolve
from umbel.server.sites.exchange import Exchange, Member, listed
from umbel.server.sites.recorder import Event, RoundRecorder, log_event

_FIRST_WORD_SECONDS = 30


def connected(grid: Grid, config: Config, notify: Callable[[Event], None] = log_event) -> list[Member]:
    """Return the nodes that are connected, once there are as many as `clients.count`."""
    count = config.clients.count
    timeout = config.strategy.join_timeout
    start = time.monotonic()
    told = False
    while len(nodes := list(grid.get_nodes())) < count:
        waited = time.monotonic() - start
        if waited > timeout:
            raise RunError(f"{len(nodes)} of {count} sites connected within strategy.join_timeout ({timeout:g} s).")
        if waited > _FIRST_WORD_SECONDS and not told:
            notify(Event(0, "waiting", "", f"{len(nodes)} of {count} sites have connected"))
            told = True
        time.sleep(POLL_SECONDS)
    return [Member(each.name or f"node {each.node_id}", each.node_id, each.last_activated_at, b"") for each in nodes]


def as_sites_demand(config: Config, grid: Grid, notify: Callable[[Event], None] = log_event) -> Config:
    """Return a resolved config with secure aggregation on if a site would refuse it otherwise.

    A site that doesn't answer is passed over here. It is told of when it fails to join.
    """
    if config.secure_aggregation.enabled:
        return config
    exchange = Exchange(RoundRecorder(), WallClock(), deadline=config.strategy.join_timeout)
    for member in connected(grid, config, notify):
        exchange.ask(member, Instruction(Action.POLL, NO_TOKEN), b"")
    demanding = []
    for call, reply in map(exchange.read, exchange.collect(grid)):
        with contextlib.suppress(WireError):
            if reply.status is Status.OK and Demands.decode(reply.payload).secure_sum:
                demanding.append(call.site)
    if not demanding:
        return config
    section = config.secure_aggregation.model_copy(update={"enabled": True})
    try:
        secured = resolve(Experiment("", config.model_copy(update={"secure_aggregation": section})), None).config
    except UsageError as error:
        raise UsageError(
            f"Secure aggregation is demanded by {listed(demanding)}, and this experiment can't have it. {error}"
        ) from None
    notify(Event(0, "secured", "", f"secure aggregation is turned on, since it is demanded by {listed(demanding)}"))
    return secured
