"""One forward and backward pass of the task's loss, for many jobs at once."""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from umbel.common.model.nested import with_leaves
from umbel.training.losses import Losses
from umbel.training.vectorised.findings import Findings, Unsuited, users_code
from umbel.training.vectorised.generators import JobGenerators
from umbel.training.vectorised.linear import SharedWeight
from umbel.training.vectorised.routing import LinearCall, Routing
from umbel.training.vectorised.rows import Rows
from umbel.training.vectorised.watch import Watch


class Batches(NamedTuple):
    """One training batch for each of several jobs. The batches differ only in the values of their tensors."""

    template: Any
    tensors: list[Tensor]  # with a row for each job

    def of(self, tensors: Iterable[Tensor]) -> Any:
        """Return a batch with the structure of `template`, such as a tuple or a dict, that holds `tensors`."""
        return with_leaves(self.template, tensors)


@dataclass(frozen=True)
class Pass:
    """The result of one forward and backward pass for several jobs. Every tensor has a row for each job."""

    parts: dict[str, Tensor]  # the loss and its named parts
    gradients: dict[str, Tensor]  # by name, for the weights that the loss used
    buffers: dict[str, Tensor]  # as the pass has left them
    factors: dict[SharedWeight, tuple[Tensor, Tensor]]  # each linear weight's inputs and output gradients


class Passes:
    """Computes many sites' losses and gradients at once, by running one model on each site's weights under vmap."""

    def __init__(
        self,
        losses: Losses,
        linear: Mapping[str, SharedWeight],
        findings: Findings,
        generators: JobGenerators,
        *,
        bfloat16: bool = False,
    ) -> None:
        self._losses = losses
        self._linear = linear
        self._findings = findings
        self._generators = generators
        self._bfloat16 = bfloat16
        self._places = _places(losses)
        self._parameters = dict(losses.model.named_parameters())
        self._device = next(iter(self._parameters.values())).device
        self._own = self._parameters | dict(losses.model.named_buffers())

    def run(self, rows: Rows, weights: Mapping[str, Tensor], buffers: Mapping[str, Tensor], batches: Batches) -> Pass:
        """Run one vmapped forward and backward pass for the sites that `rows` selects, each on its own batch.

        `weights` and `buffers` are stacked over all the sites, selected or not. Raise `Unsuited` if the pass does
        anything that vmap can't follow, in which case the weights may have been changed.
        """
        taken = {name: rows.take(each).detach() for name, each in weights.items()}
        learning = {name: each.requires_grad_() for name, each in taken.items() if self._parameters[name].requires_grad}
        versions = [each._version for each in taken.values()]
        own = {**taken, **{name: rows.take(each).clone() for name, each in buffers.items()}}
        shared = {name: each.first for name, each in self._linear.items()}
        watch = Watch((self._own[name] for name in [*own, *shared]), shared.values())
        mode = Routing(rows, self._linear.values(), self._findings, self._generators, watch)

        def one_job(
            anchor: Tensor, values: list[Tensor], batch: list[Tensor]
        ) -> tuple[dict[str, Tensor], list[Tensor]]:
            mode.anchor = anchor
            named = dict(zip(own, values, strict=True)) | shared
            parameters = {name: named[name] for name in [*taken, *shared]}
            for name, each in parameters.items():  # so that `isinstance` and a parameter's own attributes still work
                vars(each).update(vars(self._parameters[name]), _is_param=True)
            tensors = {place: each for name, each in named.items() for place in self._places[name]}
            with mode:
                parts = torch.func.functional_call(self._losses, tensors, (batches.of(batch),), tie_weights=False)
            if any(tensors[place] is not each for name, each in parameters.items() for place in self._places[name]):
                raise Unsuited("the forward pass replaces a weight")
            return parts, [tensors[self._places[name][0]] for name in buffers]

        with users_code(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")  # vmap then loops over the jobs itself
            with self._precision(), self._attention():
                parts, changed = torch.func.vmap(one_job)(torch.empty(len(rows)), list(own.values()), batches.tensors)
            if mode.error:  # the model has caught it, and gone on in a way that it wouldn't in the plain loop
                raise mode.error
            if versions != [each._version for each in taken.values()]:
                raise Unsuited("the forward pass changes a weight in place")
            wanted: list[Any] = [*learning.values(), *(call.outputs for call in mode.calls)]
            resident = [each for each in self._parameters.values() if each.requires_grad]
            found = torch.autograd.grad(parts["loss"].sum(), wanted + resident, allow_unused=True)
        if any(each is not None for each in found[len(wanted) :]):
            raise Unsuited("the loss reaches a weight through a reference of its own, and not through the model")
        return Pass(
            parts={name: each.detach().reshape(-1).float() for name, each in parts.items()},
            gradients={name: each for name, each in zip(learning, found, strict=False) if each is not None},
            buffers={name: each.detach() for name, each in zip(buffers, changed, strict=True)},
            factors=_factors(mode.calls, found[len(learning) : len(wanted)]),
        )

    def _precision(self) -> AbstractContextManager[object]:
        return torch.autocast(self._device.type, torch.bfloat16) if self._bfloat16 else nullcontext()

    def _attention(self) -> AbstractContextManager[object]:
        """On a CPU, have attention computed from plain operations: vmap has no rule for the fused kernel there."""
        return sdpa_kernel(SDPBackend.MATH) if self._device.type == "cpu" else nullcontext()


def _places(losses: Losses) -> dict[str, list[str]]:
    """Map each parameter's and buffer's first name in the model to all the attribute paths that hold that tensor.

    `functional_call` would find tied tensors itself, but it never restores a module that the model lists twice.
    """
    places: dict[int, list[str]] = defaultdict(list)
    for prefix, module in losses.named_modules():
        options: dict[str, Any] = {"prefix": prefix, "recurse": False, "remove_duplicate": False}
        for name, tensor in itertools.chain(module.named_parameters(**options), module.named_buffers(**options)):
            places[id(tensor)].append(name)
    return {names[0].removeprefix("model."): names for names in places.values()}


def _factors(
    calls: Sequence[LinearCall], gradients: Sequence[Tensor | None]
) -> dict[SharedWeight, tuple[Tensor, Tensor]]:
    """Return the factors of each linear weight's gradient: its inputs and its outputs' gradients, over all calls."""
    pairs = defaultdict(list)
    for call, gradient in zip(calls, gradients, strict=True):
        if gradient is not None:
            pairs[call.weight].append((call.inputs, gradient))
    return {
        weight: each[0] if len(each) == 1 else (torch.cat([a for a, _ in each], 1), torch.cat([b for _, b in each], 1))
        for weight, each in pairs.items()
    }
