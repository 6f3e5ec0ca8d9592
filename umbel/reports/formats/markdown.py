"""Escaping text for a Markdown page."""

import html
import re


def markdown_text(value: object) -> str:
    """Return `value` on one line, with nothing in it that Markdown or a browser would act on."""
    plain = "".join(character if character.isprintable() else " " for character in str(value))
    return re.sub(r"[\\`*|\[\]#]|(?<!\w)_|_(?!\w)", r"\\\g<0>", html.escape(plain, quote=False))
