"""A site's update under secure aggregation: it leaves only as masked integers, with all that goes beside it."""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from filelock import FileLock
from torch import Tensor

from umbel.client.policy.identity import identity_of, own_thresholds, pinned_roster
from umbel.client.policy.refusal import Refusal
from umbel.client.receiver import Received, Summed
from umbel.client.records.store import storage_errors
from umbel.client.settings import RuntimeSettings
from umbel.client.update import ClientUpdate, Compressed, Extras
from umbel.client.work import SiteWork
from umbel.common.codecs import CodecContext
from umbel.common.config.schema import Plan
from umbel.common.model.buffers import buffer_changes
from umbel.common.storage.files import make_folder, safe_name
from umbel.common.wire.binary import Bytes, Reader
from umbel.common.wire.broadcast import Broadcast
from umbel.common.wire.frames import STEPS, Action, Instruction, Reply
from umbel.privacy.secure_sum.keys import public_bytes
from umbel.privacy.secure_sum.masks import Residues
from umbel.privacy.secure_sum.numbers import Format, OutOfRange, site_input, spoiled_input, to_integers
from umbel.privacy.secure_sum.participant import InputRequest, Participant
from umbel.tasks.summands import Others, Summands, SumRequest

logger = logging.getLogger(__name__)

_FINE_BITS = 24  # from here on, the bias of rounding to the nearest step is below that of float32


class SecureUpdate(ClientUpdate):
    """Takes a site through the protocol's steps, and puts its update into the sum."""

    def _prepare(self) -> None:
        self._summands = Summands(self._context, weighted=self._plan.weighting == "examples")

    def details(self, site: str) -> dict[str, Any]:
        with self._participant(site) as participant:
            card = participant.signed_keys()
        roster = pinned_roster(self._settings.policy)
        details = {"card": card.encode().hex(), "demands_sum": self._settings.policy.secure_aggregation}
        if roster:
            details |= {"roster": roster.fingerprint, "roster_provisioned": bool(roster.provisioned)}
        return details

    def protocol_step(self, site: str, instruction: Instruction, body: bytes) -> Reply:
        with self._participant(site) as participant:
            steps = {
                Action.KIT: participant.round_keys,
                Action.AGREE: participant.agree,
                Action.UNMASK: participant.unmask,
            }
            return Reply(payload=steps[instruction.action](instruction, body))

    def check(self, site: str, instruction: Instruction, body: bytes) -> None:
        with self._participant(site) as participant:
            participant.check_input(self._open(instruction, body)[1])

    def receive(self, instruction: Instruction, body: Bytes, held: Tensor | None) -> Received:
        request, masking, model, inner = self._open(instruction, body)
        received = super().receive(dataclasses.replace(instruction, model=model), inner, held)
        mapping = self._summands.round_map(received.round, received.weights, request.shared)
        return dataclasses.replace(received, summed=Summed(mapping, request.format, masking))

    def _open(self, instruction: Instruction, body: Bytes) -> tuple[SumRequest, InputRequest, bytes, Bytes]:
        """Return what the envelope asks of the sum and of the masks, the digest of what is in it, and that."""
        envelope, inner = Broadcast.unwrap(body, instruction.model)
        request = self._summands.read_request(envelope.parts)
        masking = InputRequest(instruction, envelope.epoch, request.kits, [envelope.model, envelope.parts])
        return request, masking, envelope.model, inner

    def _compress(self, work: SiteWork, target: Tensor, message: Callable[[], CodecContext]) -> Compressed:
        assert work.sent.summed is not None
        mapping, used, _ = work.sent.summed
        context = self._context
        if context.privacy.shares_noise:  # these are the integers already, and they tell of no update alone
            return Compressed(target, None)
        scale = self._weight(work) / used.step
        unbiased = used.bits < _FINE_BITS and not context.uplink.feeds_back
        try:
            values = mapping.rotate(mapping.project(target)).mul_(scale)
            integers = to_integers(values, message().generator if unbiased else None)
        except OutOfRange:
            return Compressed(b"", target)
        if not (context.uplink.codec.lossy or context.algorithm.updates_client or context.algorithm.reads_updates):
            return Compressed(integers, target)
        return Compressed(integers, mapping.lift(mapping.unrotate(integers.double().div_(scale))))

    def _reply(self, work: SiteWork, compressed: Compressed, extras: Extras) -> Reply:
        assert work.sent.summed is not None
        context = self._context
        weights = work.sent.weights
        terms = {}
        if context.algorithm.reads_updates and compressed.decoded is not None:
            parts = context.algorithm.read_parts("uplink", Reader(extras.parts), weights.vector)
            server = context.server_round(self._plan.train, work.round, weights.vector)
            terms = context.algorithm.server_receive(
                compressed.decoded, parts, dataclasses.replace(server, site=work.site)
            )
        steps = {STEPS: work.trained.steps} if work.trained else {}
        others = Others(
            weight=self._weight(work),
            lost_state=work.base.lost and context.algorithm.algorithm.coupled_state,
            metrics=self._disclosure.metrics(extras.metrics | steps),
            buffer_changes=buffer_changes(extras.buffers, weights.buffers) if extras.buffers else None,
            terms=terms,
        )
        values = self._input(work.site, compressed.payload, work.sent.summed.format, others)
        with self._participant(work.site) as participant:
            return Reply(examples=1, payload=participant.mask(work.sent.summed.masking, values))

    def _input(self, site: str, integers: Bytes | Tensor, used: Format, others: Others) -> Residues:
        """Return what is masked. `integers` is no tensor if the update was out of range."""
        if isinstance(integers, Tensor):
            with suppress(OutOfRange):
                return site_input(integers, used.bits, self._summands.pack_others(others))
        logger.warning("%s has numbers that are too large for the secure sum, which spoils this round's.", site)
        return spoiled_input(self._summands.blocks(used))

    def _participant(self, site: str) -> AbstractContextManager[Participant]:
        return participant_of(self._plan, self._settings, site)


@contextmanager
def participant_of(plan: Plan, settings: RuntimeSettings, site: str) -> Iterator[Participant]:
    """Lock the site's record of a run's secure sums, and yield its side of the protocol."""
    roster = pinned_roster(settings.policy)
    identity = identity_of(site, settings, roster)
    if roster and not roster.lists(site, public_bytes(identity)):
        raise Refusal("policy.roster_path: its own roster lacks this site, or has another key for it")
    limits = own_thresholds(plan, settings.policy, roster)
    path = settings.state_path / "runs" / plan.run / f"{safe_name(site)}.secure"
    with storage_errors():
        make_folder(path.parent)
        with FileLock(path.with_suffix(".lock")):
            yield Participant(site, identity, path, run=plan.run, thresholds=limits, roster=roster)
