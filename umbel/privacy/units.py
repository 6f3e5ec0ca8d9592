"""The kinds of privacy, by their unit."""

from umbel.common.config.schema import SharedConfig
from umbel.privacy.base import Privacy
from umbel.privacy.client import ClientPrivacy
from umbel.privacy.distributed import DistributedClientPrivacy, DistributedProviderPrivacy
from umbel.privacy.none import NoPrivacy
from umbel.privacy.provider import ProviderPrivacy

UNITS: dict[str, type[Privacy]] = {kind.unit: kind for kind in (NoPrivacy, ClientPrivacy, ProviderPrivacy)}
_DISTRIBUTED: dict[str, type[Privacy]] = {"client": DistributedClientPrivacy, "provider": DistributedProviderPrivacy}


def privacy_of(config: SharedConfig) -> Privacy:
    kinds = _DISTRIBUTED if config.privacy.noise == "distributed" else UNITS
    return kinds[config.privacy.unit](config)
