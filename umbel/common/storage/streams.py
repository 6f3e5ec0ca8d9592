"""Giving a length and an order to a stream of examples, by reading it once onto the disk."""

import io
import itertools
import logging
import pickle
from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from umbel.common.errors import UsageError
from umbel.common.seeding import watching_draws
from umbel.common.storage.spill import SpillFile

logger = logging.getLogger(__name__)

MAX_EXAMPLES = 1_000_000


class _CompactPickler(pickle.Pickler):
    """A pickler that stores only a tensor view's own values. Plain pickle would store the whole underlying tensor."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and value._base is not None:
            return value.detach().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented


def pickled(value: Any) -> bytes:
    """Pickle an example or a batch compactly. Only this process or its parent may unpickle the result."""
    _CompactPickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()


class StoredStream(Dataset[Any]):
    """An indexable data set made from an `IterableDataset` or a generator, which is read once into a temporary file.

    Any other public attribute is looked up on the original stream.
    """

    def __init__(self, stream: Iterable[Any]) -> None:
        self._stream = stream
        self._spill = SpillFile(None, remedy="Set TMPDIR to a folder with more room")
        self._ends = array("q", [0])
        name = type(stream).__name__
        with watching_draws() as drew:
            for example in itertools.islice(stream, MAX_EXAMPLES + 1):
                raw = self._spill.put(np.frombuffer(pickled(example), np.uint8))
                self._ends.append(raw.offset + len(raw))
        if len(self) > MAX_EXAMPLES:
            raise UsageError(
                f"The task's {name} has over {MAX_EXAMPLES:,} examples, or no end. Return its files as the examples, "
                "and stream them in ScriptTask.build_loader.",
                code="too-large",
            )
        if drew():
            logger.warning("The task's %s is read once, so it draws at random only once. Augment in `batch`.", name)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]
        start, end = self._ends[index : index + 2]
        return pickle.loads(self._spill.read(start, end - start).data)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._stream, name)
