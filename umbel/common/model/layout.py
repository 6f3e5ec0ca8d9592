"""The one description of which of a model's tensors travel, and in what order."""

import copy
import hashlib
import itertools
import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from umbel.common.errors import UsageError
from umbel.common.model.memory import reclaim
from umbel.common.model.nested import to_device
from umbel.common.model.spectral import refresh_spectral_vectors, spectral_vectors
from umbel.common.model.transfers import HOST, copied, copy_into, moved
from umbel.common.wire.binary import Bytes, Reader, view_bytes

DIGEST_BYTES = 16  # enough that a server can't forge a second plan with the digest of a cheaper one


@dataclass(frozen=True)
class Slot:
    """The name, shape and dtype of one of the model's tensors. A tied tensor has one slot, under its first name."""

    name: str
    shape: torch.Size
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return self.shape.numel()


@dataclass(frozen=True)
class Weights:
    """The tensors of a model that travel between the server and the sites. Nobody changes them in place."""

    vector: Tensor  # every shared parameter, flat, in float32 or wider
    buffers: Sequence[Tensor]  # in their own dtypes and shapes

    @cached_property
    def on_host(self) -> "Weights":
        """These weights in the host's memory. One copy from a GPU serves messages, digests and files alike."""
        return replace(self) if self.vector.is_cpu else self.to(HOST)

    def state(self) -> dict[str, Any]:
        """Return the weights as a checkpoint stores them."""
        return {"vector": self.on_host.vector, "buffers": self.on_host.buffers}

    def to(self, device: torch.device) -> "Weights":
        return Weights(self.vector.to(device), moved(self.buffers, device))


class Factors(NamedTuple):
    """Where one LoRA adapter's two matrices are: the positions of A and B in `Layout.shared`, and its rows of A."""

    a: int
    b: int
    rows: slice


class Layout:
    """Sorts a model's tensors by role, and converts between the model and the flat `Weights` that travel.

    `shared` parameters train and travel. `buffers` travel without gradients. `frozen` parameters never change and are
    never sent. `site_only` tensors train at each site and stay there.
    """

    def __init__(self, model: nn.Module, *, site_only: Collection[str] = (), buffers_travel: bool = True) -> None:
        self._derives_buffers = not buffers_travel and bool(spectral_vectors(model))
        tensors = {name: value for name, value in model.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}
        if unknown := set(site_only) - set(tensors):
            raise UsageError(
                f"The task keeps {sorted(unknown)} at the site, but the model has no such tensors.",
                code="unknown-tensor",
            )
        local = {id(tensors[name]) for name in site_only}
        self.shared: list[Slot] = []
        self.buffers: list[Slot] = []
        self.frozen: list[Slot] = []
        self.site_only: list[Slot] = []
        seen = set()
        for name, tensor in tensors.items():
            if id(tensor) in seen:
                continue
            seen.add(id(tensor))
            if id(tensor) in local:
                role = self.site_only
            elif not isinstance(tensor, nn.Parameter):
                role = self.buffers
            else:
                role = self.shared if tensor.requires_grad else self.frozen
            role.append(Slot(name, tensor.shape, tensor.dtype))
        self.site_only_buffers = [slot for slot in self.site_only if not isinstance(tensors[slot.name], nn.Parameter)]
        self.sizes = [slot.size for slot in self.shared]
        self.size = sum(self.sizes)
        if not self.size:
            raise UsageError(
                "The model has nothing to train: every parameter is frozen or stays at the site.",
                code="nothing-to-train",
            )
        if complex_slots := [slot.name for slot in self.shared + self.buffers if slot.dtype.is_complex]:
            raise UsageError(
                f"{complex_slots[0]} is complex. Store it as a real tensor with torch.view_as_real.",
                code="complex-tensor",
            )
        self.dtype = torch.float64 if any(slot.dtype == torch.float64 for slot in self.shared) else torch.float32

    def with_shared(self, shared: list[Slot]) -> "Layout":
        """Return the layout of a model that has these shared parameters, and is otherwise the same."""
        other = copy.copy(self)
        vars(other).pop("_runs", None)
        other.shared = shared
        other.sizes = [slot.size for slot in shared]
        other.size = sum(other.sizes)
        return other

    def split(self, vector: Tensor) -> list[Tensor]:
        """Split a flat weight vector into views with the shapes of the parameters that the sites train together."""
        return [
            part.view(slot.shape) for slot, part in zip(self.shared, vector.split_with_sizes(self.sizes), strict=True)
        ]

    def named(self, vector: Tensor) -> dict[str, Tensor]:
        """Split a flat `vector` into views that are shaped as the shared parameters, by the parameters' names."""
        return {slot.name: part for slot, part in zip(self.shared, self.split(vector), strict=True)}

    def read(self, model: nn.Module) -> Weights:
        """Return a copy of the model's shared parameters and buffers."""
        vector = torch.cat([tensor.detach().reshape(-1) for tensor in find(model, self.shared)]).to(self.dtype)
        return Weights(vector, copied(find(model, self.buffers), vector.device))

    def write(self, model: nn.Module, weights: Weights) -> None:
        """Copy `weights` into the model. If buffers are not exchanged, recompute spectral norm's from the weights."""
        assign(model, self.shared, self.split(weights.vector))
        assign(model, self.buffers, weights.buffers)
        if self._derives_buffers:
            refresh_spectral_vectors(model)

    def rounded(self, vector: Tensor) -> Tensor:
        """Return `vector` rounded to each parameter's dtype, as the model would hold it in half precision."""
        if self._runs == [(self.dtype, self.size)]:
            return vector
        return torch.cat([part.to(self.dtype) for part in self._native(vector)])

    def rounded_weights(self, weights: Weights) -> Weights:
        """Return `weights` as the model would hold them. That is the same object unless some are in half precision."""
        vector = self.rounded(weights.vector)
        return weights if vector is weights.vector else Weights(vector, weights.buffers)

    def pack_vector(self, vector: Tensor) -> Bytes:
        """Serialise `vector`, with each parameter in its own dtype. The result may be the vector's own memory."""
        parts = self._native(vector)
        return view_bytes(parts[0]) if len(parts) == 1 else b"".join(_host_bytes(parts))

    def unpack_vector(self, reader: Reader) -> Tensor:
        parts = [reader.host_tensor(size, dtype) for dtype, size in self._runs]
        return to_device(parts[0] if len(parts) == 1 else torch.cat(parts), reader.device).to(self.dtype)

    def pack_buffers(self, buffers: Sequence[Tensor]) -> bytes:
        return b"".join(_host_bytes(buffers))

    def unpack_buffers(self, reader: Reader) -> list[Tensor]:
        buffers = [reader.host_tensor(slot.size, slot.dtype).view(slot.shape) for slot in self.buffers]
        return moved(buffers, reader.device)

    def digest(self, weights: Weights) -> bytes:
        """Return a hash of `weights`, by which the server and a site check that they hold the same bits."""
        return digest(map(view_bytes, [weights.on_host.vector, *weights.on_host.buffers]))

    def fingerprint(self, model: nn.Module) -> bytes:
        """Return a hash of the names, shapes and roles of the model's tensors, and of the frozen tensors' values.

        The server and a site compare it to check that they built the same model. Stored runs hold it, so its definition
        must never change. A frozen tensor's name is left out, because libraries rename such tensors.
        """
        named = [
            [[slot.name, list(slot.shape), str(slot.dtype)] for slot in role]
            for role in (self.shared, self.buffers, self.site_only)
        ]
        roles = json.dumps([named, [list(slot.shape) for slot in self.frozen]]).encode()
        return digest(itertools.chain([roles], map(view_bytes, find(model, self.frozen))))

    @cached_property
    def _runs(self) -> list[tuple[torch.dtype, int]]:
        groups = itertools.groupby(self.shared, key=lambda slot: slot.dtype)
        return [(dtype, sum(slot.size for slot in slots)) for dtype, slots in groups]

    def _native(self, vector: Tensor) -> list[Tensor]:
        if self._runs == [(vector.dtype, self.size)]:
            return [vector]
        parts = vector.split([size for _, size in self._runs])
        return [part.to(dtype) for part, (dtype, _) in zip(parts, self._runs, strict=True)]


def _host_bytes(tensors: Sequence[Tensor]) -> list[memoryview]:
    return [view_bytes(tensor) for tensor in moved(tensors, HOST)]


def digest(parts: Iterable[Bytes]) -> bytes:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part)
    return hasher.digest()[:DIGEST_BYTES]


def is_extra_state(name: str) -> bool:
    """Return whether a `state_dict` key holds a module's `get_extra_state()` value, and not a parameter or a buffer."""
    return name == "_extra_state" or name.endswith("._extra_state")


def resolve(model: nn.Module, name: str) -> Any:
    """Return the module or tensor at a dotted name. Unlike `get_submodule`, it works in TorchScript too."""
    return attrgetter(name)(model) if name else model


def owner_of(model: nn.Module, name: str) -> Any:
    """Return the module that directly holds the tensor with this dotted name."""
    return resolve(model, name.rpartition(".")[0])


def find(model: nn.Module, slots: Sequence[Slot]) -> list[Tensor]:
    """Return the model's live tensors that `slots` name. They aren't cached, as a module may rebind a buffer."""
    return [
        owner_of(model, slot.name).get_extra_state() if is_extra_state(slot.name) else resolve(model, slot.name)
        for slot in slots
    ]


@torch.no_grad()
def assign(model: nn.Module, slots: Sequence[Slot], values: Sequence[Tensor]) -> None:
    """Copy `values`, in place, into the model's tensors that `slots` name."""
    targets, sources = [], []
    for slot, tensor, value in zip(slots, find(model, slots), values, strict=True):
        if is_extra_state(slot.name):
            owner_of(model, slot.name).set_extra_state(value.to(tensor, copy=True))
        else:
            targets.append(tensor)
            sources.append(value)
    reclaim(targets)
    copy_into(targets, sources)
