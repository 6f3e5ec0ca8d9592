"""The statistics and scores in each reply of a real site, kept so that its operator can read exactly what left."""

import contextlib
import gzip
import hashlib
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from umbel.common.model.layout import digest
from umbel.common.round import Query
from umbel.common.storage.files import PRIVATE, safe_name, write_atomic
from umbel.common.wire.binary import Bytes, view_bytes
from umbel.common.wire.frames import SUM_STEPS, Reply

VALUES_FORMAT = 1
MOST_NUMBERS = 50_000  # that are kept of one reply. A tree's histograms can have millions
_SPARSE_FROM = 100  # a tensor of this size is kept as a list of its non-zero entries, if those are under half of it
_OF_THE_MODEL = {"update", "buffers"}
Values = dict[str, Any]


def describe_parts(query: type[Query], parts: Mapping[str, Any]) -> Values:
    """Return the parts of an answer as JSON values: in full, apart from a model's update, which gets only a digest."""
    if query.action in SUM_STEPS:  # keys and encrypted shares, which hold nothing of the data
        return {}
    described: Values = {}
    tensors: list[tuple[str, str, Tensor]] = []
    for name, value in parts.items():
        if _OF_THE_MODEL.intersection(query.parts[name].discloses):
            if len(value):
                described[name] = _digest(value)
        elif isinstance(value, Mapping):
            described[name] = dict.fromkeys(value)
            tensors += [(name, key, tensor.detach().cpu()) for key, tensor in value.items()]
        else:
            described[name] = _decoded(value)
    room = MOST_NUMBERS
    for name, key, tensor in sorted(tensors, key=lambda each: _size(each[2])):  # so that the small ones always fit
        room -= _size(tensor)
        described[name][key] = _numbers(tensor) if room >= 0 else _abridged(tensor)
    return described


class SentValues:
    """The folder sent-values/ in a site's `state`, with a compressed JSON file for each reply that held any values.

    A file is named by a digest of the instruction and the reply, so a stored reply that leaves again finds its values.
    """

    def __init__(self, state: Path) -> None:
        self._folder = state / "sent-values"

    def keep(self, run: str, token: bytes, raw: bytes, values: Values) -> str:
        """Store the values of the reply `raw` to the instruction `token`. Return their file's name, or "" for none."""
        values = values | {"metrics": values["metrics"] or Reply.decode(raw).metrics}  # as the wire has rounded them
        if not any(values.values()):
            return ""
        name = f"{safe_name(run)}/{digest([token, raw]).hex()}.json.gz"
        if not (self._folder / name).exists():
            stored = {"format": VALUES_FORMAT} | {key: value for key, value in values.items() if value}
            write_atomic(self._folder / name, gzip.compress(json.dumps(stored).encode(), 1), mode=PRIVATE)
        return name

    def read(self, name: str) -> Values | None:
        """Return the values in a file that `keep` has named, or None if it is missing or damaged."""
        try:
            values = json.loads(gzip.decompress((self._folder / name).read_bytes()), parse_constant=str)
        except (OSError, EOFError, ValueError, zlib.error):
            return None
        return {key: value for key, value in values.items() if key != "format"}


def _is_sparse(tensor: Tensor) -> bool:
    return tensor.numel() >= _SPARSE_FROM and 2 * int(tensor.count_nonzero()) < tensor.numel()


def _size(tensor: Tensor) -> int:
    """Return how many numbers `_numbers` would write for this tensor."""
    return int(tensor.count_nonzero()) if _is_sparse(tensor) else tensor.numel()


def _numbers(tensor: Tensor) -> Any:
    if not _is_sparse(tensor):
        return tensor.tolist()
    places = (",".join(map(str, place)) for place in tensor.nonzero().tolist())
    return {"shape": list(tensor.shape), "non_zero": dict(zip(places, tensor[tensor != 0].tolist(), strict=True))}


def _abridged(tensor: Tensor) -> Values:
    summary = {"non_zero_count": int(tensor.count_nonzero()), "total": tensor.double().sum().item()}
    return {"abridged": True, "shape": list(tensor.shape), **summary, **_digest(tensor)}


def _decoded(raw: Bytes) -> Any:
    """Return a part that travels as bytes. Those that tell of the data are JSON or a word."""
    with contextlib.suppress(ValueError):
        return json.loads(bytes(raw))
    if len(raw) == 1:  # a flag
        return raw[0]
    return bytes(raw).decode() if bytes(raw).isascii() else _digest(raw)


def _digest(value: Bytes | Tensor | Mapping[str, Tensor]) -> Values:
    hashed = hashlib.sha256()
    size = 0
    for piece in value.values() if isinstance(value, Mapping) else [value]:
        raw = view_bytes(piece.detach().cpu()) if isinstance(piece, Tensor) else piece
        hashed.update(raw)
        size += len(raw)
    return {"bytes": size, "sha256": hashed.hexdigest()}
