"""Training a stack. The gradients always come from one pass for all its jobs, and there are two ways to take steps."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor

from umbel.algorithms import Phase
from umbel.common.model.layout import Slot, assign, find
from umbel.common.seeding import seeded_globals, watching_draws
from umbel.common.wire.binary import all_finite
from umbel.tasks.context import ModelContext
from umbel.training.job import Diverged, Job, Trained
from umbel.training.loop import Trainer, metric_name
from umbel.training.vectorised.findings import Findings, Unsuited
from umbel.training.vectorised.generators import JobGenerators
from umbel.training.vectorised.linear import LinearWeight, linear_weight
from umbel.training.vectorised.optimizer import StackedOptimizer
from umbel.training.vectorised.passes import Pass, Passes
from umbel.training.vectorised.schedule import Schedule, Turn


class Strayed(Unsuited):
    """Something has drawn from the global generators while they held no job's state."""


def train_stack(
    context: ModelContext, trainer: Trainer, findings: Findings, jobs: Sequence[Job]
) -> list[Callable[[], Trained]]:
    """Train jobs on the same data as one stack. Return a function for each, which builds its result."""
    order = sorted(range(len(jobs)), key=lambda job: -len(jobs[job].indices))  # so jobs that go on are adjacent
    kind = _InTurn if steps_in_turn(context) else _Together
    trainer.prepare(jobs[0])
    with seeded_globals("stack", device=context.device), watching_draws(context.device) as drew:
        stack = kind(context, trainer, findings, [jobs[job] for job in order])
        stack.train()
    if drew():
        raise Strayed("it draws random numbers that a stack can't keep apart for each site")
    return [partial(stack.trained, row) for row in sorted(range(len(jobs)), key=order.__getitem__)]


def steps_in_turn(context: ModelContext) -> bool:
    """Return whether a step is more than the stacked optimiser can take."""
    train = context.config.train
    own = context.algorithm.changes_steps or context.algorithm.has_phases
    return bool(own or train.proximal or train.keep_optimizer or context.config.privacy.project)


class _Stack(ABC):
    """What both kinds hold: each job's weights, buffers and generators."""

    def __init__(self, context: ModelContext, trainer: Trainer, findings: Findings, jobs: Sequence[Job]) -> None:
        self._context = context
        self._trainer = trainer
        self._findings = findings
        self._jobs = jobs
        self._generators = JobGenerators([trainer.seed_of(job) for job in jobs], context.device)

    @abstractmethod
    def train(self) -> None: ...

    @abstractmethod
    def trained(self, row: int) -> Trained: ...

    def _fill(self, linear: Mapping[str, LinearWeight]) -> None:
        """Give each job its own first tensors, apart from those that are held as `linear`."""
        layout = self._context.layout
        jobs = self._jobs
        vectors = {id(job.start.vector): job.start.vector for job in jobs}
        self._firsts = {key: layout.split(vector) for key, vector in vectors.items()}
        shared = _stacked(layout.shared, [self._firsts[id(job.start.vector)] for job in jobs], without=linear)
        own = _stacked(layout.site_only, [job.site_only or self._trainer.first_site_only for job in jobs])
        self._buffers = _stacked(layout.buffers, [job.start.buffers for job in jobs])
        self._buffers |= {slot.name: own.pop(slot.name) for slot in layout.site_only_buffers}
        self._weights = shared | own
        self._passes = Passes(self._trainer.losses, linear, self._findings.job_by_job, self._generators)

    def _schedule(self, index: int, phase: Phase) -> Schedule:
        feeds = [self._trainer.feed(job, index, phase) for job in self._jobs]
        return Schedule(self._context, self._jobs, feeds, self._drawing)

    def _drawing(self, row: int) -> AbstractContextManager[None]:
        return self._generators.every(row) if self._findings.draws_elsewhere else nullcontext()

    def _pass(self, turn: Turn) -> Pass:
        return self._passes.run(turn.rows, self._weights, self._buffers, turn.batches)


def _stacked(
    slots: Sequence[Slot], values: Sequence[Sequence[Tensor]], without: Mapping[str, object] = {}
) -> dict[str, Tensor]:
    """Stack each slot's tensors. `values` has a list of them for each job."""
    return {
        slot.name: each[0].expand(len(each), *slot.shape).clone(memory_format=torch.contiguous_format)
        if all(other is each[0] for other in each)
        else torch.stack(each)
        for slot, each in zip(slots, zip(*values, strict=True), strict=True)
        if slot.name not in without
    }


class _Together(_Stack):
    """FedAvg's step, for all the jobs at once."""

    def train(self) -> None:
        config = self._context.config.train
        schedule = self._schedule(0, Phase())
        self._seen = schedule.examples
        self._linear = self._linear_weights()
        self._fill(self._linear)
        optimizers = {name: StackedOptimizer(stacked, config) for name, stacked in self._weights.items()}
        totals: dict[str, Tensor] = {}
        self._rates: list[list[float]] = [[] for _ in self._jobs]
        for turn in schedule:
            rows = turn.rows
            result = self._pass(turn)
            for name, gradient in _clipped(result.gradients, config.clip_grad_norm).items():
                optimizers[name].step(rows, gradient, turn.rates)
            for weight in filter(result.factors.__contains__, self._linear.values()):
                weight.step(rows, *result.factors[weight], turn.rates)
            for name, buffer in result.buffers.items():
                self._buffers[name][rows.index] = buffer
            for name, part in result.parts.items():
                totals.setdefault(name, part.new_zeros(len(self._jobs)))[rows.index] += part * turn.size
            for row, rate in zip(rows.numbers, turn.rates, strict=True):
                self._rates[row].append(rate)
        self._totals = {metric_name(name): total.tolist() for name, total in totals.items()}

    def trained(self, row: int) -> Trained:
        layout = self._context.layout
        start = self._jobs[row].start.vector
        delta = torch.empty_like(start)
        for slot, first, part in zip(layout.shared, self._firsts[id(start)], layout.split(delta), strict=True):
            if slot.name in self._linear:
                self._linear[slot.name].write_delta(row, part)
            else:
                torch.sub(self._weights[slot.name][row], first, out=part)
        metrics = {name: totals[row] / self._seen[row] for name, totals in self._totals.items()}
        if not (math.isfinite(metrics["loss"]) and all_finite(delta)):
            raise Diverged()
        own = self._weights | self._buffers
        rates = self._rates[row]
        return Trained(
            delta=delta,
            buffers=[own[slot.name][row].clone() for slot in layout.buffers],
            site_only=[own[slot.name][row].clone() for slot in layout.site_only],
            carried={},
            metrics={**metrics, "lr": rates[-1]},
            steps=len(rates),
            rates=rates,
        )

    def _linear_weights(self) -> dict[str, LinearWeight]:
        start = self._jobs[0].start.vector
        if any(job.start.vector is not start for job in self._jobs):
            return {}
        first = self._context.layout.named(start)
        config = self._context.config.train
        chosen = {
            name: linear_weight(first[name], config, jobs=len(self._jobs), inputs=rows * max(self._seen))
            for name, rows in self._findings.linear.items()
        }
        return {name: weight for name, weight in chosen.items() if weight}


def _clipped(gradients: dict[str, Tensor], bound: float | None) -> dict[str, Tensor]:
    """Do for each job what `torch.nn.utils.clip_grad_norm_` does."""
    if not bound:
        return gradients
    norms = torch.stack([each.reshape(len(each), -1).norm(dim=1) for each in gradients.values()]).norm(dim=0)
    factors = (bound / (norms + 1e-6)).clamp_(max=1)
    return {name: each * factors.view(-1, *[1] * (each.ndim - 1)) for name, each in gradients.items()}


class _InTurn(_Stack):
    """Each job takes the plain loop's own step, and finds the gradient at its weights ready.

    So an algorithm's code sees one site, as it always does. A step's further gradients are computed for it alone.
    """

    def train(self) -> None:
        context = self._context
        trainer = self._trainer
        self._fill({})
        self._parameters = [context.model.get_parameter(name) for name in self._weights]
        self._slots = [*context.layout.buffers, *context.layout.site_only_buffers]
        self._steps = [trainer.begin(job) for job in self._jobs]
        for index, phase in enumerate(trainer.phases):
            with trainer.only(phase) as learns:
                for turn in self._schedule(index, phase) if learns else ():
                    self._take(turn, phase)

    def trained(self, row: int) -> Trained:
        with self._resident(row):
            return self._trainer.conclude(self._jobs[row], self._steps[row])

    def _take(self, turn: Turn, phase: Phase) -> None:
        generators = self._generators
        random = bool(self._findings.job_by_job)
        before = [generators.state(row) for row in turn.rows.numbers] if random else []
        result = self._pass(turn)
        for place, row in enumerate(turn.rows.numbers):
            after = generators.state(row) if random else None
            if random:
                generators.set_state(row, before[place])
            step = self._steps[row]
            step.ready = partial(self._adopt, result, place, after)
            batch = turn.batches.of(each[place] for each in turn.batches.tensors)
            only_torch = random and not self._findings.draws_elsewhere
            with self._resident(row), generators.torch_only(row) if only_torch else self._drawing(row):
                self._trainer.take(step, phase, [(batch, turn.size)], turn.numbers[place], turn.rates[place])

    def _adopt(self, result: Pass, place: int, generators: Sequence[Tensor] | None) -> dict[str, Tensor]:
        """Leave the resident model as if it had run the job's pass itself, and return the parts of the loss."""
        for name, parameter in zip(self._weights, self._parameters, strict=True):
            if name in result.gradients:
                parameter.grad = result.gradients[name][place].clone(memory_format=torch.contiguous_format)
        assign(self._context.model, self._slots, [result.buffers[slot.name][place] for slot in self._slots])
        if generators:
            self._generators.write(generators)
        return {name: part[place] for name, part in result.parts.items()}

    @contextmanager
    def _resident(self, row: int) -> Iterator[None]:
        """Make the resident model one job's. Its parameters are the job's rows themselves."""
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
