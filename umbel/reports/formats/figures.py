"""Matplotlib figures in the reports' style, for a study's charts and a table's statistics. A run imports none of it."""

import io
import warnings
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure


def plain(text: str) -> str:
    """Escape dollar signs, which Matplotlib would read as the start of a formula."""
    return text.replace("$", r"\$")


def new_figure(width: float, height: float) -> Any:
    """Return a Matplotlib figure of this size in inches."""
    return Figure(figsize=(width, height), layout="constrained")


def tidy(axes: Any) -> None:
    """Give a chart the reports' style: a faint grid, and no frame at the top or the right."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def inline_svg(figure: Any) -> str:
    """Return a Matplotlib figure as an `<svg>` element to embed in a page."""
    text = io.StringIO()
    with rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():  # the browser draws the text, in any script
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return text.getvalue()[text.getvalue().index("<svg") :]
