"""The privacy budget calculator."""

import math
from typing import Any

from umbel.common.config.schema import Accountant
from umbel.common.errors import UsageError
from umbel.privacy import accounting
from umbel.privacy.accounting import MAX_NOISE, MIN_NOISE, Release


def privacy(
    *,
    sample_rate: float,
    rounds: int,
    delta: float,
    noise_multiplier: float | None = None,
    epsilon: float | None = None,
    accountant: Accountant = "pld",
) -> dict[str, Any]:
    """Work out the `epsilon` that `noise_multiplier` costs, or the least noise that stays within `epsilon`.

    Give one of the two. The result holds both, with the other arguments and `policy_epsilon`.
    """
    checks = {
        "Give --noise-multiplier or --epsilon, and not both.": (noise_multiplier is None) != (epsilon is None),
        "--sample-rate must be above 0 and at most 1.": 0 < sample_rate <= 1,
        "--rounds must be from 1 to 10,000,000.": 1 <= rounds <= 10_000_000,
        "--delta must be between 0 and 1.": 0 < delta < 1,
        "--epsilon must be a number above 0.": epsilon is None or 0 < epsilon < math.inf,
        f"--noise-multiplier must be from {MIN_NOISE:g} to {MAX_NOISE:g}.": (
            noise_multiplier is None or MIN_NOISE <= noise_multiplier <= MAX_NOISE
        ),
        "--accountant must be pld or rdp.": accountant in ("pld", "rdp"),
    }
    if problems := [problem for problem, fine in checks.items() if not fine]:
        raise UsageError("\n".join(problems))
    noise = noise_multiplier or accounting.calibrate(
        target=epsilon or 0, sample_rate=sample_rate, rounds=rounds, delta=delta, accountant=accountant
    )
    releases = {Release(noise, sample_rate): rounds}
    return {
        "epsilon": accounting.epsilon(releases, delta=delta, accountant=accountant),
        "delta": delta,
        "noise_multiplier": noise,
        "sample_rate": sample_rate,
        "rounds": rounds,
        "accountant": accountant,
        "policy_epsilon": accounting.filter_epsilon(releases, delta=delta),
    }
