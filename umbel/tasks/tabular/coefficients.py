"""The coefficients of a linear model that gradient descent has trained, in the columns' own units."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from umbel.data.tables.preprocessing import Preprocessing
from umbel.statistics.regression.design import INTERCEPT, MISSING
from umbel.statistics.regression.fit import Term
from umbel.tasks.tabular.outcomes.base import Outcome


def terms_of(model: nn.Linear, preprocessing: Preprocessing, outcome: Outcome) -> list[Term]:
    """Return a model's coefficients, for one unit of a numeric column or against a column's first category."""
    weight = model.weight.detach().double()
    bias = torch.zeros(len(weight)) if model.bias is None else model.bias.detach().double()
    return [
        Term(outcome=name, column=column, category=category, coefficient=value)
        for name, (weights, intercept) in outcome.equations(weight, bias).items()
        for column, category, value in _terms(weights, intercept, preprocessing)
        if outcome.has_intercept or column != INTERCEPT
    ]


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
            for label, value in zip([*encoding.categories, MISSING], [*own, 0.0], strict=True):
                yield encoding.name, label, value - own[0]
    yield INTERCEPT, "", intercept
