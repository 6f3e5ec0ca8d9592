"""The charts of the reports, as inline SVG."""

import io
import itertools
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from umbel.common.storage.run_status import Record
from umbel.server.folder import RunFolder

_POINTS = 500  # the most points drawn for one curve
_CLASSES = 10  # as many as there are colours
_SITES = 30  # in one chart
AXES = {"round": "round", "wall": "time (s)", "virtual": "virtual time (s)", "megabytes": "traffic both ways (MB)"}


def curves(groups: Mapping[str, Sequence[RunFolder]], quality: str) -> str:
    """Plot the metric named `quality` against rounds, time and traffic, and the training loss and epsilon by round.

    The runs of one group share a colour.
    """
    runs = [(colour, name, with_axes(run)) for colour, (name, own) in enumerate(groups.items()) for run in own]
    wanted = [*((quality, across) for across in AXES), ("train_loss", "round"), ("epsilon", "round")]
    least = 2 if len(runs) == 1 else 1  # one run's single point says no more than its number
    panels = [(up, across) for up, across in wanted if any(len(_points(run, across, up)) >= least for *_, run in runs)]
    if not panels:
        return ""
    columns = 4 if len(panels) == 4 else 3
    rows = -(-len(panels) // columns)
    figure = new_figure(11, 2.8 * rows + 0.25 * (len(groups) - 1))
    legend = {}
    for index, (up, across) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, index, xlabel=AXES[across], ylabel=plain(up.replace("_", " ")))
        tidy(axes)
        axes.locator_params(axis="x", nbins=6, integer=across == "round")
        for colour, name, run in runs:
            if points := _points(run, across, up):
                style = {"color": f"C{colour}", "linestyle": ("-", "--", ":")[colour // 10 % 3], "linewidth": 1.4}
                (legend[name],) = axes.plot(*zip(*points, strict=True), marker="." if len(points) < 25 else "", **style)
    if len(groups) > 1:
        figure.legend(
            legend.values(), [f" {plain(name)}" for name in legend], loc="outside lower center", frameon=False
        )
    return inline_svg(figure)


def gains(scores: Sequence[Mapping[str, float]], metric: str) -> str:
    """Plot each site's score with the federation against its score alone."""
    figure = new_figure(5.5, 4)
    axes = figure.add_subplot(xlabel=plain(f"{metric} alone"), ylabel=plain(f"{metric} after joining"))
    tidy(axes)
    for method, label in (("global", "global model"), ("chosen", "adapted")):
        if points := [(own["alone"], own[method]) for own in scores if "alone" in own and method in own]:
            axes.scatter(*zip(*points, strict=True), s=18, alpha=0.8, label=label)
    middle = sum(axes.get_xlim()) / 2
    axes.axline((middle, middle), slope=1, color="grey", linewidth=0.8, label="no gain")
    axes.legend(frameon=False)
    return inline_svg(figure)


def class_mix(sites: Mapping[str, Record]) -> str:
    """Plot each site's examples as a bar, cut into the commonest classes."""
    sites = dict(itertools.islice(sites.items(), _SITES))
    totals = sum((Counter(own["classes"]) for own in sites.values()), Counter[str]())
    figure = new_figure(10, 1.0 + 0.24 * max(len(sites), min(len(totals), _CLASSES + 1)))
    axes = figure.add_subplot(xlabel="examples", yticks=range(len(sites)), yticklabels=list(map(plain, sites)))
    sizes = [own["examples"] for own in sites.values()]
    axes.barh(range(len(sites)), sizes, color="lightgrey", label="others" if len(totals) > _CLASSES else "")
    left = np.zeros(len(sites))
    for place, name in enumerate(sorted(name for name, _ in totals.most_common(_CLASSES))):
        counts = [own["classes"].get(name, 0) for own in sites.values()]
        axes.barh(range(len(sites)), counts, left=left, color=f"C{place}", label=f" {plain(name[:30])}")
        left = left + counts
    axes.invert_yaxis()
    tidy(axes)
    if totals:
        figure.legend(loc="outside right upper", frameon=False, title="class")
    return inline_svg(figure)


def _filled(column: Mapping[str, Any]) -> int:
    """Return the number of cells of a categorical column that have a value."""
    return sum(column.get("categories", {}).values()) + column.get("withheld", 0)


def distribution(name: str, overall: Mapping[str, Any], sites: Mapping[str, Mapping[str, Any]]) -> str:
    """Plot a column over all sites, and beside that each site's quartiles or its shares of the categories."""
    sites = dict(itertools.islice(sites.items(), _SITES))
    if not ("histogram" in overall or overall.get("categories")):
        return ""
    figure = new_figure(10, max(2.0, 0.7 + 0.22 * len(sites)))
    whole, each = figure.subplots(1, 2)
    if "histogram" in overall:
        whole.stairs(overall["histogram"]["counts"], overall["histogram"]["edges"], fill=True)
        whole.set(xlabel=plain(name), ylabel="rows")
        keys = {"med": "median", "q1": "p25", "q3": "p75", "whislo": "p5", "whishi": "p95"}
        boxes = [
            {"label": plain(site)} | {part: own[key] for part, key in keys.items()}
            for site, own in sites.items()
            if "median" in own
        ]
        each.bxp(boxes, orientation="horizontal", showfliers=False, widths=0.6)
        each.set_xlabel("5th, 25th, 50th, 75th and 95th percentile")
    else:
        labels = sorted(overall["categories"], key=lambda label: -overall["categories"][label])[:10]
        colours = [f"C{place}" for place in range(len(labels))]
        whole.barh(range(len(labels)), [overall["categories"][label] for label in labels], color=colours)
        whole.set(yticks=range(len(labels)), yticklabels=[plain(label[:30]) for label in labels], xlabel="rows")
        whole.invert_yaxis()
        left = np.zeros(len(sites))
        for label, colour in zip(labels, colours, strict=True):
            shares = [own.get("categories", {}).get(label, 0) / (_filled(own) or 1) for own in sites.values()]
            each.barh(range(len(sites)), shares, left=left, color=colour)
            left = left + shares
        each.set(yticks=range(len(sites)), yticklabels=list(map(plain, sites)), xlabel="share of the filled cells")
    each.invert_yaxis()
    each.set_visible(bool(sites))
    tidy(whole)
    tidy(each)
    return inline_svg(figure)


def with_axes(folder: RunFolder) -> list[Record]:
    """Return a run's metrics by round, with the elapsed time and the cumulative megabytes added to serve as x axes."""
    time = "virtual" if folder.on_virtual_clock() else "wall"
    run = [line | {time: line["clock"]} for line in folder.metrics()]
    if not run or "bytes_up" not in run[0]:
        return run
    totals = itertools.accumulate(line["bytes_up"] + line["bytes_down"] for line in run)
    return [line | {"megabytes": total / 1e6} for line, total in zip(run, totals, strict=True)]


def _points(run: list[Record], across: str, up: str) -> list[tuple[float, float]]:
    """Return a curve's points from a run's rounds, with the key `across` as x and `up` as y, thinned if too many."""
    points = [(line[across], line[up]) for line in run if line.get(across) is not None and line.get(up) is not None]
    return points[:: -(len(points) // _POINTS + 1)]


def plain(text: str) -> str:
    """Escape dollar signs, which Matplotlib would read as the start of a formula."""
    return text.replace("$", r"\$")


def new_figure(width: float, height: float) -> Any:
    """Return a Matplotlib figure of this size in inches. Matplotlib is imported only now, since that is slow."""
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def tidy(axes: Any) -> None:
    """Give a chart the reports' style: a faint grid, and no frame at the top or the right."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def inline_svg(figure: Any) -> str:
    """Return a Matplotlib figure as an `<svg>` element to embed in a page."""
    from matplotlib import rc_context

    text = io.StringIO()
    with rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():  # the browser draws the text, in any script
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return text.getvalue()[text.getvalue().index("<svg") :]
