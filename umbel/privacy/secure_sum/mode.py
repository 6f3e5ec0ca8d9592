"""How a run's config, outputs and privacy statement differ with and without secure aggregation."""

from collections.abc import Mapping
from typing import TypeVar

from umbel.common.config.schema import Config, SharedConfig
from umbel.privacy.secure_sum.log import SumLog
from umbel.privacy.secure_sum.thresholds import Thresholds

V = TypeVar("V")


class InTheClear:
    """The behaviour of a run without secure aggregation, in which the server sees each site's own update.

    Attributes:
        form: How an update travels, in words for a site's operator.
        risk: What the server could still learn from an update, in words for a site's operator.
        hides_each_site: Whether the server sees only totals, which takes several sites.
    """

    form = "in the clear"
    hides_each_site = False
    risk = "With no masks, an update also shows it the outcome of a patient who alone has some category here."

    def resolved(self, config: Config) -> Config:
        """Return the config with the defaults of `[secure_aggregation]` written out."""
        return config

    def turned_on(self, config: Config) -> Config | None:
        """Return the config with secure aggregation turned on, or None if it is on already."""
        return _with_keys(config, enabled=True)

    def seen_by_server(self, by_site: Mapping[str, V]) -> Mapping[str, V]:
        """Return the per-site values that a real server would see: all of them, or none under secure aggregation."""
        return by_site

    def guarantee(self, config: Config, sums: SumLog) -> list[str]:
        """Return the paragraphs on secure aggregation for the run's privacy statement, or none if it is off."""
        return []


class Masked(InTheClear):
    """The behaviour of a run with secure aggregation, in which the server sees only sums over several sites."""

    form = "masked"
    hides_each_site = True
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
    """Return `Masked` for a run with secure aggregation and `InTheClear` for any other, so callers need no branch."""
    return Masked() if config.secure_aggregation.enabled else InTheClear()


def _with_keys(config: Config, **keys: object) -> Config:
    return config.model_copy(update={"secure_aggregation": config.secure_aggregation.model_copy(update=keys)})
