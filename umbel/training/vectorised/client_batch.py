"""Training a client batch: several jobs whose gradients come from one vectorised pass.

The optimiser's steps are vectorised too if the algorithm's step is affine, as FedAvg's, FedProx's and SCAFFOLD's are.
Any other kind of step is taken separately for each job.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from umbel.algorithms import Phase
from umbel.common.errors import UmbelError
from umbel.common.model.layout import Slot, assign, find
from umbel.common.model.nested import to_device
from umbel.common.model.updates import Entries, Products, Updates
from umbel.common.seeding import seeded_globals, watching_draws
from umbel.tasks.context import ModelContext
from umbel.training.job import Diverged, Job, TrainedBatch, TrainingRecord
from umbel.training.loop import Trainer, metric_name
from umbel.training.vectorised.affine import affine_step
from umbel.training.vectorised.findings import Findings, Unsuited, users_code
from umbel.training.vectorised.generators import JobGenerators
from umbel.training.vectorised.linear import LinearWeight, linear_weight
from umbel.training.vectorised.optimizer import BatchedOptimizer
from umbel.training.vectorised.passes import Pass, Passes
from umbel.training.vectorised.rows import Rows
from umbel.training.vectorised.schedule import Schedule, StepGroup
from umbel.training.vectorised.watch import plain_attributes


class StrayRandomness(Unsuited):
    """While several sites trained at once, code drew a random number that came from no site's own random stream."""


def train_client_batch(
    context: ModelContext, trainer: Trainer, findings: Findings, jobs: Sequence[Job]
) -> TrainedBatch:
    """Run several sites' local training at once under vmap. Raise `Unsuited` if they must train one by one."""
    order = sorted(range(len(jobs)), key=lambda job: -len(jobs[job].indices))  # so that long jobs stay adjacent
    longest_first = [jobs[job] for job in order]
    trainer.prepare(jobs[0])
    attributes = plain_attributes(context.model)
    with seeded_globals("stack", device=context.device), watching_draws(context.device) as drew:
        trained = None
        if findings.steps_together:
            trained = _BatchedSteps(context, trainer, findings, longest_first).train()
        updates, records = trained or _SeparateSteps(context, trainer, findings, longest_first).train()
    if plain_attributes(context.model) != attributes:
        raise Unsuited("training changes an attribute of the model")
    if drew():
        raise StrayRandomness("it draws random numbers that a client batch can't keep apart for each site")
    rows = sorted(range(len(jobs)), key=order.__getitem__)
    return TrainedBatch(updates.take(rows), [records[row] for row in rows])


class _ClientBatch:
    """Several sites' training jobs, run at once under vmap. Each has its own weights, buffers and random state."""

    def __init__(self, context: ModelContext, trainer: Trainer, findings: Findings, jobs: Sequence[Job]) -> None:
        self._context = context
        self._trainer = trainer
        self._findings = findings
        self._jobs = jobs
        self._generators = JobGenerators([trainer.seed_of(job) for job in jobs], context.device)

    def _allocate(self, linear: Mapping[str, LinearWeight]) -> None:
        """Stack the jobs' starting weights and buffers for vmap, except the linear layers' weights kept in `linear`."""
        layout = self._context.layout
        jobs = self._jobs
        vectors = {id(job.start.vector): job.start.vector for job in jobs}
        self._firsts = {key: layout.split(vector) for key, vector in vectors.items()}
        shared = _stacked(layout.shared, [self._firsts[id(job.start.vector)] for job in jobs], without=linear)
        own = _stacked(layout.site_only, [job.site_only or self._trainer.first_site_only for job in jobs])
        self._buffers = _stacked(layout.buffers, [job.start.buffers for job in jobs])
        self._buffers |= {slot.name: own.pop(slot.name) for slot in layout.site_only_buffers}
        self._weights = shared | own
        bfloat16 = self._context.config.train.precision == "bfloat16"
        self._passes = Passes(self._trainer.losses, linear, self._findings, self._generators, bfloat16=bfloat16)

    def _schedule(self, index: int, phase: Phase) -> Schedule:
        feeds = [self._trainer.feed(job, index, phase) for job in self._jobs]
        return Schedule(self._context, self._jobs, feeds, self._own_generators)

    def _own_generators(self, row: int) -> AbstractContextManager[None]:
        """Return a context that swaps in one job's random state, if code outside the forward pass may need it."""
        may_draw = self._findings.draws_elsewhere or self._jobs[row].relabel
        return self._generators.every(row) if may_draw else nullcontext()

    def _pass(self, group: StepGroup) -> Pass:
        return self._passes.run(group.rows, self._weights, self._buffers, group.batches)


def _stacked(
    slots: Sequence[Slot], values: Sequence[Sequence[Tensor]], without: Mapping[str, object] = {}
) -> dict[str, Tensor]:
    """Stack the jobs' copies of each model tensor on a new first dimension, by name, except the names in `without`."""
    return {
        slot.name: each[0].expand(len(each), *slot.shape).clone(memory_format=torch.contiguous_format)
        if all(other is each[0] for other in each)
        else torch.stack(each)
        for slot, each in zip(slots, zip(*values, strict=True), strict=True)
        if slot.name not in without
    }


class _BatchedSteps(_ClientBatch):
    """Trains several sites' models at once, with both the gradients and the SGD or AdamW steps vectorised."""

    def train(self) -> TrainedBatch | None:
        """Train all the jobs, or return None before any training if their steps are not one affine function."""
        config = self._context.config.train
        schedule = self._schedule(0, Phase())
        direction = affine_step(self._context, self._jobs, schedule.rates)
        if direction is None:
            return None
        self._direction = direction
        self._first = self._context.layout.named(self._jobs[0].start.vector)
        self._offsets = self._split_offsets()
        self._linear = self._linear_weights(max(schedule.examples))
        self._allocate(self._linear)
        undecayed = self._context.task.without_weight_decay(self._context.model)
        optimizers = {
            name: BatchedOptimizer(stacked, config, decays=name not in undecayed)
            for name, stacked in self._weights.items()
        }
        totals: dict[str, Tensor] = {}
        for group in schedule:
            rows = group.rows
            result = self._pass(group)
            used = len(result.gradients) + len(result.factors)
            if not direction.is_plain and used < len(optimizers) + len(self._linear):
                raise Unsuited("the loss leaves a weight unused, which the algorithm's step may move")
            for name, gradient in _clipped(result.gradients, config.clip_grad_norm).items():
                optimizers[name].step(rows, self._directed(name, rows, gradient), group.rates)
            for weight in filter(result.factors.__contains__, self._linear.values()):
                weight.step(rows, *result.factors[weight], group.rates)
            for name, buffer in result.buffers.items():
                self._buffers[name][rows.index] = buffer
            are_equal = len(set(group.weights)) == 1  # then the device needs no copy of them
            weights = group.weights[0] if are_equal else to_device(torch.tensor(group.weights), self._context.device)
            for name, part in result.parts.items():
                totals.setdefault(name, part.new_zeros(len(self._jobs)))[rows.index] += part * weights
        updates = self._updates()
        sums = torch.stack(list(totals.values()), 1).tolist()
        records: list[TrainingRecord | Exception] = []
        for row, finite in enumerate(updates.finite()):
            metrics = {
                metric_name(name): each / schedule.weights[row] for name, each in zip(totals, sums[row], strict=True)
            }
            sound = finite and math.isfinite(metrics["loss"])
            records.append(self._record(row, metrics, schedule.rates[row]) if sound else Diverged())
        return TrainedBatch(updates, records)

    def _directed(self, name: str, rows: Rows, gradient: Tensor) -> Tensor:
        """Return what the algorithm's step makes of some jobs' gradients of one weight."""
        direction = self._direction
        if direction.is_plain or name not in self._first:  # a weight that stays at the site follows its own gradient
            return gradient
        directed = gradient * direction.gradient
        if direction.weights:
            directed.add_(rows.take(self._weights[name]), alpha=direction.weights)
        if direction.start:
            directed.add_(self._first[name], alpha=direction.start)
        if self._offsets:
            directed.add_(rows.take(self._offsets[name]))
        return directed

    def _updates(self) -> Updates:
        """Return the jobs' updates. The stacked shared weights are overwritten with their changes."""
        layout = self._context.layout
        starts = [self._firsts[id(job.start.vector)] for job in self._jobs]
        blocks: list[Entries | Products] = []
        for slot, firsts in zip(layout.shared, zip(*starts, strict=True), strict=True):
            if slot.name in self._linear:
                blocks.append(self._linear[slot.name].updates())
                continue
            changes = self._weights[slot.name].sub_(firsts[0] if len(self._firsts) == 1 else torch.stack(firsts))
            blocks.append(Entries(changes.view(len(changes), -1)))
        return Updates(blocks, self._jobs[0].start.vector.new_empty(len(self._jobs)))

    def _record(self, row: int, metrics: dict[str, float], rates: Sequence[float]) -> TrainingRecord:
        layout = self._context.layout
        own = self._weights | self._buffers
        return TrainingRecord(
            buffers=[own[slot.name][row] for slot in layout.buffers],
            site_only=[own[slot.name][row] for slot in layout.site_only],
            carried={},
            metrics={**metrics, "lr": rates[-1]},
            steps=len(rates),
            rates=rates,
            memory=self._direction.memories[row] if self._direction.memories else {},
        )

    def _split_offsets(self) -> dict[str, Tensor]:
        """Return the jobs' offsets to their steps' directions, if they have any, by the names of the weights."""
        layout = self._context.layout
        if (offsets := self._direction.offsets) is None:
            return {}
        parts = zip(layout.shared, offsets.split(layout.sizes, 1), strict=True)
        return {slot.name: part.view(len(part), *slot.shape) for slot, part in parts}

    def _linear_weights(self, examples: int) -> dict[str, LinearWeight]:
        """Return, by name, the linear layers' weights that can take SGD steps without their gradient being built.

        There are none unless all jobs start from the same model. `examples` is the most that any job trains on.
        """
        start = self._jobs[0].start.vector
        if any(job.start.vector is not start for job in self._jobs):
            return {}
        config = self._context.config.train
        chosen = {
            name: linear_weight(
                self._first[name],
                self._offsets.get(name),
                config,
                self._direction,
                jobs=len(self._jobs),
                inputs=rows * examples,
            )
            for name, rows in self._findings.linear.items()
        }
        return {name: weight for name, weight in chosen.items() if weight}


def _clipped(gradients: dict[str, Tensor], bound: float | None) -> dict[str, Tensor]:
    """Clip each model's gradients as `clip_grad_norm_` would, where the tensors' first dimension indexes the models."""
    if not bound:
        return gradients
    norms = torch.stack([each.reshape(len(each), -1).norm(dim=1) for each in gradients.values()]).norm(dim=0)
    factors = (bound / (norms + 1e-6)).clamp_(max=1)
    return {name: each * factors.view(-1, *[1] * (each.ndim - 1)) for name, each in gradients.items()}


class _SeparateSteps(_ClientBatch):
    """Trains several sites' models at once, with vectorised gradients but a separate optimiser step for each site.

    So an algorithm's code sees one site at a time, as it always does. If a step asks for further gradients, they are
    computed for that site alone.
    """

    def train(self) -> TrainedBatch:
        context = self._context
        trainer = self._trainer
        self._allocate({})
        self._parameters = [context.model.get_parameter(name) for name in self._weights]
        self._slots = [*context.layout.buffers, *context.layout.site_only_buffers]
        self._steps = [trainer.begin(job) for job in self._jobs]
        for index, phase in enumerate(trainer.phases):
            with trainer.only(phase) as learns:
                if not learns:
                    continue
                for group in self._schedule(index, phase):
                    self._take(group, phase)
        deltas = self._jobs[0].start.vector.new_zeros(len(self._jobs), context.layout.size)
        return TrainedBatch(Updates.of(deltas), [self._conclude(row, delta) for row, delta in enumerate(deltas)])

    def _conclude(self, row: int, delta: Tensor) -> TrainingRecord | Exception:
        """Write one job's update into `delta` and return the rest of its result, or return the job's error."""
        try:
            with self._resident(row):
                trained = self._trainer.conclude(self._jobs[row], self._steps[row])
        except UmbelError as error:
            return error
        return replace(trained, delta=delta.copy_(trained.delta))

    def _take(self, group: StepGroup, phase: Phase) -> None:
        generators = self._generators
        random = bool(self._findings.job_by_job)
        before = [generators.state(row) for row in group.rows.numbers] if random else []
        result = self._pass(group)
        for place, row in enumerate(group.rows.numbers):
            after = generators.state(row) if random else None
            if random:
                generators.set_state(row, before[place])
            step = self._steps[row]
            step.ready = partial(self._adopt, result, place, after)
            batch = group.batches.of(each[place] for each in group.batches.tensors)
            only_torch = random and not self._findings.draws_elsewhere
            with (
                self._resident(row),
                generators.torch_only(row) if only_torch else self._own_generators(row),
                users_code(),
            ):
                self._trainer.take(
                    step, phase, [(batch, group.weights[place])], group.numbers[place], group.rates[place]
                )

    def _adopt(self, result: Pass, place: int, generators: Sequence[Tensor] | None) -> dict[str, Tensor]:
        """Copy one site's gradients, buffers and random state from a vmapped pass over many, and return its losses."""
        for name, parameter in zip(self._weights, self._parameters, strict=True):
            if name in result.gradients:
                parameter.grad = result.gradients[name][place].clone(memory_format=torch.contiguous_format)
        assign(self._context.model, self._slots, [result.buffers[slot.name][place] for slot in self._slots])
        if generators:
            self._generators.write(generators)
        return {name: part[place] for name, part in result.parts.items()}

    @contextmanager
    def _resident(self, row: int) -> Iterator[None]:
        """Make the model use one site's slice of the stacked weights and buffers, so that the block trains it."""
        model = self._context.model
        own = [parameter.data for parameter in self._parameters]
        buffers = [self._buffers[slot.name][row] for slot in self._slots]
        assign(model, self._slots, buffers)
        for parameter, stacked in zip(self._parameters, self._weights.values(), strict=True):
            parameter.data = stacked[row]
        try:
            yield
        finally:
            for parameter, data in zip(self._parameters, own, strict=True):
                parameter.data = data
                parameter.grad = None
        for buffer, changed in zip(buffers, find(model, self._slots), strict=True):
            buffer.copy_(changed.detach())
