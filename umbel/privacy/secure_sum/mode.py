"""What follows from a run's having secure aggregation or not, outside the round itself."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from umbel.common.config.schema import Config, SharedConfig
from umbel.privacy.secure_sum.log import SumLog
from umbel.privacy.secure_sum.thresholds import Thresholds

V = TypeVar("V")


class InTheClear:
    """A run in which the server sees each site's own answers.

    Attributes:
        form: How an update travels, in words for a site's operator.
        risk: What that form leaves open, in words for a site's operator.
    """

    form = "in the clear"
    risk = "With no masks, an update also shows it the outcome of a patient who alone has some category here."

    def resolved(self, config: Config) -> Config:
        """Return the config with the defaults of `[secure_aggregation]` written out."""
        return config

    def turned_on(self, config: Config) -> Config | None:
        """Return the config with secure aggregation turned on, or None if it is on already."""
        return _with_keys(config, enabled=True)

    def seen_by_server(self, by_site: Mapping[str, V]) -> Mapping[str, V]:
        """Return as much of the sites' own values as the server sees, for a simulation that must show no more."""
        return by_site

    def guarantee(self, config: Config, sums: SumLog) -> list[str]:
        """Return the paragraphs that the run's privacy guarantee has about the secure sum."""
        return []


class Masked(InTheClear):
    """A run in which the server sees only sums over several sites."""

    form = "masked"
    risk = "Masks hide which site an update is from, and don't stop a coordinator that sets out to read one."

    def resolved(self, config: Config) -> Config:
        limits = Thresholds.of(config)
        return _with_keys(config, threshold=limits.threshold, colluders=limits.colluders)

    def turned_on(self, config: Config) -> None:
        return None

    def seen_by_server(self, by_site: Mapping[str, V]) -> Mapping[str, V]:
        return {}

    def guarantee(self, config: Config, sums: SumLog) -> list[str]:
        return sums.describe(config)


def sum_mode(config: SharedConfig) -> InTheClear:
    """Return the object that stands for the run's way of adding up the sites' answers."""
    return Masked() if config.secure_aggregation.enabled else InTheClear()


def thresholds_for(config: SharedConfig, *, among_all: bool) -> Thresholds:
    """Return the thresholds of a sum over a round's cohort, or over all the sites, as in statistics and evaluation.

    The threshold for all the sites is never below a cohort's, which is the one that a site's policy has accepted.
    """
    of_cohort = Thresholds.of(config)
    if not among_all or config.clients.cohort == config.clients.taking_part:
        return of_cohort
    everyone = config.model_copy(update={"clients": config.clients.model_copy(update={"per_round": None})})
    of_all = Thresholds.of(_with_keys(everyone, threshold=None, colluders=None))
    return replace(of_all, threshold=max(of_all.threshold, of_cohort.threshold))


C = TypeVar("C", bound=SharedConfig)


def _with_keys(config: C, **keys: object) -> C:
    return config.model_copy(update={"secure_aggregation": config.secure_aggregation.model_copy(update=keys)})
