"""Reading conversations in the `messages` format of Hugging Face's hub, and the requests of `umbel predict`."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from umbel.common.config.extras import require
from umbel.common.errors import UsageError
from umbel.data.folders import some
from umbel.data.tables.frames import PARQUET_ENDINGS
from umbel.data.tables.lines import identifier, read_json_lines
from umbel.data.texts import text_lines

USUAL_COLUMN = "messages"
ASSISTANT = "assistant"
# A template takes any role, so under a name such as "gpt" the model would learn nothing, and nobody would be told.
_ROLES = ("system", "developer", "user", ASSISTANT, "tool")
_ROWS_AT_ONCE = 256
_EXAMPLE = '[{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]'

Message = dict[str, Any]


class Conversation(NamedTuple):
    """One conversation.

    Attributes:
        messages: The turns, each with a "role" and a "content".
        where: Its place in a file, for errors.
        user: Its author, or "" if no column names one.
        tools: The descriptions of the tools that the assistant may call, for the chat template.
    """

    messages: list[Message]
    where: str
    user: str = ""
    tools: list[Any] | None = None


def has_conversations(path: Path) -> bool:
    """Return whether `path` is a Parquet or JSON Lines file with a column named "messages"."""
    with suppress(UsageError):  # the file is then read as texts, whose reader knows more formats and tells of faults
        return path.is_file() and USUAL_COLUMN in next(_records(path), ("", {}))[1]
    return False


def read_conversations(path: Path, *, messages_column: str, user_column: str) -> Iterator[Conversation]:
    """Yield a file's conversations, each of which has a turn to learn. A `user_column` of "" means no authors."""
    if not path.is_file():
        raise UsageError(f"task.path: {path} is no file. Point it at your conversations.", code="no-such-file")
    for where, record in _records(path):
        conversation = _conversation(record, messages_column, where)
        if not any(map(is_learned, conversation.messages)):
            raise UsageError(f"{where}: it has no turn of the assistant to learn. Remove it.", code="nothing-to-learn")
        user = ""
        if user_column:
            remedy = 'Check task.user_column, or set it to "" if the conversations have no authors.'
            user = identifier(_field(record, user_column, where, remedy)) or ""
            if not user:
                raise UsageError(f"{where}: it names no user. Name one, or remove it.", code="no-patient")
        yield conversation._replace(user=" ".join(user.split()))


def read_requests(path: Path, *, messages_column: str, encoding: str | None) -> list[str | Conversation]:
    """Return what `umbel predict` is to answer: a table's conversations, or else the prompt on each line of a file.

    A conversation that ends with the assistant's turn, as one of a test set does, is returned without that turn.
    """
    if not _is_parquet(path):
        lines = list(text_lines(path, encoding))
        if not lines or not lines[0].replace(" ", "").startswith('{"'):
            return list(lines)
    requests: list[str | Conversation] = []
    for where, record in _records(path):
        conversation = _conversation(record, messages_column, where)
        if len(conversation.messages) > 1 and conversation.messages[-1]["role"] == ASSISTANT:
            conversation = conversation._replace(messages=conversation.messages[:-1])
        requests.append(conversation)
    return requests


def is_learned(message: Message) -> bool:
    """Return whether the loss counts a turn: one of the assistant's, unless its "weight" is 0."""
    return message["role"] == ASSISTANT and message.get("weight") != 0


def _records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the rows of a Parquet or JSON Lines file, each after its place. A flat table has no room for lists."""
    if not _is_parquet(path):
        yield from read_json_lines(path)
        return
    try:
        with require("pyarrow.parquet", extra="tabular").ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(_ROWS_AT_ONCE, use_threads=False) for row in batch.to_pylist())
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except (OSError, ValueError) as error:
        raise UsageError(f"{path} can't be read as Parquet ({error}). Save it again.", code="unreadable-file") from None


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() in PARQUET_ENDINGS


def _field(record: Mapping[str, Any], column: str, where: str, remedy: str) -> Any:
    if column not in record:
        raise UsageError(f"{where}: it has no {column!r}, only {some(list(record))}. {remedy}", code="missing-field")
    return record[column]


def _conversation(record: Mapping[str, Any], column: str, where: str) -> Conversation:
    turns = _as_list(_field(record, column, where, "Check task.messages_column."), column, where)
    if not turns:
        raise UsageError(f"{where}: its conversation is empty. Remove it.", code="bad-conversation")
    tools = _as_list(record["tools"], "tools", where) if record.get("tools") else None
    return Conversation([_message(turn, where) for turn in turns], where, tools=tools)


def _as_list(cell: Any, column: str, where: str) -> list[Any]:
    """Return a cell's list. Some data sets hold it as JSON text."""
    try:
        value = json.loads(cell) if isinstance(cell, str) else cell
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, list):
        raise UsageError(
            f"{where}: {column!r} holds no list. Write a conversation as {_EXAMPLE}. For plain texts, set "
            'task.messages_column="".',
            code="bad-conversation",
        )
    return value


def _message(turn: Any, where: str) -> Message:
    if not isinstance(turn, dict) or "role" not in turn:
        raise UsageError(f"{where}: a turn has no role. Write the turns as {_EXAMPLE}.", code="bad-conversation")
    if turn["role"] not in _ROLES:
        raise UsageError(
            f"{where}: the role {str(turn['role'])[:40]!r} is unknown. Use {', '.join(_ROLES)}.", code="unknown-role"
        )
    message = {key: value for key, value in turn.items() if value is not None}
    content = message.get("content", "" if message.get("tool_calls") else None)
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(part.get("text") or "" for part in content)
    if not isinstance(content, str):
        raise UsageError(
            f"{where}: a turn's content is missing, or is not text. Write the turns as {_EXAMPLE}.",
            code="bad-conversation",
        )
    return message | {"content": content.encode(errors="replace").decode()}  # JSON can hold half of a surrogate pair
