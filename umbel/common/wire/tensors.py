"""Named tensors on the wire: an outline of their types and shapes, and their values in the outline's order."""

import json
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, Literal

import torch
from pydantic import Field, TypeAdapter, ValidationError
from torch import Tensor

from umbel.common.errors import WireError
from umbel.common.wire.binary import Reader, to_bytes, varint

DTYPES = {"float32": torch.float32, "float64": torch.float64, "int64": torch.int64}
_MOST_NUMBERS = 1 << 20  # in an outline that the other party sends, so that it can't make this one allocate more
_Name = Annotated[str, Field(pattern=r"^[ -~]{1,120}$")]
_Shape = Annotated[list[Annotated[int, Field(ge=1)]], Field(max_length=8)]
_OUTLINE = TypeAdapter(dict[_Name, tuple[Literal["float32", "float64", "int64"], _Shape]])


def encode_outline(tensors: Mapping[str, Tensor]) -> bytes:
    """Return the tensors' names, types and shapes as JSON."""
    outline = {name: (str(each.dtype).removeprefix("torch."), each.shape) for name, each in tensors.items()}
    return json.dumps(outline, separators=(",", ":")).encode()


@lru_cache(16)  # a round's sites mostly send the same outline
def decode_outline(raw: bytes) -> Mapping[str, Tensor]:
    """Parse untrusted JSON that lists tensors' names, types and shapes into meta tensors, which hold no values."""
    try:
        outline = _OUTLINE.validate_json(raw or b"{}")
    except ValidationError:
        raise WireError("its list of tensors can't be read") from None
    if sum(math.prod(shape) for _, shape in outline.values()) > _MOST_NUMBERS:
        raise WireError(f"it lists more than {_MOST_NUMBERS} numbers")
    return {name: torch.empty(shape, dtype=DTYPES[dtype], device="meta") for name, (dtype, shape) in outline.items()}


def encode_tensors(tensors: Mapping[str, Tensor]) -> bytes:
    """Encode the tensors' values without names or shapes. Integer tensors, mostly histograms, are encoded sparsely."""
    pieces = []
    for tensor in tensors.values():
        flat = tensor.reshape(-1)
        if not flat.is_floating_point():
            places = flat.nonzero().view(-1)
            pieces += [varint(len(places)), to_bytes(places.int())]
            flat = flat[places]
        pieces.append(to_bytes(flat))
    return b"".join(pieces)


def read_tensors(reader: Reader, outline: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Read from an untrusted message one tensor for each template in `outline`, with the same name, type and shape."""
    tensors = {}
    for name, like in outline.items():
        if like.is_floating_point():
            flat = reader.tensor(like.numel(), like.dtype)
        else:
            places = reader.tensor(reader.varint(), torch.int32).long()
            if len(places) and not 0 <= places.min() <= places.max() < like.numel():
                raise WireError(f"its tensor {name!r} has an entry beyond its shape")
            flat = torch.zeros(like.numel(), dtype=torch.int64)
            flat[places] = reader.tensor(len(places), torch.int64)
        tensors[name] = flat.view(like.shape)
    return tensors


def alike(one: Tensor, other: Tensor) -> bool:
    """Return whether two tensors have the same shape and type."""
    return (one.shape, one.dtype) == (other.shape, other.dtype)
