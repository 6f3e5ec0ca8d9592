"""Tokenising an author's texts and cutting them into windows, so that each token to be learned is a target once."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from umbel.common.errors import UsageError
from umbel.data.texts import Text

IGNORED = -100  # the target of a prompt's tokens and of padding, as in `cross_entropy`


class Tokens(NamedTuple):
    """A sequence of input token ids, and at each position the next token as the target, or `IGNORED`."""

    inputs: NDArray[np.int32]
    targets: NDArray[np.int32]


class Encoder:
    """Tokenises texts, each between a start and an end token. A special token's name within a text stays plain text."""

    def __init__(self, tokenizer: Any, separator: str) -> None:
        if tokenizer.eos_token_id is None:
            raise UsageError(
                "task.pretrained: its tokenizer has no token for the end of a text. Take another model.",
                code="wrong-model",
            )
        self.tokenizer = tokenizer
        self._separator = separator
        self.end: int = tokenizer.eos_token_id
        self._start: int = self.end if tokenizer.bos_token_id is None else tokenizer.bos_token_id

    def opening(self, prompt: str, *, answered: bool) -> list[int]:
        """Return the start token and the prompt's tokens, followed by the separator's if a response is to follow."""
        return [self._start, *self._ids(prompt + self._separator if answered else prompt)]

    def encode(self, text: Text) -> Tokens:
        opening = self.opening(text.prompt, answered=bool(text.prompt))
        ids = np.array([*opening, *self._ids(text.text), self.end], np.int32)
        targets = ids[1:].copy()
        targets[: len(opening) - 1] = IGNORED
        return Tokens(ids[:-1], targets)

    def pack(self, texts: Sequence[Tokens]) -> Tokens:
        """Concatenate encoded texts into one stream. An end token that is also the start token isn't doubled."""
        if self._start != self.end:
            texts = [Tokens(np.append(inputs, self.end), np.append(targets, IGNORED)) for inputs, targets in texts]
        return Tokens(*(np.concatenate(column).astype(np.int32) for column in zip(*texts, strict=True)))

    def _ids(self, text: str) -> list[int]:
        whole = text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair
        return self.tokenizer(whole, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]


def windows(stream: Tokens, size: int) -> Iterator[Tokens]:
    """Cut a token stream into windows of at most `size` tokens, and skip those with no token that the loss counts.

    The cuts are counted from the end, so that a response keeps as much of its prompt as fits.
    """
    for stop in reversed(range(len(stream.inputs), 0, -size)):
        rows = slice(max(0, stop - size), stop)
        if (stream.targets[rows] != IGNORED).any():
            yield Tokens(stream.inputs[rows], stream.targets[rows])
