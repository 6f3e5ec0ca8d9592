"""The disclosure gate, through which every reply of a site leaves. Nothing else at a site builds a reply."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from umbel.client.environment import Environment
from umbel.client.failures import FailureLog
from umbel.client.policy.approvals import Unapproved
from umbel.client.policy.refusal import NeedsPlan, Refusal, Voided
from umbel.client.receiver import NeedsModel
from umbel.client.records.sent_values import describe_parts
from umbel.client.records.store import Ahead, StorageError
from umbel.client.request import SiteRequest
from umbel.client.settings import Policy
from umbel.common.errors import UmbelError, UsageError, WireError
from umbel.common.failures import DataError, Failure
from umbel.common.round import Answer, AnswerPart, Contribution, Declined, Query
from umbel.common.wire.binary import Bytes, Reader, varint
from umbel.common.wire.frames import Reply, Status, printable
from umbel.common.wire.tensors import encode_tensors
from umbel.privacy.disclosure import Disclosure
from umbel.privacy.ledger import LedgerError
from umbel.privacy.secure_sum.keys import Violation
from umbel.privacy.secure_sum.participant import StaleKeys, Unrepeatable
from umbel.privacy.terms import Gap, Terms
from umbel.training.job import Diverged

logger = logging.getLogger(__name__)

# The errors that the protocol has a reply for. Any other error stops a simulation, so that the user sees the bug.
_OF_A_SUM = (Violation, StaleKeys, Unrepeatable)
FORESEEN = (Declined, Refusal, LedgerError, WireError, NeedsModel, NeedsPlan, Diverged, Unapproved, *_OF_A_SUM)
# The code that a site sends for each kind of error whose cause reveals nothing about the site's data.
_FAILURES: dict[type[Exception], Failure] = {
    Unapproved: Failure.AWAITS_APPROVAL,
    StorageError: Failure.STORAGE,
    Ahead: Failure.AHEAD,
    WireError: Failure.INSTRUCTION,
    Unrepeatable: Failure.UNREPEATABLE,
    Diverged: Failure.DIVERGED,  # a single provider's divergence never gets this far
}


def unrecorded(failure: Failure) -> bytes:
    """Return a reply with only a failure's code, for a site that has failed before it could write an audit line."""
    return Reply.failed(failure).encode()


class Gate:
    """Builds every reply of a site, so that the site's policy is enforced in one place.

    A reply holds the declared parts of an answer that the site may disclose, a refusal, or a code from a fixed list.

    Args:
        policy: The site's own policy.
        environment: Keeps the audit log at a real site, and stops a simulation at an unforeseen error.
    """

    def __init__(self, policy: Policy, environment: Environment) -> None:
        self._policy = policy
        self._environment = environment
        self._failures = FailureLog()

    def release(self, request: SiteRequest, work: Callable[[SiteRequest], Answer]) -> bytes:
        """Call `work` to answer a request, record the reply in the audit log, and return the reply's bytes.

        If `work` raises, the reply is a refusal or a failure's code. Only a simulation lets unforeseen errors through.
        """
        try:
            with request.until_sent:
                answer = work(request)
                raw = self._encode(request, answer)
                self._environment.keep_values(request, raw)
                if answer.save:
                    answer.save(raw)
        except Exception as error:
            if not isinstance(error, FORESEEN):
                self._environment.escalate(request.site, error)
            answer = Answer(reply := self._error_reply(request, error))
            raw = reply.encode()
        self._environment.audit(request, answer, raw)
        return raw

    def _encode(self, request: SiteRequest, answer: Answer) -> bytes:
        """Return the reply with as much of the answer as may leave, masked if the server asks for a secure sum."""
        content = answer.content
        if (query := request.query) is None:  # no query has run: the site repeats a refusal that this gate has built
            assert isinstance(content, Reply)
            return content.encode()
        disclosure = request.run.disclosure if request.run else Disclosure(self._policy, None)
        in_sum = request.masking is not None
        metrics = {name: value for name, value in content.metrics.items() if _passes(query, name, disclosure, in_sum)}
        count = AnswerPart((query.count_fact,), adds=True)
        header = Reply(
            examples=content.examples if disclosure.passes(count, within_sum=False) else query.hidden_count,
            metrics={} if in_sum else metrics,
            terms=answer.terms,
        )
        if isinstance(content, Reply):
            if in_sum:  # a second, different input under the same masks would reveal the difference of the two
                request.values = {"metrics": {}, "parts": {"stored_reply": "its values were not kept"}}
                return header.encode(content.payload)
            content = Contribution([request.site], _stored_parts(query, content.payload))
        parts = _allowed_parts(query, content, disclosure, in_sum)
        content.parts = {}  # or a large update would be held twice while the reply is stored
        if self._environment.has_operator:
            described = describe_parts(query, parts)
            request.values = {"metrics": metrics if in_sum else {}, "parts": described, "legend": answer.legend}
        if not in_sum:
            return header.encode(*_pieces(query, parts))
        assert request.run is not None
        if answer.summands:
            summands = answer.summands(replace(content, parts=parts, metrics=metrics))
        else:
            summands = {name: tensor for part in parts.values() for name, tensor in part.items()}
        return header.encode(request.run.masks.apply(request, summands))

    def _error_reply(self, request: SiteRequest, error: Exception) -> Reply:
        """Log an error for the site's operator, and return what the server may know of it."""
        if isinstance(error, Declined):
            return Reply.failed(error.code) if isinstance(error.code, Failure) else Reply(error.code)
        if isinstance(error, NeedsModel | NeedsPlan | StaleKeys):
            return Reply(Status.NEEDS_MODEL if isinstance(error, NeedsModel) else Status.NEEDS_PLAN)
        reply = self._code_or_refusal(request, error)
        if isinstance(error, Unapproved):  # the log has told of the pending request already
            return reply
        if not isinstance(error, UmbelError):
            if not self._failures.add(f"{request.site} failed.", error):
                logger.error("%s failed again: %r", request.site, error)
        elif self._environment.has_operator or str(error) not in reply.reason:  # a simulation shows the reason anyway
            logger.warning("%s: %s", request.site, error, extra={"code": error.code})
        if isinstance(error, Voided):
            return replace(reply, terms=Terms(gaps=Gap.VOID).encode())
        return reply

    def _code_or_refusal(self, request: SiteRequest, error: Exception) -> Reply:
        """Return the reply for an error: a failure's code, or a refusal whose text depends on no data."""
        if isinstance(error, Refusal):
            return Reply.problem(Status.REFUSED, str(error))
        if isinstance(error, Violation):
            return Reply.problem(Status.REFUSED, printable(f"secure aggregation: {error}"))
        if isinstance(error, LedgerError):
            return Reply.problem(Status.REFUSED, "its privacy ledger is corrupt or lost, so it has stopped")
        for kind, failure in _FAILURES.items():
            if isinstance(error, kind):
                return Reply.failed(failure)
        if isinstance(error, UsageError) and Disclosure(self._policy, request.plan).allows("errors"):
            return Reply.failed(error.failure if isinstance(error, DataError) else Failure.DATA)
        return Reply.failed(Failure.OTHER)


def _passes(query: type[Query], metric: str, disclosure: Disclosure, in_sum: bool) -> bool:
    """Return whether the named metric of a query's answer may leave the site."""
    if query.metrics is None:
        return False
    fact = query.metric_facts.get(metric)
    return disclosure.passes(query.metrics._replace(discloses=(fact,)) if fact else query.metrics, within_sum=in_sum)


def _stored_parts(query: type[Query], payload: Bytes) -> dict[str, Bytes]:
    """Split a stored reply's payload into its named parts, so that the site's current policy can check them again.

    Only optional parts carry a length, so all the remaining bytes are returned as the last required part.
    """
    reader = Reader(payload)
    parts: dict[str, Bytes] = {name: reader.sized() for name, part in query.parts.items() if part.optional}
    required = [name for name in query.parts if name not in parts]
    return parts | dict.fromkeys(required[-1:], reader.take(len(reader)))


def _allowed_parts(query: type[Query], content: Contribution, disclosure: Disclosure, in_sum: bool) -> dict[str, Any]:
    """Return the named parts of an answer that the site's policy lets it send, in the query's order.

    A forbidden part raises a refusal if it is required. Otherwise it is left out, or is zeros in a secure sum.
    """
    if undeclared := content.parts.keys() - query.parts.keys():
        raise UmbelError(f"{query.__name__} doesn't declare the part {min(undeclared)!r}.", code="undeclared-part")
    allowed = {}
    for name, declared in query.parts.items():
        if (value := content.parts.get(name)) is None:
            continue
        if disclosure.passes(declared, within_sum=in_sum):
            allowed[name] = value
        elif not declared.optional:
            reason = f"policy: this site doesn't send the part {name!r} of a {query.action.name} answer this way"
            raise Refusal(reason, code="part-withheld")
        elif in_sum:
            allowed[name] = {key: torch.zeros_like(tensor) for key, tensor in value.items()}
    return allowed


def _pieces(query: type[Query], parts: dict[str, Any]) -> list[Bytes]:
    """Serialise an answer's named parts for a reply that doesn't go through secure aggregation.

    An optional part is preceded by its length, which is 0 if the site withholds it.
    """
    pieces: list[Bytes] = []
    for name, declared in query.parts.items():
        value = parts.get(name, b"")
        raw = encode_tensors(value) if isinstance(value, dict) else value
        pieces += [varint(len(raw)), raw] if declared.optional else [raw]
    return pieces
