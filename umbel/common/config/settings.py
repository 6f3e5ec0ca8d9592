"""The base class of all settings, reading TOML files, and validation errors that name the key at fault."""

import difflib
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator
from pydantic_core import ErrorDetails

from umbel.common.errors import UsageError

MAX_TOML_BYTES = 64 << 20  # a run's settings hold the statistics of each of a table's columns
MAX_DEPTH = 32


class Settings(BaseModel):
    """An immutable object whose fields are keys of a TOML section."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @field_validator("*", mode="before")
    @classmethod
    def _no_booleans_for_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool):
            annotation = cls.model_fields[info.field_name or ""].annotation
            if annotation in (int, float, int | None, float | None):
                raise ValueError(f"give a number, not {str(value).lower()}")
        return value

    def table(self) -> dict[str, Any]:
        """Return the settings as plain values that TOML and JSON can hold."""
        return self.model_dump(mode="json", exclude_none=True)


S = TypeVar("S", bound=Settings)


def parse(schema: type[S], values: Mapping[str, Any], *, section: str = "", beside: Iterable[str] = ()) -> S:
    """Validate `values` as a `schema`, or raise a `UsageError` that names every wrong key.

    `section` is put before each key in a message. `beside` lists the section's keys that are not in `schema`, so that a
    misspelt key can be matched against those too.
    """
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        problems = [_explain(schema, problem, section, list(beside)) for problem in error.errors()]
        misspelt = any(problem["type"] == "extra_forbidden" for problem in error.errors())
        raise UsageError("\n".join(problems), code="unknown-key" if misspelt else "invalid-setting") from None


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the choice nearest to `word`, or lists them all when none is near."""
    choices = sorted(choices)
    near = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean {near[0]}?" if near else f"Choose from: {', '.join(choices)}."


def read_toml(path: Path) -> dict[str, Any]:
    """Read a TOML file as editors save it: UTF-8, or UTF-16 with a byte-order mark."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_TOML_BYTES + 1)
        if len(raw) > MAX_TOML_BYTES:
            raise UsageError(f"{path} is over {MAX_TOML_BYTES >> 20} MiB, so it is no settings file.", code="too-large")
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        table = tomllib.loads(re.sub(r"\r\n?", "\n", text))
        _require_shallow(table)
        return table
    except OSError as error:
        raise UsageError(f"Can't read {path}: {error.strerror}.", code="unreadable-file") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.", code="not-utf-8") from None
    except RecursionError:
        raise UsageError(
            f"{path} is nested more than {MAX_DEPTH} deep, so it can't be a settings file.", code="too-deep"
        ) from None
    except ValueError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.", code="not-toml") from None


def _require_shallow(value: Any, depth: int = 0) -> None:
    """Raise `RecursionError` if tables or lists are nested more deeply than any setting is."""
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for inner in value:
            _require_shallow(inner, depth + 1)


def _explain(schema: type[Settings], problem: ErrorDetails, section: str, beside: list[str]) -> str:
    """Turn one of pydantic's validation errors into a sentence that names the dotted key."""
    path = [str(part) for part in problem["loc"]]
    key = ".".join(filter(None, [section, *path]))
    if problem["type"] == "extra_forbidden":
        return f"Unknown key {key}. {_suggest_key(schema, path, beside)}"
    if problem["type"] == "missing":
        return f"{key} is missing. Set it."
    if problem["type"] == "value_error":
        message = problem["msg"].removeprefix("Value error, ")
        return f"{key}: {message}." if key else f"{message}."
    if problem["type"] == "tuple_type":
        return f"{key} = {problem['input']!r}: it should be a list, in square brackets."
    if problem["type"] == "model_type":
        return f"{key} is a section. Set one of its keys, as in {key}.KEY=VALUE."
    return f"{key} = {problem['input']!r}: {problem['msg'].replace('Input', 'it', 1)}."


def _suggest_key(schema: type[Settings], path: list[str], beside: list[str]) -> str:
    """Return a hint for an unknown key: the section in which it belongs, or else the nearest spelling."""
    sections = {
        name: field.annotation
        for name, field in schema.model_fields.items()
        if isinstance(field.annotation, type) and issubclass(field.annotation, Settings)
    }
    homes = [f"{name}.{path[-1]}" for name, inner in sections.items() if path[-1] in inner.model_fields]
    if homes:
        return f"Did you mean {' or '.join(homes)}?"
    if len(path) > 1 and path[-1] in schema.model_fields:
        return f"{path[-1]} belongs at the top, before the first section."
    owner = sections.get(path[0], schema) if len(path) > 1 else schema
    return suggest(path[-1], [*owner.model_fields, *beside])
