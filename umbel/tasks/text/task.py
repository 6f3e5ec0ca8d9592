"""The `text` task: next-word prediction with an LSTM (Yu, Bagdasaryan and Shmatikov 2020)."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from umbel.common.errors import UsageError
from umbel.common.storage.files import write_atomic
from umbel.data.folders import some
from umbel.data.tables.lines import write_json_lines
from umbel.data.texts import plain_lines, read_texts
from umbel.metrics.scores import scores_of, token_losses
from umbel.metrics.terms import mean_terms
from umbel.tasks.base import Data, Split, Task
from umbel.tasks.text.corpus import END, UNKNOWN, has_joiners, read_corpus, read_vocabulary, words_of
from umbel.tasks.text.lstm import WordModel

logger = logging.getLogger(__name__)

_UNKNOWN = 0
_END = 1
_PADDING = -1
_LOGITS_AT_ONCE = 1 << 24
_MAX_VOCABULARY_BYTES = 900_000  # the vocabulary is sent to every site, and is stored in config.toml


class TextTask(Task):
    """Predict each user's next word.

    An example is a window of words to predict, together with the preceding window, which sets the LSTM's state.
    """

    name: ClassVar[str] = "text"
    headline: ClassVar[str] = "accuracy"
    fork_safe: ClassVar[bool] = True
    site_keys: ClassVar[frozenset[str]] = frozenset({"user_column", "text_column", "providers", "encoding", "sheet"})
    split_keys: ClassVar[frozenset[str]] = frozenset({"test_share"})
    slow_loading_keys: ClassVar[frozenset[str]] = frozenset({"window"})
    keys_covered_by_leak: ClassVar[frozenset[str]] = frozenset({"words", "words_from_data"})

    user_column: str = Field("user", description="The column that names who wrote a text.")
    text_column: str = Field("text", description="The column with the text.")
    encoding: str | None = Field(None, description="A text file's encoding, such as `cp1251`. Unset: found.")
    sheet: str | None = Field(None, description="A workbook's sheet. Unset: the one that has the columns.")
    providers: Literal["users"] | None = Field(None, description="Make each user a provider, where a site has many.")
    vocabulary_path: Path | None = Field(None, description="A public word list, commonest first. Unset: from the data.")
    vocabulary_size: int = Field(5000, ge=1, le=50_000, description="The most words that are taken.")
    words: tuple[str, ...] | None = Field(None, description="The vocabulary itself. Umbel fills it in.")
    words_from_data: bool = Field(False, description="Whether it came from the sites' text. Umbel fills it in.")
    test_share: float | None = Field(
        None, ge=0, lt=1, description="The end of each user's text that is the test split."
    )
    min_words: int = Field(1, ge=1, description="Users who wrote less are left out, with a warning.")
    window: int = Field(64, ge=1, le=4096, description="Words that a gradient goes back through.")
    width: int = Field(200, ge=1, le=8192, description="Of the embeddings and each layer.")
    layers: int = Field(2, ge=1, le=16, description="LSTM layers.")
    dropout: float = Field(0.2, ge=0, lt=1, description="Between the layers.")

    @classmethod
    def loading_keys(cls, options: Mapping[str, Any]) -> tuple[str, ...]:
        return ("min_words", *(["test_share"] if options.get("test_share") is not None else []))

    def resolved(self) -> Self:
        if self.words is not None:
            return self
        if self.vocabulary_path:
            words = read_vocabulary(self.vocabulary_path, self._words_of, self.encoding)[: self.vocabulary_size]
        else:
            counts = Counter(
                word for text in self._users.values() for word in text[: self._training_length(text)] if word != END
            )
            words = sorted(counts, key=lambda word: (-counts[word], word))[: self.vocabulary_size]
        if sum(len(word.encode()) + 8 for word in words) > _MAX_VOCABULARY_BYTES:
            raise UsageError("The vocabulary takes more than 900 kB. Lower task.vocabulary_size.", code="too-large")
        return self.model_copy(update={"words": tuple(words), "words_from_data": not self.vocabulary_path})

    @classmethod
    def leak(cls, options: Mapping[str, Any]) -> str:
        words = "the vocabulary was built from the sites' text; task.vocabulary_path takes a public one"
        return words if options.get("words_from_data") else ""

    def build_model(self) -> nn.Module:
        return WordModel(len(self._vocabulary), width=self.width, layers=self.layers, dropout=self.dropout)

    def load(self, split: Split) -> Data | None:
        size = self.window
        rows = []
        users = []
        for user, text in self._users.items():
            start, stop = (
                (0, self._training_length(text)) if split == "train" else (self._training_length(text), len(text))
            )
            if start < stop:
                stream = [_END] * (size + 1) + self._numbers(text[:stop]) + [_PADDING] * ((start - stop) % size)
                rows.append(torch.tensor(stream[start:], dtype=torch.int32).unfold(0, 2 * size + 1, size))
                users += [user] * len(rows[-1])
        if not rows:
            return None
        windows = torch.cat(rows)
        targets = self._targets(windows)
        if split == "train" and (unknown := float((targets[targets != _END] == _UNKNOWN).float().mean())) > 0.5:
            logger.warning(
                "%.0f%% of the training words are not in the vocabulary. Check that it suits.", 100 * unknown
            )
        # A real site keeps each author on one side of its holdout, and counts authors for its least sizes.
        by_author = self.providers or (self._folds and all(users))
        words = (windows[:, size + 1 :] != _PADDING).sum(1) if self.conventions > 1 else None
        return Data(TensorDataset(windows), sites=users, providers=users if by_author else None, weights=words)

    def made_up_examples(self) -> TensorDataset:
        return TensorDataset(torch.arange(2 * self.window + 1, dtype=torch.int32)[None] % len(self._vocabulary))

    def batch(self, examples: Any, indices: Tensor, *, training: bool) -> Tensor:
        return super().batch(examples, indices, training=training)[0].long()

    def logits(self, model: nn.Module, batch: Tensor) -> Tensor:
        before = batch[:, : self.window]
        tokens = batch[:, self.window : -1].clamp(min=0)
        return model(before, tokens, batch[:, self.window + 1 :] != _PADDING)

    def loss(self, model: nn.Module, batch: Tensor) -> Tensor:
        return cross_entropy(self.logits(model, batch), self._targets(batch))

    def evaluate(self, model: nn.Module, batches: Iterable[tuple[Any, int]]) -> dict[str, float]:
        """Return the next-word loss, perplexity and accuracy. A word outside the vocabulary always counts as a miss."""
        losses = []
        hits = []
        for batch, _ in batches:
            for part in batch.split(max(1, _LOGITS_AT_ONCE // (self.window * len(self._vocabulary)))):
                logits = self.logits(model, part)
                targets = self._targets(part)
                is_word = part[:, self.window + 1 :] != _PADDING
                losses.append(token_losses(logits, targets, is_word))
                right = is_word.masked_scatter(is_word, logits[:, 1:].argmax(1) + 1 == targets)
                hits.append(mean_terms(right.sum(1).numpy(force=True), is_word.sum(1).numpy(force=True)))
        loss = np.concatenate(losses)
        return scores_of({"mean/loss": loss, "exp_mean/perplexity": loss, "mean/accuracy": np.concatenate(hits)})

    def head(self, model: nn.Module) -> list[str]:
        return [f"layers.{self.layers - 1}", "decoder"]

    def predict(self, model: nn.Module, source: Path, out: Path) -> Iterator[Path]:
        device = next(model.parameters()).device
        lines = []
        for text in filter(None, map(str.strip, plain_lines(source, self.encoding))):
            tokens = torch.tensor([[_END] * self.window + self._numbers(self._words_of(text))], device=device)
            chances = model(tokens[:, :-1], tokens[:, -1:], torch.tensor([[True]], device=device))[0].softmax(0)
            best = int(chances[1:].argmax()) + 1
            lines.append({"text": text, "next": self._vocabulary[best], "confidence": round(float(chances[best]), 4)})
        yield write_json_lines(out / "words.jsonl", lines)

    def export(self, model: nn.Module, folder: Path) -> None:
        super().export(model, folder)
        write_atomic(folder / "words.txt", "".join(f"{word}\n" for word in self._vocabulary).encode())

    def _targets(self, batch: Tensor) -> Tensor:
        targets = batch[:, self.window + 1 :]
        return targets[targets != _PADDING]

    def _training_length(self, text: list[str]) -> int:
        """Return how many of a user's first words are for training, rounded up so that every user has some."""
        return len(text) - int(len(text) * (self.test_share or 0))

    def _words_of(self, text: str) -> list[str]:
        """Split a text into words by the run's conventions, so that a stored run keeps the words that it began with."""
        if self.conventions > 1:
            text = text.replace("\N{SOFT HYPHEN}", "")  # a word processor's invisible mark, which would cut a word
        return words_of(text, joined=self._joined)

    def _numbers(self, words: list[str]) -> list[int]:
        return [self._index.get(word, _UNKNOWN) for word in words]

    @cached_property
    def _vocabulary(self) -> list[str]:
        return [UNKNOWN, END, *(self.words or ())]

    @cached_property
    def _joined(self) -> bool:
        """Whether zero-width joiners count as part of a word.

        The vocabulary decides, so that a stored model's text is always split into words as its training text was.
        """
        return self.words is None or has_joiners(self.words)

    @cached_property
    def _index(self) -> dict[str, int]:
        return {word: number for number, word in enumerate(self._vocabulary)}

    @cached_property
    def _users(self) -> dict[str, list[str]]:
        if self.path is None:
            raise UsageError(
                "The text task needs task.path, or task.vocabulary_path at a server with no data.", code="missing-key"
            )
        columns = {"user_column": self.user_column, "text_column": self.text_column}
        texts = read_texts(self.path, **columns, encoding=self.encoding, sheet=self.sheet)
        users = read_corpus(texts, self.path, self._words_of)
        if few := [user for user, text in users.items() if len(text) - text.count(END) < self.min_words]:
            logger.warning(
                f"{len(few)} of {len(users)} users wrote under task.min_words and are left out: {some(few)}.",
                extra={"code": "too-few-words"},
            )
        return {user: users[user] for user in sorted(users.keys() - set(few))}
