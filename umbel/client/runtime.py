"""Turning instructions' bytes into replies' bytes, for one site at a hospital or for many in a simulation."""

import contextlib
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from umbel import assembly
from umbel.client.environment import Environment
from umbel.client.gate import FORESEEN, Gate
from umbel.client.host import Host
from umbel.client.policy.strict import require_listed_action
from umbel.client.policy.timing import Stopwatch
from umbel.client.records.adapted import Adapted
from umbel.client.request import Request, SiteRequest, read_instruction
from umbel.client.session import SiteLearner
from umbel.client.settings import RuntimeSettings
from umbel.common.errors import WireError, describe
from umbel.common.failures import Failure
from umbel.common.partial_sum import SiteReply
from umbel.common.round import Answer, Declined
from umbel.common.storage.files import PendingSyncs
from umbel.common.wire.frames import Action, Reply, Status, kind_of
from umbel.queries.adapt import adapt_for_own_use

logger = logging.getLogger(__name__)

_BEFORE_WORK = (Action.JOIN, Action.REJOIN, Action.POLL)


class ClientRuntime:
    """Answers the server's messages for one or more sites, with only as much as the sites' policy lets leave.

    Args:
        settings: The sites' own settings, with their policy.
        environment: Whether the sites are real or simulated. The default is a real site without an audit log.
    """

    def __init__(self, settings: RuntimeSettings, environment: Environment | None = None) -> None:
        self.settings = settings
        self.environment = environment or Environment(settings)
        self._host = Host(settings, self.environment)
        self._gate = Gate(settings.policy, self.environment)
        self._refused = b"", b""  # if a real site has refused some work: the plan's digest, and the reply

    def answer(self, messages: Iterable[Request]) -> Iterator[bytes]:
        """Yield an encoded reply to each of the server's messages, in order. An error becomes a reply too."""
        return (self._reply(SiteRequest(self._host, message)) for message in messages)

    def answer_together(self, messages: Iterable[Request]) -> Iterator[SiteReply]:
        """Yield the replies of simulated sites, in order. Those that start from the same weights train together.

        An unforeseen error is raised as `SiteCrash`.
        """
        for training, group in itertools.groupby(messages, _same_training):
            alike = list(group)
            learner = self._learner(alike[0]) if training and len(alike) > 1 else None
            if learner is None:
                yield from map(SiteReply, self.answer(alike))
            else:
                yield from self._reply_together(learner, alike)

    def decline(self, message: Request, failure: Failure) -> bytes:
        """Return a reply with only an error code, for a site that can't work at all, as when site.toml is invalid."""

        def work(_: SiteRequest) -> Answer:
            raise Declined(failure)

        return self._gate.release(SiteRequest(self._host, message), work)

    def adapt_waiting(self, site: str) -> list[Path]:
        """Run the fine-tuning requests that the site has stored for its operator, and return the results' folders."""
        folders = []
        for path in Adapted.waiting(self.settings.state_path, site):
            try:
                instruction, body = Adapted.read_request(path)
                request = SiteRequest(self._host, Request(site, instruction.encode(), body))
                if adapt_for_own_use(assembly.open_session(request.admitted(), self.environment, Stopwatch()), request):
                    folders.append(path.parent)
                path.unlink()
            except Exception as error:  # a server wrote the request, and one bad one must not hold up the others
                message = "%s can't be run: %s. Delete it if it is not wanted."
                logger.error(message, path, describe(error), extra={"code": "bad-adapt-request"})
        return folders

    def close(self) -> None:
        self._host.close()

    def _reply(self, request: SiteRequest) -> bytes:
        raw = self._gate.release(request, self._work)
        if self.environment.has_operator and request.query and request.instruction.action not in _BEFORE_WORK:
            self._refused = (request.instruction.plan, raw) if kind_of(raw) == Status.REFUSED else (b"", b"")
        return raw

    def _work(self, request: SiteRequest) -> Answer:
        """Find the query for the instruction's action, check any secure sum's keys, and return the query's answer."""
        instruction = request.instruction
        if instruction.action is Action.REJOIN and self._refused[0] == instruction.plan:
            return Answer(Reply.decode(self._refused[1]))  # the site's file is as it was, so the refusal stands
        if self.settings.policy.strict:
            require_listed_action(instruction.action)
        request.query = query = assembly.query_for(request)
        if query.summed:
            masks = request.admitted().masks
            masks.open(request)
            masks.check(request)
        return query.answer(request)

    def _learner(self, message: Request) -> SiteLearner | None:
        """Return the object that trains the sites of this message's run, or None after an expected error.

        Such an error, a refusal for example, comes up again when each site answers, and is reported then.
        """
        with self._escalating(message.site), contextlib.suppress(*FORESEEN):
            return SiteRequest(self._host, message).session().learner
        return None

    def _reply_together(self, learner: SiteLearner, messages: Sequence[Request]) -> Iterator[SiteReply]:
        """Yield the replies of several simulated sites that train from the same weights.

        The round can't end without the last reply, so only that one waits until all the sites' states are durable.
        """
        syncs = PendingSyncs()

        def release(request: SiteRequest) -> bytes:
            with syncs.collecting():
                raw = self._reply(request)
            if request.message is messages[-1]:
                syncs.settle()
            return raw

        with self._escalating(f"One of {len(messages)} sites that trained together"):
            yield from learner.answer_together([SiteRequest(self._host, each) for each in messages], release)

    @contextlib.contextmanager
    def _escalating(self, site: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.environment.escalate(site, error)
            raise


def _same_training(message: Request) -> tuple[bytes, int, bytes] | None:
    """Return a key that is equal for instructions to train from the same weights, and None for any other."""
    try:
        instruction = read_instruction(message.instruction)
    except WireError:
        return None
    return (instruction.plan, instruction.round, instruction.model) if instruction.action is Action.TRAIN else None
