"""A linear model's coefficients, in the columns' own units."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from umbel.data.tables.preprocessing import Preprocessing
from umbel.tasks.tabular.outcomes.base import Outcome

_INTERCEPT = "(intercept)"


def coefficient_rows(model: nn.Linear, preprocessing: Preprocessing, outcome: Outcome) -> list[list[object]]:
    """Return the rows of coefficients.csv, the header first.

    A numeric column's coefficient is for one of its own units. A category's is against the column's first category.
    """
    weight = model.weight.detach().double()
    bias = torch.zeros(len(weight)) if model.bias is None else model.bias.detach().double()
    rows: list[list[object]] = [["outcome", "column", "category", "coefficient", *filter(None, [outcome.ratio])]]
    for name, (weights, intercept) in outcome.equations(weight, bias).items():
        for column, category, value in _terms(weights, intercept, preprocessing):
            if outcome.has_intercept or column != _INTERCEPT:
                rows.append([name, column, category, value])
                if outcome.ratio:
                    rows[-1].append(math.exp(value) if value < 700 else math.inf)
    return rows


def _terms(weights: Tensor, intercept: float, preprocessing: Preprocessing) -> Iterator[tuple[str, str, float]]:
    """Yield a linear model's (column, category, coefficient) triples in the columns' own units, the intercept last."""
    encodings = preprocessing.encodings
    for encoding, part in zip(encodings, weights.split([each.width for each in encodings]), strict=True):
        own = part.tolist()
        if encoding.categories is None:
            intercept -= own[0] * encoding.mean / encoding.scale
            yield encoding.name, "", own[0] / encoding.scale
        elif own:
            intercept += own[0]
            for label, value in zip([*encoding.categories, "(missing)"], [*own, 0.0], strict=True):
                yield encoding.name, label, value - own[0]
    yield _INTERCEPT, "", intercept
