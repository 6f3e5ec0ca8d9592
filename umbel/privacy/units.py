"""The kinds of privacy, by their unit and their noise."""

from umbel.common.config.schema import SharedConfig
from umbel.privacy.base import Privacy
from umbel.privacy.client import ClientPrivacy
from umbel.privacy.correlated import CorrelatedPrivacy
from umbel.privacy.distributed import DistributedClientPrivacy, DistributedProviderPrivacy
from umbel.privacy.example import ExamplePrivacy
from umbel.privacy.none import NoPrivacy
from umbel.privacy.provider import ProviderPrivacy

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
    return KINDS[config.privacy.unit, config.privacy.noise](config)
