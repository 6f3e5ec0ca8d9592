"""One forward and backward pass of the task's loss, for many jobs at once."""

from torch.nn.attention import SDPBackend, sdpa_kernel
import itertools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import TorchFunctionMode

from umbel.common.errors import describe
from umbel.common.model.nested import leaves_of, with_leaves
from umbel.training.losses import Losses
from umbel.training.vectorised.convolution import Convolution, plain_convolution
from umbel.training.vectorised.findings import BackendBug, Unsuited, users_code
from umbel.training.vectorised.generators import JobGenerators
from umbel.training.vectorised.linear import SharedWeight
from umbel.training.vectorised.rows import Rows
from umbel.training.vectorised.unmapped import unmapped
from umbel.training.vectorised.watch import Watch, is_mapped_wrongly, name_of, tensors_in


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
        job_by_job: frozenset[str],
        generators: JobGenerators,
        *,
        bfloat16: bool = False,
    ) -> None:
        self._losses = losses
        self._linear = linear
        self._job_by_job = job_by_job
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
        mode = _Routing(rows, self._linear.values(), self._job_by_job, self._generators, watch)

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


class _Call(NamedTuple):
    """One call of a linear layer in a forward pass: its weight, its inputs, and the autograd edge of its outputs."""

    weight: SharedWeight
    inputs: Tensor
    outputs: GradientEdge


def _factors(calls: Sequence[_Call], gradients: Sequence[Tensor | None]) -> dict[SharedWeight, tuple[Tensor, Tensor]]:
    """Return the factors of each linear weight's gradient: its inputs and its outputs' gradients, over all calls."""
    pairs = defaultdict(list)
    for call, gradient in zip(calls, gradients, strict=True):
        if gradient is not None:
            pairs[call.weight].append((call.inputs, gradient))
    return {
        weight: each[0] if len(each) == 1 else (torch.cat([a for a, _ in each], 1), torch.cat([b for _, b in each], 1))
        for weight, each in pairs.items()
    }


def linear_arguments(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the arguments of a call of `F.linear` in order, whether they were given by position or by name."""
    return input, weight, bias


class _Routing(TorchFunctionMode):
    """Intercepts torch calls during a forward pass under vmap, where vmap's own handling is slow or wrong.

    `F.linear` and `F.conv2d` go to the matching `SharedWeight`, and their inputs are recorded. The functions named in
    `job_by_job`, such as dropout, run separately for each job. Every call is first shown to the `Watch`.

    Attributes:
        anchor: Any tensor that vmap maps over.
        calls: The calls of linear layers so far.
        error: The first exception that a torch call has raised.
    """

    anchor: Tensor

    def __init__(
        self,
        rows: Rows,
        linear: Iterable[SharedWeight],
        job_by_job: frozenset[str],
        generators: JobGenerators,
        watch: Watch,
    ) -> None:
        super().__init__()
        self._rows = rows
        self._linear = {id(each.first): each for each in linear}
        self._job_by_job = job_by_job
        self._generators = generators
        self._watch = watch
        self.calls: list[_Call] = []
        self.error: Exception | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._route(func, args, kwargs or {})
        except Exception as error:
            self.error = self.error or error
            raise

    def _route(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = name_of(func)
        if func is nn.functional.linear:
            inputs, weight, bias = linear_arguments(*args, **kwargs)
            if id(weight) in self._linear and inputs.shape[-1:] == weight.shape[1:] and inputs.dtype == weight.dtype:
                self._watch.check(name, tensors_in([inputs, bias]))
                with _backends_code():
                    return self._apply(self._linear[id(weight)], inputs, bias)
        if func is nn.functional.conv2d:
            call = plain_convolution(*args, **kwargs)
            if call and id(call.weight) in self._linear:
                self._watch.check(name, tensors_in([call.inputs, call.bias]))
                with _backends_code():
                    return self._convolve(call)
        self._watch.check(name, tensors_in((*args, *kwargs.values())))
        if name in self._job_by_job or is_mapped_wrongly(func, kwargs):
            return self._job_by_job_call(func, args, kwargs)
        if func in (nn.functional.linear, nn.functional.multi_head_attention_forward):
            args = _contiguous(args, 1 if func is nn.functional.linear else 3)
        return func(*args, **kwargs)

    def _apply(self, weight: SharedWeight, inputs: Tensor, bias: Tensor | None) -> Tensor:
        def stacked(inputs: Tensor, *biases: Tensor) -> tuple[Tensor]:
            flat = inputs.reshape(len(inputs), -1, inputs.shape[-1])
            outputs = weight.forward(self._rows, flat)
            if torch.is_grad_enabled():
                self.calls.append(_Call(weight, flat.detach(), get_gradient_edge(outputs.requires_grad_())))
            # Either way the model gets a new tensor, which it may change in place.
            outputs = outputs + biases[0][:, None] if biases else outputs.clone()
            return (outputs.view(*inputs.shape[:-1], -1),)

        return unmapped(stacked, self.anchor, *tensors_in([inputs, bias]))[0]

    def _convolve(self, call: Convolution) -> Tensor:
        def stacked(inputs: Tensor, *biases: Tensor) -> tuple[Tensor]:
            images = inputs.flatten(0, 1)
            maps = nn.functional.conv2d(images, call.weight, None, call.stride, call.padding).movedim(1, -1)
            outputs = maps.reshape(len(inputs), -1, maps.shape[-1])
            if torch.is_grad_enabled():
                patches = call.patches(images.detach()).reshape(*outputs.shape[:2], -1)
                outputs = outputs if outputs.requires_grad else outputs.detach().requires_grad_()
                edge = get_gradient_edge(outputs)
                self.calls.append(_Call(self._linear[id(call.weight)], patches, edge))
            outputs = outputs + biases[0][:, None] if biases else outputs.clone()
            return (outputs.view(*inputs.shape[:2], *maps.shape[1:]).movedim(-1, 2),)

        return unmapped(stacked, self.anchor, *tensors_in([call.inputs, call.bias]))[0]

    def _job_by_job_call(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """From inside vmap, call a torch function once per site with its random state, and stack the results."""
        in_place = func.__name__.endswith("_") or kwargs.get("inplace")
        results: list[Any] = []

        def stacked(*tensors: Tensor) -> tuple[Tensor, ...]:
            sliced = [each.unbind() for each in tensors]
            for place, row in enumerate(self._rows.numbers):
                own = [each[place].clone() if in_place else each[place] for each in sliced]
                own_args, own_kwargs = with_leaves((args, kwargs), own)
                with self._generators.torch_only(row):
                    results.append(func(*own_args, **own_kwargs))
            return tuple(map(_stacked, zip(*map(leaves_of, results), strict=True)))

        outputs = unmapped(stacked, self.anchor, *leaves_of((args, kwargs)))
        return args[0].copy_(outputs[0]) if in_place else with_leaves(results[0], outputs)


def _contiguous(arguments: Sequence[Any], count: int) -> list[Any]:
    """Return a call's arguments with its first `count` tensors made contiguous. Equal arguments stay one object.

    For an input that isn't contiguous, vmap copies a linear layer's weight once for each row of the input.
    """
    made = {id(each): each for each in arguments[:count]}
    made = {key: each.contiguous() for key, each in made.items()}
    return [*(made[id(each)] for each in arguments[:count]), *arguments[count:]]


@contextmanager
def _backends_code() -> Iterator[None]:
    """Mark an exception as the backend's own, although the block runs within a call of the user's model."""
    try:
        yield
    except Unsuited:
        raise
    except Exception as error:
        raise BackendBug(f"The vectorised backend has failed: {describe(error)}", code="backend-bug") from error


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    """Stack `tensors` so that each keeps its memory layout, because dropout's masks depend on the layout."""
    order = sorted(range(tensors[0].ndim), key=lambda dimension: -tensors[0].stride()[dimension])
    stacked = torch.stack([each.permute(order) for each in tensors])
    return stacked.permute(0, *(1 + order.index(dimension) for dimension in range(len(order))))
