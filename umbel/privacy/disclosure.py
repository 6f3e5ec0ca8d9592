"""What may leave a site in one run, by the site's own policy and by the run's kind of privacy together."""

import math
from typing import TYPE_CHECKING

from umbel.common.config.schema import SharedConfig
from umbel.common.round import AnswerPart, Fact
from umbel.privacy.units import privacy_of

if TYPE_CHECKING:
    from umbel.client.settings import Policy


class Disclosure:
    """Decides which information a site may send to the server, from the site's policy and the run's privacy settings.

    Args:
        policy: The site's own policy.
        plan: The run's settings, or None before the site has any. Then only the site's settings may leave.

    Attributes:
        least_in_sums: The fewest patients that the site must have scored in order to add to an evaluation's sums. It is
            1 where the policy pins the peers of a secure sum, since the server then sees only a total of several sites.
            Without a pinned roster the server could play all the peers itself.
        hides_counts: Whether the site's own metrics must not show the counts that it adds to a masked total.
    """

    def __init__(self, policy: "Policy", plan: SharedConfig | None) -> None:
        self._policy = policy
        self._privacy = None if plan is None else privacy_of(plan)
        self._masked = plan is not None and plan.secure_aggregation.enabled
        self.least_in_sums = 1 if self._masked and policy.secure_aggregation else policy.min_cell_size
        self.hides_counts = self._masked and policy.min_cell_size > 1

    def allows(self, fact: Fact) -> bool:
        """Return whether the site may send a kind of information, such as its loss, at all: masked or not."""
        if fact == "settings" or self._privacy is None:
            return fact == "settings"
        match fact:
            case "update":
                return True  # the site has admitted the run, and so accepts how its updates are protected
            case "examples" | "loss" | "cosine" | "statistics":
                return self._privacy.lets_leave(fact) and self._policy.allows(fact)
            case "evaluation" | "adaptation":  # no kind of privacy covers these, so the policy alone decides
                return self._policy.allows(fact)
            case "scored_examples":
                return self._policy.allows("examples")
        return self._privacy.lets_leave(fact)

    def passes(self, part: AnswerPart, *, within_sum: bool) -> bool:
        """Return whether the site may send one field of its answer to a query. `within_sum` says if it will be masked.

        Under secure aggregation a field that can be summed over sites is sent only masked, and any other only unmasked.
        """
        if self._masked and part.adds != within_sum:
            return False
        return all(map(self.allows, part.discloses))

    def blurred(self, score: float) -> float:
        """Return one of the site's own metrics, rounded to two digits if the run has secure aggregation.

        An exact ratio, such as an accuracy, reveals its numerator and denominator. The server could subtract those of
        the large sites from a masked total, and so get the counts of a site that is too small to report its own.
        """
        if not self.hides_counts or not math.isfinite(score):
            return score
        return round(score, 2) if 0.1 <= abs(score) <= 1 else float(f"{score:.2g}")
