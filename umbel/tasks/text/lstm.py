"""An LSTM language model with tied embeddings (Press and Wolf 2017)."""

from typing import Any

import torch
from torch import Tensor, nn


class WordModel(nn.Module):
    """An LSTM that predicts the next word, and whose decoder shares the embedding's weights."""

    def __init__(self, words: int, *, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.dropout = nn.Dropout(dropout)
        self.layers = nn.ModuleList(nn.LSTM(width, width, batch_first=True) for _ in range(layers))
        self.decoder = nn.Linear(width, words)
        self.decoder.weight = self.embedding.weight
        nn.init.uniform_(self.embedding.weight, -0.1, 0.1)
        nn.init.zeros_(self.decoder.bias)

    def forward(self, before: Tensor, tokens: Tensor, wanted: Tensor) -> Tensor:
        """Return next-word logits at each position of `tokens` where the mask `wanted` is true.

        The preceding words, `before`, only warm up the LSTM's state, and get no gradient.
        """
        states: list[Any] = [None] * len(self.layers)
        if before.numel():
            with torch.no_grad():
                self._run_layers(before, states)
        return self.decoder(self._run_layers(tokens, states)[wanted])

    def _run_layers(self, tokens: Tensor, states: list[Any]) -> Tensor:
        hidden = self.dropout(self.embedding(tokens))
        for index, layer in enumerate(self.layers):
            hidden, states[index] = layer(hidden, states[index])
            hidden = self.dropout(hidden)
        return hidden
