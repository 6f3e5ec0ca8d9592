"""The discrete Gaussian, drawn with integer arithmetic alone (Canonne, Kamath and Steinke 2020, Algorithms 1 to 3)."""

import itertools

import numpy as np
from numpy.typing import NDArray

from umbel.privacy.randomness import SecureGenerator

MAX_DEVIATION = 1 << 26  # twice its square, times any count of steps that can occur, fits in 64 bits
_FURTHEST = 2**32 - 1  # distances are capped here, where the chance of acceptance is already under exp(-2000)
_BATCH = 1 << 17

Unsigned = NDArray[np.uint64]
Flags = NDArray[np.bool_]


def discrete_gaussian(generator: SecureGenerator, count: int, deviation: int) -> NDArray[np.int64]:
    """Draw `count` integers, where x has a probability proportional to exp(-x**2 / (2 * deviation**2))."""
    drawn = []
    missing = count
    while missing > 0:
        candidates = _discrete_laplace(generator, min(_BATCH, 2 * missing + missing // 4 + 64), deviation)
        distances = np.minimum(np.abs(np.abs(candidates) - deviation), _FURTHEST).astype(np.uint64)
        wholes, rests = np.divmod(distances * distances, np.uint64(2 * deviation**2))
        kept = _exp_trials(generator, rests, 2 * deviation**2)
        far = np.flatnonzero(kept & (wholes > 0))
        kept[far] = _geometric(generator, len(far)) >= wholes[far]
        drawn.append(candidates[kept])
        missing -= len(drawn[-1])
    return np.concatenate(drawn)[:count]


def _discrete_laplace(generator: SecureGenerator, tries: int, scale: int) -> NDArray[np.int64]:
    """Draw up to `tries` integers by rejection, where x has a probability proportional to exp(-abs(x) / scale)."""
    words, width = _uniform(generator, tries, scale)
    rests = words // np.uint64(width)
    rests = rests[_exp_trials(generator, rests, scale)]
    sizes = (rests + np.uint64(scale) * _geometric(generator, len(rests))).astype(np.int64)
    negative = generator.words(len(sizes)).view(np.int64) < 0
    return np.where(negative, -sizes, sizes)[~negative | (sizes > 0)]  # zero would otherwise count twice


def _geometric(generator: SecureGenerator, count: int) -> Unsigned:
    """Draw `count` geometric values: the successes before the first failure, in trials of probability exp(-1)."""
    successes = np.zeros(count, np.uint64)
    going = np.arange(count)
    while len(going):
        going = going[_exp_trials(generator, np.ones(len(going), np.uint64), 1)]
        successes[going] += np.uint64(1)
    return successes


def _exp_trials(generator: SecureGenerator, numerators: Unsigned, denominator: int) -> Flags:
    """Draw a Bernoulli value that is true with probability exp(-g), for each g = numerator / denominator <= 1.

    A series of trials with probabilities g, g/2, g/3 and so on first fails at an odd step with exactly that
    probability.
    """
    outcomes = np.ones(len(numerators), bool)
    going = np.arange(len(numerators))
    for step in itertools.count(1):
        words, width = _uniform(generator, len(going), denominator * step)
        passed = np.flatnonzero(words < numerators * np.uint64(width))
        if not len(passed):
            break
        going = going[passed]
        numerators = numerators[passed]
        outcomes[going] = step % 2 == 0
    return outcomes


def _uniform(generator: SecureGenerator, count: int, bound: int) -> tuple[Unsigned, int]:
    """Draw `count` integers that are uniform below `bound * width`, and return them with `width`.

    `width` is the largest that fits in 64 bits, so few draws are rejected. Dividing by it gives a uniform integer below
    `bound`.
    """
    width = (2**64 - 1) // bound
    words = generator.words(count)
    while len(beyond := np.flatnonzero(words >= np.uint64(bound * width))):
        words[beyond] = generator.words(len(beyond))
    return words, width
