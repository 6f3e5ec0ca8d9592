"""Combining the scores that sites report."""

import contextlib
import math
from collections.abc import Iterator, Mapping

from umbel.common.errors import WireError
from umbel.common.wire.frames import Reply, printable
from umbel.metrics.scores import summed_auroc
from umbel.metrics.site_scores import ScoreDetails
from umbel.strategies.updates import MetricMeans


class SiteScores:
    """The sites' replies to one evaluation."""

    def __init__(self, replies: Mapping[str, Reply]) -> None:
        self.replies = replies
        self.details = {site: _details(reply) for site, reply in replies.items()}

    def undefined(self) -> Iterator[tuple[str, str, str]]:
        """Yield the site, the name and the cause of each metric that is undefined."""
        for site, reply in self.replies.items():
            for name, value in reply.metrics.items():
                if not math.isfinite(value):
                    yield site, name, printable(self.details[site].causes.get(name, "the task gave no finite number"))

    def overall(self) -> dict[str, float]:
        """Return each AUROC over all the sites' examples, from the sum of their histograms, if all have sent one."""
        found = {}
        for name in sorted(self._aurocs()):
            parts = [
                self.details[site].histograms.get(name) for site in self.replies if name in self.replies[site].metrics
            ]
            if parts and all(parts) and len({len(part or ()) for part in parts}) == 1:
                found[name] = summed_auroc(filter(None, parts))
        return found

    def combined(self) -> dict[str, float]:
        """Return means that are weighted by examples. A mean of AUROCs is no AUROC, and is named apart."""
        means = MetricMeans()
        for reply in self.replies.values():
            means.add(reply.metrics, reply.examples)
        overall = self.overall()
        aurocs = self._aurocs()
        named = {
            name.replace("_auroc", "_mean_auroc") if name in aurocs else name: each
            for name, each in means.result().items()
        }
        return named | {name: float(f"{value:.7g}") for name, value in overall.items()}

    def _aurocs(self) -> set[str]:
        return {name for details in self.details.values() for name in details.histograms}


def _details(reply: Reply) -> ScoreDetails:
    with contextlib.suppress(WireError):  # its metrics stand without them
        return ScoreDetails.decode(bytes(reply.payload))
    return ScoreDetails()
