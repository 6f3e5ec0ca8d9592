"""Computing epsilon from noise, and noise from epsilon, with Google's `dp-accounting`.

Neighbouring data sets differ by adding or removing one unit, and units are Poisson-sampled.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from umbel.common.errors import UsageError
from umbel.privacy.config import Accountant

MIN_NOISE = 0.01
MAX_NOISE = 1e6
_GRID_POINTS = 50_000
_STRIDE = 16
_MOST_AT_ONCE = 100_000  # the library composes more releases than this slowly, so they are composed in blocks
_BLOCK = 1000
_TAIL_MASS = 1e-15  # the mass that a composition may cut off and count as infinite loss, as by the library's default
_MOST_FOR_PLD = 10_000_000  # more noised sums than this would need gigabytes, so they get the Renyi bound

# The Renyi orders of a site's privacy filter. They can never change: choosing them after seeing the runs is unsound.
FILTER_ORDERS = (1.5, 2, 2.5, 3, 3.5, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 32, 48, 64, 128, 256)
_INTEGER_ORDERS = (*range(2, 65), 96, 128, 192, 256, 512, 1024)


class Release(NamedTuple):
    """The settings that decide the privacy cost of one release, which is `steps` Poisson-sampled Gaussian sums."""

    noise_multiplier: float
    sample_rate: float
    discrete: bool = False  # a discrete Gaussian has the Gaussian's Renyi curve at integer orders (Steinke 2022)
    steps: int = 1

    @property
    def event(self) -> Any:
        """The release as a `dp_accounting.DpEvent`, for use with that library's accountants."""
        from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent, SelfComposedDpEvent

        one = PoissonSampledDpEvent(self.sample_rate, GaussianDpEvent(self.noise_multiplier))
        return one if self.steps == 1 else SelfComposedDpEvent(one, self.steps)


def epsilon(releases: Mapping[Release, int], *, delta: float, accountant: Accountant = "pld") -> float:
    """Return the total epsilon at `delta` of `releases`, which maps each kind of release to its count.

    The result is valid only if the releases' settings were fixed beforehand. Otherwise use `filter_epsilon`.
    """
    return _epsilon(_single_sums(releases), math.gcd(*(release.steps for release in releases)), delta, accountant)


def filter_epsilon(releases: Mapping[Release, int], *, delta: float) -> float:
    """Return the epsilon to compare with a fixed budget, when a release's settings may depend on earlier releases.

    A Renyi privacy filter is valid at one order that is fixed beforehand (Feldman and Zrnic 2021). This function runs a
    filter at each of `FILTER_ORDERS`, with an equal share of `delta`, and takes the smallest epsilon.
    """
    items = _single_sums(releases)
    return _rdp_epsilon(items, delta / len(FILTER_ORDERS), FILTER_ORDERS) if items else 0.0


def known_sample_epsilon(release: Release, count: int, *, delta: float) -> float:
    """Return the epsilon of `count` releases against an adversary who learns which units each release sampled.

    A unit is then in a binomial number of unsampled Gaussian releases, whose delta is exact (Balle and Wang 2018).
    """
    from scipy.optimize import brentq
    from scipy.stats import binom, norm

    count *= release.steps
    sampled = binom(count, release.sample_rate)
    reach = 12 * sampled.std() + 40
    times = np.arange(max(1, int(sampled.mean() - reach)), min(count, int(sampled.mean() + reach)) + 1)
    chances = sampled.pmf(times)
    shifts = np.sqrt(times) / release.noise_multiplier

    def excess(value: float) -> float:
        deltas = norm.cdf(shifts / 2 - value / shifts) - np.exp(value + norm.logcdf(-shifts / 2 - value / shifts))
        return float(chances @ deltas) - delta

    if excess(0) <= 0:
        return 0.0
    return brentq(excess, 0, shifts[-1] * (shifts[-1] / 2 + 40))


def calibrate(
    releases: Callable[[float], Mapping[Release, int]], *, target: float, delta: float, accountant: Accountant = "pld"
) -> float:
    """Return the smallest noise multiplier, to four digits, at which a run's epsilon is at most `target`.

    `releases` takes a noise multiplier, and returns the count of each kind of release that the run would make.
    """
    from scipy.optimize import brentq

    def excess(noise: float, method: Accountant = accountant) -> float:
        return epsilon(releases(noise), delta=delta, accountant=method) - target

    # The search starts near the answer, by the cheap accountant: PLD is slow where the noise is far too small.
    high = 1.0
    while high < MAX_NOISE and excess(high, "rdp") > 0 and (high < 64 or excess(high) > 0):
        high *= 2
    while excess(high) > 0:
        high *= 2
        if high > MAX_NOISE:
            raise UsageError(
                f"No noise reaches epsilon {target:g} at delta {delta:g}. Raise one of them.",
                code="epsilon-out-of-reach",
            )
    while excess(low := max(high / 1.5, MIN_NOISE)) <= 0:
        if low == MIN_NOISE:
            return low
        high = low
    noise = brentq(excess, low, high, rtol=2e-5)
    step = 10.0 ** (math.floor(math.log10(noise)) - 3)
    while excess(noise := float(f"{math.ceil(noise / step) * step:.4g}")) > 0:
        noise += step / 2
    return noise


def _single_sums(releases: Mapping[Release, int]) -> tuple[tuple[Release, int], ...]:
    """Count the noised sums in `releases` by noise setting, one for each step, as a tuple that can key a cache."""
    sums: Counter[Release] = Counter()
    for release, count in releases.items():
        sums[release._replace(steps=1)] += count * release.steps
    return tuple(sorted((+sums).items()))


@lru_cache(maxsize=4096)
def _epsilon(releases: tuple[tuple[Release, int], ...], steps: int, delta: float, accountant: Accountant) -> float:
    """Return the total epsilon at `delta` of noised sums, given as pairs of a noise setting and a count.

    `steps` divides every count. The PLD accountant composes that many sums at a time.
    """
    if sum(release.sample_rate * count for release, count in releases) <= delta:  # a unit is all but never sampled
        return 0.0
    if any(release.discrete for release, _ in releases):
        return _rdp_epsilon(releases, delta, _INTEGER_ORDERS)
    bound = _rdp_epsilon(releases, delta, None)
    rounds = sum(count for _, count in releases)
    # An epsilon over 1e4 is far past any meaning, and PLD would need gigabytes for it.
    if accountant == "rdp" or bound > 1e4 or rounds > _MOST_FOR_PLD:
        return bound
    # PLD rounds losses up to a grid, so any grid is safe. This one is fine enough for 1%, and of bounded cost.
    widest = max(10 / noise + 0.5 / noise**2 for (noise, *_), _ in releases)  # about one release's range of losses
    grid = 2.0 ** math.floor(math.log2(max(bound / max(1000, 100 * math.sqrt(rounds)), widest / _GRID_POINTS)))
    composed = None
    for release, count in releases:
        if max(steps, count // steps) > _MOST_AT_ONCE:
            part = _composed_in_blocks(release, grid, count)
        else:
            part = _composed(release._replace(steps=steps), grid, count // steps)
        composed = part if composed is None else composed.compose(part)
    with np.errstate(over="ignore"):  # dp-accounting divides by tail masses that are almost zero
        return min(bound, float(composed.get_epsilon_for_delta(delta))) if composed else bound


@lru_cache(maxsize=2 * _STRIDE)
def _composed(release: Release, grid: float, count: int) -> Any:
    """Return the privacy loss distribution of `count` releases.

    Results are cached because a run asks for each count in turn, and composing one more release is several times
    cheaper than starting afresh.
    """
    one = _distribution(release, grid)
    if count % _STRIDE == 0:
        return one.self_compose(count)
    return one if count == 1 else _composed(release, grid, count - 1).compose(one)


def _composed_in_blocks(release: Release, grid: float, count: int) -> Any:
    """Return the privacy loss distribution of very many releases, which is too large to cache.

    To compose them in one call, the library would first raise an integer to the power `count`, which takes minutes.
    """
    one = _distribution(release, grid)
    blocks, rest = divmod(count, _BLOCK)
    composed = one.self_compose(_BLOCK, _TAIL_MASS / blocks).self_compose(blocks, _TAIL_MASS)
    return composed.compose(one.self_compose(rest)) if rest else composed


@lru_cache(maxsize=16)
def _distribution(release: Release, grid: float) -> Any:
    from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism

    one = from_gaussian_mechanism(
        release.noise_multiplier, sampling_prob=release.sample_rate, value_discretization_interval=grid
    )
    return one if release.steps == 1 else one.self_compose(release.steps)


def _rdp_epsilon(releases: tuple[tuple[Release, int], ...], delta: float, orders: tuple[float, ...] | None) -> float:
    from dp_accounting.rdp import compute_epsilon

    curves = [(_renyi_curve(release, orders), count) for release, count in releases]
    total = sum(curve.rdp * count for curve, count in curves)
    return float(compute_epsilon(orders or curves[0][0].orders, total, delta)[0])


@lru_cache(maxsize=1024)
def _renyi_curve(release: Release, orders: tuple[float, ...] | None) -> Any:
    from dp_accounting.rdp import RdpAccountant

    logging.getLogger("absl").setLevel(logging.ERROR)  # dp-accounting warns of each order that it safely skips
    if release.discrete and orders:  # the divergence never falls with the order, so the next integer's bounds it
        orders = tuple(map(math.ceil, orders))
    return RdpAccountant(orders).compose(release.event)
