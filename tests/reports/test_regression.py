"""The table of ratios and the forest plot, from fits that no ordinary table gives."""

import math
import re
from xml.etree import ElementTree

import numpy as np
import pytest

from umbel.reports.regression import fit_section, forest_svg
from umbel.reports.regression.tables import ratio_table
from umbel.statistics.regression.fit import Estimates, Fit, Term, exponential

SVG = "{http://www.w3.org/2000/svg}"


def term(column, coefficient, error, category="", *, is_ratio=True, outcome="1 against 0"):
    shown = exponential if is_ratio else float
    return Term(
        outcome=outcome,
        column=column,
        category=category,
        coefficient=coefficient,
        ratio=shown(coefficient) if is_ratio else None,
        standard_error=error,
        lower=error and shown(coefficient - 1.959964 * error),
        upper=error and shown(coefficient + 1.959964 * error),
        p_value=error and 0.5,
    )


def fit_of(*terms, errors="model", **changes):
    estimates = Estimates(rows=100, patients=100, events=[60, 40], deviance=1, errors=errors, terms=terms)
    fields = {"family": "logistic", "ratio": "odds_ratio", "converged": True, "rounds": 5, "penalty": 0, "notes": []}
    fields |= {"site_intercepts": False, "sites": ["a", "b"], "declined": {}, "estimates": estimates}
    return Fit(**fields | changes)


def numbers(text):
    return [float(each) for each in re.split(r" \(| to ", text.rstrip(")").replace("\N{MINUS SIGN}", "-"))]


def squares(svg):
    return [float(each.get("x")) + 3 for each in ElementTree.fromstring(svg) if each.get("class") == "estimate"]


def test_an_ordinary_ratio_has_two_decimals():
    assert ratio_table(fit_of(term("tpa", math.log(0.81), 0.0534)))[1] == [["tpa", "0.81 (0.73 to 0.90)", "0.50"]]


@pytest.mark.parametrize("power", range(-9, 5))
def test_a_ratio_in_any_unit_can_be_read_and_gives_back_its_coefficient(power):
    coefficient = 3.0 * 10.0**power
    ((label, text, _),) = ratio_table(fit_of(term("x", coefficient, coefficient / 5)))[1]
    units = float(found[1].replace(",", "")) if (found := re.search("per (.*) units", label)) else 1
    value, lower, upper = numbers(text)
    assert 1 < lower < value < upper
    assert math.log(value) / units == pytest.approx(coefficient, rel=0.05)


@pytest.mark.parametrize("power", range(-12, 14, 3))
def test_a_linear_coefficient_in_any_unit_keeps_its_digits(power):
    fit = fit_of(term("x", -(10.0**power), 10.0**power / 5, is_ratio=False), family="linear", ratio="")
    assert numbers(ratio_table(fit)[1][0][1]) == pytest.approx(np.array([-1, -1.392, -0.608]) * 10.0**power, 0.02, 0)
    assert len(squares(forest_svg(fit))) == 1


def test_the_axis_is_logarithmic_and_a_reference_lies_on_its_line():
    reference = Term(outcome="1 against 0", column="arm", category="a", is_reference=True, coefficient=0, ratio=1)
    svg = forest_svg(fit_of(reference, *(term("arm", math.log(each), 0.1, str(each)) for each in (0.5, 2, 4))))
    half, double, fourfold = squares(svg)
    null = float(ElementTree.fromstring(svg).find(f"{SVG}circle").get("cx"))
    assert [null - half, fourfold - double] == pytest.approx([double - null] * 2, abs=0.2)


@pytest.mark.parametrize("count", [1, 300])
def test_the_plot_holds_any_terms_within_its_frame(count):
    name = "<b>&\x07東京" + "W" * 500
    extremes = [(800, 900), (-800, 900), (0.1, 1e-15), (0, 1e-300), (3, 400), (0.5, 0.2)]
    for first in range(len(extremes)):
        terms = [term(name, *extremes[(first + n) % len(extremes)], f"{name}{n}") for n in range(count)]
        svg = forest_svg(fit_of(*terms))
        root = ElementTree.fromstring(svg)
        assert not re.search(r"\b(nan|inf)\b", svg)
        assert float(root.get("width")) < 1300
        assert all(0 <= float(each.get("x")) <= float(root.get("width")) for each in root.iter(f"{SVG}text"))
        assert ('class="arrow"' in svg) == any(each.standard_error > 1 for each in terms)


def test_a_fit_without_errors_has_no_interval_and_one_that_has_not_converged_no_ratio():
    penalised = fit_of(term("x", 0.7, None), errors=None)
    assert ratio_table(penalised) == (["Variable", "Odds ratio"], [["x", "2.01"]])
    section = fit_section(fit_of(term("x", 0.7, None), errors=None, converged=False, declined={"c": "too few"}))
    assert (section.table, section.plots, len(section.warnings)) == (None, {}, 1)


def test_complete_cases_stand_beside_their_own_terms():
    terms = [term("x", 0.1 * n, 0.1, outcome=f"{n} against 0") for n in (1, 2)]
    rows = ratio_table(fit_of(*terms, complete_cases=fit_of(terms[1]).estimates))[1]
    assert [row[0] for row in rows] == ["Outcome: 1 against 0", "x", "Outcome: 2 against 0", "x"]
    assert (rows[1][3], rows[3][3]) == ("", rows[3][1])
