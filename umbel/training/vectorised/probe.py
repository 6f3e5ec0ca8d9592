"""Deciding before a run whether many sites' models can train at once under vmap, and whether that would be faster.

The decision uses sizes and never timings, so the same run always gets the same backend.
"""

import copy
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from umbel.algorithms import Phase
from umbel.common.model.attributes import attributes_restored, changed_names, hidden_state, is_scripted
from umbel.common.model.layout import find, is_extra_state
from umbel.common.model.nested import to_device
from umbel.common.seeding import seeded_globals, torch_generators, watching_draws
from umbel.privacy.mechanism import clip
from umbel.tasks.context import ModelContext
from umbel.training.batches import Feed
from umbel.training.examples import gradients_one_by_one
from umbel.training.job import Job, Trained, TrainingRecord
from umbel.training.loop import Trainer
from umbel.training.vectorised.affine import affine_step
from umbel.training.vectorised.client_batch import StrayRandomness, train_client_batch
from umbel.training.vectorised.clipping import clipped_sum
from umbel.training.vectorised.convolution import plain_convolution
from umbel.training.vectorised.findings import Findings, Unsuited, users_code
from umbel.training.vectorised.routing import linear_arguments
from umbel.training.vectorised.schedule import form_of
from umbel.training.vectorised.unmapped import missing_torch_names
from umbel.training.vectorised.watch import memory_order, name_of, only_describes, tensors_in

LEAST_JOBS = 4  # fewer don't make up for vmap's own cost in each step
_MOST_JOBS = {"cpu": 256, "cuda": 4096}
_BATCH_BYTES = {"cpu": 48 << 20, "cuda": 2 << 30}  # a client batch's weights, and again its activations
# Batching saves each operation's fixed cost. Above this many bytes of activations for each, cache misses cost more.
_OPERATION_BYTES = {"cpu": 16 << 10, "cuda": 1 << 20}
_CACHE_BYTES = 16 << 20
_MOST_EXAMPLES = 1024
_EXAMPLE_BYTES = {"cpu": 16 << 20, "cuda": 2 << 30}  # the activations and gradients of one pass for DP-SGD
_TOLERANCE = 1e-3  # of an update's norm


def probe(
    context: ModelContext,
    example: Callable[[], Job],
    *,
    jobs_at_once: int,
    within_site: bool = False,
    for_gradients: bool = False,
) -> Findings:
    """Test whether the model can be trained for many sites at once under vmap, and return the settings for doing so.

    It trains a few tiny jobs made from `example()`, both under vmap and one by one, and raises `Unsuited` if the
    results differ or vmap would not pay. `jobs_at_once` is how many jobs the run could train together. `within_site`
    says that they are parts of one site's data, and `for_gradients` that only DP-SGD's per-example gradients are
    wanted.
    """
    if missing := missing_torch_names():
        raise Unsuited(f"torch {torch.__version__} lacks {missing[0]}")
    if reason := _why_unsuited(context, jobs_at_once, within_site, for_gradients):
        raise Unsuited(reason)
    context = _comparable(context)
    trainer = Trainer(context)
    try:
        with attributes_restored(context.model):
            with users_code():
                job = replace(example(), relabel=None)  # a trial must not advance an attack's state
            if for_gradients:
                return _probe_examples(context, trainer, job)
            findings = _with_batch_size(context, *_observe(context, trainer, job, trainer.feed(job, 0, Phase())[0]))
            if findings.steps_together:
                findings = replace(findings, steps_together=_can_step_together(context, job))
            return _compare(context, trainer, findings, _tiny_jobs(context, job))
    finally:
        trainer.load(context.initial)
        context.model.zero_grad()


def _comparable(context: ModelContext) -> ModelContext:
    """Return a copy of the context that trains with SGD, in full precision and with no warm-up.

    AdamW turns a gradient that is only rounding error into a full step, so two runs of it can't be compared closely.
    """
    changes = {"optimizer": "sgd", "warmup_steps": 0, "precision": "full"}
    plain = copy.copy(context)
    plain.config = context.config.model_copy(update={"train": context.config.train.model_copy(update=changes)})
    return plain


def _why_unsuited(context: ModelContext, jobs_at_once: int, within_site: bool, for_gradients: bool) -> str:
    """Return why the settings or the model rule out training under vmap, or "" if it is worth a trial."""
    config = context.config
    train = config.train
    layout = context.layout
    size = sum(each.nbytes for each in context.model.parameters())
    parameters = [slot for slot in layout.shared + layout.site_only if slot not in layout.site_only_buffers]
    reasons = {
        f"fewer than {LEAST_JOBS} sites train at once": jobs_at_once < LEAST_JOBS,
        # FedBuff's sites would be batched differently after a resume.
        "the rounds are asynchronous": not (config.round_kind.synchronous or within_site),
        "the task brings parts of its own script": context.overridden_hooks and not for_gradients,
        "gradients accumulate, or batches load ahead": train.accumulate > 1 or train.workers,
        "each update holds only a portion of the adapters": config.lora.alternate or config.lora.ranks,
        "it trains on several GPUs": train.gpus > 1,
        "each job needs a loss scale of its own in float16": train.precision == "float16",
        "each example's norm needs full precision": train.precision != "full" and for_gradients,
        "the weights are not all float32 or all float64": {slot.dtype for slot in parameters} != {layout.dtype},
        "the model has extra state": any(map(is_extra_state, context.model.state_dict())),
        # TorchScript's graph changes as it warms up, so the probe's answer would depend on what had run before.
        "the model has TorchScript in it": any(map(is_scripted, context.model.modules())),
        "the model has hooks on its gradients": _has_gradient_hooks(context.model),
        "the model is too large for a client batch": size * LEAST_JOBS > _BATCH_BYTES[context.device.type],
    }
    return next((reason for reason, applies in reasons.items() if applies), "")


def _can_step_together(context: ModelContext, job: Job) -> bool:
    """Return whether the jobs of a client batch could take their optimiser steps at once, judging by one job's."""
    train = context.config.train
    if context.algorithm.has_phases or train.proximal or train.keep_optimizer or context.config.privacy.project:
        return False
    return affine_step(context, [job], [[train.lr] * 2]) is not None


class _CallRecorder(TorchFunctionMode):
    """Watches the torch calls of one ordinary forward pass, to learn how the pass can be vectorised.

    It records the functions that must run separately for each job, and which weights are used only as linear layers.
    """

    def __init__(self, context: ModelContext, dimensions: tuple[int, ...]) -> None:
        super().__init__()
        layout = context.layout
        pairs = zip(layout.shared, find(context.model, layout.shared), strict=True)
        self._matrices = {id(tensor): slot.name for slot, tensor in pairs if tensor.ndim in dimensions}
        self._generators = torch_generators(context.device)
        self.job_by_job: set[str] = set()
        self.linear_rows: Counter[str] = Counter()
        self.read_otherwise: set[str] = set()
        self.channels_last: set[bool] = set()
        self.memory_orders: list[tuple[str, tuple[int, ...]]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.memory_orders.append((name_of(func), memory_order(args)))
        before = [each.get_state() for each in self._generators]
        result = func(*args, **kwargs)
        if not all(map(torch.equal, before, (each.get_state() for each in self._generators))):
            self.job_by_job.add(func.__name__)
        if func is nn.functional.embedding and kwargs.get("max_norm") is not None:
            raise Unsuited("an embedding changes its own weights")
        if func is nn.functional.conv2d:
            formats = result.is_contiguous(memory_format=torch.channels_last), result.is_contiguous()
            if not all(formats):  # maps of one pixel or one channel are in both formats
                self.channels_last.add(formats[0])
        given: Sequence[Any] = (*args, *kwargs.values())
        if func is nn.functional.linear:
            inputs, weight, bias = linear_arguments(*args, **kwargs)
            given = inputs, bias
            if id(weight) in self._matrices:
                self.linear_rows[self._matrices[id(weight)]] += inputs.numel() // inputs.shape[-1]
        if func is nn.functional.conv2d and (call := plain_convolution(*args, **kwargs)):
            given = call.inputs, call.bias
            if id(call.weight) in self._matrices:
                self.linear_rows[self._matrices[id(call.weight)]] += result.numel() // len(call.weight)
        if not only_describes(name_of(func)):
            self.read_otherwise |= {
                self._matrices[id(each)] for each in tensors_in(given) if id(each) in self._matrices
            }
        return result


def _has_gradient_hooks(model: nn.Module) -> bool:
    of_tensors = any(each._backward_hooks or each._post_accumulate_grad_hooks for each in model.parameters())
    of_all_modules = nn.modules.module._global_backward_hooks or nn.modules.module._global_backward_pre_hooks
    return (
        of_tensors
        or bool(of_all_modules)
        or any(each._backward_hooks or each._backward_pre_hooks for each in model.modules())
    )


def _probe_examples(context: ModelContext, trainer: Trainer, job: Job) -> Findings:
    """Return the settings for computing DP-SGD's per-example gradients under vmap, after a trial on a few examples.

    Raise `Unsuited` if the result differs from taking the examples one by one, or if an example needs too much memory.
    """
    single = context.config.train.model_copy(update={"batch_size": 1})
    findings, activations, _ = _observe(
        context, trainer, job, Feed(context, single, job, purpose="", no_lone_example=False), (2, 4)
    )  # for single examples' gradients, a convolution's weight counts as a linear layer's
    sizes = {slot.name: slot.size for slot in context.layout.shared}
    built = sum(size for name, size in sizes.items() if findings.linear.get(name) != 1)
    each = activations + built * context.layout.dtype.itemsize
    size = min(_MOST_EXAMPLES, _EXAMPLE_BYTES[context.device.type] // each)
    if size < LEAST_JOBS:
        raise Unsuited("an example is too large to gain from it")
    few = replace(job, indices=job.indices[:LEAST_JOBS])
    with users_code():
        gradients = list(gradients_one_by_one(context, few, nullcontext))
    bound = statistics.median(float(gradient.norm()) for gradient in gradients)
    plain = torch.stack([clip(gradient, bound) for gradient in gradients]).sum(0)
    if not float((clipped_sum(context, trainer.losses, findings, few, bound) - plain).norm()) <= _TOLERANCE * bound:
        raise Unsuited("a trial under torch.func.vmap gave other gradients than the plain loop")
    return replace(findings, size=size, channels_last=False)


def _observe(
    context: ModelContext, trainer: Trainer, job: Job, feed: Feed, dimensions: tuple[int, ...] = (2,)
) -> tuple[Findings, int, int]:
    """Trace one forward pass. Return how to run it under vmap, its activations' bytes and its operation count."""
    steps = feed.steps(LEAST_JOBS)
    trainer.prepare(job)
    saved: list[Tensor] = []
    hidden = hidden_state(context.model)

    def keep(tensor: Tensor) -> Tensor:
        saved.append(tensor.detach())
        return saved[-1]

    with seeded_globals("probe", device=context.device), users_code():
        draws = [next(steps)[0] for _ in range(LEAST_JOBS)]
        with watching_draws() as drew:
            batches = [feed.load(draw) for draw in draws]
        size = draws[0].size
        if len({form_of(batch) for batch, draw in zip(batches, draws, strict=True) if draw.size == size}) > 1:
            raise Unsuited("batches of one size differ in more than their tensors' values")
        watch = _CallRecorder(context, dimensions)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda each: each):
            batch = to_device(batches[0], context.device)
            with watch:
                loss = trainer.losses(batch)["loss"]
    if changed := changed_names(hidden, hidden_state(context.model)):
        raise Unsuited(f"training changes the attribute {changed[0]}")
    linear = {name: rows // size for name, rows in watch.linear_rows.items() if not rows % size}
    linear = {name: rows for name, rows in linear.items() if name not in watch.read_otherwise}
    nodes = _graph(loss)
    # The plain loop lets an algorithm's step move a weight that the loss doesn't use, and a vectorised step can't.
    reached = {id(node.variable) for node in nodes if hasattr(node, "variable")}
    unused = any(each.requires_grad and id(each) not in reached for each in context.model.parameters())
    findings = Findings(
        linear=linear,
        job_by_job=frozenset(watch.job_by_job),
        draws_elsewhere=drew(),
        memory_orders=[order for name, order in watch.memory_orders if name in watch.job_by_job],
        channels_last=watch.channels_last == {True},
        steps_together=not (unused and context.algorithm.changes_steps),
    )
    return findings, _activation_bytes(context.model, saved), len(nodes)


def _with_batch_size(context: ModelContext, findings: Findings, activations: int, operations: int) -> Findings:
    """Return `findings` with how many models fit in memory at once. Raise `Unsuited` if vmap would not pay."""
    device = context.device.type
    weights = context.shared_bytes
    size = min(_MOST_JOBS[device], _BATCH_BYTES[device] // max(weights, activations))
    if activations > operations * _OPERATION_BYTES[device]:
        # Grouped convolutions are faster than single ones, for as long as the client batch's maps stay in the cache.
        size = min(size, _CACHE_BYTES // activations) if findings.channels_last and device == "cpu" else 0
    if size < LEAST_JOBS:
        raise Unsuited("a step is too large to gain from it")
    return replace(findings, size=size)


def _activation_bytes(model: nn.Module, saved: Sequence[Tensor]) -> int:
    weights = {each.untyped_storage().data_ptr() for each in model.parameters()}
    sizes = {each.untyped_storage().data_ptr(): each.nbytes for each in saved}
    return sum(size for address, size in sizes.items() if address not in weights)


def _graph(loss: Tensor) -> set[Any]:
    """Return the nodes of the loss's autograd graph. Their number measures the overhead that batching saves."""
    seen = set()
    waiting = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return seen


def _tiny_jobs(context: ModelContext, job: Job) -> list[Job]:
    """Return three training jobs of at most two steps, for a trial of vmap. The last has a shorter batch."""
    size = min(context.config.train.batch_size, len(job.indices))
    sizes = [min(2 * size, len(job.indices))] * 2 + [max(min(2, size), size - 1)]
    parts = np.split(np.resize(job.indices, sum(sizes)), np.cumsum(sizes)[:-1])
    return [replace(job, indices=part, owner=(*job.owner, place), span=range(2)) for place, part in enumerate(parts)]


def _compare(context: ModelContext, trainer: Trainer, findings: Findings, jobs: Sequence[Job]) -> Findings:
    """Train trial jobs both under vmap and one by one, and raise `Unsuited` unless the results agree.

    Return `findings`, amended if the trial drew random numbers outside the model's forward pass.
    """
    try:
        together = train_client_batch(context, trainer, findings, jobs)
    except StrayRandomness:
        findings = replace(findings, draws_elsewhere=True)
        together = train_client_batch(context, trainer, findings, jobs)
    for row, (job, delta) in enumerate(zip(jobs, together.updates.matrix(), strict=True)):
        with users_code():
            record = together.record(row)
            plain = trainer.train(job)
        if not _agree(delta, record, plain, job.start.vector):
            raise Unsuited("a trial under torch.func.vmap gave other weights than the plain loop")
    return findings


def _agree(delta: Tensor, stacked: TrainingRecord, plain: Trained, start: Tensor) -> bool:
    rounding = 4 * torch.finfo(start.dtype).eps * float(start.norm())
    if float((delta - plain.delta).norm()) > _TOLERANCE * float(plain.delta.norm()) + rounding:
        return False
    if any(abs(stacked.metrics[name] - value) > _TOLERANCE * (1 + abs(value)) for name, value in plain.metrics.items()):
        return False
    pairs = zip([*stacked.buffers, *stacked.site_only], [*plain.buffers, *plain.site_only], strict=True)
    return all(torch.allclose(one.double(), other.double(), _TOLERANCE, 1e-4, equal_nan=True) for one, other in pairs)
