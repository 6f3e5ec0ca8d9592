"""A process that plays sites: one at a hospital, many in a simulation. It takes bytes and returns bytes."""

import contextlib
import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from umbel.client.charged import ChargedSession
from umbel.client.environment import Environment
from umbel.client.failures import FailureLog
from umbel.client.policy.admission import admit, settings_for
from umbel.client.policy.approvals import Approvals, Unapproved
from umbel.client.policy.data_terms import with_own_folds
from umbel.client.policy.refusal import Refusal, Voided, require_known
from umbel.client.policy.strict import require_listed_action
from umbel.client.policy.timing import Stopwatch, fixed_time, require_no_overrun
from umbel.client.quafl import QuaflSession
from umbel.client.receiver import NeedsModel
from umbel.client.records.adapted import Adapted, write_model_folder
from umbel.client.records.plans import StoredPlans
from umbel.client.records.pruning import model_folder, require_unpruned
from umbel.client.records.store import StorageError, storage_errors
from umbel.client.session import ClientSession
from umbel.client.settings import RuntimeSettings
from umbel.client.survey import answer_survey
from umbel.common.config.plans import plan_table
from umbel.common.config.schema import Plan
from umbel.common.config.settings import MAX_TOML_BYTES, parse
from umbel.common.errors import UmbelError, UsageError, WireError, describe
from umbel.common.failures import DataError, Failure
from umbel.common.model.layout import digest
from umbel.common.storage.files import PendingSyncs, write_atomic
from umbel.common.storage.run_status import CARD_NAME
from umbel.common.wire.binary import Reader
from umbel.common.wire.details import Demands
from umbel.common.wire.frames import SUM_STEPS, Action, Instruction, Reply, Status, printable
from umbel.common.wire.survey import Question
from umbel.privacy.ledger import LedgerError, Void
from umbel.privacy.secure_sum.keys import Violation
from umbel.privacy.secure_sum.participant import StaleKeys, Unrepeatable
from umbel.privacy.secure_sum.record import erase_unfinished_attempts
from umbel.privacy.terms import Gap, Terms
from umbel.privacy.units import privacy_of
from umbel.tasks.context import build_task
from umbel.training.job import Diverged

logger = logging.getLogger(__name__)

_read = lru_cache(1024)(Instruction.decode)  # a round's sites mostly get the same bytes


class Request(NamedTuple):
    """One message for one site."""

    site: str
    instruction: bytes
    body: bytes
    steps: int = 0  # for a simulated QuAFL site: how many it has had time for


class NeedsPlan(UmbelError):
    """The instruction belongs to a plan that this site doesn't hold."""


# What a protocol foresees at a site. Anything else stops a simulation, a disk that is full too.
_OF_A_SUM = (Violation, StaleKeys, Unrepeatable)
_FORESEEN = (Refusal, LedgerError, WireError, NeedsModel, NeedsPlan, Diverged, Unapproved, *_OF_A_SUM)
# The code that a site sends for each kind of error whose cause tells nothing of its data.
_FAILURES: dict[type[Exception], Failure] = {
    Unapproved: Failure.AWAITS_APPROVAL,
    StorageError: Failure.STORAGE,
    WireError: Failure.INSTRUCTION,
    Unrepeatable: Failure.UNREPEATABLE,
    Diverged: Failure.DIVERGED,  # a provider's own divergence never gets this far
}


class ClientRuntime:
    """Keeps the current run's session resident, and decides what the server may learn of a failure."""

    def __init__(self, settings: RuntimeSettings, environment: Environment | None = None) -> None:
        self.settings = settings
        self.environment = environment or Environment(settings)
        self._failures = FailureLog()
        self._current: tuple[bytes, ClientSession] | None = None
        self._plans = StoredPlans(settings.state_path)
        self.plan: Plan | None = None  # of the request at hand

    def answer(self, requests: Iterable[Request]) -> Iterator[bytes]:
        """Yield one encoded `Reply` for each request, in order. Only a simulation's `SiteCrash` escapes."""
        for training, run in itertools.groupby(requests, _same_training):
            alike = list(run)
            session = None
            if training and len(alike) > 1:
                with self._escalating(alike[0].site), contextlib.suppress(*_FORESEEN):  # each site then meets it itself
                    session = self._session(alike[0].site, training[0])
            if session is None or session.updater.sites_at_once == 1:
                yield from map(self._answer_or_excuse, alike)
                continue
            size = math.ceil(len(alike) / math.ceil(len(alike) / session.updater.sites_at_once))
            for group in (alike[start : start + size] for start in range(0, len(alike), size)):
                with (
                    self._escalating(f"One of {len(group)} sites that trained together"),
                    session.together((each.site, _read(each.instruction), each.body) for each in group),
                ):
                    yield from self._answer_stack(group)

    def voided_by(self, instruction: Instruction | None, raw: bytes) -> str:
        """Return the reason, if there is one, for which the answer that was just made voids the ledger's total."""
        if instruction and instruction.action is Action.SURVEY:
            return Void.STATISTICS if Reply.decode(raw).status is Status.OK else ""
        return (
            self._current[1].voided_by(instruction.action, Reply.decode(raw)) if instruction and self._current else ""
        )

    def adapt_waiting(self, site: str) -> list[Path]:
        """Run the requests to adapt that were put off, and return the folders with their results."""
        folders = []
        for path in Adapted.waiting(self.settings.state_path, site):
            try:
                instruction, body = Adapted.read_request(path)
                if self._build(self._admitted(instruction.plan), Stopwatch()).adapt_privately(site, instruction, body):
                    folders.append(path.parent)
                path.unlink()
            except Exception as error:  # a server wrote the request, and one bad one must not hold up the others
                logger.error("%s can't be run: %s. Delete it if it is not wanted.", path, describe(error))
        return folders

    def close(self) -> None:
        if self._current:
            self._current[1].close()
        self._current = None

    def _answer_stack(self, requests: Sequence[Request]) -> Iterator[bytes]:
        """The round can't end without the last reply, so that one waits until all the sites' states are durable."""
        syncs = PendingSyncs()
        for count, request in enumerate(requests, 1):
            with syncs.collecting():
                reply = self._answer_or_excuse(request)
            if count == len(requests):
                syncs.settle()
            yield reply

    def _answer_or_excuse(self, request: Request) -> bytes:
        self.plan = None
        try:
            return self._answer(request)
        except Exception as error:
            if not isinstance(error, _FORESEEN):
                self.environment.escalate(request.site, error)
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
        if instruction.action is Action.POLL:
            return Reply(payload=Demands(secure_sum=self.settings.policy.secure_aggregation).encode()).encode()
        if instruction.action in (Action.JOIN, Action.REJOIN):
            if len(request.body) > MAX_TOML_BYTES or digest([request.body]) != instruction.plan:
                raise WireError("the plan doesn't match its digest")
            reply = self._session(request.site, instruction.plan, request.body).join(request.site)
            self._plans.keep(instruction.plan, request.body)
            return reply
        if instruction.action is Action.SURVEY:
            question = Question.decode(request.body)
            if len(question.plan) > MAX_TOML_BYTES or digest([question.plan]) != instruction.plan:
                raise WireError("the plan doesn't match its digest")
            plan = self._admitted(instruction.plan, question.plan)
            settings = settings_for(plan, self.settings)
            return answer_survey(plan, settings, request.site, instruction, question).encode()
        if instruction.action is Action.DELIVER:
            return self._keep_model(self._admitted(instruction.plan), Reader(request.body))
        session = self._session(request.site, instruction.plan)
        if instruction.action in SUM_STEPS:
            return session.updater.protocol_step(request.site, instruction, request.body).encode()
        if instruction.action is Action.TRAIN:
            session.updater.check(request.site, instruction, request.body)
            return session.train(request.site, instruction, request.body, steps=request.steps)
        if instruction.action is Action.ADAPT:
            return session.adapt(request.site, instruction, request.body)
        return session.evaluate(request.site, instruction, request.body)

    def _keep_model(self, plan: Plan, body: Reader) -> bytes:
        """Store a run's last model and its card. It reads no data, so the reply tells nothing of any."""
        folder = model_folder(self.settings.state_path, plan.run)
        with storage_errors():
            erase_unfinished_attempts(self.settings.state_path / "runs" / plan.run)
            write_atomic(folder / CARD_NAME, bytes(body.sized()))
            write_model_folder(folder, [body.take(len(body))], plan, settings_for(plan, self.settings))
        logger.info("Run %s has ended. Its model and card are in %s.", plan.run, folder)
        return Reply().encode()

    def _session(self, site: str, key: bytes, raw: bytes | None = None) -> ClientSession:
        if self._current is None or self._current[0] != key:
            self.plan = plan = self._admitted(key, raw)
            policy = self.settings.policy
            if policy.strict:
                require_no_overrun(policy, self.environment.ledger(site))
            with fixed_time(policy, Void.LOAD_OVERRUN, lambda: self.environment.ledger(site), plan.run) as loading:
                with loading.running():
                    self.close()  # frees the last run's model and data before the next are built
                session = self._build(plan, loading)
                with loading.running():
                    session.prepare(site)
            self._current = key, session
        self.plan = self._current[1].plan
        if self.environment.has_operator:  # who may prune beside a running site
            require_unpruned(self.settings.state_path, self.plan.run)
        return self._current[1]

    def _admitted(self, key: bytes, raw: bytes | None = None) -> Plan:
        """Return the plan with this digest as the site follows it, if its policy and its operator let it."""
        raw = raw or self._plans.raw(key)
        if digest([raw]) != key:
            raise NeedsPlan("the run's plan is lost")
        try:
            require_known(Plan, table := plan_table(raw))
            self.plan = parse(Plan, table)
        except UsageError as error:
            raise Refusal(f"it can't read the plan, so it may need a newer Umbel: {error}") from None
        admit(self.plan, settings := settings_for(self.plan, self.settings))
        require_unpruned(self.settings.state_path, self.plan.run)
        if self.plan.round_kind.exchanges_models and not self.environment.resident:
            raise Refusal(
                "QuAFL trains between messages, and a stock SuperNode keeps no process alive for that; "
                "start this site with `umbel site`, or set strategy.name=fedbuff"
            )
        if settings.policy.needs_approval:
            Approvals(settings.state_path).require(self.plan, build_task(self.plan, settings.task).columns_read())
        return with_own_folds(self.plan, settings)

    def _build(self, plan: Plan, loading: Stopwatch) -> ClientSession:
        kind = ClientSession
        if plan.round_kind.exchanges_models:
            kind = QuaflSession
        elif privacy_of(plan).noise_at_site:
            kind = ChargedSession
        return kind(plan, settings_for(plan, self.settings), self.environment, loading)

    @contextlib.contextmanager
    def _escalating(self, site: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.environment.escalate(site, error)
            raise

    def _excuse(self, site: str, error: Exception) -> Reply:
        if isinstance(error, NeedsModel | NeedsPlan | StaleKeys):
            return Reply(Status.NEEDS_MODEL if isinstance(error, NeedsModel) else Status.NEEDS_PLAN)
        reply = self._told(error)
        if isinstance(error, Unapproved):  # which the log has told of already
            return reply
        if not isinstance(error, UmbelError):
            if not self._failures.add(f"{site} failed.", error):
                logger.error("%s failed again: %r", site, error)
        elif self.environment.has_operator or str(error) not in reply.reason:  # a simulation shows the reason anyway
            logger.warning("%s: %s", site, error)
        if isinstance(error, Voided):
            return replace(reply, terms=Terms(gaps=Gap.VOID).encode())
        return reply

    def _told(self, error: Exception) -> Reply:
        """Return what the server may know of an error: a code, or a refusal that rests on nothing of the data."""
        if isinstance(error, Refusal):
            return Reply.problem(Status.REFUSED, str(error))
        if isinstance(error, Violation):
            return Reply.problem(Status.REFUSED, printable(f"secure aggregation: {error}"))
        if isinstance(error, LedgerError):
            return Reply.problem(Status.REFUSED, "its privacy ledger is corrupt or lost, so it has stopped")
        for kind, failure in _FAILURES.items():
            if isinstance(error, kind):
                return Reply.failed(failure)
        if self.plan and "errors" in privacy_of(self.plan).leaves_site and isinstance(error, UsageError):
            return Reply.failed(error.failure if isinstance(error, DataError) else Failure.DATA)
        return Reply.failed(Failure.OTHER)


def _same_training(request: Request) -> tuple[bytes, int, bytes] | None:
    """Return a key that is equal for requests to train from the same weights: the plan, the round and the model."""
    try:
        instruction = _read(request.instruction)
    except WireError:
        return None
    return (instruction.plan, instruction.round, instruction.model) if instruction.action is Action.TRAIN else None
