"""One instruction at a site, from its arrival to its reply."""

from contextlib import ExitStack
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from umbel.client.masking import NoMasks
from umbel.client.settings import RuntimeSettings
from umbel.common.config.schema import Plan
from umbel.common.round import Query
from umbel.common.wire.binary import Bytes
from umbel.common.wire.broadcast import Broadcast
from umbel.common.wire.frames import Instruction
from umbel.privacy.disclosure import Disclosure
from umbel.privacy.secure_sum.participant import InputRequest

if TYPE_CHECKING:
    from umbel.client.host import Host
    from umbel.client.session import SiteSession

read_instruction = lru_cache(1024)(Instruction.decode)  # a round's sites mostly get the same bytes


class Request(NamedTuple):
    """One message for one site, still in bytes.

    Attributes:
        steps: The local steps that a simulated QuAFL site has had time for.
        summed: Whether a simulated site's update may go into its worker's partial sum, in place of its reply.
    """

    site: str
    instruction: bytes
    body: bytes
    steps: int = 0
    summed: bool = False


class AdmittedRun(NamedTuple):
    """A run that the site's policy and its operator have let in.

    Attributes:
        plan: The run's settings as the site follows them.
        settings: The site's own settings for the data set that the run names.
        disclosure: What may leave the site in this run.
        masks: The site's side of the secure sum, if the run has one.
        has_solver: Whether a solver fits the model, so that an instruction to train asks for its sums.
    """

    plan: Plan
    settings: RuntimeSettings
    disclosure: Disclosure
    masks: NoMasks
    has_solver: bool = False


class SiteRequest:
    """One message from the server while a site works on it, with access to the site's run, model and data.

    Attributes:
        site: The name of the site that is asked.
        body: The message's payload, less the headers that `open_envelope` has taken off.
        query: The class that answers this kind of message, once it is known.
        plan: The run's settings, as soon as they have been read, even if the site then refuses them.
        run: The run, once the site's policy has accepted it.
        masking: The round's keys, if the answer must go through secure aggregation.
        sum_parameters: What the server says about the form of the numbers in that secure sum.
        values: At a real site, what the gate has let into the reply, in a form that the operator can read.
        values_file: The name under which the site has stored those values.
        until_sent: Holds locks and handlers until the reply is encoded and the site's state is saved.
    """

    def __init__(self, host: "Host", message: Request) -> None:
        self.host = host
        self.message = message
        self.site = message.site
        self.steps = message.steps
        self.body: Bytes = message.body
        self.query: type[Query] | None = None
        self.plan: Plan | None = None
        self.run: AdmittedRun | None = None
        self.masking: InputRequest | None = None
        self.sum_parameters: Bytes = b""
        self.values: dict[str, Any] = {}
        self.values_file = ""
        self.until_sent = ExitStack()

    @cached_property
    def instruction(self) -> Instruction:
        return read_instruction(self.message.instruction)

    @cached_property
    def digest(self) -> bytes:
        """The hash that the server has announced for the message's payload, against which the site checks it."""
        return self.instruction.model

    def admitted(self) -> AdmittedRun:
        """Return the run that the instruction belongs to, without reading any data. Raise if the site refuses it."""
        return self.run or self.host.admit(self)

    def session(self) -> "SiteSession":
        """Return the run's model and data, which are loaded at the first request that needs them."""
        return self.host.session(self)

    def open_envelope(self) -> Broadcast:
        """Take the outermost header, such as a secure sum's keys, off the payload, check its hash, and return it."""
        envelope, self.body = Broadcast.unwrap(self.body, self.digest)
        self.digest = envelope.model
        return envelope
