"""A process that plays sites: one at a hospital, many in a simulation. It takes bytes and returns bytes."""

import contextlib
import itertools
import json
import logging
import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from umbel.client.failures import FailureLog
from umbel.client.pipeline import Pipeline, Simulated
from umbel.client.policy import Refusal, admit
from umbel.client.quafl import QuaflPipeline
from umbel.client.receiver import NeedsModel
from umbel.client.settings import HostSettings
from umbel.client.training import Diverged
from umbel.common.config import Plan
from umbel.common.errors import UmbelError, UsageError, WireError
from umbel.common.files import write_atomic
from umbel.common.layout import digest
from umbel.common.privacy.ledger import LedgerError
from umbel.common.settings import MAX_TOML_BYTES, parse
from umbel.common.wire import Action, Instruction, Reply, Status, printable

logger = logging.getLogger(__name__)

_read = lru_cache(1024)(Instruction.decode)  # a round's sites mostly get the same bytes


class Request(NamedTuple):
    site: str
    instruction: bytes
    body: bytes
    steps: int = 0  # for a simulated QuAFL site: how many it has had time for


class NeedsPlan(UmbelError):
    """The instruction belongs to a plan that this site doesn't hold."""


class Host:
    """Keeps the current run's pipeline resident, and decides what the server may learn of a failure."""

    def __init__(self, settings: HostSettings, *, simulated: Simulated | None = None) -> None:
        self.settings, self._simulated = settings, simulated
        self.resident = False  # whether this process lives on between messages, at a real site
        self._failures = FailureLog()
        self._current: tuple[bytes, Pipeline] | None = None
        self.plan: Plan | None = None  # of the request at hand

    def answer(self, requests: Iterable[Request]) -> Iterator[bytes]:
        """One encoded `Reply` for each request, in order. Nothing that goes wrong escapes as an exception."""
        for training, run in itertools.groupby(requests, _same_training):
            alike, pipeline = list(run), None
            if training and len(alike) > 1:
                with contextlib.suppress(Exception):  # each site then meets that error by itself
                    pipeline = self._pipeline(training[0], None)
            if pipeline is None or pipeline.updater.stack_size == 1:
                yield from map(self._answer_or_excuse, alike)
                continue
            size = math.ceil(len(alike) / math.ceil(len(alike) / pipeline.updater.stack_size))
            for group in (alike[start : start + size] for start in range(0, len(alike), size)):
                with pipeline.stacked([request.site for request in group], _read(group[0].instruction), group[0].body):
                    yield from map(self._answer_or_excuse, group)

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
        if instruction.action is Action.NOTICE:
            logger.warning(
                "The coordinator turned %s away: %s", request.site, printable(request.body.decode(errors="replace"))
            )
            return Reply().encode()
        if instruction.action is Action.JOIN:
            if len(request.body) > MAX_TOML_BYTES or digest([request.body]) != instruction.plan:
                raise WireError("the plan doesn't match its digest")
            reply = self._pipeline(instruction.plan, request.body).join(request.site)
            if not self._plan_path(instruction.plan).exists():
                write_atomic(self._plan_path(instruction.plan), request.body)
            return reply
        pipeline = self._pipeline(instruction.plan, None)
        if instruction.action is Action.TRAIN:
            return pipeline.train(request.site, instruction, request.body, steps=request.steps)
        if instruction.action is Action.ADAPT:
            return pipeline.adapt(request.site, instruction, request.body)
        return pipeline.evaluate(request.site, instruction, request.body)

    def _pipeline(self, key: bytes, raw: bytes | None) -> Pipeline:
        if self._current is None or self._current[0] != key:
            path = self._plan_path(key)
            raw = raw or (path.read_bytes() if path.exists() else b"")
            if digest([raw]) != key:
                raise NeedsPlan()
            try:
                self.plan = parse(Plan, json.loads(raw))
            except (ValueError, UsageError) as error:
                raise Refusal(f"it can't read the plan, so its Umbel may differ from the server's: {error}") from None
            admit(self.plan, self.settings)
            kind = QuaflPipeline if self.plan.strategy == "quafl" else Pipeline
            if kind is QuaflPipeline and not (self.resident or self._simulated):
                raise Refusal(
                    "QuAFL trains between messages, and a stock SuperNode keeps no process alive for that; "
                    "start this site with `umbel site`, or set strategy.name=fedbuff"
                )
            self.close()  # frees the last run's model before the next is built
            self._current = key, kind(self.plan, self.settings, simulated=self._simulated)
        self.plan = self._current[1].plan
        return self._current[1]

    def _plan_path(self, key: bytes) -> Path:
        return self.settings.state_path / "plans" / f"{key.hex()}.json"

    def _excuse(self, site: str, error: Exception) -> Reply:
        if isinstance(error, NeedsModel | NeedsPlan):
            return Reply(Status.NEEDS_MODEL if isinstance(error, NeedsModel) else Status.NEEDS_PLAN)
        private = self.plan is None or self.plan.privacy.unit == "provider"
        if isinstance(error, Refusal):
            status, reason = Status.REFUSED, str(error)
        elif isinstance(error, LedgerError):
            status, reason = Status.REFUSED, "its privacy ledger is corrupt, so it has stopped"
        elif isinstance(error, WireError):
            status, reason = Status.FAILED, f"it can't read the instruction: {error}"
        elif isinstance(error, Diverged):  # never under provider privacy, where a provider fails in silence
            status, reason = Status.FAILED, str(error)
        elif private or not self.settings.policy.allows("errors"):
            status, reason = Status.FAILED, "it failed; the site's own log says why"
        else:
            status, reason = Status.FAILED, str(error) if isinstance(error, UmbelError) else repr(error)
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
