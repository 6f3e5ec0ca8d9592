"""A site's refusals."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from umbel.common.config.settings import Settings
from umbel.common.errors import UmbelError
from umbel.common.wire.frames import printable

NEWER = "it needs a newer Umbel"


class Refusal(UmbelError):
    """The site won't do this. The message goes to the server, so it must hold nothing of the data."""


class NeedsPlan(UmbelError):
    """The instruction belongs to a plan that this site doesn't hold, so the site must join again."""


class Voided(Refusal):
    """The site stops because something has just voided its total, which a coordinator's guarantee must then say."""


def require_known(schema: type[Settings], values: Mapping[str, Any], *, section: str = "", remedy: str = NEWER) -> None:
    """Refuse the server's keys and values that `schema` doesn't take. The server has checked them against its own."""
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
