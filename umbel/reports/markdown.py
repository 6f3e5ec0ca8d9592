"""The building blocks of a Markdown page. Every text that comes in is escaped."""

import html
import re
from collections.abc import Sequence


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Return a Markdown table with every cell escaped."""
    cells = [map(markdown_text, header), ["---"] * len(header), *(map(markdown_text, row) for row in rows)]
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def markdown_text(value: object) -> str:
    """Return `value` on one line, with nothing in it that Markdown or a browser would act on."""
    plain = "".join(character if character.isprintable() else " " for character in str(value))
    return re.sub(r"[\\`*|\[\]#]|(?<!\w)_|_(?!\w)", r"\\\g<0>", html.escape(plain, quote=False))
