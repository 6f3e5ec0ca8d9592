"""Turning tokenised texts into examples, so that each token to be learned is a target once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

IGNORED = -100  # the target of a prompt's tokens and of padding, as in `cross_entropy`


class Encoded(NamedTuple):
    """The token ids of a whole text or conversation, and for each token whether the loss counts it."""

    ids: list[int]
    learned: list[bool]

    @classmethod
    def learned_from(cls, ids: list[int], first: int) -> "Encoded":
        return cls(ids, [place >= first for place in range(len(ids))])


class Tokens(NamedTuple):
    """A sequence of input token ids, and at each position the next token as the target, or `IGNORED`."""

    inputs: NDArray[np.int32]
    targets: NDArray[np.int32]


def shifted(text: Encoded) -> Tokens:
    """Return a text's tokens but the last as the inputs, each with the following token as its target."""
    ids = np.array(text.ids, np.int32)
    return Tokens(ids[:-1], np.where(text.learned, ids, IGNORED)[1:].astype(np.int32))


def packed(texts: Sequence[Encoded]) -> Tokens:
    """Concatenate texts into one stream. An end token that is also the start token isn't doubled."""
    streams = []
    for text in texts:
        streams.append(shifted(text))
        if text.ids[0] != text.ids[-1]:
            streams.append(Tokens(np.array(text.ids[-1:], np.int32), np.array([IGNORED], np.int32)))
    return Tokens(*(np.concatenate(column) for column in zip(*streams, strict=True)))


def whole_groups(texts: Sequence[Encoded], size: int) -> Iterator[list[Encoded]]:
    """Yield runs of consecutive texts that together fit `size` tokens, so that packing cuts no conversation."""
    group: list[Encoded] = []
    used = 0
    for text in texts:
        if group and used + len(text.ids) > size:
            yield group
            group, used = [], 0
        group.append(text)
        used += len(text.ids)
    if group:
        yield group


def windows(stream: Tokens, size: int) -> Iterator[Tokens]:
    """Cut a token stream into windows of at most `size` tokens, and skip those with no token that the loss counts.

    The cuts are counted from the end, so that a response keeps as much of its prompt as fits.
    """
    for stop in reversed(range(len(stream.inputs), 0, -size)):
        rows = slice(max(0, stop - size), stop)
        if (stream.targets[rows] != IGNORED).any():
            yield Tokens(stream.inputs[rows], stream.targets[rows])
