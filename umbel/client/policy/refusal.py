"""The errors by which a site turns down a plan or an instruction."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from umbel.common.config.settings import Settings
from umbel.common.errors import UmbelError
from umbel.common.wire.frames import printable

NEWER = "it needs a newer Umbel"


class Refusal(UmbelError):
    """Raised to turn down a plan or an instruction. The server gets the message, so it must not depend on the data."""


class NeedsPlan(UmbelError):
    """The instruction belongs to a plan that this site doesn't hold, so the site must join again."""


class Voided(Refusal):
    """A refusal after an event that has broken the site's privacy guarantee. The reply tells the server so."""


def require_known(schema: type[Settings], values: Mapping[str, Any], *, section: str = "", remedy: str = NEWER) -> None:
    """Refuse settings from the server whose keys or values `schema` doesn't know, and name them.

    The server has validated the settings already, so such a mismatch means that the site's code is older.
    """
    try:
        schema.model_validate(values)
    except ValidationError as error:
        unknown: dict[str, None] = {}
        for problem in error.errors():
            key = ".".join(str(part) for part in (section, *problem["loc"]) if part != "")
            if problem["type"] == "extra_forbidden":
                unknown[f"the key {key}"] = None
            elif problem["loc"] and problem["type"] not in ("missing", "value_error"):
                unknown[f"{key} = {problem['input']!r:.80}"] = None
        if unknown:
            raise Refusal(printable(f"this site doesn't know {' or '.join(unknown)}, so {remedy}")) from None
