"""Copying a call to the helper processes: the module's objects as a pickle, and its tensors from GPU to GPU.

The module is copied anew for each call. So a helper needs neither the task nor its data, and can't miss a change to a
weight, a buffer, a layer's mode or any other attribute.
"""

import io
import pickle
from collections.abc import Collection
from typing import Any, NamedTuple

import cloudpickle  # type: ignore[import-untyped]
import torch
from torch import Tensor, nn

from umbel.common.errors import describe
from umbel.training.gpus.calls import Call
from umbel.training.gpus.group import Group

Key = tuple[int, int]


def key_of(tensor: Tensor) -> Key:
    """Return the name under which the helpers keep a frozen tensor from call to call."""
    return id(tensor), tensor._version


class _Label(NamedTuple):
    """Describes a tensor of a call to the process that will receive it."""

    key: Key
    shape: torch.Size
    dtype: torch.dtype
    on_cpu: bool
    is_parameter: bool
    requires_grad: bool


class Parcel(NamedTuple):
    """A pickled call, with a label in place of each of its tensors."""

    pickled: bytes
    labels: list[_Label]

    def unpack(self, group: Group, held: dict[Key, Tensor], frozen: Collection[Key]) -> tuple[Call, list[Tensor]]:
        """Receive the tensors that are not in `held`, and return the call and its tensors.

        Those that are `frozen` are added to `held`.
        """
        tensors = []
        for label in self.labels:
            if (tensor := held.get(label.key)) is None:
                device = "cpu" if label.on_cpu else group.device
                tensor = group.broadcast(torch.empty(label.shape, dtype=label.dtype, device=device))
                tensor = nn.Parameter(tensor, requires_grad=False) if label.is_parameter else tensor
            if label.key in frozen:
                held[label.key] = tensor
            tensors.append(tensor.requires_grad_(label.requires_grad))
        return _Unpickler(self.pickled, [group.device, *tensors]).load(), tensors


def pack(call: Call, device: torch.device) -> tuple[Parcel, list[Tensor]]:
    """Return the parcel of a call on `device`, and the tensors that it leaves out."""
    pickler = _Pickler(buffer := io.BytesIO(), device)
    try:
        pickler.dump(call)
    except Exception as error:
        reason = f"can't be copied to another process ({describe(error)})"
        raise call.refusal(reason, code="model-not-picklable", remedy="Make it picklable") from error
    labels = [
        _Label(key_of(each), each.shape, each.dtype, each.is_cpu, isinstance(each, nn.Parameter), each.requires_grad)
        for each in pickler.tensors
    ]
    return Parcel(buffer.getvalue(), labels), pickler.tensors


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles the device as the number 0, and the tensors as numbers from 1.

    cloudpickle includes the code of a class that another process can't import, such as one from a notebook.
    """

    def __init__(self, file: io.BytesIO, device: torch.device) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []
        self._device = device
        self._numbers: dict[int, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, torch.device) and value == self._device:
            return 0
        if not (isinstance(value, Tensor) and value.layout == torch.strided):
            return None
        if id(value) not in self._numbers:
            self.tensors.append(value)
            self._numbers[id(value)] = len(self.tensors)
        return self._numbers[id(value)]


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, numbered: list[Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._numbered = numbered

    def persistent_load(self, number: int) -> Any:
        return self._numbered[number]
