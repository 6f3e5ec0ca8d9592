"""The result of a regression: what a paper reports, as the model's file stores it and coefficients.csv shows it."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from umbel.common.errors import UsageError

FIT_NOTE = "fit"  # the key in the metadata of a model's file


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")


class Term(_Stored):
    """One coefficient, for one unit of a numeric column or for a category against its column's reference.

    `lower` and `upper` are the 95% interval of the ratio, or of the coefficient if the model has no ratios. A reference
    has no interval, and a column with only one value has no coefficient.
    """

    outcome: str
    column: str
    category: str = ""
    is_reference: bool = False
    coefficient: float | None = None
    ratio: float | None = None
    standard_error: float | None = None
    lower: float | None = None
    upper: float | None = None
    p_value: float | None = None


class Estimates(_Stored):
    """The coefficients of one fit, and the rows that they come from.

    Attributes:
        events: The events of Cox or Poisson regression, or the rows of each class of logistic regression.
        deviance: Minus twice the log-likelihood for logistic and Cox regression, Poisson's deviance, or the sum of the
            squared residuals.
        errors: Whether the standard errors are the model's, or are `robust` to several rows for a patient and to
            overdispersed counts. It is None if the fit has no standard errors.
    """

    rows: int
    patients: int
    events: list[int]
    deviance: float | None
    errors: Literal["model", "robust"] | None
    terms: list[Term]


class Fit(_Stored):
    """A regression that Newton's method has fitted.

    Attributes:
        family: "logistic", "linear", "poisson" or "cox".
        ratio: What an exponentiated coefficient is called, such as "odds_ratio", or "" for linear regression.
        sites: The sites whose training rows are in the fit.
        declined: For each site that has declined, the reason.
        estimates: The model's own fit.
        complete_cases: The fit on the rows with no missing cell, if the model's own has filled any in.
        notes: What a reader must know in order to quote the fit, as sentences.
    """

    format: Literal[1] = 1
    family: str
    ratio: str
    converged: bool
    rounds: int
    penalty: float
    site_intercepts: bool
    sites: list[str]
    declined: dict[str, str]
    estimates: Estimates
    complete_cases: Estimates | None = None
    notes: list[str]


def fit_in(notes: Mapping[str, str]) -> Fit | None:
    """Return the fit in the metadata of a model's file, or None if Newton's method didn't make that model."""
    if FIT_NOTE not in notes:
        return None
    try:
        return Fit.model_validate_json(notes[FIT_NOTE])
    except ValidationError:
        raise UsageError("The model's fit is damaged, or is from a newer Umbel.", code="damaged-file") from None


def coefficient_table(terms: Sequence[Term], ratio: str) -> list[list[object]]:
    """Return the rows of coefficients.csv, the header first. `ratio` names the column of ratios, if there is one."""
    fields = ["outcome", "column", "category", "coefficient", "ratio", "standard_error", "lower", "upper", "p_value"]
    if not ratio:
        fields.remove("ratio")
    header: list[object] = [ratio if name == "ratio" else name for name in fields]
    return [header, *([getattr(term, name) for name in fields] for term in terms)]


def exponential(value: float) -> float:
    return math.exp(value) if value < 700 else math.inf
