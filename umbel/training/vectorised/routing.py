"""Taking over the torch calls of a forward pass under vmap that vmap itself would make slowly or wrongly."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import TorchFunctionMode

from umbel.common.errors import describe
from umbel.common.model.nested import leaves_of, with_leaves
from umbel.training.vectorised import channels_last
from umbel.training.vectorised.convolution import Convolution, plain_convolution
from umbel.training.vectorised.findings import BackendBug, Findings, Unsuited
from umbel.training.vectorised.generators import JobGenerators
from umbel.training.vectorised.linear import SharedWeight
from umbel.training.vectorised.rows import Rows
from umbel.training.vectorised.unmapped import unmapped
from umbel.training.vectorised.watch import Watch, is_mapped_wrongly, name_of, require_order, tensors_in

_SPATIAL = frozenset({"conv2d", "max_pool2d", "avg_pool2d", "adaptive_avg_pool2d"})
_CONV2D_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_IGNORED = -100  # the label that `F.cross_entropy` leaves out by default
_USUAL_OPTIONS = {
    "size_average": None,
    "reduce": None,
    "ignore_index": _IGNORED,
    "reduction": "mean",
    "label_smoothing": 0,
}


class LinearCall(NamedTuple):
    """One call of a linear layer in a forward pass: its weight, its inputs, and the autograd edge of its outputs."""

    weight: SharedWeight
    inputs: Tensor
    outputs: GradientEdge


def linear_arguments(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the arguments of a call of `F.linear` in order, whether they were given by position or by name."""
    return input, weight, bias


class Routing(TorchFunctionMode):
    """Intercepts torch calls during a forward pass under vmap, where vmap's own handling is slow or wrong.

    `F.linear` and `F.conv2d` go to the matching `SharedWeight`, and their inputs are recorded. The functions named in
    `findings.job_by_job`, such as dropout, run separately for each job. Every call is first shown to the `Watch`.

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
        findings: Findings,
        generators: JobGenerators,
        watch: Watch,
    ) -> None:
        super().__init__()
        self._rows = rows
        self._linear = {id(each.first): each for each in linear}
        self._findings = findings
        self._generators = generators
        self._watch = watch
        self._orders = iter(findings.memory_orders)
        self.calls: list[LinearCall] = []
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
            if id(weight) in self._linear and _is_plain_linear(inputs, weight, bias):
                self._watch.check(name, tensors_in([inputs, bias]))
                with _backends_code():
                    return self._apply(self._linear[id(weight)], inputs, bias)
        if func is nn.functional.conv2d:
            call = plain_convolution(*args, **kwargs)
            if call and id(call.weight) in self._linear and _is_plain_product(call.inputs, call.weight):
                self._watch.check(name, tensors_in([call.inputs, call.bias]))
                with _backends_code():
                    return self._convolve(call)
        self._watch.check(name, tensors_in((*args, *kwargs.values())))
        if name in self._findings.job_by_job:
            require_order(next(self._orders, ()), args)
            return self._job_by_job_call(func, args, kwargs)
        if is_mapped_wrongly(func, kwargs):
            return self._job_by_job_call(func, args, kwargs)
        if self._findings.channels_last and name in _SPATIAL and args and args[0].ndim == 4:
            return self._spatial(func, args, kwargs)
        if func is nn.functional.cross_entropy and _is_plain_cross_entropy(*args, **kwargs):
            return unmapped(_mean_cross_entropies, self.anchor, *args)[0]
        if func in (nn.functional.linear, nn.functional.multi_head_attention_forward):
            args = _contiguous(args, 1 if func is nn.functional.linear else 3)
        return func(*args, **kwargs)

    def _spatial(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """Run a convolution or a pooling of a channels-last model for all the jobs, keeping that memory format."""
        if func is nn.functional.conv2d:
            options = dict(zip(_CONV2D_ARGUMENTS, args, strict=False)) | kwargs
            tensors = tensors_in([options.pop(name, None) for name in _CONV2D_ARGUMENTS[:3]])
            return unmapped(partial(channels_last.conv2d, options=options), self.anchor, *tensors)[0]
        if args[0].stride(1) != 1:  # the plain loop would leave these maps in their other format too
            return func(*args, **kwargs)
        pool = partial(channels_last.pool2d, pool=lambda images: func(images, *args[1:], **kwargs))
        return unmapped(pool, self.anchor, args[0])[0]

    def _apply(self, weight: SharedWeight, inputs: Tensor, bias: Tensor | None) -> Tensor:
        def stacked(inputs: Tensor, *biases: Tensor) -> tuple[Tensor]:
            flat = inputs.reshape(len(inputs), -1, inputs.shape[-1])
            outputs = weight.forward(self._rows, flat)
            if torch.is_grad_enabled():
                self.calls.append(LinearCall(weight, flat.detach(), get_gradient_edge(outputs.requires_grad_())))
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
                self.calls.append(LinearCall(self._linear[id(call.weight)], patches, edge))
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


def _is_plain_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Return whether a call of `F.linear` has inputs of the weight's width, and one bias for each output or none."""
    shapes_fit = inputs.shape[-1:] == weight.shape[1:] and (bias is None or bias.shape == weight.shape[:1])
    return shapes_fit and _is_plain_product(inputs, weight)


def _is_plain_product(inputs: Tensor, weight: Tensor) -> bool:
    """Return whether a layer has any inputs, and multiplies them in its weight's own precision."""
    return bool(inputs.numel()) and inputs.dtype == weight.dtype and not torch.is_autocast_enabled(weight.device.type)


def _is_plain_cross_entropy(logits: Tensor, labels: Tensor, **options: Any) -> bool:
    """Return whether a call of `F.cross_entropy` takes a mean over rows of logits with a class each, and no more."""
    usual = all(options.get(name, value) == value for name, value in _USUAL_OPTIONS.items())
    classes = labels.dtype == torch.int64 and labels.shape == logits.shape[:1]
    return logits.ndim == 2 and classes and options.get("weight") is None and usual


def _mean_cross_entropies(logits: Tensor, labels: Tensor) -> tuple[Tensor]:
    """Return each job's mean loss from one call. vmap would use a version in Python, which takes long to import."""
    losses = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
    return (losses.view(labels.shape).sum(1) / labels.ne(_IGNORED).sum(1),)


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
