"""Exact match and ANLS (Biten et al. 2019), on lower-cased and trimmed text."""

from collections.abc import Sequence

from umbel.common.config.extras import require

_THRESHOLD = 0.5


def exact_match(guess: str, answers: Sequence[str]) -> float:
    """Return 1 if the model's answer `guess` is one of the right answers, and otherwise 0."""
    return float(_plain(guess) in map(_plain, answers))


def anls(guess: str, answers: Sequence[str]) -> float:
    """Return the normalised Levenshtein similarity of `guess` to the nearest right answer, or 0 if it is under 0.5."""
    similarity = require("rapidfuzz.distance", extra="docvqa").Levenshtein.normalized_similarity
    best = max(similarity(_plain(guess), _plain(answer)) for answer in answers)
    return best if best >= _THRESHOLD else 0.0


def _plain(text: str) -> str:
    return text.lower().strip()
