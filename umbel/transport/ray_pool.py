"""Keeping a simulation's Ray actors at work: waiting for room, replacing the dead and redoing what they had begun."""

import logging
import secrets
import shutil
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from umbel.common.errors import RunError, UsageError
from umbel.common.storage.files import write_atomic
from umbel.transport.ray_plan import Cluster
from umbel.transport.ray_worker import LEASE_SECONDS

logger = logging.getLogger(__name__)

NOTICE_SECONDS = 15.0  # until the log says that a worker waits for room, and the run goes on without that worker
PATIENCE_SECONDS = 600.0  # until a run with no worker at all fails; an autoscaler needs minutes to add a node
_RETRIES = 3  # how often a call is repeated, or a worker is started again, after the actor has died at it


@dataclass(eq=False)
class _Member:
    """One actor of the pool. Its `node` is the address of the node that Ray has placed it on, and empty until then."""

    actor: Any
    gpus: float
    lease: Path
    failed_starts: int  # how many actors in a row have died in its place before they first answered
    node: str = ""
    asked_at: float = field(default_factory=time.monotonic)
    is_overdue: bool = False


@dataclass
class _Call:
    """The arguments for one `Worker.answer`, under the caller's `key`."""

    key: int
    arguments: Sequence[Any]
    deaths: int = 0


class ActorPool:
    """Gives each call to any idle `Worker` actor, so that the work goes on for as long as one of them lives.

    The call of an actor that dies is repeated unchanged on another. A replacement joins in once Ray has room for it.

    Args:
        new_actor: Starts an actor, given its GPUs and the path of its lease.
        cpus: Each actor's CPUs, for messages.
        folder: The folder of the sites' states, which every actor must share with this process.
    """

    def __init__(self, new_actor: Callable[[float, Path], Any], cpus: float, folder: Path) -> None:
        self._new_actor = new_actor
        self._cpus = cpus
        self._leases = folder / ".leases"
        shutil.rmtree(self._leases, ignore_errors=True)  # which also ends any worker that a killed run has left
        self._members: list[_Member] = []
        self._idle: list[_Member] = []
        self._queue = deque[_Call]()
        self._running: dict[Any, tuple[_Member, _Call | None]] = {}  # by Ray's reference; None is `sign_lease`
        self._results: dict[int, Any] = {}

    @property
    def actors(self) -> list[Any]:
        return [member.actor for member in self._members]

    def add(self, shares: Sequence[float]) -> None:
        """Start an actor with each of these shares of GPUs, and wait until each is placed or overdue."""
        for gpus in shares:
            self._start_member(gpus)
        while not all(member.node or member.is_overdue for member in self._members):
            self._advance()

    def submit(self, key: int, arguments: Sequence[Any]) -> None:
        self._queue.append(_Call(key, arguments))
        self._dispatch()

    def results(self) -> dict[int, Any]:
        """Wait until at least one call has ended, and return the results of those that have, by their keys."""
        while not self._results:
            self._advance()
        results, self._results = self._results, {}
        return results

    def close(self) -> None:
        import ray

        for actor in self.actors:
            ray.kill(actor)
        shutil.rmtree(self._leases, ignore_errors=True)

    def _start_member(self, gpus: float, failed_starts: int = 0) -> None:
        write_atomic(lease := self._leases / secrets.token_hex(8), b"")
        self._members.append(member := _Member(self._new_actor(gpus, lease), gpus, lease, failed_starts))
        self._check(member)

    def _check(self, member: _Member) -> None:
        """Have an actor sign its lease. It gets no call until it has."""
        self._running[member.actor.sign_lease.remote()] = member, None

    def _dispatch(self) -> None:
        while self._queue and self._idle:
            member, call = self._idle.pop(), self._queue.popleft()
            self._running[member.actor.answer.remote(*call.arguments)] = member, call

    def _advance(self) -> None:
        """Wait up to a second for the actors, deal with those that have answered or died, and hand out more calls."""
        import ray

        ray.wait(list(self._running), timeout=1)
        ready, _ = ray.wait(list(self._running), num_returns=len(self._running), timeout=0)
        lost = []
        for reference in ready:
            member, call = self._running.pop(reference)
            try:
                result = ray.get(reference)
            except ray.exceptions.RayTaskError as error:
                raise RunError(f"A Ray worker failed: {error}", code="workers-died") from None
            except ray.exceptions.RayError as error:
                self._give_up(member, call, error)
                lost.append(member)
                continue
            if call:
                self._results[call.key] = result
            else:
                self._admit(member, node=result)
            self._idle.append(member)
        if lost:
            self._replace(lost)
        if not ready:
            self._report_pending()
        self._dispatch()

    def _admit(self, member: _Member, node: str) -> None:
        if not member.lease.read_bytes():
            raise UsageError(
                f"The Ray node {node} doesn't share the folder {self._leases.parent}, in which the sites keep their "
                "states. Put --out on a file system that all the nodes mount at the same path, and can write to.",
                code="folder-not-shared",
            )
        member.node = node
        member.failed_starts = 0

    def _give_up(self, member: _Member, call: _Call | None, error: Exception) -> None:
        """End an actor that has died or can't be reached, and queue its call again. Raise if that keeps happening."""
        import ray

        ray.kill(member.actor)
        member.lease.unlink(missing_ok=True)
        self._members.remove(member)
        if call:
            call.deaths += 1
            self._queue.appendleft(call)
        elif not member.node:
            member.failed_starts += 1
        if (call.deaths if call else member.failed_starts) > _RETRIES:
            doing = "on the same sites" if call else "as they started"
            raise RunError(f"{_RETRIES + 1} Ray workers in a row died {doing}. {error}", code="workers-died") from None

    def _replace(self, lost: Sequence[_Member]) -> None:
        """Ask Ray for new actors, and make it safe to repeat the calls of those that were given up."""
        logger.warning(
            "%d Ray worker(s) on %s died or were cut off. The other workers take over their sites, and Ray is asked "
            "for new ones.",
            len(lost),
            ", ".join(sorted({member.node or "an unknown node" for member in lost})),
            extra={"code": "worker-replaced"},
        )
        time.sleep(2 * LEASE_SECONDS)  # so that one which still runs has missed its lease, and writes no more
        while self._idle:  # idle actors may have died with the same node, and would each use up one of a call's retries
            self._check(self._idle.pop())
        for member in lost:
            self._start_member(member.gpus, member.failed_starts)

    def _report_pending(self) -> None:
        """Warn once of each actor that Ray has no room for, and raise if the pool has long had no other actor."""
        pending = [member for member in self._members if not member.node]
        if not pending:
            return
        waited = time.monotonic() - max(member.asked_at for member in pending)
        placed = len(self._members) - len(pending)
        needs = f"{len(pending)} worker(s) with {self._cpus:g} CPUs and {pending[0].gpus:g} GPUs each"
        if waited > NOTICE_SECONDS and not all(member.is_overdue for member in pending):
            for member in pending:
                member.is_overdue = True
            if placed:
                outlook = f"Meanwhile the other {placed} do all the work, on the same batches of sites."
            else:
                outlook = f"The run waits for up to {PATIENCE_SECONDS:g} s."
            message = "Ray has not yet found room for %s: %s. %s"
            logger.warning(message, needs, Cluster.now().describe(), outlook, extra={"code": "worker-pending"})
        if waited > PATIENCE_SECONDS and not placed:
            raise RunError(
                f"In {PATIENCE_SECONDS:g} s Ray has found no room for any of {needs}: {Cluster.now().describe()}. "
                "Resume when there is room, or with a lower simulation.cpus_per_worker or gpus_per_worker.",
                code="no-room-for-workers",
            )
