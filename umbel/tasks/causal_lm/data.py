"""The settings of the `causal-lm` task, and the examples that it makes of texts and conversations."""

import json
import logging
from collections import defaultdict
from collections.abc import Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from umbel.common.errors import UsageError
from umbel.common.seeding import derive_seed
from umbel.data.texts import Text, read_texts
from umbel.tasks.base import Data, Split, Task
from umbel.tasks.causal_lm.conversations import (
    USUAL_COLUMN,
    Conversation,
    has_conversations,
    read_conversations,
)
from umbel.tasks.causal_lm.encoders import Encoder, PiecewiseEncoder
from umbel.tasks.causal_lm.template import ChatTemplate
from umbel.tasks.causal_lm.windows import IGNORED, Encoded, Tokens, packed, shifted, whole_groups, windows
from umbel.tasks.pretrained import from_pretrained

logger = logging.getLogger(__name__)

_CONVERSATION_TOKENS = 1024

Batch = tuple[Tensor, Tensor]  # the inputs and the targets


class CausalLmData(Task):
    """The settings and the data of `CausalLmTask`, which adds the model."""

    site_keys: ClassVar[frozenset[str]] = frozenset(
        {"user_column", "text_column", "prompt_column", "messages_column", "providers", "encoding", "sheet"}
        | {"checkpointing", "new_tokens", "temperature"}
    )
    machine_keys: ClassVar[frozenset[str]] = frozenset({"checkpointing", "new_tokens", "temperature"})
    pretrained_keys: ClassVar[frozenset[str]] = frozenset({"pretrained"})
    split_keys: ClassVar[frozenset[str]] = frozenset({"test_share"})
    slow_loading_keys: ClassVar[frozenset[str]] = frozenset({"tokens", "separator"})
    keys_covered_by_leak: ClassVar[frozenset[str]] = frozenset({"tokens", "too_long"})  # no record affects them

    pretrained: str = Field("distilbert/distilgpt2", description="A causal language model on Hugging Face's hub.")
    pretrained_path: Path | None = Field(None, description="A folder with that model, in place of the hub.")
    dtype: Literal["float32", "bfloat16"] = Field(
        "float32", description="How the frozen weights are held. Those that train are float32."
    )
    checkpointing: bool = Field(False, description="Save memory by computing each layer again for its gradient.")
    user_column: str = Field("user", description='The column that names the author, or `""` if there is none.')
    text_column: str = Field("text", min_length=1, description="The column with the text, or with the response.")
    prompt_column: str | None = Field(None, description="The column with a prompt, which is read and not learned.")
    encoding: str | None = Field(None, description="A text file's encoding, such as `cp1251`. Unset: found.")
    sheet: str | None = Field(None, description="A workbook's sheet. Unset: the one that has the columns.")
    messages_column: str | None = Field(
        None, description='The column with conversations, or `""` for none. Unset: `messages`, if the file has it.'
    )
    chat_template: bool | None = Field(
        None, description="Put prompts in the model's chat template. Unset: if it has one and `separator` is unset."
    )
    separator: str = Field(
        "\n", max_length=200, description="What stands between a prompt and its response outside a chat template."
    )
    providers: Literal["users", "none"] = Field(
        "users", description="Whether each author is a provider, whom no partition or holdout splits."
    )
    tokens: int = Field(
        128, ge=1, le=1 << 20, description="The most tokens in an example. Unset, conversations get up to 1,024."
    )
    too_long: Literal["refuse", "cut"] | None = Field(
        None, description="What becomes of a conversation over `tokens`. A new run of a chat model refuses it."
    )
    pack: bool = Field(False, description="Join an author's texts into full examples, in place of padding each.")
    test_share: float | None = Field(None, ge=0, lt=1, description="Share of the texts that are the test split.")
    new_tokens: int = Field(50, ge=1, le=1 << 20, description="`umbel predict`: the most tokens that it writes.")
    temperature: float = Field(0.0, ge=0, description="`umbel predict`: above 0 it samples its tokens.")

    @classmethod
    def loading_keys(cls, options: Mapping[str, Any]) -> tuple[str, ...]:
        keys = ("test_share",) if options.get("test_share") is not None else ()
        # By varying the limit, a server could otherwise find the length of a site's longest conversation.
        return (*keys, "tokens") if options.get("too_long") == "refuse" else keys

    def for_new_run(self) -> Self:
        """Note whether the file holds conversations, and give a chat model room for whole ones."""
        found: dict[str, Any] = {}
        if self._knows_data:
            found["messages_column"] = self._messages_column
        if self._encoder.template:
            found["too_long"] = self.too_long or "refuse"
            if "tokens" not in self.model_fields_set and self._learns_answers:
                found["tokens"] = min(_CONVERSATION_TOKENS, self._positions)
        return self.model_copy(update=found)

    def load(self, split: Split) -> Data | None:
        encoded: dict[str, list[Encoded]] = defaultdict(list)
        are_conversations = bool(self._messages_column or (self.prompt_column and self._encoder.template))
        for record in self._records():
            if self._is_for_test(record) == (split == "test"):
                tokens = self._encoder.encode(record) if isinstance(record, Text) else self._template.encode(record)
                self._require_embeddings(tokens.ids)
                encoded[record.user].append(tokens)
        examples: list[Tokens] = []
        users: list[str] = []
        for user, texts in sorted(encoded.items()):
            groups = whole_groups(texts, self.tokens) if are_conversations else [texts]
            for stream in map(packed, groups) if self.pack else map(shifted, texts):
                examples += windows(stream, self.tokens)
            users += [user] * (len(examples) - len(users))
        if not examples:
            return None
        self._check_lengths([len(text.ids) for texts in encoded.values() for text in texts], split, are_conversations)
        authors = users if all(users) else None
        learned = [int((example.targets != IGNORED).sum()) for example in examples] if self.conventions > 1 else None
        return Data(examples, sites=authors, providers=authors if self.providers == "users" else None, weights=learned)

    def made_up_examples(self) -> list[Tokens]:
        ids = np.arange(self.tokens, dtype=np.int32) % self._vocabulary_size
        return [Tokens(ids, ids)]

    def batch(self, examples: Any, indices: Tensor, *, training: bool) -> Batch:
        """Return the examples' inputs and targets, padded on the right. A causal model needs no mask for that."""
        inputs, targets = zip(*(map(torch.from_numpy, examples[index]) for index in indices.tolist()), strict=True)
        return (
            pad_sequence(list(inputs), batch_first=True, padding_value=self._encoder.end).long(),
            pad_sequence(list(targets), batch_first=True, padding_value=IGNORED).long(),
        )

    def _records(self) -> list[Text] | list[Conversation]:
        if self.path is None:
            raise UsageError("The causal-lm task needs task.path. Point it at your texts.", code="missing-key")
        if column := self._messages_column:
            if self.prompt_column:
                raise UsageError("Set task.messages_column or task.prompt_column, not both.", code="idle-key")
            conversations = list(read_conversations(self.path, messages_column=column, user_column=self.user_column))
            if not conversations:
                raise UsageError(f"{self.path} holds no conversation.", code="no-data")
            return conversations
        columns = {"user_column": self.user_column, "text_column": self.text_column}
        texts = list(
            read_texts(self.path, **columns, prompt_column=self.prompt_column, encoding=self.encoding, sheet=self.sheet)
        )
        if not (kept := [text for text in texts if text.text.strip()]):
            raise UsageError(f"{self.path} holds no text.", code="no-data")
        if len(kept) < len(texts):
            _warn_once(
                f"{len(texts) - len(kept)} of the {len(texts)} texts in {self.path} are empty, and are left out."
            )
        return kept

    def _is_for_test(self, record: Text | Conversation) -> bool:
        """Return whether a text or a conversation is in the test split.

        A hash of its words decides, so that copies share a split and no author's data affects another's split.
        """
        words = (
            (record.prompt, record.text) if isinstance(record, Text) else (json.dumps(record.messages, sort_keys=True),)
        )
        return derive_seed("test", *words) / 2**63 < (self.test_share or 0)

    def _check_lengths(self, lengths: list[int], split: Split, are_conversations: bool) -> None:
        """Refuse conversations that don't fit `tokens`, or tell of responses that are cut off from their prompts."""
        long = sum(length - 1 > self.tokens for length in lengths)  # the last token is no input
        if long and are_conversations and self.too_long == "refuse":
            raise UsageError(
                f"{long} {split} conversation(s) are longer than task.tokens = {self.tokens}, so their later turns "
                f"would be learned without the earlier ones. Set task.tokens={max(lengths)}, if the model reads so "
                'many, or task.too_long="cut" to learn them in pieces.',
                code="conversation-too-long",
            )
        if long and (are_conversations or self.prompt_column):
            _warn_once(f"{long} {split} responses see only a part of their prompts. Raise task.tokens.")

    def _require_embeddings(self, ids: list[int]) -> None:
        if max(ids) >= self._vocabulary_size:
            raise UsageError(
                f"The tokenizer's token {self._encoder.tokenizer.convert_ids_to_tokens(max(ids))!r} has the number "
                f"{max(ids)}, and the model has embeddings for only {self._vocabulary_size} tokens. Call "
                "model.resize_token_embeddings(len(tokenizer)) and save the model again. Under LoRA, also list its "
                "embeddings and its output layer in lora.train.",
                code="token-without-embedding",
            )

    @cached_property
    def _messages_column(self) -> str:
        """The column with the conversations, or "" if the data is plain texts or prompts with their responses."""
        if self.messages_column is not None:
            return self.messages_column
        names_texts = self.prompt_column or self.text_column != CausalLmData.model_fields["text_column"].default
        if names_texts or self.conventions < 2 or self.path is None:
            return ""
        return USUAL_COLUMN if has_conversations(self.path) else ""

    @property
    def _knows_data(self) -> bool:
        return self.messages_column is not None or (self.path is not None and self.path.exists())

    @property
    def _learns_answers(self) -> bool:
        """Whether the data has prompts or conversations. A coordinator without data expects that of a chat model."""
        return bool(self.prompt_column or (self._messages_column if self._knows_data else self._encoder.template))

    @property
    def _template(self) -> ChatTemplate:
        if self._encoder.template is None:
            raise UsageError(
                f"Conversations need a chat template, and {self._source} has none or this run doesn't use it. Take an "
                "instruction-tuned model or save a chat_template with its tokenizer, and leave task.chat_template and "
                "task.separator unset.",
                code="no-chat-template",
            )
        return self._encoder.template

    @property
    def _source(self) -> str | Path:
        return self.pretrained_path or self.pretrained

    @property
    def _loading_hints(self) -> dict[str, Any]:
        """The task key and the package extra that an error should name if the pretrained model can't be loaded."""
        return {"key": "task.pretrained_path" if self.pretrained_path else "task.pretrained", "extra": self.name}

    @cached_property
    def _encoder(self) -> PiecewiseEncoder:
        tokenizer = self._load_tokenizer()
        if self.conventions < 2:
            return PiecewiseEncoder(tokenizer, self.separator)
        if self.chat_template and not tokenizer.chat_template:
            raise UsageError(f"{self._source} has no chat template. Unset task.chat_template.", code="no-chat-template")
        has_own_separator = self.separator != CausalLmData.model_fields["separator"].default
        templated = not has_own_separator if self.chat_template is None else self.chat_template
        return Encoder(tokenizer, self.separator, templated=templated)

    def _load_tokenizer(self) -> Any:
        return from_pretrained("AutoTokenizer", self._source, **self._loading_hints)

    @cached_property
    def _architecture(self) -> Any:
        return from_pretrained("AutoConfig", self._source, **self._loading_hints).get_text_config()

    @property
    def _positions(self) -> int:
        """The most tokens that the model reads at once, or a huge number for an architecture that has no limit."""
        most = getattr(self._architecture, "max_position_embeddings", None) or 0
        return most if most > 0 else 1 << 30

    @property
    def _vocabulary_size(self) -> int:
        return self._architecture.vocab_size


_warn_once = cache(logger.warning)
