"""Showing that a model computes each example by itself, from the operations that it performs.

The model runs on two examples, and then on the same two twice over. A tensor that holds examples is then exactly twice
as large, whatever the data and however the model reshapes it. So the shapes show an operation that sums over the
examples, pairs them or works along them, even where its effect on the result is zero or too small to measure.
"""

import gc
import inspect
import random
import re
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Size, Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from umbel.common.errors import UmbelError, describe
from umbel.common.model.nested import leaves_of, map_leaves
from umbel.training.gpus.batchnorm import SharedStatistics
from umbel.training.gpus.calls import Call

# These operations mix the entries along every dimension but the first, and have no argument that says so.
_ONLY_FIRST_DIMENSION = re.compile(r"convolution|pool|upsample|group_norm|grid_sampler")
# This file asks whether any example is padded, but only to choose between attention masks that have the same effect.
_ATTENTION_MASKS = "transformers/masking_utils.py:"
_TO_PYTHON = (Tensor.tolist, Tensor.numpy, Tensor.__array__)
_OWN_CODE = tuple(f"{Path(file).parent}/" for file in (torch.__file__, __file__))
_IN_THE_LOSS = "Return one output for each example, and do the rest in the task's loss"


class _Operation(NamedTuple):
    """One operation of a forward pass, without its tensors."""

    name: str
    place: str  # the file and line that asked for it
    inputs: list[Size]
    output: Size | None
    options: dict[str, Any]  # the arguments that are no tensors
    tags: Sequence[torch.Tag] = ()
    is_view: bool = False


class _Pass(NamedTuple):
    """What one forward pass did."""

    operations: list[_Operation]
    outputs: list[Size]
    results: Mapping[int, Tensor]  # weak references to the operations' results, by the operation's number


def example_dimensions(call: Call) -> list[int | None]:
    """Return the dimension that holds the examples in each tensor that a call returns, or None where there is none.

    Raises:
        Unsupported: The operations of the call don't show that it computes each example by itself.
    """
    try:
        _watch(call, copies=1)  # fills any cache that the model keeps
        once = _watch(call, copies=1)
        twice = _watch(call, copies=2)
    except UmbelError:
        raise
    except Exception as error:
        raise call.refusal(
            f"fails on a part of a batch ({describe(error)})",
            code="model-fails-on-part",
            remedy="Give it all that differs between examples as tensors with the examples first",
        ) from error
    for number, (one, two) in enumerate(zip(once.operations, twice.operations, strict=False)):
        if one.name != two.name:
            reason = f"takes other steps for another number of examples ({two.place})"
            raise call.refusal(reason, code="model-mixes-examples")
        if fault := _mixing(one, two):
            reason = f"{fault} ({two.name}, at {two.place})"
            raise call.refusal(reason, code="model-mixes-examples", remedy=_IN_THE_LOSS)
        if torch.Tag.nondeterministic_seeded in two.tags and (fault := _shared_draw(one, two)):
            raise call.refusal(f"{fault} ({two.name}, at {two.place})", code="model-shares-a-draw")
        if one.output != two.output and _outlives(twice, number):
            reason = f"keeps a result for later ({two.place}), which would have only one GPU's examples"
            raise call.refusal(reason, code="model-keeps-results", remedy="Have it return that result")
    if (len(once.operations), len(once.outputs)) != (len(twice.operations), len(twice.outputs)):
        raise call.refusal("takes other steps for another number of examples", code="model-mixes-examples")
    return [next(iter(_grown(one, two)), None) for one, two in zip(once.outputs, twice.outputs, strict=True)]


def _mixing(one: _Operation, two: _Operation) -> str:
    """Return how an operation mixes examples, or "" if it doesn't, from its records for a batch and for twice that."""
    grown = list(map(_grown, one.inputs, two.inputs))
    if not any(grown) or two.name.startswith("new_"):  # `new_zeros` and its like read only the dtype and the device
        return ""
    if two.place.startswith(_ATTENTION_MASKS):
        return ""
    if one.output is None or two.output is None or two.output.numel() != 2 * one.output.numel():
        return "combines the examples of a batch"
    if torch.Tag.pointwise in two.tags and one.options != two.options:
        return "computes with a number that changes from batch to batch, such as their size"
    along = {dimension % max(1, len(two.inputs[0])) for dimension in _mixed_dimensions(two)}
    if along.intersection(grown[0]) or ("rnn" in two.name and not any(grown[1:])):  # each example needs a state
        return "works along the examples of a batch"
    return ""


def _mixed_dimensions(operation: _Operation) -> Sequence[int]:
    """Return the dimensions of an operation's first input along which entries affect each other."""
    if operation.is_view or operation.name in ("cat", "stack"):
        return ()
    if _ONLY_FIRST_DIMENSION.search(operation.name):
        return range(1, len(operation.inputs[0]))
    if "attention" in operation.name:
        return -2, -1
    if "batch_norm" in operation.name and operation.options.get("training"):
        return 0, *range(2, len(operation.inputs[0]))
    named = operation.options.get("dim", operation.options.get("dims"))
    return [named] if isinstance(named, int) else named or ()


def _shared_draw(one: _Operation, two: _Operation) -> str:
    """Return why the GPUs can't each make a random draw for their own examples, or "" if they can."""
    if two.options.get("dropout_p") == 0:  # attention counts as random even without dropout
        return ""
    if two.options.get("generator") is not None:
        return "draws from a generator of its own, whose copies would give every GPU the same numbers"
    if two.name == "randperm" or one.output == two.output:
        return "makes one random draw for the whole batch, which each GPU would make differently"
    return ""


def _grown(one: Size, two: Size) -> list[int]:
    return [dimension for dimension, lengths in enumerate(zip(one, two, strict=False)) if lengths[0] != lengths[1]]


def _watch(call: Call, *, copies: int) -> _Pass:
    """Run a call on `copies` copies of its first two examples, and return what it did."""
    recorder = _Recorder()
    with recorder:
        part = call.detached().with_rows(lambda tensor: torch.cat([tensor[:2]] * copies))
    before = _contents(part), _other_generators()
    # A GPU gets the whole batch's statistics for BatchNorm. In its place comes an operation that mixes only the
    # channels, which shows a model that has folded its examples into them.
    with SharedStatistics(lambda inputs, *_, **__: inputs.softmax(1)), _Exports(recorder), recorder:
        result = part.run()
    if _contents(part) != before[0]:
        reason = "changes its arguments, which the loss would not see"
        raise call.refusal(reason, code="model-changes-arguments", remedy="Have it work on copies")
    if _other_generators() != before[1]:
        reason = "draws from NumPy's or Python's generator, where a draw for one example can't be told from one for all"
        raise call.refusal(reason, code="model-shares-a-draw", remedy="Have it draw with torch")
    kinds: set[type] = set()
    map_leaves(result, lambda leaf: kinds.add(type(leaf)))
    if odd := [kind.__name__ for kind in kinds if not issubclass(kind, Tensor | None)]:
        reason = f"returns a {odd[0]}, whose parts from several GPUs can't be joined"
        raise call.refusal(reason, code="output-not-tensors", remedy="Have it return only tensors")
    outputs = [tensor.shape for tensor in leaves_of(result)]
    return _Pass(recorder.operations, outputs, recorder.results)


def _outlives(finished: _Pass, number: int) -> bool:
    """Return whether anything still refers to the result of an operation of a pass."""
    if number in finished.results:
        gc.collect()
    return number in finished.results


def _contents(call: Call) -> list[tuple[int, int]]:
    """Return a value that changes when a tensor among a call's arguments is replaced, removed or written to."""
    return [(id(tensor), tensor._version) for tensor in call.tensors]


def _other_generators() -> tuple[object, ...]:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), *state[2:]


class _Recorder(TorchDispatchMode):
    """Records each of PyTorch's basic operations in the block."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[_Operation] = []
        self.results: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        declared = func._schema.arguments
        given = {each.name: each.default_value for each in declared}
        given |= dict(zip((each.name for each in declared), args, strict=False)) | (kwargs or {})
        if isinstance(given.get("indices"), list | tuple):
            given["dims"] = list(_rearranged(given["indices"]))
        outputs = leaves_of(result)  # any after the first are indices or work space
        if outputs:
            self.results[len(self.operations)] = outputs[0]
        operation = _Operation(
            name=func.overloadpacket.__name__,
            place=_place(),
            inputs=[tensor.shape for tensor in leaves_of(given)],
            output=outputs[0].shape if outputs else None,
            options={name: value for name, value in given.items() if not leaves_of(value)},
            tags=func.tags,
            is_view=func.is_view or torch.Tag.inplace_view in func.tags,
        )
        self.operations.append(operation)
        return result


def _rearranged(indices: Sequence[Tensor | None]) -> Iterator[int]:
    """Yield the dimensions in which indexing, as in `tensor[rows, columns]`, takes entries out of their order."""
    dimension = 0
    for index in indices:
        if index is not None and index.dtype == torch.bool:
            dimension += index.ndim
            continue
        if index is not None and index.flatten().tolist() != list(range(index.numel())):
            yield dimension
        dimension += 1


class _Exports(TorchFunctionMode):
    """Records each tensor that is handed to Python or NumPy, where its use can't be followed."""

    def __init__(self, recorder: _Recorder) -> None:
        self._operations = recorder.operations

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _TO_PYTHON:
            self._operations.append(_Operation(func.__name__, _place(), [args[0].shape], None, {}))
        return func(*args, **(kwargs or {}))


def _place() -> str:
    """Return the file and line of the model's code that is running."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_OWN_CODE):
        frame = frame.f_back
    return f"{Path(*Path(frame.f_code.co_filename).parts[-2:])}:{frame.f_lineno}" if frame else ""
