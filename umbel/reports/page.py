"""The building blocks of an HTML page. Every text that comes in is escaped."""

import re
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from umbel.common.storage.files import write_atomic

SHOWN_ROWS = 200
_SPREAD = re.compile(r"[-\d.,]{1,20} ± [\d.,]+|\([-\d.,]+ to [-\d.,]+\)")  # kept on one line
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem; color: #1d2733 }
h1 { margin-bottom: 0; overflow-wrap: anywhere } h2 { margin: 2rem 0 .5rem; font-size: 1.2rem }
.scroll { overflow-x: auto; margin-bottom: 1rem } td span { white-space: nowrap }
table { border-collapse: collapse; font-size: .85rem; font-variant-numeric: tabular-nums }
td, th { text-align: left; padding: .2rem 1rem .2rem 0; vertical-align: top; border-bottom: 1px solid #e3e7eb }
.cards { display: flex; flex-wrap: wrap; gap: .6rem; margin: 1rem 0 }
.cards div { background: #f3f5f7; border-radius: 6px; padding: .5rem 1rem; font-size: .85rem }
.cards b { display: block; font-size: 1.35rem }
.legend { display: flex; flex-wrap: wrap; gap: 0 1.2rem; font-size: .85rem } .legend svg { vertical-align: middle }
svg, img { max-width: 100%; height: auto } figure { display: inline-block; margin: 0 1rem 1rem 0; max-width: 30rem }
pre { background: #f3f5f7; padding: 1rem; overflow: auto } summary { cursor: pointer; margin-top: 1rem }
"""


def write_page(path: Path, title: str, parts: Iterable[str]) -> None:
    """Write an HTML page from `parts`, which are HTML already. The page can neither run scripts nor fetch files."""
    head = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f"{tag('title', title)}<style>{_STYLE}</style>{tag('h1', title)}",
    ]
    write_atomic(path, "\n".join([*head, *parts, "</html>\n"]).encode(errors="replace"))


def tag(name: str, text: object) -> str:
    """Return `text`, escaped, within the HTML element `name`."""
    return f"<{name}>{escape(str(text))}</{name}>"


def cards(values: Iterable[tuple[str, str]]) -> str:
    """Return a row of tiles, each of which shows one (name, value) pair."""
    inner = "".join(f"<div>{tag('b', value)}{escape(name.replace('_', ' '))}</div>" for name, value in values)
    return f'<div class="cards">{inner}</div>'


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Return an HTML table of the first `SHOWN_ROWS` rows, with every cell escaped."""
    lines = ["".join(tag("th", name) for name in header)]
    lines += ["".join(_SPREAD.sub(r"<span>\g<0></span>", tag("td", cell)) for cell in row) for row in rows[:SHOWN_ROWS]]
    more = tag("p", f"And {len(rows) - SHOWN_ROWS:,} more, in the run folder.") if len(rows) > SHOWN_ROWS else ""
    return f'<div class="scroll"><table>{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>{more}'


def folded(summary: str, inner: str, *, is_open: bool = False) -> str:
    """Return the HTML `inner` in a section that the reader can open and close, under the title `summary`."""
    return f"<details{' open' if is_open else ''}>{tag('summary', summary)}{inner}</details>"
