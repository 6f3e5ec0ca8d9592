"""The kinds of differential privacy. `KINDS` maps `privacy.unit` and `privacy.noise` to the class of each."""

from umbel.common.config.schema import SharedConfig
from umbel.privacy.base import Privacy
from umbel.privacy.units.client import ClientPrivacy
from umbel.privacy.units.correlated import CorrelatedPrivacy
from umbel.privacy.units.distributed import DistributedClientPrivacy, DistributedProviderPrivacy
from umbel.privacy.units.example import ExamplePrivacy
from umbel.privacy.units.imagined import ImaginedCohortPrivacy
from umbel.privacy.units.none import NoPrivacy
from umbel.privacy.units.provider import ProviderPrivacy

KINDS: dict[tuple[str, str], type[Privacy]] = {
    ("none", "independent"): NoPrivacy,
    ("client", "independent"): ClientPrivacy,
    ("client", "distributed"): DistributedClientPrivacy,
    ("client", "correlated"): CorrelatedPrivacy,
    ("provider", "independent"): ProviderPrivacy,
    ("provider", "distributed"): DistributedProviderPrivacy,
    ("example", "independent"): ExamplePrivacy,
}


def privacy_of(config: SharedConfig) -> Privacy:
    """Return the kind of privacy that a run's `[privacy]` section names."""
    if config.privacy.noise_cohort:
        return ImaginedCohortPrivacy(config)
    return KINDS[config.privacy.unit, config.privacy.noise](config)
