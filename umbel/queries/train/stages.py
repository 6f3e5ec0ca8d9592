"""The steps that sites' updates go through after local training, such as clipping, error feedback and compression.

`assembly` lists those that a run needs, in order. Each works on a `Batch`: it may replace the batch's updates, and it
fills in each site's `contribution`, which is what the site will send, and its `next_state`.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from umbel.client.site_work import SiteWork
from umbel.common.codecs.base import CodecContext, NotFinite, cosines
from umbel.common.errors import UmbelError, WireError
from umbel.common.model.buffers import buffer_changes
from umbel.common.model.updates import Updates
from umbel.common.seeding import seeded_globals
from umbel.common.wire.binary import Reader, all_finite
from umbel.common.wire.frames import STEPS
from umbel.privacy.adaptive import CLIP
from umbel.privacy.secure_sum.numbers import OutOfRange, to_integers
from umbel.queries.train.batch import Batch
from umbel.queries.train.portions import narrowed
from umbel.training.job import Diverged

_FINE_BITS = 24  # from here on, the bias of rounding to the nearest step is below that of float32


def report_training(batch: Batch) -> None:
    """Add the training metrics to what each site will send, with the round's adaptive clipping norm, if it has one."""
    for work in batch.works:
        metrics = work.contribution.metrics
        if trained := work.trained:
            metrics |= trained.metrics
            # In the clear the server works the usual number of steps out from the count of examples.
            if work.round_map or trained.steps != work.session.plan.train.steps_for(work.contribution.examples):
                metrics[STEPS] = math.nan if trained.steps is None else trained.steps
        if work.privacy_state:
            work.next_state.privacy = work.privacy_state
            before = work.base.privacy or work.session.context.privacy.first_site_state()
            metrics[CLIP] = float(before[CLIP])


def clip(batch: Batch) -> None:
    """Clip each site's whole update, if the run's privacy has the sites do that."""
    batch.updates = batch.session.context.privacy.clip_at_sites(batch.updates)


def play_attack(batch: Batch) -> None:
    """Corrupt the updates of the simulated sites that are attackers, with the experiment's attack."""
    attack = batch.session.components.attack
    if not (attack and any(work.attack_round for work in batch.works)):
        return
    rows = list(batch.updates.matrix())

    def spoil(work: SiteWork, row: int) -> None:
        if work.attack_round:
            with seeded_globals(work.session.plan.seed, work.round, work.site, "spoil", device=work.weights.device):
                spoiled = attack.spoil(rows[row], work.attack_round)
            rows[row] = attack.checked("spoil", spoiled, work.attack_round)
            if not all_finite(rows[row]):
                raise Diverged("update")

    batch.for_each(spoil)
    batch.updates = Updates.of_vectors(rows)


def keep_portion(batch: Batch) -> None:
    """Zero each update outside the portion that its site sends, so that no noise there is kept in a residual."""
    rows = zip(batch.works, batch.updates.matrix(), strict=True)
    batch.updates = Updates.of_vectors([work.portion.keep(update) for work, update in rows])


def add_residual(batch: Batch) -> None:
    """Add what compression left out of each site's earlier updates, which is the first half of error feedback."""
    if all(work.base.residual is None for work in batch.works):
        return
    updates = batch.updates.matrix()
    targets = torch.empty_like(updates)
    for work, update, target in zip(batch.works, updates, targets, strict=True):
        if work.base.residual is None:
            target.copy_(update)
        else:
            torch.add(update, work.base.residual, out=target)
    batch.updates = Updates.of(targets)


def encode(batch: Batch) -> None:
    """Compress the updates with the uplink codec, and pack the models' buffers, in a run without a secure sum.

    An update that goes into a partial sum is never turned into bytes. The codec only says how many there would be.
    """
    context = batch.session.context
    for work in batch.works:
        if work.trained and context.sends_buffers:
            work.contribution.parts["buffers"] = context.layout.pack_buffers(work.trained.buffers)
    if batch.summed:
        _encode_without_bytes(batch)
        return
    needs_decoded = batch.session.components.uplink.codec.lossy or context.algorithm.updates_client
    rows = list(batch.updates.matrix())

    def encode_one(work: SiteWork, row: int) -> None:
        message = _pack_update(work, rows[row])
        if needs_decoded:
            with _reading_own_message(batch):
                decoded = batch.session.components.uplink.codec.decode(work.contribution.parts["update"], message)
            rows[row] = work.portion.put(decoded)

    batch.for_each(encode_one)
    batch.decoded = Updates.of_vectors(rows) if needs_decoded else batch.updates


def _pack_update(work: SiteWork, update: Tensor) -> CodecContext:
    """Put the bytes of a site's compressed update into its contribution, and return the codec's context for them."""
    channel = work.session.components.uplink
    message = _codec_context(work)
    update = work.portion.take(update)
    if channel.is_dense:  # these bytes may be the update's own memory, which saves a copy of a large model
        work.contribution.parts["update"] = work.portion.layout.pack_vector(update)
    else:
        work.contribution.parts["update"] = channel.encode(update, message)
    work.omitted = None
    return message


def _encode_without_bytes(batch: Batch) -> None:
    context = batch.session.context
    channel = batch.session.components.uplink
    portion = batch.works[0].portion  # updates that can be summed all hold the same one
    if channel.is_dense and all(slot.dtype == context.layout.dtype for slot in context.layout.shared):
        batch.decoded = batch.updates  # which so need not even be built
        sizes = [portion.layout.size * context.layout.dtype.itemsize] * len(batch.works)
    else:
        with _reading_own_message(batch):
            messages = list(map(_codec_context, batch.works))
            decoded, sizes = channel.round_trips(portion.take(batch.updates.matrix()), messages)
        batch.decoded = Updates.of(portion.put(decoded))
        for work, finite in zip(batch.works, batch.decoded.finite(), strict=True):
            if not finite:
                work.error = Diverged("message")
    for work, size in zip(batch.works, sizes, strict=True):
        work.contribution.parts["update"] = b""
        work.omitted = size


def quantise(batch: Batch) -> None:
    """Round each weighted update to the integers of a secure sum. If they would be too large, remove the update."""
    session = batch.session
    algorithm = session.context.algorithm
    channel = session.components.uplink
    rows = list(batch.updates.matrix())
    needs_decoded = channel.codec.lossy or algorithm.updates_client or algorithm.reads_updates

    def quantise_one(work: SiteWork, row: int) -> None:
        mapping = work.round_map
        assert mapping is not None
        parts = work.contribution.parts
        if work.trained and work.trained.buffers and session.context.sends_buffers:
            parts["buffers"] = buffer_changes(work.trained.buffers, work.sent.weights.buffers)
        scale = work.weight / work.sum_format.step
        unbiased = work.sum_format.bits < _FINE_BITS and not channel.feeds_back
        try:
            values = mapping.rotate(mapping.project(rows[row])).mul_(scale)
            parts["update"] = to_integers(values, _codec_context(work).generator if unbiased else None)
        except OutOfRange:
            parts.pop("update", None)
            return
        if needs_decoded:
            rows[row] = mapping.lift(mapping.unrotate(parts["update"].double().div_(scale)))

    batch.for_each(quantise_one)
    batch.decoded = Updates.of_vectors(rows) if needs_decoded else batch.updates


def keep_residual(batch: Batch) -> None:
    """Keep what a lossy codec left out, for error feedback, and report the cosine of each update and its decoding."""
    targets = batch.updates.matrix()
    decoded = batch.decoded.matrix()
    if batch.session.components.uplink.feeds_back:
        for work, residual in zip(batch.works, targets - decoded, strict=True):
            work.next_state.residual = residual
    if batch.session.run.disclosure.allows("cosine"):
        for work, cosine in zip(batch.works, cosines(targets, decoded).tolist(), strict=True):
            work.contribution.metrics["cosine"] = cosine


def probe_compression(batch: Batch) -> None:
    """In a simulation, record the updates before and after compression, to measure how much the mean is distorted."""
    if probe := batch.session.environment.probe:
        probe(batch.updates.matrix(), batch.decoded.matrix(), [work.weight for work in batch.works])


def update_algorithm(batch: Batch) -> None:
    """Call the algorithm's `client_update`, keep its next state, and add the tensors that it sends to the server."""
    algorithm = batch.session.context.algorithm

    def update_one(work: SiteWork, row: int) -> None:
        following, parts = work.state, b""
        if algorithm.updates_client:
            following, parts = algorithm.client_update(work.state, batch.decoded.matrix()[row], work)
        if not all(map(all_finite, following.values())):
            raise Diverged("algorithm's state")
        if algorithm.keeps_client_state:
            work.next_state.algorithm = following
            work.next_state.epoch = work.sent.epoch
        work.contribution.parts["algorithm"] = parts
        if algorithm.algorithm.coupled_state:
            work.contribution.parts["lost_state"] = bytes([work.base.lost])

    batch.for_each(update_one)


def receive_under_masks(batch: Batch) -> None:
    """Under secure aggregation, compute at each site what the algorithm's server would take from that one update.

    The server sees no single update, so the result of the hook `server_receive` goes into the secure sum.
    """

    def receive(work: SiteWork, row: int) -> None:
        work.contribution.parts["algorithm"], _ = _received(batch, work, row)

    batch.for_each(receive)


def receive_for_partial_sum(batch: Batch) -> None:
    """Compute what the algorithm's server would take from each update that goes into a partial sum.

    If `server_receive` rejects an update or logs a metric, the update travels as bytes after all. The server then does
    the same itself, as it would for a real site.
    """

    def receive(work: SiteWork, row: int) -> None:
        try:
            work.terms, logs = _received(batch, work, row)
        except WireError:
            logs = True
        if logs:
            _pack_update(work, batch.updates.matrix()[row])

    if batch.summed:
        batch.for_each(receive)


def _received(batch: Batch, work: SiteWork, row: int) -> tuple[dict[str, Tensor], bool]:
    """Return what the algorithm's `server_receive` makes of one site's update, and whether it has logged a metric."""
    session = batch.session
    algorithm = session.context.algorithm
    if not algorithm.reads_updates:
        return {}, False
    parts = algorithm.read_parts("uplink", Reader(work.contribution.parts["algorithm"]), work.weights)
    server = replace(session.components.server_round(session.plan.train, work.round, work.weights), site=work.site)
    return algorithm.server_receive(batch.decoded.matrix()[row], parts, server), bool(server.metrics)


def _codec_context(work: SiteWork) -> CodecContext:
    """Return what the codec needs to compress this site's update, with a copy of its state that it may change."""
    channel = work.session.components.uplink
    if channel.codec.keeps_state:
        work.next_state.codec = {name: each.clone() for name, each in (work.base.codec or {}).items()}
    purpose = (work.round, work.site, "uplink")
    state = work.next_state.codec
    context = channel.context(work.sent.weights, *purpose, number=work.round, site=work.site, state=state)
    real_loss = work.session.trainer.real_loss(work.job) if channel.codec.reads_data else None
    return replace(narrowed(context, work.portion), feedback=channel.feeds_back, real_loss=real_loss)


@contextmanager
def _reading_own_message(batch: Batch) -> Iterator[None]:
    """Turn a codec's failure to decode what it has just encoded into the site's own error."""
    try:
        yield
    except NotFinite:
        raise Diverged("message") from None
    except WireError as error:
        problem = f"uplink.codec = {batch.session.plan.uplink.codec!r} can't read its own message: {error}"
        raise UmbelError(problem, code="codec-misreads-itself") from None
