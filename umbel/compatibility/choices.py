"""A run's algorithm, privacy, codecs and attack, gathered for the checks that they can be used together."""

from dataclasses import dataclass
from typing import Self

from umbel.algorithms import ALGORITHMS
from umbel.algorithms.checked import CheckedAlgorithm
from umbel.attacks import Attack, attack_of
from umbel.common.codecs import CODECS, Codec
from umbel.common.config.schema import Config, LinkConfig, Plan
from umbel.privacy.base import Privacy
from umbel.privacy.units import privacy_of


@dataclass(frozen=True)
class Choices:
    """A run's algorithm, privacy unit, codecs and attack, built from the server's config or from a site's plan."""

    config: Config | Plan
    algorithm: CheckedAlgorithm
    privacy: Privacy
    uplink: Codec
    downlink: Codec
    attack: Attack | None

    @classmethod
    def of(cls, config: Config | Plan) -> Self:
        return cls(
            config,
            CheckedAlgorithm(ALGORITHMS.build(config.algorithm, section="algorithm"), config.seed),
            privacy_of(config),
            CODECS.build(config.uplink, section="uplink"),
            CODECS.build(config.downlink, section="downlink"),
            attack_of(config.faults),
        )

    @property
    def links(self) -> list[tuple[str, LinkConfig, Codec]]:
        """The name, the settings and the codec of the uplink, and then those of the downlink."""
        return [("uplink", self.config.uplink, self.uplink), ("downlink", self.config.downlink, self.downlink)]

    @property
    def protects_sum(self) -> bool:
        """Whether the run has secure aggregation or server-side privacy noise, which need a plain sum of updates."""
        return self.privacy.noise_at_server or self.config.secure_aggregation.enabled

    @property
    def instead_of_quafl(self) -> dict[str, str]:
        """The strategy setting to suggest when QuAFL is refused: FedBuff if the run can use it, and else "sync"."""
        return {"strategy.name": "sync" if self.protects_sum or self.algorithm.acts_at_server else "fedbuff"}
