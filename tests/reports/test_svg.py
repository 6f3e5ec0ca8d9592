"""The charts are read back as a person reads them: each mark's place against the numbers on the axes."""

import math
from xml.etree import ElementTree

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from umbel.reports.charts import class_mix
from umbel.reports.formats.svg import GREY, Style, plot


def parsed(html):
    return ElementTree.fromstring(f"<page>{html}</page>").find("svg")


def ticks(chart, axis):
    """The (pixel, value) pairs of the numbers along the axis "x" or "y"."""
    anchor = {"x": "middle", "y": "end"}[axis]
    labels = [each for each in chart.findall("text") if each.get("text-anchor") == anchor]
    return [(float(each.get(axis)), float(each.text)) for each in labels if not each.text.isalpha()]


def read_off(chart, axis, pixel):
    """The value at a pixel, to within half a pixel."""
    (first, low), *_, (last, high) = ticks(chart, axis)
    slope = (high - low) / (last - first)
    return pytest.approx(low + (pixel - first) * slope, abs=abs(slope) / 2)


def pixels(line):
    return [tuple(map(float, pair.split(","))) for pair in line.get("points").split()]


NUMBERS = st.floats(allow_nan=False, allow_infinity=False, width=32) | st.integers(0, 10**7)


@given(st.lists(st.tuples(NUMBERS, NUMBERS), min_size=1, max_size=5))
@example([(1, 0.0)])
@example([(1, 0.9), (2, 0.9)])
@example([(1, 0.99990), (2, 1.00001)])
@example([(1_000_000, -3e38), (1_000_150, 3e38)])
def test_every_point_is_within_the_chart_where_the_axes_say(points):
    chart = parsed(plot([(Style.of_line(0), points)], "across", "up", width=340, height=260))
    for (x, y), point in zip(pixels(chart.find("polyline")), points, strict=True):
        assert (0 < x < 340, 0 < y < 260) == (True, True)
        assert point == (read_off(chart, "x", x), read_off(chart, "y", y))


def test_rounds_have_whole_ticks_and_a_point_that_is_not_finite_is_left_out():
    points = [(1, 0.5), (2, math.nan), (3, 0.7), (4, math.inf)]
    chart = parsed(plot([(Style.of_line(0), points)], "round", "loss", width=340, height=260))
    assert ([value for _, value in ticks(chart, "x")], len(pixels(chart.find("polyline")))) == ([1, 2, 3], 2)


def test_a_sites_bar_has_the_ten_commonest_classes_and_then_the_others():
    counts = {name: 10 * (place + 1) for place, name in enumerate("abcdefghijkl")}
    chart = parsed(class_mix({"north": {"examples": 780, "classes": counts}}))
    bars = chart.findall("polyline")
    ends = [30, 70, 120, 180, 250, 330, 420, 520, 630, 750, 780]
    assert ends == [read_off(chart, "x", pixels(each)[1][0]) for each in bars]
    assert (len({each.get("stroke") for each in bars}), bars[-1].get("stroke")) == (11, GREY)
