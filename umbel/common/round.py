"""The types through which the server asks the sites for something and combines their answers.

    server   choose sites -> ask(Query) ................................................ Sum -> finish -> checkpoint
    site                     admit -> pay -> answer -> Stages -> disclosure gate -> reply

Training, evaluation, statistics, adaptation and the delivery of a model are all queries, in umbel/queries/.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol, TypeVar

from torch import Tensor

from umbel.common.failures import Failure
from umbel.common.wire.binary import Reader
from umbel.common.wire.broadcast import Broadcast
from umbel.common.wire.details import Introduction
from umbel.common.wire.frames import NO_TOKEN, Action, Reply, Status

if TYPE_CHECKING:
    from umbel.client.request import SiteRequest

# What a piece of a reply can tell the server about a site. docs/what-leaves.md describes each one.
Fact = Literal[
    "settings",  # nothing of the data: the site's name, its keys and its policy
    "update",
    "presence",  # whether the site has any training data
    "examples",  # its number of training examples
    "loss",
    "cosine",
    "clip",  # the adaptive clipping bound that its earlier noised releases have led to
    "buffers",
    "parts",  # the tensors that an algorithm or a user's query declares
    "errors",  # which kind of fault its data has
    "evaluation",
    "scored_examples",  # the number of examples behind an evaluation
    "adaptation",
    "statistics",
]


@dataclass(frozen=True)
class Member:
    """The server's record of one site in a run.

    Attributes:
        name: The site's name.
        node: The site's address in the transport.
        connected_at: When the site's SuperNode last connected. It is empty for a simulated site.
        initial: The digest of the weights that the site built from the run's seed.
        introduction: What the site said about itself when it joined.
        examples: The site's number of training examples, or 1 if it doesn't tell that.
    """

    name: str
    node: int
    connected_at: str
    initial: bytes = b""
    introduction: Introduction = field(default_factory=Introduction)
    examples: int = 1


class Question(NamedTuple):
    """The data that the server sends one site with a request, such as the model to train.

    Attributes:
        body: The bytes, usually a model or compressed changes to the one that the site holds.
        digest: The digest of the body's contents, which the site checks.
        accepted: The id of the site's last update that the server used. The site resumes from its state after it.
        whole: Gives the body with the whole model in it, for a site that can't apply the changes.
    """

    body: bytes = b""
    digest: bytes = NO_TOKEN
    accepted: bytes = NO_TOKEN
    whole: Callable[[], bytes] | None = None


def enclosure(parts: bytes, epoch: int = 0) -> Callable[[Question], Question]:
    """Return a function that attaches extra data, `parts`, to a message for a site by wrapping it in a `Broadcast`.

    Sites that get the same message share one wrapped copy.
    """
    envelope = cache(lambda digest: Broadcast(model=digest, epoch=epoch, parts=parts))
    wrap = cache(lambda digest, body: envelope(digest).wrap(body))

    def enclose(question: Question) -> Question:
        body, digest, accepted, whole = question
        wrapped_whole = None if whole is None else lambda: wrap(digest, whole())
        return Question(wrap(digest, body), envelope(digest).digest, accepted, wrapped_whole)

    return enclose


class AnswerPart(NamedTuple):
    """Declares one piece of a site's reply, such as its model update, so that the site can decide whether it may leave.

    Attributes:
        discloses: What the part tells. It leaves a site only if the site may disclose all of these facts.
        adds: Whether the sites' values add up. Under secure aggregation such a part leaves only inside a masked sum.
        optional: Whether the answer can go without the part. A required part that may not leave stops the answer.
    """

    discloses: tuple[Fact, ...]
    adds: bool = False
    optional: bool = False


class Integers(NamedTuple):
    """A vector of integers that a secure sum adds modulo 2**bits."""

    values: Tensor
    bits: int


Summands = Mapping[str, Tensor | Integers]


@dataclass
class Contribution:
    """One site's answer to a query or, once a secure sum is unmasked, the total of several sites' answers.

    Attributes:
        sites: The names of the sites that it comes from.
        parts: The values of the parts that the query declares. At a site each is bytes, or a dict of named tensors.
        examples: The number of examples behind it.
        metrics: Named numbers, such as the training loss.
    """

    sites: Sequence[str]
    parts: dict[str, Any] = field(default_factory=dict)
    examples: int = 0
    metrics: dict[str, float] = field(default_factory=dict)


Work = TypeVar("Work")
# One step of the work on some sites' contributions, such as compression. Its argument has those, and the sites' states.
Stage = Callable[[Work], None]


class Sum(Protocol):
    """The server's interface for combining the sites' answers to one request, in the order of the sites' names."""

    def add(self, contribution: Contribution) -> None:
        """Add a site's answer, or an unmasked total of several. If invalid, raise `WireError` and keep nothing."""


class MergingSum(ABC):
    """A `Sum` that may be able to take a simulation's partial sums in place of each site's update."""

    @property
    @abstractmethod
    def can_merge(self) -> bool:
        """Whether this round's result depends on the updates only through their sum. A median's, for one, doesn't."""


class Gathered(dict[str, Contribution]):
    """Collects the sites' answers in a dict by site name, for a request whose answers are not added up."""

    def add(self, contribution: Contribution) -> None:
        self[contribution.sites[0]] = contribution


class Total:
    """Adds up the sites' answers, which are named tensors, by name. Floating-point tensors are added in float64."""

    def __init__(self) -> None:
        self.sites: list[str] = []
        self.tensors: dict[str, Tensor] = {}

    def add(self, contribution: Contribution) -> None:
        self.sites += contribution.sites
        for part in contribution.parts.values():
            for name, tensor in part.items():
                wide = tensor.double() if tensor.is_floating_point() else tensor
                self.tensors[name] = self.tensors[name] + wide if name in self.tensors else wide


@dataclass
class Answer:
    """A site's answer to the server, before the site's disclosure gate removes whatever may not leave the site.

    Attributes:
        content: The contribution, or the stored reply if the site has answered this very instruction before.
        save: Stores the site's next state with the encoded reply. The gate calls it before the reply leaves.
        summands: Turns the contribution into the numbers of a secure sum. By default those are the parts that add.
        terms: The privacy settings that the site says it enforces, if it adds the differential privacy noise itself.
        noised: Whether the answer carries differential privacy noise that the site drew in secret.
        voids: Why sending the answer invalidates the epsilon in the site's privacy ledger, if it does.
        legend: What the answer's numbers stand for, for the site's own record of what it sent. It never leaves.
    """

    content: Contribution | Reply
    save: Callable[[bytes], None] | None = None
    summands: Callable[[Contribution], Summands] | None = None
    terms: bytes = b""
    noised: bool = False
    voids: str = ""
    legend: Mapping[str, Any] = field(default_factory=dict)


class Declined(Exception):
    """Raised at a site to answer the server with only a `Status` or `Failure` code, which quotes none of its data."""

    def __init__(self, code: Status | Failure) -> None:
        self.code = code


class AskAgain(Exception):
    """Raised at the server while a reply is read, to have the same site asked once more."""


class Query(ABC):
    """The base class of the requests that the server makes of sites, such as to train or to evaluate.

    An instance runs at the server, and only the class method `answer` at a site. There the disclosure gate removes from
    the answer what the site may not reveal. Users write the simpler `umbel.Query`, which queries/own.py adapts to this.

    Attributes:
        action: The code of the instruction that carries the question.
        parts: The parts of an answer, in the order in which they travel. The gate sends no other.
        metrics: What an answer's metrics reveal about the site. With None the gate sends no metric.
        metric_facts: What single metrics reveal, by name, where that differs from `metrics`.
        count_fact: What an answer's count of examples reveals.
        hidden_count: The count of examples that is sent in place of one that may not leave.
        summed: The sites whose answers are masked together under secure aggregation: those of a round's cohort, or
            all the sites of the run. With None the answer is never masked, so it goes without its parts that add.
        needs_every_site: Whether a total that lacks a site is of no use. A secure sum is then not unmasked without all,
            since the difference from the same sum with all would be the missing site's own answer.
        statuses: The statuses of the replies that `read` takes. Any other counts as a site's failure.
        failure_event: The kind of event that the run logs for a site that fails, if it logs one.
        in_order: Whether the `Sum` needs the replies in the order of the sites' names, and not as they arrive.
        round: The round that the question belongs to, or 0.
    """

    action: ClassVar[Action]
    parts: ClassVar[Mapping[str, AnswerPart]] = {}
    metrics: ClassVar[AnswerPart | None] = None
    metric_facts: ClassVar[Mapping[str, Fact]] = {}
    count_fact: ClassVar[Fact] = "examples"
    hidden_count: ClassVar[int] = 0
    summed: ClassVar[Literal["cohort", "all"] | None] = None
    needs_every_site: ClassVar[bool] = False
    statuses: ClassVar[tuple[Status, ...]] = (Status.OK,)
    failure_event: Literal["set aside", "unscored", "undelivered"] | None = None
    in_order: ClassVar[bool] = True
    round: int = 0

    def question(self, site: Member) -> Question:
        """Return what the server sends to this site."""
        return Question()

    def pay(self, tokens: Mapping[str, bytes]) -> None:  # noqa: B027 (most queries are free)
        """Charge the run's privacy budget for a request before it goes out. `tokens` has each site's instruction id."""

    @classmethod
    @abstractmethod
    def answer(cls, request: "SiteRequest") -> Answer:
        """Work out a site's answer. This is the only method that runs at the site."""

    def read(self, site: Member, reply: Reply) -> Contribution:
        """Decode a site's untrusted reply where secure aggregation has not masked it, or raise `WireError`.

        By default the reply is only cut into the declared `parts`, each of which stays bytes.
        """
        reader = Reader(reply.payload)
        parts = {
            name: reader.sized() if part.optional else reader.take(len(reader)) for name, part in self.parts.items()
        }
        reader.finish()
        return Contribution([site.name], parts, reply.examples, dict(reply.metrics))

    def summands(self) -> Summands:
        """Return templates with the names, shapes and types of the tensors that sites add up by secure aggregation."""
        return {}

    def sum_parameters(self) -> bytes:
        """Return the encoded settings by which the sites turn their answers into numbers for secure aggregation."""
        return b""


class PlanQuery(Query):
    """A query whose question is the run's encoded settings, because a site may be asked it without having joined."""

    def __init__(self, plan: bytes) -> None:
        self._plan = plan

    def question(self, site: Member) -> Question:
        return Question(self._plan)
