"""Plain SGD on a stack of linear layers, for many sites or providers as one batch.

It gives what `Trainer` gives, up to rounding. No weight's gradient is ever built: a step subtracts the product of the
layer's inputs and its outputs' gradients. Where a job has few examples, those two factors are all that is kept, and
every job shares one product with the first weights.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from umbel.client.training.job import Diverged, Job, Trained
from umbel.client.training.loop import Trainer
from umbel.common.model.nested import to_device
from umbel.common.model.schedule import learning_rate
from umbel.common.protocol.binary import all_finite
from umbel.common.seeding import seeded_globals
from umbel.tasks.base import Data, Task
from umbel.tasks.context import ModelContext
from umbel.tasks.script import ScriptTask

_WEIGHT_BYTES = 48 << 20  # of all the jobs in a stack
_ROWS = 4096  # in one step of a stack
_ROW_BY_ROW = (nn.Flatten, nn.Identity, nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid)


def why_no_stack(context: ModelContext, data: Data) -> str:
    """Return why the run's jobs can't train as one stack, or nothing if they can."""
    config = context.config
    train = config.train
    algorithm = context.algorithm
    extras = (train.momentum, train.weight_decay, train.clip_grad_norm, train.proximal, train.keep_optimizer)
    of_sites = not context.privacy.hides_part_of_site
    reasons = {
        "the optimiser is not plain SGD": train.optimizer != "sgd" or any(extras) or config.privacy.project,
        "the task is a script, or gradients accumulate": isinstance(context.task, ScriptTask) or train.accumulate > 1,
        "it trains in mixed precision or on several GPUs": train.precision != "full" or train.gpus > 1,
        f"{algorithm.name} has steps of its own": algorithm.changes_steps or algorithm.has_phases,
        # FedBuff's sites would be stacked differently after a resume.
        "the sites start from different weights": of_sites
        and (not config.round_kind.synchronous or config.uplink.train_from_residual),
        "faulty sites flip their labels": config.faults.flips_labels,
        "the model is more than a Sequential of linear layers": not _is_plain(context),
    }
    if reason := next((reason for reason, applies in reasons.items() if applies), ""):
        return reason
    task = context.task
    if not task.stackable() or type(task).example_losses is Task.example_losses:
        return "the task is not stackable"
    if stack_size(context) < 2:
        return "the model or the batch is too large to stack"
    return "" if _takes_rows(context, data) else "the task doesn't give the model one row for each example"


def stack_size(context: ModelContext) -> int:
    """Return how many jobs fit in one stack."""
    return min(_WEIGHT_BYTES // context.initial.vector.nbytes, _ROWS // context.config.train.batch_size)


def _is_plain(context: ModelContext) -> bool:
    model = context.model
    layout = context.layout
    if type(model) is not nn.Sequential or any(
        each._forward_hooks or each._forward_pre_hooks for each in model.modules()
    ):
        return False
    linear = [layer for layer in model if type(layer) is nn.Linear and layer.bias is not None]
    plain = [layer for layer in model if type(layer) in _ROW_BY_ROW and not getattr(layer, "inplace", False)]
    all_shared = [slot.dtype for slot in layout.shared] == [layout.dtype] * 2 * len(linear)
    return all_shared and len(linear) + len(plain) == len(model)


def _takes_rows(context: ModelContext, data: Data) -> bool:
    """Try one batch, and return whether each linear layer is called once, with one row for each example."""
    if not len(data):
        return False
    model = cast(nn.Sequential, context.model)
    rows = []

    def forward(values: Tensor) -> Tensor:
        for module in model:
            if type(module) is nn.Linear:
                rows.append(values.numel() // module.in_features)
            values = module(values)
        return values

    with torch.no_grad(), seeded_globals("probe", device=context.device):
        batch = context.task.batch(data.examples, torch.zeros(2, dtype=torch.long), training=True)
        losses = context.task.example_losses(forward, to_device(batch, context.device))
    return rows == [2] * (len(context.layout.shared) // 2) and losses.numel() == 2


class _Whole:
    """A layer with weights of its own for each job. Jobs that still have steps to take come first."""

    def __init__(self, weight: Tensor, bias: Tensor, jobs: int) -> None:
        self._first = weight
        self._weights = weight.repeat(jobs, 1, 1)
        self.first_bias = bias
        self.biases = bias.new_zeros(jobs, 1, len(bias))

    def forward(self, inputs: Tensor) -> Tensor:
        jobs = len(inputs)
        return torch.baddbmm(self.biases[:jobs] + self.first_bias, inputs, self._weights[:jobs].mT)

    def step(self, inputs: Tensor, descents: Tensor) -> None:
        self._weights[: len(inputs)].baddbmm_(descents.mT, inputs)

    def write_delta(self, job: int, out: Tensor) -> None:
        torch.sub(self._weights[job], self._first, out=out)


class _Factored:
    """The same, with each job's change kept as the rows that made it."""

    def __init__(self, weight: Tensor, bias: Tensor, jobs: int, rows: int) -> None:
        self._first = weight
        self._filled = 0
        self._descents, self._inputs = (weight.new_zeros(jobs, rows, width) for width in weight.shape)
        self.first_bias = bias
        self.biases = bias.new_zeros(jobs, 1, len(bias))

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = nn.functional.linear(inputs, self._first, self.first_bias)
        past = np.s_[: len(inputs), : self._filled]
        if not self._filled:
            return outputs
        return torch.baddbmm(outputs + self.biases[: len(inputs)], inputs @ self._inputs[past].mT, self._descents[past])

    def step(self, inputs: Tensor, descents: Tensor) -> None:
        new = np.s_[: len(inputs), self._filled : self._filled + inputs.shape[1]]
        self._inputs[new] = inputs
        self._descents[new] = descents
        self._filled += inputs.shape[1]

    def write_delta(self, job: int, out: Tensor) -> None:
        torch.mm(self._descents[job].T, self._inputs[job], out=out)


class Stack:
    """Trains jobs that have the same start and examples. Each one's delta is built only when it is asked for."""

    def __init__(self, context: ModelContext, trainer: Trainer, jobs: Sequence[Job]) -> None:
        self._context = context
        self._jobs = jobs
        config = context.config.train
        plans = [list(trainer.batches(job)) for job in jobs]
        order = sorted(range(len(jobs)), key=lambda job: -len(plans[job]))
        self._places = np.argsort(order).tolist()
        self._plans = [plans[job] for job in order]
        steps = [[batch for batch in step if batch is not None] for step in itertools.zip_longest(*self._plans)]
        rows = sum(max(map(len, step)) for step in steps)
        tensors = context.layout.split(jobs[0].start.vector)
        self._layers = [
            _Factored(weight, bias, len(jobs), rows)
            if rows * sum(weight.shape) < weight.numel()
            else _Whole(weight, bias, len(jobs))
            for weight, bias in zip(tensors[::2], tensors[1::2], strict=True)
        ]
        losses = jobs[0].start.vector.new_zeros(len(jobs))
        self._rates = [0.0] * len(jobs)
        self._history: list[list[float]] = []  # every job's rate at each step
        for number, batches in enumerate(steps):
            self._rates[: len(batches)] = [
                learning_rate(config, round_number=jobs[0].round, step=number, steps=len(plan))
                for plan in self._plans[: len(batches)]
            ]
            self._history.append(list(self._rates))
            losses[: len(batches)] += self._step(batches)
        self._losses = losses.tolist()

    def trained(self, job: int) -> Trained:
        place = self._places[job]
        layout = self._context.layout
        delta = torch.empty_like(self._jobs[job].start.vector)
        parts = layout.split(delta)
        for layer, weight, bias in zip(self._layers, parts[::2], parts[1::2], strict=True):
            layer.write_delta(place, weight)
            bias.copy_(layer.biases[place, 0])
        loss = self._losses[place] / sum(map(len, self._plans[place]))
        if not (math.isfinite(loss) and all_finite(delta)):
            raise Diverged()
        rates = [each[place] for each in self._history[: len(self._plans[place])]]
        metrics = {"loss": loss, "lr": rates[-1]}
        return Trained(
            delta=delta, buffers=[], site_only=[], carried={}, metrics=metrics, steps=len(rates), rates=rates
        )

    def _step(self, batches: list[Tensor]) -> Tensor:
        """Take a step, and return each job's sum of losses. A short batch is padded with examples of no weight."""
        context = self._context
        jobs = len(batches)
        sizes = [len(batch) for batch in batches]
        width = max(sizes)
        device = context.device
        indices = torch.cat(
            [
                batch if size == width else batch[torch.arange(width) % size]
                for batch, size in zip(batches, sizes, strict=True)
            ]
        )
        batch = to_device(context.task.batch(self._jobs[0].data.examples, indices, training=True), device)
        inputs = list[Tensor]()
        outputs = list[Tensor]()

        def forward(values: Tensor) -> Tensor:
            layers: Iterator[_Whole | _Factored] = iter(self._layers)
            for module in cast(nn.Sequential, context.model):
                if type(module) is nn.Linear:
                    inputs.append(values.reshape(jobs, width, module.in_features))
                    outputs.append(next(layers).forward(inputs[-1]).requires_grad_())
                    values = outputs[-1].flatten(0, 1)
                else:
                    values = module.forward(values)
            return values

        losses = context.task.example_losses(forward, batch).view(jobs, width)
        real = torch.arange(width, device=device) < torch.tensor(sizes, device=device)[:, None]
        scales = losses.new_tensor([-rate / size for rate, size in zip(self._rates, sizes, strict=False)])
        descents = torch.autograd.grad(losses, outputs, real * scales[:, None])
        with torch.no_grad():
            for layer, taken, descent in zip(self._layers, inputs, descents, strict=True):
                layer.step(taken, descent)
                layer.biases[:jobs] += descent.sum(1, keepdim=True)
            return (losses * real).sum(1)
