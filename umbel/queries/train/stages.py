"""The steps that a site's update goes through after local training, such as error feedback and compression.

`assembly` lists those that a run needs, in order. Each changes the `Contribution`, which is what the site will send
and whose part "update" starts as the clipped and noised change in the weights. A step may also set `work.next_state`.
"""

import math
from dataclasses import replace

from torch import Tensor

from umbel.client.site_work import SiteWork
from umbel.common.codecs.base import CodecContext, NotFinite, cosine
from umbel.common.errors import UmbelError, WireError
from umbel.common.model.buffers import buffer_changes
from umbel.common.round import Contribution
from umbel.common.seeding import seeded_globals
from umbel.common.wire.binary import Bytes, Reader, all_finite
from umbel.common.wire.frames import STEPS
from umbel.privacy.adaptive import CLIP
from umbel.privacy.secure_sum.numbers import OutOfRange, to_integers
from umbel.training.job import Diverged

_FINE_BITS = 24  # from here on, the bias of rounding to the nearest step is below that of float32


def report_training(contribution: Contribution, work: SiteWork) -> None:
    """Add the training metrics to what the site will send, with the round's adaptive clipping norm, if it has one."""
    if trained := work.trained:
        contribution.metrics |= trained.metrics
        # In the clear the server works the usual number of steps out from the count of examples.
        if work.round_map or trained.steps != work.session.plan.train.steps_for(work.examples):
            contribution.metrics[STEPS] = math.nan if trained.steps is None else trained.steps
    if work.privacy_state:
        work.next_state.privacy = work.privacy_state
        before = work.base.privacy or work.session.context.privacy.first_site_state()
        contribution.metrics[CLIP] = float(before[CLIP])


def play_attack(contribution: Contribution, work: SiteWork) -> None:
    """Corrupt the update with the experiment's attack, if this simulated site is one of the attackers."""
    attack = work.session.components.attack
    if attack and work.attack_round:
        with seeded_globals(work.session.plan.seed, work.round, work.site, "spoil", device=work.weights.device):
            spoiled = attack.spoil(contribution.parts["update"], work.attack_round)
        contribution.parts["update"] = attack.checked("spoil", spoiled, work.attack_round)
        if not all_finite(contribution.parts["update"]):
            raise Diverged("update")


def add_residual(contribution: Contribution, work: SiteWork) -> None:
    """Add what compression left out of the site's earlier updates, which is the first half of error feedback."""
    update = contribution.parts["update"]
    work.target = update if work.base.residual is None else update + work.base.residual


def encode(contribution: Contribution, work: SiteWork) -> None:
    """Encode the update with the uplink codec, and the model's buffers as bytes, in a run without a secure sum."""
    context = work.session.context
    channel = work.session.components.uplink
    if channel.is_dense:  # the commonest case needs no codec's context, and its bytes may be the update's own memory
        payload = context.layout.pack_vector(work.target)
        work.decoded = _decode(payload, work, _codec_context(work)) if context.algorithm.updates_client else work.target
    else:
        message = _codec_context(work)
        payload = channel.encode(work.target, message)
        needs_decoded = channel.codec.lossy or context.algorithm.updates_client
        work.decoded = _decode(payload, work, message) if needs_decoded else work.target
    contribution.parts["update"] = payload
    if work.trained and context.sends_buffers:
        contribution.parts["buffers"] = context.layout.pack_buffers(work.trained.buffers)


def quantise(contribution: Contribution, work: SiteWork) -> None:
    """Round the weighted update to the integers of a secure sum. If they would be too large, remove the update."""
    session = work.session
    mapping = work.round_map
    assert mapping is not None
    algorithm = session.context.algorithm
    channel = session.components.uplink
    if work.trained and work.trained.buffers and session.context.sends_buffers:
        contribution.parts["buffers"] = buffer_changes(work.trained.buffers, work.sent.weights.buffers)
    scale = work.weight / work.sum_format.step
    unbiased = work.sum_format.bits < _FINE_BITS and not channel.feeds_back
    work.decoded = work.target
    try:
        values = mapping.rotate(mapping.project(work.target)).mul_(scale)
        integers = to_integers(values, _codec_context(work).generator if unbiased else None)
    except OutOfRange:
        del contribution.parts["update"]
        return
    contribution.parts["update"] = integers
    if channel.codec.lossy or algorithm.updates_client or algorithm.reads_updates:
        work.decoded = mapping.lift(mapping.unrotate(integers.double().div_(scale)))


def keep_residual(contribution: Contribution, work: SiteWork) -> None:
    """Keep what a lossy codec left out, for error feedback, and report the cosine of the update and its decoding."""
    if work.session.components.uplink.feeds_back:
        work.next_state.residual = work.target - work.decoded
    if work.session.run.disclosure.allows("cosine"):
        contribution.metrics["cosine"] = cosine(work.target, work.decoded)


def probe_compression(contribution: Contribution, work: SiteWork) -> None:
    """In a simulation, record the update before and after compression, to measure how much the mean is distorted."""
    if probe := work.session.environment.probe:
        probe(work.target, work.decoded, work.weight)


def update_algorithm(contribution: Contribution, work: SiteWork) -> None:
    """Call the algorithm's `client_update`, keep its next state, and add the tensors that it sends to the server."""
    algorithm = work.session.context.algorithm
    following, parts = algorithm.client_update(work.state, work.decoded, work)
    if not all(map(all_finite, following.values())):
        raise Diverged("algorithm's state")
    if algorithm.keeps_client_state:
        work.next_state.algorithm = following
        work.next_state.epoch = work.sent.epoch
    contribution.parts["algorithm"] = parts
    if algorithm.algorithm.coupled_state:
        contribution.parts["lost_state"] = bytes([work.base.lost])


def receive_for_server(contribution: Contribution, work: SiteWork) -> None:
    """Under secure aggregation, compute at the site what the algorithm's server would take from this one update.

    The server sees no single update, so the result of the hook `server_receive` goes into the secure sum.
    """
    session = work.session
    algorithm = session.context.algorithm
    terms: dict[str, Tensor] = {}
    if algorithm.reads_updates:
        parts = algorithm.read_parts("uplink", Reader(contribution.parts["algorithm"]), work.weights)
        server = session.components.server_round(session.plan.train, work.round, work.weights)
        terms = algorithm.server_receive(work.decoded, parts, replace(server, site=work.site))
    contribution.parts["algorithm"] = terms


def _codec_context(work: SiteWork) -> CodecContext:
    """Return what the codec needs to compress this site's update, with a copy of its state that it may change."""
    channel = work.session.components.uplink
    if channel.codec.keeps_state:
        work.next_state.codec = dict(work.base.codec or {})
    purpose = (work.round, work.site, "uplink")
    state = work.next_state.codec
    context = channel.context(work.sent.weights, *purpose, number=work.round, site=work.site, state=state)
    real_loss = work.session.trainer.real_loss(work.job) if channel.codec.reads_data else None
    return replace(context, feedback=channel.feeds_back, real_loss=real_loss)


def _decode(payload: Bytes, work: SiteWork, context: CodecContext) -> Tensor:
    """Return the update that the server will decode from the site's own `payload`."""
    try:
        return work.session.components.uplink.codec.decode(payload, context)
    except NotFinite:
        raise Diverged("message") from None
    except WireError as error:
        problem = f"uplink.codec = {work.session.plan.uplink.codec!r} can't read its own message: {error}"
        raise UmbelError(problem, code="codec-misreads-itself") from None
