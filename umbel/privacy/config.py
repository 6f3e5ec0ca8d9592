"""The sections `[privacy]` and `[secure_aggregation]` of an experiment file, and which keys each unit takes."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from umbel.common.config.settings import Settings

Accountant = Literal["pld", "rdp"]
Unit = Literal["none", "client", "provider", "example"]
Noise = Literal["independent", "distributed", "correlated"]


class PrivacyConfig(Settings):
    """The settings of differential privacy: whose presence is hidden, the clipping, the noise and the budget."""

    unit: Unit = Field("none", description="Whose presence is hidden.")
    noise: Noise = Field(
        "independent",
        description="`distributed`: each site adds a share, under secure aggregation. `correlated`: no secret sample.",
    )
    clip: float | None = Field(None, ge=1e-9, le=1e9, description="Largest norm of one unit's update or gradient.")
    clip_quantile: float | None = Field(
        None, gt=0, lt=1, description="The clip starts at `clip`, and follows this quantile of the norms. Unset: fixed."
    )
    epsilon: float | None = Field(None, gt=0, description="The run's budget. Alone, it also sets the noise.")
    noise_multiplier: float | None = Field(
        None, ge=0.01, le=1e6, description="The noise's deviation divided by `clip`."
    )
    delta: float = Field(1e-5, gt=0, lt=1, description="Keep it well under one over the number of units.")
    accountant: Accountant = Field(
        "pld", description="`pld` is tighter; `rdp` is what most papers report, and what distributed noise takes."
    )
    sample_rate: float | None = Field(
        None, gt=0, le=1, description="Chance that a provider trains in a round, or that an example is in a step."
    )
    providers_per_round: float | None = Field(
        None, gt=0, description="`provider`: the divisor, a public guess of how many train at a site."
    )
    separation: int | None = Field(
        None,
        ge=2,
        description="`correlated`: least rounds from a site's turn to its next. Unset: `count // per_round`.",
    )
    participations: int | None = Field(
        None, ge=1, description="`correlated`: a site's most turns. Unset: as many as `separation` allows."
    )
    noise_cohort: int | None = Field(
        None,
        ge=1,
        description="`client`, in a simulation: add [the noise that a cohort of this size would get](cross-device.md). "
        "`epsilon` and `noise_multiplier` are then those of that imagined deployment.",
    )
    population: int | None = Field(None, ge=1, le=10**12, description="The sites from which that cohort is sampled.")
    project: bool = Field(False, description="Return to the ball of radius `clip` after every local step.")
    batchnorm: Literal["freeze", "groupnorm"] | None = Field(
        None, description="What becomes of BatchNorm. Unset: trained statistics are frozen, untrained ones refused."
    )
    seeded: bool = Field(False, description="Draw noise and samples from `seed`. No guarantee holds then.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        needed = {
            "none": [],
            "client": ["clip"],
            "provider": ["clip", "sample_rate", "providers_per_round"],
            "example": ["clip", "sample_rate"],
        }[self.unit]
        if missing := [f"privacy.{key}" for key in needed if getattr(self, key) is None]:
            raise ValueError(f"{self.unit}-level privacy needs {' and '.join(missing)}")
        if self.on and self.epsilon is None and self.noise_multiplier is None:
            raise ValueError("set privacy.epsilon or privacy.noise_multiplier")
        for key in self.foreign_keys(self.unit):
            if getattr(self, key) != PrivacyConfig.model_fields[key].default:
                raise ValueError(
                    f"privacy.{key} does nothing with privacy.unit = {self.unit!r}; set the unit or drop it"
                )
        if self.noise != "correlated" and (self.separation or self.participations):
            raise ValueError("separation and participations do nothing unless privacy.noise = 'correlated'; drop them")
        if self.noise == "correlated" and self.unit != "client":
            raise ValueError("correlated noise is added by a trusted server; set privacy.unit=client")
        if (self.noise_cohort is None) != (self.population is None):
            raise ValueError("the imagined deployment needs both privacy.noise_cohort and privacy.population")
        if (self.noise_cohort or 0) > (self.population or 0):
            raise ValueError("privacy.noise_cohort is sampled from privacy.population, so it can't be larger")
        if self.noise_cohort and self.noise != "independent":
            raise ValueError(f"privacy.noise_cohort can't scale {self.noise} noise; drop it or privacy.noise")
        return self

    @property
    def on(self) -> bool:
        """Whether the run has differential privacy."""
        return self.unit != "none"

    @classmethod
    def foreign_keys(cls, unit: str) -> list[str]:
        """Return the keys of `[privacy]` that do nothing under the privacy unit `unit`, and so must stay unset."""
        if unit == "none":
            return [key for key in cls.model_fields if key != "unit"]
        of_clients = ["separation", "participations", "noise_cohort", "population"]
        if unit == "example":
            return ["noise", "clip_quantile", "providers_per_round", "project", *of_clients]
        return ["sample_rate", "providers_per_round"] if unit == "client" else of_clients


class SecureAggregationConfig(Settings):
    """The settings of secure aggregation, in which the server sees the sum of the updates and no single one."""

    enabled: bool = Field(False, description="Mask each update, with its count, buffers and training metrics.")
    threshold: int | None = Field(
        None, ge=2, description="Fewest sites that must stay in a round. Unset: over 2/3 of them, or 1/2 if `curious`."
    )
    colluders: int | None = Field(
        None, ge=0, description="Sites that may be on the server's side. Unset: under a third, as `threshold` allows."
    )
    adversary: Literal["lying", "curious"] = Field(
        "lying", description="The server to hold against. `curious` follows the protocol, and saves a protocol round."
    )
    bits: int | None = Field(
        None, ge=4, le=32, description="For each number of the sum. Unset: 32, or with a codec 8 for 10 sites."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.enabled and (given := self.model_dump(exclude_defaults=True)):
            raise ValueError(f"{next(iter(given))} does nothing without secure_aggregation.enabled; set it or drop it")
        return self


def outdated_privacy_keys(key: str, value: Any) -> list[str]:
    """Return the keys of the same section that no longer apply once an override sets the dotted `key` to `value`."""
    match key:
        case "secure_aggregation.enabled" if not value:
            return [name for name in SecureAggregationConfig.model_fields if name != "enabled"]
        case "privacy.noise":
            return ["separation", "participations"]
        case "privacy.noise_cohort" if value is None:
            return ["population"]
        case "privacy.unit":
            return PrivacyConfig.foreign_keys(value)
    return []


def asks_for_privacy(experiment: Mapping[str, Any]) -> bool:
    """Return whether an experiment file has differential privacy, going by its raw TOML, which may be invalid."""
    section = experiment.get("privacy")
    return isinstance(section, dict) and "clip" in section  # which every unit needs
