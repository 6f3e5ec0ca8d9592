"""A model's chat template: the tokens that it makes of a conversation, and which of them the assistant wrote."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from umbel.common.errors import UsageError
from umbel.tasks.causal_lm.conversations import ASSISTANT, Conversation, is_learned
from umbel.tasks.causal_lm.windows import Encoded

_GENERATION_TAG = re.compile(r"\{%-?\s*generation\s*-?%\}")
_QUESTION = {"role": "user", "content": "UmbelQuestion"}
_ANSWER = {"role": ASSISTANT, "content": "UmbelAnswer"}


class Frame(NamedTuple):
    """The text that a template writes around one question and its answer.

    Attributes:
        opening: All before the question.
        cue: All between the question and the point at which the model begins to write.
        lead: What the model writes before the answer itself, which is mostly nothing.
        closing: All after the answer.
    """

    opening: str
    cue: str
    lead: str
    closing: str


class ChatTemplate:
    """Tokenises conversations as `apply_chat_template` does. A marker's name within a turn stays plain text."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self._special = {number for number, token in added.items() if token.special}
        # Not every model declares the markers of its turns special. Other added tokens, such as <think>, are words
        # that a turn may well hold.
        frame = self.frame.opening + self.frame.cue
        tokenizer.chat_control_tokens = [
            token.content for token in added.values() if token.content.strip() and token.content in frame
        ]

    @cached_property
    def frame(self) -> Frame:
        prompt = self._apply(Conversation([_QUESTION], "A question"), tokenize=False, add_generation_prompt=True)
        whole = self._apply(Conversation([_QUESTION, _ANSWER], "A question and its answer"), tokenize=False)
        opening, _, cue = prompt.rpartition(_QUESTION["content"])
        before, _, closing = whole.rpartition(_ANSWER["content"])
        return Frame(opening, cue, before[len(prompt) :] if before.startswith(prompt) else "", closing)

    def prompt(self, conversation: Conversation) -> list[int]:
        """Return the tokens after which the model writes the assistant's next turn."""
        return self._ids(conversation, add_generation_prompt=True)

    def encode(self, conversation: Conversation) -> Encoded:
        """Return a conversation's tokens, of which those of the assistant's turns are learned."""
        ids = self._ids(conversation)
        if learned := self._marked_by_template(conversation, ids):
            return Encoded(ids, learned)
        learned = [False] * len(ids)
        for place, message in enumerate(conversation.messages):
            if is_learned(message):
                start, stop = self._span(conversation, place, ids)
                learned[start:stop] = [True] * (stop - start)
        return Encoded(ids, learned)

    def _marked_by_template(self, conversation: Conversation, ids: list[int]) -> list[bool] | None:
        """Return which tokens the template's own `{% generation %}` tags mark, or None if that can't be used."""
        skips_turn = any(each["role"] == ASSISTANT and not is_learned(each) for each in conversation.messages)
        if skips_turn or not _GENERATION_TAG.search(self._tokenizer.get_chat_template(tools=conversation.tools)):
            return None
        marked = self._apply(conversation, return_dict=True, return_assistant_tokens_mask=True)
        # transformers gives this mask only while it takes a marker's name within a turn for the marker.
        return list(map(bool, marked["assistant_masks"])) if marked["input_ids"] == ids else None

    def _span(self, conversation: Conversation, place: int, ids: list[int]) -> tuple[int, int]:
        """Return where the assistant's turn at `place` starts and stops in `ids`, the whole conversation's tokens.

        The turn is what it adds to the prompt before it. Some templates write a turn differently once another follows
        it. The turn then starts where its content first matters, and stops after the next special token.
        """
        messages = conversation.messages
        prompt = self.prompt(conversation._replace(messages=messages[:place])) if place else []
        start = len(prompt)
        if not prompt or ids[:start] != prompt:
            others = ([*messages[:place], _ANSWER | {"content": word}, *messages[place + 1 :]] for word in "A0")
            start = min(shared_length(ids, self._ids(conversation._replace(messages=each))) for each in others)
        so_far = ids if place == len(messages) - 1 else self._ids(conversation._replace(messages=messages[: place + 1]))
        if ids[: len(so_far)] == so_far:
            return start, len(so_far)
        for stop in range(start, len(ids)):
            if ids[stop] in self._special:
                return start, stop + 1
        raise UsageError(
            f"{conversation.where}: the model's chat template doesn't show where turn {place + 1} ends. Put "
            "{% generation %} and {% endgeneration %} around the assistant's turns in the template.",
            code="turn-not-found",
        )

    def _ids(self, conversation: Conversation, **options: Any) -> list[int]:
        return self._apply(conversation, return_dict=False, sanitize_control_tokens=True, **options)

    def _apply(self, conversation: Conversation, **options: Any) -> Any:
        from jinja2 import TemplateError

        try:
            return self._tokenizer.apply_chat_template(conversation.messages, tools=conversation.tools, **options)
        except (TemplateError, TypeError, ValueError) as error:
            raise UsageError(
                f"{conversation.where}: the model's chat template refuses it ({error}). Change its turns to suit.",
                code="template-refuses",
            ) from None


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Return the number of tokens with which two sequences both begin."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (one, other) in pairs if one != other), min(len(first), len(second)))
