"""Tokenising texts, and prompts with their responses. A marker is a special token, such as the one that ends a turn."""

import re
from typing import Any

from umbel.common.errors import UsageError
from umbel.data.texts import Text
from umbel.tasks.causal_lm.conversations import ASSISTANT, Conversation
from umbel.tasks.causal_lm.template import ChatTemplate, shared_length
from umbel.tasks.causal_lm.windows import Encoded

Piece = tuple[str, bool]  # some text, and whether the name of a marker in it stands for that marker


class PiecewiseEncoder:
    """Tokenises a prompt and its response apart, with no template, as runs with `conventions = 1` do.

    A tokenizer without a start token has its end token in that place.

    Attributes:
        template: The chat template that prompts go through, if there is one.
        end: The token that ends a text.
    """

    template: ChatTemplate | None = None

    def __init__(self, tokenizer: Any, separator: str) -> None:
        if tokenizer.eos_token_id is None:
            raise UsageError(
                "task.pretrained: its tokenizer has no token for the end of a text. Take another model.",
                code="wrong-model",
            )
        self.tokenizer = tokenizer
        self._separator = separator
        self.end: int = tokenizer.eos_token_id

    def opening(self, prompt: str, *, answered: bool) -> list[int]:
        """Return the tokens after which the model writes: a response if `answered`, and else the prompt's sequel."""
        start = self.end if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id
        return [start, *self._ids(prompt + self._separator if answered else prompt)]

    def encode(self, text: Text) -> Encoded:
        opening = self.opening(text.prompt, answered=bool(text.prompt))
        return Encoded.learned_from([*opening, *self._ids(text.text), self.end], len(opening))

    def _ids(self, text: str, *, markers: bool = False) -> list[int]:
        options = {"add_special_tokens": False, "split_special_tokens": not markers, "verbose": False}
        return self.tokenizer(_whole(text), **options)["input_ids"]


class Encoder(PiecewiseEncoder):
    """Tokenises a prompt with its response as `transformers` does, through the chat template if `templated`.

    The name of a marker within a text stays plain text, unless that text is a template that has been rendered already.
    """

    def __init__(self, tokenizer: Any, separator: str, *, templated: bool) -> None:
        super().__init__(tokenizer, separator)
        self._known_template = ChatTemplate(tokenizer) if tokenizer.chat_template else None
        self.template = self._known_template if templated else None
        self._start_name: str = tokenizer.bos_token or ""
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        names = special | {tokenizer.eos_token, *(getattr(tokenizer, "chat_control_tokens", None) or ())}
        self._marker = re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))))

    def opening(self, prompt: str, *, answered: bool) -> list[int]:
        if rendered := self._as_rendered_prompt(prompt):
            return self._ids(rendered, markers=True)
        if answered and self.template:
            return self.template.prompt(_exchange(prompt))
        pieces = self._prompt_pieces(prompt) if answered else [(prompt, False)]
        ids = self._started(pieces)
        if answered and self._separator.endswith(" "):  # in training, that space was part of the next word's token
            return ids[: shared_length(ids, self._started([*pieces, ("the", False)]))]
        return ids

    def encode(self, text: Text) -> Encoded:
        if not text.prompt:
            if self._is_rendered_conversation(text.text):
                return Encoded.learned_from(self._ids(self._with_template_start(text.text), markers=True), 0)
            return Encoded.learned_from([*self._started([(text.text, False)]), self.end], 0)
        if rendered := self._as_rendered_prompt(text.prompt):
            assert self._known_template
            frame = self._known_template.frame
            ids = self._joined([(rendered, True), (frame.lead, True), (text.text, False), (frame.closing, True)])
            return Encoded.learned_from(ids, shared_length(ids, self._ids(rendered, markers=True)))
        if self.template:
            return self.template.encode(_exchange(text.prompt, text.text))
        pieces = self._prompt_pieces(text.prompt)
        ids = self._started([*pieces, (text.text, False)])
        return Encoded.learned_from([*ids, self.end], shared_length(ids, self._started(pieces)))

    def _as_rendered_prompt(self, prompt: str) -> str:
        """Return the prompt exactly as the model's chat template ends one, if that template has made it, or else ""."""
        if not self._known_template or not self._opens_like_template(prompt):
            return ""
        cue = self._known_template.frame.cue
        for candidate in (prompt.rstrip(), (prompt + self._separator).rstrip()):
            if cue.strip() and candidate.endswith(cue.strip()):  # a table's cell may have lost the cue's last newline
                return self._with_template_start(candidate + cue[len(cue.rstrip()) :])
        return ""

    def _is_rendered_conversation(self, text: str) -> bool:
        if not self._known_template or not self._opens_like_template(text):
            return False
        frame = self._known_template.frame
        closing = frame.closing.strip()
        return bool(closing) and frame.cue.strip() in text and text.rstrip().endswith(closing)

    def _opens_like_template(self, text: str) -> bool:
        assert self._known_template
        first_word = self._known_template.frame.opening.removeprefix(self._start_name).split()[:1]
        return bool(self._marker.match(text)) or text.startswith(tuple(first_word))

    def _with_template_start(self, rendered: str) -> str:
        """Return rendered text with the start token in front, if the template writes one and the text lacks it."""
        assert self._known_template
        if self._known_template.frame.opening.startswith(self._start_name):
            return self._start_name + rendered.removeprefix(self._start_name)
        return rendered

    def _prompt_pieces(self, prompt: str) -> list[Piece]:
        """Return a prompt and the separator. Where the model has no template, the prompt may be one of the user's own.

        The sign of that is a prompt with several markers, which begins with one that no ordinary text begins with.
        """
        bare = prompt.removeprefix(self._start_name)
        markers = self._marker.findall(bare)
        is_rendered = len(markers) > 1 and bare.startswith(markers[0]) and markers[0] != self.tokenizer.eos_token
        if is_rendered and not self._known_template:
            return [(bare, True), (self._separator, True)]
        return [(prompt, False), (self._separator, True)]

    def _started(self, pieces: list[Piece]) -> list[int]:
        start = self.tokenizer.bos_token_id
        return self._joined(pieces) if start is None else [start, *self._joined(pieces)]

    def _joined(self, pieces: list[Piece]) -> list[int]:
        """Tokenise the pieces as one text, unless a marker's name is a marker in one and stays text in another."""
        kinds = {markers for text, markers in pieces if self._marker.search(text)}
        if len(kinds) > 1:
            return [token for text, markers in pieces for token in self._ids(text, markers=markers)]
        return self._ids("".join(text for text, _ in pieces), markers=True in kinds)


def _exchange(*contents: str) -> Conversation:
    """Return a prompt, and its response if that is given, as a conversation."""
    turns = zip(("user", ASSISTANT), contents, strict=False)
    return Conversation([{"role": role, "content": _whole(content)} for role, content in turns], "A prompt")


def _whole(text: str) -> str:
    """Replace any half of a surrogate pair, which JSON can hold and no tokenizer takes."""
    return text.encode(errors="replace").decode()
