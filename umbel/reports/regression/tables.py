"""A regression's tables, with the sentences that a reader needs in order to quote them."""

from collections.abc import Sequence
from pathlib import Path

from umbel.common.config.schema import Config
from umbel.common.storage.files import csv_text, write_atomic
from umbel.reports.formats.sections import Section, Table, declined_sentences, named_sites
from umbel.reports.regression.forest import forest_svg
from umbel.reports.regression.lines import cells_of, estimate_heading, estimate_name, lines_of, with_minus
from umbel.statistics.regression.fit import Estimates, Fit, Term, coefficient_table, fit_in
from umbel.tasks.models import read_notes

FILES = ("ratios.csv", "forest.svg")
_FAMILIES = {"logistic": "Logistic", "linear": "Linear", "poisson": "Poisson", "cox": "Cox"}


def read_fit(model_path: Path) -> Fit | None:
    """Return the fit in a model's file, or None if there is no such file or Newton's method didn't make it."""
    return fit_in(read_notes(model_path))


def write_fit_files(fit: Fit | None, folder: Path) -> None:
    """Write ratios.csv and forest.svg, if there is a fit that has converged."""
    if fit and (plot := forest_svg(fit)):
        header, rows = ratio_table(fit)
        for name, text in zip(FILES, (csv_text([header, *rows]), plot), strict=True):
            write_atomic(folder / name, text.encode(errors="replace"))


def ratio_table(fit: Fit) -> Table:
    """Return a paper's table of ratios, with any complete-case fit beside. A level's row begins with two spaces."""
    header = ["Variable", estimate_heading(fit), "p"]
    complete = {_key(term): term for term in fit.complete_cases.terms} if fit.complete_cases else {}
    if complete:
        header += [f"Complete cases: {estimate_heading(fit)[0].lower()}{estimate_heading(fit)[1:]}", "p"]
    rows = []
    for line in lines_of(fit):
        row = [f"  {line.label}" if line.is_level else line.label, *cells_of(line.term, fit, line.units)]
        if complete:
            row += cells_of(line.term and complete.get(_key(line.term)), fit, line.units)
        rows.append(row)
    if not fit.estimates.errors:
        header, *rows = ([row[0], *row[1::2]] for row in (header, *rows))
    return header, rows


def fit_section(fit: Fit, outcome: str = "", *, with_sizes: bool = True) -> Section:
    """Return the table of ratios and the forest plot, with whose rows they come from.

    Args:
        fit: The fit.
        outcome: The name of the outcome's column, if it is known.
        with_sizes: Whether to say how many rows and events the fit has.
    """
    declined = declined_sentences(fit.declined)
    lead = [_what_is_fitted(fit, outcome)]
    if with_sizes:
        where = f" at {named_sites(fit.sites)}" if len(fit.sites) > 1 else ""
        lead.append(f"The fit is on the training rows{where}: {_size(fit.estimates, fit)}.")
    title = f"{estimate_name(fit)}s"
    if not fit.converged:
        return Section(title, lead, warnings=declined, notes=fit.notes)
    lines = list(lines_of(fit))
    notes = ["Each estimate is adjusted for all the other variables."] if len({*_columns(fit)}) > 1 else []
    if any(line.term and not line.is_level for line in lines):
        rescaled = ", unless its row names another step" if any(line.units != 1 for line in lines) else ""
        notes.append(f"A number's estimate is for a rise of one of its own units{rescaled}.")
    notes += fit.notes
    if fit.complete_cases and with_sizes:
        notes.append(f"The complete cases are the rows with no missing cell: {_size(fit.complete_cases, fit)}.")
    if fit.complete_cases and _references(fit.complete_cases) - _references(fit.estimates):
        notes.append("The complete cases lack a reference level, so that variable has another reference there.")
    plots = {FILES[1]: plot} if (plot := forest_svg(fit)) else {}
    return Section(title, lead, declined, ratio_table(fit), notes, plots, file=FILES[0])


def coefficient_section(terms: Sequence[Term], ratio: str = "") -> Section:
    """Return the model's equation: each coefficient for one unit, with the intercept."""
    rows = [
        [term.outcome, term.column, term.category, _digits(term.coefficient), _digits(term.standard_error)]
        for term in terms
    ]
    table = ["Outcome", "Column", "Category", "Coefficient", "Standard error"], rows
    if all(term.standard_error is None for term in terms):
        table = table[0][:-1], [row[:-1] for row in rows]
    whole = csv_text(coefficient_table(terms, ratio))
    return Section("The model's equation", table=table, file="coefficients.csv", csv=whole)


def why_no_ratios(config: Config, fit: Fit | None) -> str:
    """Return why a linear model of a table has no ratios, or "" if it is no such model or has its `fit`."""
    options = config.task.options
    if fit or config.task.name != "tabular" or options.get("model", "linear") != "linear":
        return ""
    if options.get("solver") == "newton":
        return (
            "This model has no ratios and no intervals. Those belong to the finished fit, which is the last model of a "
            "run that has ended, and not to the best round's model or to an adapted one."
        )
    return (
        "This model has no ratios and no intervals, since gradient descent has trained it. Such a model predicts well "
        "long before its coefficients have converged, so don't quote them. Newton's method gives the exact fit: it is "
        "the default for a study with no [train] section, no privacy and no other setting that only training has."
    )


def _what_is_fitted(fit: Fit, outcome: str) -> str:
    equations = list(dict.fromkeys(term.outcome for term in fit.estimates.terms))
    family = _FAMILIES.get(fit.family, fit.family)
    if fit.family == "logistic" and len(equations) > 1:
        family = "Multinomial logistic"
    sentence = f"{family} regression of {outcome}" if outcome else f"{family} regression"
    return f"{sentence}: {equations[0]}." if fit.family == "logistic" and len(equations) == 1 else f"{sentence}."


def _size(estimates: Estimates, fit: Fit) -> str:
    size = f"{estimates.patients:,} patients"
    if estimates.rows != estimates.patients:
        size = f"{estimates.rows:,} rows of {size}"
    if fit.family == "linear" or not 0 < len(estimates.events) <= 2:
        return size
    return f"{size}, with {estimates.events[-1]:,} events"


def _columns(fit: Fit) -> list[str]:
    return [line.term.column for line in lines_of(fit) if line.term]


def _references(estimates: Estimates) -> set[tuple[str, str, str]]:
    return {_key(term) for term in estimates.terms if term.is_reference}


def _key(term: Term) -> tuple[str, str, str]:
    return term.outcome, term.column, term.category


def _digits(number: float | None) -> str:
    return "" if number is None else with_minus(f"{number:z.6g}")
