"""The calibration intercept and slope of a model for two classes, by logistic regression on its log odds.

The intercept is what must be added to every log odds for the mean predicted risk to equal the observed one. The slope
is the coefficient of the log odds in a fit with a free intercept. A calibrated model has intercept 0 and slope 1.

Each function takes log odds, with the numbers of negative and positive examples at each. So the same code serves
single examples at a site and a histogram's bins at the server.
"""

import math

import numpy as np

from umbel.metrics.terms import Array, Arrays, Found

ONE_CLASS = "the examples are all of one class"
NAMES = ("calibration_intercept", "calibration_slope")
_MOST_STEPS = 60
_LAST_STEP = 1e-5  # Newton's method leaves an error of about the square of its last step


def calibration(log_odds: Array, negatives: Array, positives: Array) -> Found:
    """Return `calibration_intercept` and `calibration_slope`, or for either the reason why it is undefined."""
    if not (negatives.any() and positives.any()):
        return dict.fromkeys(NAMES, ONE_CLASS)
    line = _line(log_odds, negatives, positives)
    slope = "the two classes' scores don't overlap, or are all alike" if line is None else line[1]
    return dict(zip(NAMES, (_intercept(log_odds, negatives, positives), slope), strict=True))


def calibration_influences(pooled: tuple[Array, Array, Array], own: Array, labels: Array) -> Arrays:
    """Return how far each of a site's examples moves the calibration intercept and slope of all the sites' data.

    Confidence intervals are built from this. `own` has the examples' log odds, and `pooled` is the sites' histogram.
    """
    log_odds, negatives, positives = pooled
    if not (negatives.any() and positives.any()):
        return {}
    counts = negatives + positives
    intercept = _intercept(*pooled)
    risks = _risk(log_odds + intercept)
    found = {NAMES[0]: (labels - _risk(own + intercept)) / (counts @ (risks * (1 - risks)))}
    if (line := _line(*pooled)) is not None:
        risks = _risk(line[0] + line[1] * log_odds)
        weights = counts * risks * (1 - risks)
        centre = weights @ log_odds / weights.sum()
        residuals = labels - _risk(line[0] + line[1] * own)
        found[NAMES[1]] = residuals * (own - centre) / (weights @ np.square(log_odds - centre))
    return found


def _risk(log_odds: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(0.5 * log_odds)


def _intercept(log_odds: Array, negatives: Array, positives: Array) -> float:
    """Return the calibration intercept by Newton's method, which falls back on bisection where it would overshoot."""
    counts = negatives + positives
    events = float(positives.sum())
    observed = math.log(events) - math.log(negatives.sum())
    low = observed - float(log_odds.max())
    high = observed - float(log_odds.min())
    intercept = min(max(0.0, low), high)
    for _ in range(_MOST_STEPS):
        risks = _risk(log_odds + intercept)
        expected = counts * risks
        step = (events - float(expected.sum())) / max(float(expected @ (1 - risks)), 1e-300)
        if abs(step) < _LAST_STEP:
            return intercept + step
        low, high = (intercept, high) if step > 0 else (low, intercept)
        intercept = intercept + step if low < intercept + step < high else (low + high) / 2
    return intercept


def _line(log_odds: Array, negatives: Array, positives: Array) -> tuple[float, float] | None:
    """Return the intercept and slope of the logistic regression of the class on the log odds, or None if none fits."""
    of_negatives = log_odds[negatives > 0]
    of_positives = log_odds[positives > 0]
    if of_negatives.max() <= of_positives.min() or of_positives.max() <= of_negatives.min():
        return None
    counts = negatives + positives
    centre = float(counts @ log_odds / counts.sum())
    inputs = log_odds - centre
    powers = np.vander(inputs, 3, increasing=True)
    intercept = math.log(positives.sum()) - math.log(negatives.sum())
    slope = 0.0
    for _ in range(_MOST_STEPS):
        risks = _risk(intercept + slope * inputs)
        expected = counts * risks
        by_intercept, by_slope, _ = ((positives - expected) @ powers).tolist()
        weight, first, second = ((expected * (1 - risks)) @ powers).tolist()
        determinant = weight * second - first * first
        if not determinant > 0:
            return None
        intercept_step = (second * by_intercept - first * by_slope) / determinant
        slope_step = (weight * by_slope - first * by_intercept) / determinant
        # The step's length, as the root mean square change of the log odds. A long step can overshoot, and is cut.
        length = math.sqrt(abs(intercept_step * by_intercept + slope_step * by_slope) / weight)
        intercept += intercept_step / max(1.0, length / 2)
        slope += slope_step / max(1.0, length / 2)
        if length < _LAST_STEP:
            return intercept - slope * centre, slope
    return None
