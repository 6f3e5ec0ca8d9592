"""A study's report.html, and its charts as SVG and PDF files."""

import io
import statistics
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context

from umbel.common.storage.files import write_atomic
from umbel.reports.charts import AXES
from umbel.reports.formats.figures import inline_svg, new_figure, plain, tidy
from umbel.reports.formats.page import write_template
from umbel.studies.file import folder_name, label
from umbel.studies.table.layout import as_in_a_paper, detailed, footnotes, visible
from umbel.studies.table.lines import Judged
from umbel.studies.table.outcomes import Outcome
from umbel.studies.table.results import Results

_CHARTS = {"rounds": "round", "traffic": "megabytes"}  # each file's name, and what it has on the x axis
_PANELS = 12
_STYLES = ("-", "--", "-.", ":")  # for print without colour


def write_parts_page(parts: Mapping[str, Results], root: Path) -> None:
    """Write the report.html of a study with several parts, which has each part's table."""
    shown = [{"name": visible(name), "folder": folder_name(name), **_tables(own)} for name, own in parts.items()]
    write_template(root / "report.html", "study_parts.html", title=visible(root.name), studies=shown)


def write_study_page(results: Results, root: Path) -> None:
    """Write a study's report.html, and its charts of the metric against rounds and traffic."""
    charts = []
    for name, across in _CHARTS.items():
        figure = _chart(results.judged, across)
        for ending in ("svg", "pdf"):
            (root / f"{name}.{ending}").unlink(missing_ok=True)
            if figure:
                write_atomic(root / f"{name}.{ending}", _saved(figure, ending))
        if figure:
            charts.append(inline_svg(figure))
    write_template(root / "report.html", "study.html", title=visible(root.name), study=_tables(results), charts=charts)


def _tables(results: Results) -> dict[str, Any]:
    return {
        "paper": as_in_a_paper(results),
        "details": detailed(results),
        "caption": visible(" ".join(results.caption)),
        "notes": footnotes(results),
    }


def _chart(judged: Sequence[Judged], across: str) -> Any:
    """Plot a study's mean test metric against rounds or traffic (`across`), with a curve for each variant.

    Each curve has a band of one standard deviation, and each grid point a panel for each metric. Return None if there
    is nothing to plot.
    """
    panels: dict[tuple[str, str], list[tuple[str, list[Outcome]]]] = {}
    for each in judged:
        if runs := [run for run in each.counting if across in run.curve[0]]:
            panels.setdefault((visible(label(each.line.point)), each.metric), []).append((each.line.row, runs))
    if not panels:
        return None
    rows = list(dict.fromkeys(each.line.row for each in judged))
    columns = min(3, len(panels))
    height = -(-min(len(panels), _PANELS) // columns)
    figure = new_figure(4.2 * columns, 3 * height + 0.4)
    legend = {}
    for index, ((title, metric), lines) in enumerate(list(panels.items())[:_PANELS], 1):
        up = plain(visible(metric.replace("_", " ")))
        axes = figure.add_subplot(height, columns, index, title=plain(title), xlabel=AXES[across], ylabel=up)
        axes.locator_params(axis="x", nbins=6, integer=across == "round")
        tidy(axes)
        for row, runs in lines:
            places, means, deviations = _band(runs, across)
            colour = f"C{rows.index(row)}"
            style = {"color": colour, "linestyle": _STYLES[rows.index(row) % len(_STYLES)]}
            (legend[row],) = axes.plot(places, means, marker="." if len(places) < 3 else "", **style)
            axes.fill_between(places, means - deviations, means + deviations, color=colour, alpha=0.15, linewidth=0)
    if len(panels) > _PANELS:
        figure.suptitle(f"The first {_PANELS} of {len(panels)} charts")
    names = [f" {plain(visible(name))}" for name in legend]
    figure.legend(legend.values(), names, loc="outside lower center", ncols=min(2 * columns, len(names)), frameon=False)
    return figure


def _band(runs: Sequence[Outcome], across: str) -> Any:
    """Return the x values, means and deviations of the test metric, for the rounds in which every run has it."""
    points = [
        (
            statistics.fmean(line[across] for line in lines),
            statistics.fmean(values),
            statistics.stdev(values) if len(values) > 1 else 0,
        )
        for lines in zip(*(run.curve for run in runs), strict=False)
        if None not in (values := [line["test"] for line in lines])
    ]
    return np.array(points).reshape(-1, 3).T


def _saved(figure: Any, ending: str) -> bytes:
    """Return a chart as the bytes of a file of the format `ending`."""
    content = io.BytesIO()
    with rc_context({"pdf.fonttype": 42}), warnings.catch_warnings():  # publishers refuse the default kind of font
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(content, format=ending)
    return content.getvalue()
