"""The privacy budget calculator."""

import math
import sys
from typing import Any, get_args

from umbel.common.errors import UsageError
from umbel.common.storage.metrics import IMAGINED_EPSILON
from umbel.privacy import accounting
from umbel.privacy.accounting import MAX_NOISE, MIN_NOISE, Release
from umbel.privacy.banded import Limits
from umbel.privacy.config import Accountant, Noise


def privacy(
    *,
    rounds: int,
    delta: float,
    sample_rate: float | None = None,
    noise_multiplier: float | None = None,
    epsilon: float | None = None,
    accountant: Accountant = "pld",
    steps: int = 1,
    noise: Noise = "independent",
    separation: int | None = None,
    participations: int | None = None,
    noise_cohort: int | None = None,
    population: int | None = None,
) -> dict[str, Any]:
    """Work out the epsilon that a noise level costs, or the least noise that stays within an epsilon.

    Give either `noise_multiplier` or `epsilon`. The result holds both, the other arguments, and `policy_epsilon`, which
    is the cost as a site's policy counts it. Adaptive clipping costs the same as a fixed clip.

    Args:
        rounds: The number of rounds.
        delta: The delta of the guarantee. It should be well under one over the number of protected units.
        sample_rate: The chance that a unit (a site, a provider or an example) takes part in a round or a step.
        noise_multiplier: The noise's standard deviation divided by the clipping norm.
        epsilon: The budget to stay within.
        accountant: "pld" or "rdp". The first is tighter. Distributed noise always uses "rdp".
        steps: The noised steps in each round, for example-level privacy.
        noise: "independent", "distributed" or "correlated", as the key `privacy.noise`.
        separation: For correlated noise, which takes no `sample_rate`: the fewest rounds from one turn of a site to its
            next.
        participations: For correlated noise: the most rounds that one site takes part in.
        noise_cohort: In place of `sample_rate`, the sites in a round of the deployment that a simulation imagines. The
            result then has `imagined_epsilon`, and neither `epsilon` nor `policy_epsilon`.
        population: The sites from which that cohort is sampled.

    Example:
        print(umbel.privacy(rounds=100, sample_rate=0.1, delta=1e-5, epsilon=8)["noise_multiplier"])
    """
    is_imagined = noise_cohort is not None or population is not None
    if is_imagined:
        sample_rate = _imagined_rate(noise_cohort or 0, population or 0, (sample_rate, steps, noise))
    correlated = noise == "correlated"
    checks = {
        "Give --noise-multiplier or --epsilon, and not both.": (noise_multiplier is None) != (epsilon is None),
        "--sample-rate must be above 0 and at most 1.": correlated or 0 < (sample_rate or 0) <= 1,
        "--rounds must be from 1 to 10,000,000.": 1 <= rounds <= 10_000_000,
        "--steps must be at least 1, and with --rounds make at most a billion.": 1 <= steps <= 1e9 / max(1, rounds),
        "--steps is for example-level privacy, whose noise is independent.": steps == 1 or noise == "independent",
        "--delta must be between 0 and 1.": 0 < delta < 1,
        "--epsilon must be a number above 0.": epsilon is None or 0 < epsilon < math.inf,
        f"--noise-multiplier must be from {MIN_NOISE:g} to {MAX_NOISE:g}.": (
            noise_multiplier is None or MIN_NOISE <= noise_multiplier <= MAX_NOISE
        ),
        "--accountant must be pld or rdp.": accountant in ("pld", "rdp"),
        "--noise must be independent, distributed or correlated.": noise in get_args(Noise),
        "Correlated noise takes no credit for sampling. Drop --sample-rate.": not correlated or sample_rate is None,
        "Correlated noise needs a --separation of at least 2.": not correlated or (separation or 0) >= 2,
        "--participations must be at least 1.": participations is None or participations >= 1,
        "--separation and --participations need --noise correlated.": correlated or not (separation or participations),
    }
    if problems := [problem for problem, fine in checks.items() if not fine]:
        raise UsageError("\n".join(problems), code="bad-arguments")
    accountant = "rdp" if noise == "distributed" else accountant

    def releases(multiplier: float) -> dict[Release, int]:
        """Return each kind of noised release that the run makes at this noise level, with how often it is made."""
        if separation:
            return Limits(separation, participations).releases(multiplier, rounds)
        return {Release(multiplier, sample_rate or 1, discrete=noise == "distributed", steps=steps): rounds}

    multiplier = noise_multiplier or accounting.calibrate(
        releases, target=epsilon or 0, delta=delta, accountant=accountant
    )
    others = {
        "steps": steps if steps > 1 else None,
        "noise": None if noise == "independent" else noise,
        "separation": separation,
        "participations": participations,
    }
    result = {
        "epsilon": accounting.epsilon(releases(multiplier), delta=delta, accountant=accountant),
        "delta": delta,
        "noise_multiplier": multiplier,
        "sample_rate": sample_rate,
        "rounds": rounds,
        **others,
        "accountant": accountant,
        "policy_epsilon": accounting.filter_epsilon(releases(multiplier), delta=delta),
    }
    if is_imagined:
        imagined = {IMAGINED_EPSILON: result.pop("epsilon"), "noise_cohort": noise_cohort, "population": population}
        result = imagined | result | {"policy_epsilon": None}
    return {name: value for name, value in result.items() if value is not None}


def _imagined_rate(noise_cohort: int, population: int, others: tuple[float | None, int, Noise]) -> float:
    """Return an imagined deployment's sampling rate. `others` has the sample rate, the steps and the kind of noise."""
    if not 1 <= noise_cohort <= population or others != (None, 1, "independent"):
        raise UsageError(
            "Give --noise-cohort, from 1 to --population, with --population and without --sample-rate, --steps or "
            "--noise.",
            code="bad-arguments",
        )
    return noise_cohort / population


# The public name `umbel.privacy` is this function, which hides the package of that name. The function shares the
# package's attributes, so that `import umbel.privacy.mechanism as mechanism` still finds the module.
privacy.__dict__ = vars(sys.modules["umbel.privacy"])
