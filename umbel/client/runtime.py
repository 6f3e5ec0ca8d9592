"""A process that plays sites: one at a hospital, many in a simulation. It takes bytes and returns bytes."""

import contextlib
import itertools
import json
import logging
import math
from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from umbel.client.adapted import Adapted
from umbel.client.failures import FailureLog
from umbel.client.policy import admit
from umbel.client.quafl import QuaflSession
from umbel.client.receiver import NeedsModel
from umbel.client.refusal import Refusal, require_known
from umbel.client.session import ClientSession, Simulated
from umbel.client.settings import RuntimeSettings
from umbel.client.strict import require_listed_action
from umbel.client.timing import Stopwatch, fixed_time, require_no_overrun
from umbel.client.training.loop import Diverged
from umbel.common.config.schema import Plan
from umbel.common.config.settings import MAX_TOML_BYTES, parse
from umbel.common.errors import UmbelError, UsageError, WireError
from umbel.common.model.layout import digest
from umbel.common.protocol.wire import Action, Instruction, Reply, Status, printable
from umbel.common.storage.files import write_atomic
from umbel.privacy.ledger import Ledger, LedgerError, Void

logger = logging.getLogger(__name__)

_read = lru_cache(1024)(Instruction.decode)  # a round's sites mostly get the same bytes


class Request(NamedTuple):
    site: str
    instruction: bytes
    body: bytes
    steps: int = 0  # for a simulated QuAFL site: how many it has had time for


class NeedsPlan(UmbelError):
    """The instruction belongs to a plan that this site doesn't hold."""


class ClientRuntime:
    """Keeps the current run's pipeline resident, and decides what the server may learn of a failure."""

    def __init__(
        self,
        settings: RuntimeSettings,
        *,
        simulated: Simulated | None = None,
        open_ledger: Callable[[str], Ledger] | None = None,
    ) -> None:
        self.settings = settings
        self._simulated = simulated
        self._open_ledger = open_ledger or cache(lambda site: Ledger(settings.ledger_path(site)))
        self.resident = False  # whether this process lives on between messages, at a real site
        self._failures = FailureLog()
        self._current: tuple[bytes, ClientSession] | None = None
        self.plan: Plan | None = None  # of the request at hand

    def answer(self, requests: Iterable[Request]) -> Iterator[bytes]:
        """One encoded `Reply` for each request, in order. Nothing that goes wrong escapes as an exception."""
        for training, run in itertools.groupby(requests, _same_training):
            alike = list(run)
            session = None
            if training and len(alike) > 1:
                with contextlib.suppress(Exception):  # each site then meets that error by itself
                    session = self._session(alike[0].site, training[0])
            if session is None or session.updater.stack_size == 1:
                yield from map(self._answer_or_excuse, alike)
                continue
            size = math.ceil(len(alike) / math.ceil(len(alike) / session.updater.stack_size))
            for group in (alike[start : start + size] for start in range(0, len(alike), size)):
                with session.stacked([request.site for request in group], _read(group[0].instruction), group[0].body):
                    yield from map(self._answer_or_excuse, group)

    def voided_by(self, instruction: Instruction | None, raw: bytes) -> str:
        """Return the reason, if there is one, for which the answer that was just made voids the ledger's total."""
        return (
            self._current[1].voided_by(instruction.action, Reply.decode(raw)) if instruction and self._current else ""
        )

    def adapt_waiting(self, site: str) -> list[Path]:
        """Run the requests to adapt that were put off, and return the folders with their results."""
        folders = []
        for path, instruction, body in Adapted.waiting(self.settings.state_path, site):
            try:
                session = self._build(self._admitted(instruction.plan), Stopwatch())
            except (NeedsPlan, Refusal) as error:
                logger.warning("%s is skipped: %s.", path, str(error) or "the run's plan is lost")
                continue
            if session.adapt_privately(site, instruction, body):
                folders.append(path.parent)
            path.unlink()
        return folders

    def close(self) -> None:
        if self._current:
            self._current[1].close()
        self._current = None

    def _answer_or_excuse(self, request: Request) -> bytes:
        self.plan = None
        try:
            return self._answer(request)
        except Exception as error:
            return self._excuse(request.site, error).encode()

    def _answer(self, request: Request) -> bytes:
        instruction = _read(request.instruction)
        if self.settings.policy.strict:
            require_listed_action(instruction.action)
        if instruction.action is Action.NOTICE:
            logger.warning(
                "The coordinator turned %s away: %s", request.site, printable(request.body.decode(errors="replace"))
            )
            return Reply().encode()
        if instruction.action is Action.JOIN:
            if len(request.body) > MAX_TOML_BYTES or digest([request.body]) != instruction.plan:
                raise WireError("the plan doesn't match its digest")
            reply = self._session(request.site, instruction.plan, request.body).join(request.site, instruction)
            if not self._plan_path(instruction.plan).exists():
                write_atomic(self._plan_path(instruction.plan), request.body)
            return reply
        session = self._session(request.site, instruction.plan)
        if instruction.action is Action.TRAIN:
            return session.train(request.site, instruction, request.body, steps=request.steps)
        if instruction.action is Action.ADAPT:
            return session.adapt(request.site, instruction, request.body)
        return session.evaluate(request.site, instruction, request.body)

    def _session(self, site: str, key: bytes, raw: bytes | None = None) -> ClientSession:
        if self._current is None or self._current[0] != key:
            self.plan = plan = self._admitted(key, raw)
            policy = self.settings.policy
            if policy.strict:
                require_no_overrun(policy, self._open_ledger(site))
            with fixed_time(policy, Void.LOAD_OVERRUN, lambda: self._open_ledger(site), plan.run) as loading:
                with loading.running():
                    self.close()  # frees the last run's model and data before the next are built
                session = self._build(plan, loading)
                with loading.running():
                    session.prepare(site)
            self._current = key, session
        self.plan = self._current[1].plan
        return self._current[1]

    def _admitted(self, key: bytes, raw: bytes | None = None) -> Plan:
        path = self._plan_path(key)
        raw = raw or (path.read_bytes() if path.exists() else b"")
        if digest([raw]) != key:
            raise NeedsPlan()
        try:
            require_known(Plan, table := json.loads(raw))
            self.plan = parse(Plan, table)
        except (ValueError, UsageError) as error:
            raise Refusal(f"it can't read the plan, so it may need a newer Umbel: {error}") from None
        admit(self.plan, self.settings)
        if self.plan.strategy == "quafl" and not (self.resident or self._simulated):
            raise Refusal(
                "QuAFL trains between messages, and a stock SuperNode keeps no process alive for that; "
                "start this site with `umbel site`, or set strategy.name=fedbuff"
            )
        return self.plan

    def _build(self, plan: Plan, loading: Stopwatch) -> ClientSession:
        kind = QuaflSession if plan.strategy == "quafl" else ClientSession
        return kind(plan, self.settings, open_ledger=self._open_ledger, loading=loading, simulated=self._simulated)

    def _plan_path(self, key: bytes) -> Path:
        return self.settings.state_path / "plans" / f"{key.hex()}.json"

    def _excuse(self, site: str, error: Exception) -> Reply:
        if isinstance(error, NeedsModel | NeedsPlan):
            return Reply(Status.NEEDS_MODEL if isinstance(error, NeedsModel) else Status.NEEDS_PLAN)
        private = self.plan is None or self.plan.privacy.unit == "provider"
        if isinstance(error, Refusal):
            status = Status.REFUSED
            reason = str(error)
        elif isinstance(error, LedgerError):
            status = Status.REFUSED
            reason = "its privacy ledger is corrupt or lost, so it has stopped"
        elif isinstance(error, WireError):
            status = Status.FAILED
            reason = f"it can't read the instruction: {error}"
        elif isinstance(error, Diverged):  # never under provider privacy, where a provider fails in silence
            status = Status.FAILED
            reason = str(error)
        elif private or not self.settings.policy.allows("errors"):
            status = Status.FAILED
            reason = "it failed; the site's own log says why"
        else:
            status = Status.FAILED
            reason = str(error) if isinstance(error, UmbelError) else repr(error)
        if not isinstance(error, UmbelError):
            if not (self._failures.add(f"{site} failed.", error) or self._simulated):
                logger.error("%s failed again: %r", site, error)
        elif not self._simulated or str(error) not in reason:  # a simulation's user reads the server's log anyway
            logger.warning("%s: %s", site, error)
        return Reply.problem(status, reason)


def _same_training(request: Request) -> tuple[bytes, int, bytes] | None:
    """Equal for requests to train from the same weights: the plan, the round and the model."""
    try:
        instruction = _read(request.instruction)
    except WireError:
        return None
    return (instruction.plan, instruction.round, instruction.model) if instruction.action is Action.TRAIN else None
