"""Filling in the templates of templates/. Each escapes every value, for HTML or for Markdown by its name's ending."""

import base64
import re
from functools import cache
from typing import TYPE_CHECKING

from markupsafe import Markup, escape

from umbel.common.storage.files import csv_text
from umbel.reports.formats.markdown import markdown_text

if TYPE_CHECKING:
    from jinja2 import Environment, Template

SHOWN_ROWS = 200
_SPREAD = re.compile(r"[-\d.,]{1,20} ± [\d.,]+|\([-−\d.,]+ to [-−\d.,]+\)")  # noqa: RUF001 (a true minus sign)


def template(name: str) -> "Template":
    return _environment(is_markdown=name.endswith(".md")).get_template(name)


@cache
def _environment(*, is_markdown: bool) -> "Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("umbel.reports"),
        autoescape=not is_markdown,
        finalize=_as_markdown if is_markdown else None,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    environment.filters |= {"data_url": _data_url, "csv": csv_text, "unbroken": _unbroken}
    environment.globals["SHOWN_ROWS"] = SHOWN_ROWS
    return environment


def _as_markdown(value: object) -> str:
    """Escape a value for Markdown, unless the template has marked it as safe."""
    return value if isinstance(value, Markup) else markdown_text(value)


def _data_url(content: str | bytes, media_type: str) -> str:
    """Return a URL that holds a whole file, so that a page needs nothing beside it."""
    raw = content.encode(errors="replace") if isinstance(content, str) else content
    return f"data:{media_type};base64,{base64.b64encode(raw).decode()}"


def _unbroken(cell: object) -> Markup:
    """Escape a table's cell, and keep any interval or deviation in it on one line."""
    return Markup(_SPREAD.sub(r"<span>\g<0></span>", str(escape(cell))))
