"""The server's side of an evaluation at the sites.

Each site sends its own metrics, and additive totals ("sums", such as a count of correct predictions). Added across the
sites, those give the metrics over all their examples.
"""

import math
import statistics
from collections.abc import Iterator, Sequence

from torch import Tensor

from umbel.client.policy.least_sizes import OF_ALL_CLASSES, RARE_CLASS
from umbel.common.errors import WireError
from umbel.common.round import Contribution, Member, Total
from umbel.common.wire.frames import printable
from umbel.common.wire.tensors import alike
from umbel.metrics import Scores, Sums, pooled_intervals, pooled_metrics, spread_shapes
from umbel.privacy.secure_sum.thresholds import LEAST_SITES
from umbel.queries.evaluate import SPLITS, Evaluate, ScoreDetails, ScoredModel, ScoreSpreads, ScoreSums
from umbel.queries.threshold import with_threshold
from umbel.server.sites.federation import Federation
from umbel.server.sites.recorder import Event
from umbel.tasks.base import Task

WITHHELD = "a site withholds its sums, which would describe fewer patients than its policy.min_cell_size"


class SiteScores:
    """Collects the sites' evaluation metrics for one model, and pools them into metrics over all their examples.

    Pooling adds up the sites' "sums": totals such as a count of correct predictions. A metric's name starts with its
    data split, as in `test_loss`.

    Attributes:
        metrics: Each site's own metrics, by the site's name.
        details: Each site's causes of undefined metrics, and its intervals.
        counts: Each site's number of examples in each split, if it tells them.
        offered: The splits that each site has sums for.
        outline: The names, shapes and types of all those sums.
        total: The sums over the sites whose sums have arrived.
        missing: Why each of the other sites that were asked gave no answer.
        intervals: The 95% interval of each test metric over all the examples, after a final evaluation.
        spreads: The sums that those intervals are built from.
    """

    def __init__(self, task: Task) -> None:
        self._task = task
        self.metrics: dict[str, dict[str, float]] = {}
        self.details: dict[str, ScoreDetails] = {}
        self.counts: dict[str, dict[str, int]] = {}
        self.offered: dict[str, set[str]] = {}
        self.outline: dict[str, Tensor] = {}
        self.total = Total()
        self.missing: dict[str, str] = {}
        self.intervals: dict[str, tuple[float, float]] = {}
        self.spreads: Sums = {}

    def add(self, contribution: Contribution) -> None:
        (site,) = contribution.sites
        parts = contribution.parts
        if not all(alike(like, self.outline.get(name, like)) for name, like in parts["outline"].items()):
            raise WireError("its sums have other shapes than the other sites'")
        self.outline |= parts["outline"]
        self.metrics[site] = contribution.metrics
        self.details[site] = parts["details"]
        self.counts[site] = parts["counts"]
        self.offered[site] = {name.partition("/")[0] for name in parts["outline"]}
        if parts["sums"]:
            self.total.add(Contribution([site], {"sums": parts["sums"]}))

    def sums(self, split: str) -> Sums:
        """Return the totals that a data split's metrics are computed from, added over the sites, by unprefixed name."""
        prefix = f"{split}/"
        return {name.removeprefix(prefix): each for name, each in self.total.tensors.items() if name.startswith(prefix)}

    def covered(self, split: str) -> list[str]:
        """Return the sites whose examples count in the pooled evaluation metrics of a data split, such as "test"."""
        return [site for site in self.total.sites if split in self.offered[site]] if self.sums(split) else []

    def withheld(self, split: str) -> list[str]:
        """Return the metrics of a data split whose totals some site has kept secret, as `loss`, not `test_loss`."""
        prefix = f"{split}_"
        names = (name for site in self.covered(split) for name in self.details[site].withheld)
        return [name.removeprefix(prefix) for name in names if name.startswith(prefix) and name.isprintable()]

    def pooled(self, split: str) -> Scores:
        """Return a data split's evaluation metrics over all contributing sites' examples, as `loss`, not `test_loss`.

        A metric that one of those sites withholds is undefined. The other sites' value would be biased, since a site
        withholds a count of errors just when it is low.
        """
        if not (sums := self.sums(split)):
            return Scores({})
        found = pooled_metrics(self._task, sums)
        return Scores({**found, **found.causes, **dict.fromkeys(self.withheld(split), WITHHELD)})

    def undefined(self) -> Iterator[tuple[str, str, str]]:
        """Yield (site, metric name, reason) for each evaluation metric that a site reported as NaN or infinite."""
        for site, metrics in self.metrics.items():
            for name, value in metrics.items():
                if not math.isfinite(value):
                    yield site, name, printable(self.details[site].causes.get(name, "the task gave no finite number"))

    def combined(self) -> dict[str, float]:
        """Return the evaluation metrics over all the sites' examples together, under names such as `test_loss`.

        A metric that can't be pooled exactly over all the sites that report it gets the mean of their own values
        instead, under a name such as `test_mean_loss`. The AUROC gets both.
        """
        found = {}
        for split in SPLITS:
            pooled = self.pooled(split)
            withheld = self.withheld(split)
            covered = set(self.covered(split))
            prefix = f"{split}_"
            own = (
                name.removeprefix(prefix) for each in self.metrics.values() for name in each if name.startswith(prefix)
            )
            for name in dict.fromkeys([*own, *pooled]):
                values = {site: each.get(prefix + name, math.nan) for site, each in self.metrics.items()}
                values = {site: value for site, value in values.items() if math.isfinite(value)}
                counts = [self.counts[site].get(split, 0) for site in values]
                mean = statistics.fmean(values.values(), counts if all(counts) else None) if values else math.nan
                if name in pooled and name not in withheld and covered >= values.keys():
                    found[prefix + name] = pooled[name]
                elif name in OF_ALL_CLASSES and name not in withheld and all(counts) and self._has_rare_class():
                    found[prefix + name] = mean  # a site with a rare class sends no sums, but these means are exact
                if prefix + name not in found or name == "auroc":
                    found[f"{prefix}mean_{name}"] = mean
        return {name: float(f"{value:.7g}") for name, value in found.items() if math.isfinite(value)}

    def _has_rare_class(self) -> bool:
        """Return whether some site withholds all metrics but loss and accuracy, as a class is too rare there."""
        return any(cause == RARE_CLASS for each in self.details.values() for cause in each.causes.values())


def score_at_sites(
    federation: Federation, kind: type[Evaluate], number: int, model: ScoredModel, members: Sequence[Member]
) -> SiteScores:
    """Have these sites evaluate the model of round `number`, and return their own and their pooled metrics.

    `kind` is `Evaluate`, or `Assess` for a final evaluation, which also gets confidence intervals.
    """
    scores = SiteScores(federation.components.context.task)
    model = with_threshold(federation.components.context.task, model)
    scores.missing = federation.ask(kind(number, model), members, into=scores).missing

    def note(site: str, detail: str) -> None:
        federation.recorder.notify_once(Event(number, "unscored", site, detail))

    if scores.outline and not scores.total.sites:  # under secure aggregation the sums come only in a masked sum
        adding = [member for member in members if scores.offered.get(member.name)]
        # The total of a split that only one or two sites have would expose them, however many others add zeros.
        splits = {each for each in SPLITS if sum(each in own for own in scores.offered.values()) >= LEAST_SITES}
        outline = {name: like for name, like in scores.outline.items() if name.partition("/")[0] in splits}
        problem = "too few sites have examples to score"
        if outline:
            problem = federation.ask(ScoreSums(number, model, outline), adding, into=scores.total).problem
        if problem:
            note("", f"there are only means of the sites' own metrics, since {problem}")
    undefined = list(scores.undefined())
    combined = scores.combined() if undefined else {}
    for site, name, cause in undefined:
        if name not in combined or name.endswith("_auroc"):
            note(site, f"{name} is undefined there, and not in the mean: {cause}")
    covered = set(scores.covered("test"))
    if kind.is_final and covered and spread_shapes(pooled := scores.sums("test")):
        spreads = Total()
        asked = [member for member in members if member.name in covered]
        federation.ask(ScoreSpreads(number, model, pooled), asked, into=spreads)
        if len(spreads.sites) == len(covered):  # an interval from fewer patients would be too narrow
            scores.spreads = spreads.tensors
            scores.intervals = pooled_intervals(federation.components.context.task, pooled, spreads.tensors)
    return scores
