"""A numeric column's rough size and codes at one site, in a form that adds up over sites.

The pooled mean and variance can't show a site how it differs from the others, since a site in a larger unit swamps
both. The logarithms of the sites' sizes can: a change of unit shifts that of the values and that of their spread
alike, however the sites are mixed. Every number is rounded coarsely, which bounds what a comparison can disclose.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

STEP = 0.05  # of a logarithm, so sizes are rounded to about 5%
MOST_CODE = 1000  # a column of whole numbers from 0 to this may hold codes,
WIDEST_CODES = 12  # if its highest is no more than this above its lowest
FEWEST_AT_AN_END = 5  # rows with the lowest code, and with the highest. With fewer, chance decides where the codes end.


class Profile(NamedTuple):
    """Sums over sites, each site weighted by its rounded count of values. A site whose column is constant adds nothing.

    Attributes:
        weight: The sum of the weights.
        size: That of the logarithm of the values' root mean square, in `STEP`s.
        size_squared: That of the same number's square.
        spread: That of the logarithm of the standard deviation, in `STEP`s.
        lean: That of the mean over the root mean square, in `STEP`s.
        coded: The sum of the weights of the sites at which the column seems to hold codes.
        low: That of those sites' lowest code.
        low_squared: That of the same number's square.
        high: That of those sites' highest code.
    """

    weight: int = 0
    size: int = 0
    size_squared: int = 0
    spread: int = 0
    lean: int = 0
    coded: int = 0
    low: int = 0
    low_squared: int = 0
    high: int = 0


def profile_of(count: int, mean: float, squares: float, codes: tuple[int, int] | None) -> Profile:
    """Return one site's profile of a column. `codes` has the lowest and the highest, if the column may hold codes."""
    if count < 2 or not 0 < squares < math.inf:
        return Profile()
    weight = round(2 ** (round(2 * math.log2(count)) / 2))
    deviation = math.sqrt(squares / (count - 1))
    root_mean_square = math.hypot(mean, deviation)
    size, spread = (round(math.log(each) / STEP) for each in (root_mean_square, deviation))
    lean = round(mean / root_mean_square / STEP)
    low, high = codes or (0, 0)
    terms = (1, size, size**2, spread, lean, int(low < high), *((low, low**2, high) if low < high else (0, 0, 0)))
    return Profile(*(weight * term for term in terms))


def summed(profiles: Iterable[Profile]) -> Profile:
    return Profile(*map(sum, zip(*profiles, strict=True)))
