"""The losses that boosted trees minimise. A margin is the sum of the trees' values for one row and one output."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from umbel.statistics.solver import Array

_ABSENT_CLASS = 0.5  # the rows that a class with none counts as, so that its first margin is finite


class RowTerms(NamedTuple):
    """Each row's loss, and its first and second derivatives by output and row."""

    losses: Array
    gradients: Array
    hessians: Array


class Loss(ABC):
    """A loss as a function of the margins, which have the shape (outputs, rows)."""

    @property
    def outputs(self) -> int:
        return 1

    @abstractmethod
    def wanted(self, targets: Array) -> Array:
        """Return what each output should predict for each row: a number, or 1 for the row's own class."""

    @abstractmethod
    def base(self, totals: Array, rows: int) -> Array:
        """Return the margins that the trees start from, given the totals of `wanted` over this many rows."""

    @abstractmethod
    def terms(self, margins: Array, wanted: Array) -> RowTerms: ...


class SquaredError(Loss):
    """Half the squared error, for a number."""

    def wanted(self, targets: Array) -> Array:
        return targets[None].astype(np.float64)

    def base(self, totals: Array, rows: int) -> Array:
        return totals / rows

    def terms(self, margins: Array, wanted: Array) -> RowTerms:
        errors = margins - wanted
        return RowTerms(np.square(errors[0]) / 2, errors, np.ones_like(errors))


class Logistic(Loss):
    """The cross-entropy of two classes. The margin is the log odds of the second."""

    def wanted(self, targets: Array) -> Array:
        return targets[None].astype(np.float64)

    def base(self, totals: Array, rows: int) -> Array:
        log_odds: Array = np.log(np.maximum(totals, _ABSENT_CLASS) / np.maximum(rows - totals, _ABSENT_CLASS))
        return log_odds

    def terms(self, margins: Array, wanted: Array) -> RowTerms:
        normaliser = np.logaddexp(0, margins)
        chances = np.exp(margins - normaliser)
        return RowTerms((normaliser - wanted * margins)[0], chances - wanted, chances * (1 - chances))


@dataclass(frozen=True)
class Softmax(Loss):
    """The cross-entropy of several classes, each of which has trees of its own."""

    classes: int

    @property
    def outputs(self) -> int:
        return self.classes

    def wanted(self, targets: Array) -> Array:
        return np.equal.outer(np.arange(self.classes), targets).astype(np.float64)

    def base(self, totals: Array, rows: int) -> Array:
        log_shares: Array = np.log(np.maximum(totals, _ABSENT_CLASS) / rows)
        return log_shares

    def terms(self, margins: Array, wanted: Array) -> RowTerms:
        log_chances = margins - np.logaddexp.reduce(margins)
        chances = np.exp(log_chances)
        # All classes' trees step at once. Twice its diagonal bounds the whole Hessian, so they don't overshoot.
        return RowTerms(-(wanted * log_chances).sum(0), chances - wanted, 2 * chances * (1 - chances))
