"""A site's side of the secure sum, for any query: its keys, its protocol messages and the masking of an answer."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from filelock import FileLock

from umbel.client.policy.refusal import Refusal
from umbel.client.records.store import storage_errors
from umbel.client.settings import RuntimeSettings
from umbel.common.config.schema import Plan
from umbel.common.round import Summands
from umbel.common.storage.files import make_folder, safe_name
from umbel.common.wire.binary import Reader
from umbel.privacy.admission import own_thresholds, pinned_roster
from umbel.privacy.secure_sum.fixed_point import to_residues
from umbel.privacy.secure_sum.keys import own_identity, public_bytes, read_identity
from umbel.privacy.secure_sum.messages import read_round_keys
from umbel.privacy.secure_sum.participant import InputRequest, Participant
from umbel.privacy.secure_sum.roster import IdentityRoster

if TYPE_CHECKING:
    from umbel.client.request import SiteRequest

_NO_SUM = "that instruction is for secure aggregation, and this run has none"


def identity_of(site: str, settings: RuntimeSettings, roster: IdentityRoster | None) -> Ed25519PrivateKey:
    """Return the site's signing key: the one from `umbel provision` if the roster lists that, or else a local one."""
    if roster and site in roster.provisioned and settings.provisioned_identity_path:
        return read_identity(settings.provisioned_identity_path)
    return own_identity(settings.state_path, site)


class NoMasks:
    """A site's side of a run without secure aggregation. It masks nothing, and refuses the secure sum's steps."""

    def introduction(self, site: str) -> dict[str, Any]:
        """Return what a site announces for secure aggregation on joining, such as its public keys, or else {}."""
        return {}

    def open(self, request: "SiteRequest") -> None:
        """Under secure aggregation, move the round's keys and the sum's parameters from the body into the request."""

    def check(self, request: "SiteRequest") -> None:
        """Under secure aggregation, check the keys that the server relays, before any privacy budget is spent."""

    def apply(self, request: "SiteRequest", summands: Summands) -> bytes:
        """Return the site's input to secure aggregation, as masked integers. A run without it refuses."""
        raise Refusal(_NO_SUM, code="no-secure-sum")

    def participant(self, site: str, *, among_all: bool) -> AbstractContextManager[Participant]:
        """Lock the site's secure-aggregation state, and give the object that answers the protocol's steps.

        `among_all` says that the sum is over all the run's sites, and not only a round's. That sets its thresholds.
        """
        raise Refusal(_NO_SUM, code="no-secure-sum")


class Masks(NoMasks):
    """A site's side of a run with secure aggregation. It checks the server's round keys, and masks answers."""

    def __init__(self, plan: Plan, settings: RuntimeSettings) -> None:
        self._plan = plan
        self._settings = settings

    def introduction(self, site: str) -> dict[str, Any]:
        policy = self._settings.policy
        with self.participant(site, among_all=False) as participant:
            fields = {"signed_keys": participant.signed_keys().encode().hex(), "demands_sum": policy.secure_aggregation}
        if roster := pinned_roster(policy):
            fields |= {"roster": roster.fingerprint, "roster_provisioned": bool(roster.provisioned)}
        return fields

    def open(self, request: "SiteRequest") -> None:
        envelope = request.open_envelope()
        reader = Reader(envelope.parts)
        shown = [envelope.model, envelope.parts]
        request.masking = InputRequest(request.instruction, envelope.epoch, read_round_keys(reader), shown)
        request.sum_parameters = reader.take(len(reader))

    def check(self, request: "SiteRequest") -> None:
        assert request.masking is not None
        with self._participant_for(request) as participant:
            participant.check_input(request.masking)

    def apply(self, request: "SiteRequest", summands: Summands) -> bytes:
        assert request.masking is not None
        with self._participant_for(request) as participant:
            return participant.mask(request.masking, to_residues(summands))

    @contextmanager
    def participant(self, site: str, *, among_all: bool) -> Iterator[Participant]:
        settings = self._settings
        roster = pinned_roster(settings.policy)
        identity = identity_of(site, settings, roster)
        if roster and not roster.lists(site, public_bytes(identity)):
            raise Refusal("policy.roster_path: its own roster lacks this site, or has another key for it")
        limits = own_thresholds(self._plan, settings.policy, roster, among_all=among_all)
        path = settings.state_path / "runs" / self._plan.run / f"{safe_name(site)}.secure"
        with storage_errors():
            make_folder(path.parent)
            with FileLock(path.with_suffix(".lock")):
                yield Participant(site, identity, path, run=self._plan.run, thresholds=limits, roster=roster)

    def _participant_for(self, request: "SiteRequest") -> AbstractContextManager[Participant]:
        """Open the site's end of the secure aggregation protocol, with the thresholds that this request's sum needs.

        They differ between a sum over all sites and one over a round's. Keys made under other thresholds are rejected.
        """
        assert request.query is not None
        return self.participant(request.site, among_all=request.query.summed == "all")
