"""The chart of one column's distribution, on the page of `umbel stats`."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from umbel.reports.charts import SITES
from umbel.reports.formats.figures import inline_svg, new_figure, plain, tidy


def _filled(column: Mapping[str, Any]) -> int:
    """Return the number of cells of a categorical column that have a value."""
    return sum(column.get("categories", {}).values()) + column.get("withheld", 0)


def distribution(name: str, overall: Mapping[str, Any], sites: Mapping[str, Mapping[str, Any]]) -> str:
    """Plot a column over all sites, and beside that each site's quartiles or its shares of the categories."""
    sites = dict(itertools.islice(sites.items(), SITES))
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
