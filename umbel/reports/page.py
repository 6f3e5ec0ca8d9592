"""Writing an HTML page, and the building blocks of one that has no template of its own. Every text is escaped."""

from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from markupsafe import Markup

from umbel.common.storage.files import write_atomic
from umbel.reports.rendering import macros, template


def write_template(path: Path, name: str, **values: object) -> None:
    """Write the page of the template `name`. The page can neither run scripts nor fetch files."""
    write_atomic(path, template(name).render(values).encode(errors="replace"))


def write_page(path: Path, title: str, parts: Iterable[str]) -> None:
    """Write an HTML page from `parts`, which are HTML already."""
    write_template(path, "page.html", title=title, parts=parts)


def tag(name: str, text: object) -> str:
    """Return `text`, escaped, within the HTML element `name`."""
    return f"<{name}>{escape(str(text))}</{name}>"


def cards(values: Iterable[tuple[str, str]]) -> str:
    """Return a row of tiles, each of which shows one (name, value) pair."""
    return str(macros().tiles([(name.replace("_", " "), value) for name, value in values]))


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Return an HTML table of the first `SHOWN_ROWS` rows, with every cell escaped."""
    return str(macros().table(header, rows))


def folded(summary: str, inner: str, *, is_open: bool = False) -> str:
    """Return the HTML `inner` in a section that the reader can open and close, under the title `summary`."""
    return str(macros().folded(summary, is_open, caller=lambda: Markup(inner)))
