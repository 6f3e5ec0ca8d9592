"""The charts in the report of a run and in the comparison of several runs."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence

from umbel.common.storage.metrics import EPSILONS
from umbel.common.storage.run_status import Record
from umbel.reports.formats.svg import COLOURS, GREY, Style, legend, plot, stacked_bars
from umbel.server.folder import RunFolder

_POINTS = 500  # the most points drawn for one curve
_LETTERS = 30  # the most that are shown of a class's or a site's name
_WIDTH = 1020  # of the page, in pixels
SITES = 30  # the most in one chart
AXES = {"round": "round", "wall": "time (s)", "virtual": "virtual time (s)", "megabytes": "traffic both ways (MB)"}


def curves(groups: Mapping[str, Sequence[RunFolder]], quality: str) -> str:
    """Plot the metric named `quality` against rounds, time and traffic, and the training loss and epsilon by round.

    The runs of one group share a colour.
    """
    styles = {name: Style.of_line(number) for number, name in enumerate(groups)}
    runs = [(styles[name], with_axes(run)) for name, own in groups.items() for run in own]
    wanted = [*((quality, across) for across in AXES), *((name, "round") for name in ("train_loss", *EPSILONS))]
    least = 2 if len(runs) == 1 else 1  # one run's single point says no more than its number
    panels = [(up, across) for up, across in wanted if any(len(_points(run, across, up)) >= least for _, run in runs)]
    width = _WIDTH // (4 if len(panels) == 4 else 3)
    parts = []
    for up, across in panels:
        series = [(style, _points(run, across, up)) for style, run in runs]
        parts.append(plot(series, AXES[across], up.replace("_", " "), width=width, height=260))
    if panels and len(groups) > 1:
        parts.append(legend(styles.items()))
    return "".join(parts)


def gains(scores: Sequence[Mapping[str, float]], metric: str) -> str:
    """Plot each site's score with the federation against its score alone."""
    styles = {}
    series = []
    for (method, label), colour in zip((("global", "global model"), ("chosen", "adapted")), COLOURS, strict=False):
        if points := [(own["alone"], own[method]) for own in scores if "alone" in own and method in own]:
            styles[label] = Style("dots", colour)
            series.append((styles[label], points))
    if not series:
        return ""
    values = [value for _, points in series for point in points for value in point]
    styles["no gain"] = Style("line", GREY)
    diagonal = styles["no gain"], [(end, end) for end in (min(values), max(values))]
    chart = plot([diagonal, *series], f"{metric} alone", f"{metric} after joining", width=520, height=380)
    return chart + legend(styles.items())


def class_mix(sites: Mapping[str, Record]) -> str:
    """Plot each site's examples as a bar, cut into the commonest classes."""
    sites = dict(itertools.islice(sites.items(), SITES))
    totals = sum((Counter(own["classes"]) for own in sites.values()), Counter[str]())
    commonest = sorted(name for name, _ in totals.most_common(len(COLOURS)))
    styles = {name: Style("bar", colour) for name, colour in zip(commonest, COLOURS, strict=False)}
    others = Style("bar", GREY)
    rows = []
    for site, own in sites.items():
        counts = [(style, own["classes"].get(name, 0)) for name, style in styles.items()]
        rows.append((site[:_LETTERS], [*counts, (others, own["examples"] - sum(count for _, count in counts))]))
    entries = [(f"class {name[:_LETTERS]}", style) for name, style in styles.items()]
    if len(totals) > len(styles):
        entries.append(("others", others))
    return stacked_bars(rows, "examples", width=_WIDTH) + legend(entries)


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
