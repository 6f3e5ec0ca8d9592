"""The experiment file's schema. docs/configuration.md is made from it."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, PositiveInt, model_validator

from umbel.common.settings import Settings

CONFIG_FORMAT = 1
DEVICE_PATTERN = r"^(auto|cpu|cuda(:\d+)?)$"
Accountant = Literal["pld", "rdp"]


class OpenSection(Settings):
    """A section that names a plug-in. The keys that it doesn't know are that plug-in's."""

    model_config = ConfigDict(extra="allow")

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class TaskConfig(OpenSection):
    name: str = Field(description="`image`, or `package.module:MyTask`.")


class ClientsConfig(Settings):
    count: int = Field(10, ge=1, le=1_000_000, description="Number of sites. 1 is the pooled baseline.")
    per_round: int | None = Field(None, ge=1, description="Sites asked in a round. Unset: all.")
    partition: Literal["iid", "dirichlet", "shards", "natural"] = Field(
        "iid", description="How pooled data is dealt to simulated sites."
    )
    alpha: float = Field(1.0, gt=0, description="`dirichlet`: lower makes the sites' classes more unlike.")
    shards: int = Field(2, ge=1, description="`shards`: runs of label-sorted data for each site.")
    holdout: float = Field(0.0, ge=0, lt=1, description="Share of a site's data kept for its validation and test.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        counted_later = self.partition == "natural" and "count" not in self.model_fields_set
        if self.cohort > self.count and not counted_later:
            raise ValueError(f"clients.per_round ({self.per_round}) is above clients.count ({self.count}); lower it")
        return self

    @property
    def cohort(self) -> int:
        return self.per_round or self.count


class TrainConfig(Settings):
    optimizer: Literal["sgd", "adamw"] = Field("sgd", description="The sites' optimiser.")
    lr: float = Field(0.05, ge=0, le=1e6, description="Local learning rate.")
    momentum: float | None = Field(None, ge=0, lt=1, description="Unset: 0 for SGD, and 0.9 as AdamW's beta1.")
    weight_decay: float = Field(0.0, ge=0, description="L2 penalty for SGD, decoupled decay for AdamW.")
    batch_size: int = Field(64, ge=1, le=10**9, description="Examples in a step.")
    epochs: int | None = Field(None, ge=1, le=10**6, description="Passes over the site's data in a round. Unset: 1.")
    steps: int | None = Field(None, ge=1, le=10**9, description="Steps in a round, in place of `epochs`.")
    schedule: Literal["constant", "cosine", "polynomial", "step"] = Field(
        "constant", description="How the rate falls over the rounds."
    )
    schedule_rounds: int | None = Field(None, ge=1, description="Rounds that the schedule spans. Unset: `rounds`.")
    power: float = Field(1.0, gt=0, description="`polynomial`: the exponent.")
    milestones: tuple[PositiveInt, ...] = Field((), description="`step`: the rate drops after each of these rounds.")
    gamma: float = Field(0.1, gt=0, le=1, description="`step`: the factor of each drop.")
    warmup_steps: int = Field(0, ge=0, description="Steps of linear warm-up, counted across rounds.")
    keep_optimizer: bool = Field(False, description="Carry the optimiser's state and the loss scale across rounds.")
    clip_grad_norm: float | None = Field(None, gt=0, description="Largest norm of a step's gradient.")
    proximal: float = Field(0.0, ge=0, description="FedProx's mu: adds mu/2 times the squared distance moved.")
    precision: Literal["full", "bfloat16", "float16"] = Field("full", description="Mixed precision.")
    device: str = Field("auto", pattern=DEVICE_PATTERN, description="`auto`, `cpu`, `cuda` or `cuda:N`.")
    gpus: int = Field(1, ge=1, description="GPUs that share each batch of one site.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.epochs and self.steps:
            raise ValueError("set train.epochs or train.steps, not both")
        if self.schedule == "step" and not self.milestones:
            raise ValueError("the step schedule needs train.milestones, such as [50, 75]")
        return self


class StrategyConfig(OpenSection):
    name: Literal["sync"] = Field("sync", description="How rounds are run.")
    aggregate: str = Field("mean", description="`mean`, `median`, `trimmed-mean`, or `package.module:MyAggregator`.")
    weighting: Literal["examples", "uniform"] | None = Field(
        None, description="Weights of the mean. Unset: `examples`, or `uniform` under privacy."
    )
    optimizer: Literal["sgd", "adam"] = Field("sgd", description="The server's optimiser.")
    lr: float = Field(1.0, gt=0, le=1e6, description="The server's rate. Adam wants about 0.01.")
    momentum: float | None = Field(None, ge=0, lt=1, description="Unset: 0 for SGD, and 0.9 as Adam's beta1.")
    beta2: float = Field(0.99, ge=0, lt=1, description="Adam's second decay.")
    eps: float = Field(1e-3, gt=0, description="Adam's floor under the root.")
    deadline: float | None = Field(None, gt=0, description="Seconds to wait for a round's replies. Unset: no limit.")
    quorum: int | None = Field(None, ge=1, description="Fewest good updates that make a round. Unset: 1.")
    join_timeout: float = Field(600.0, gt=0, description="Seconds to wait for real sites to connect.")


class LinkConfig(OpenSection):
    codec: str = Field("none", description="A codec's name, or `package.module:MyCodec`.")
    error_feedback: bool | None = Field(None, description="Send later what a message lacked. Unset: the codec's way.")
    train_from_residual: Annotated[float, Field(ge=0, le=1)] | bool = Field(
        False, description="Uplink: train from the global weights plus this share of the residual. `true` is 1."
    )


class PrivacyConfig(Settings):
    unit: Literal["none", "client", "provider"] = Field("none", description="Whose presence is hidden.")
    clip: float | None = Field(None, ge=1e-9, le=1e9, description="Largest norm of one unit's update.")
    epsilon: float | None = Field(None, gt=0, description="The run's budget. Alone, it also sets the noise.")
    noise_multiplier: float | None = Field(
        None, ge=0.01, le=1e6, description="The noise's deviation divided by `clip`."
    )
    delta: float = Field(1e-5, gt=0, lt=1, description="Keep it well under one over the number of units.")
    accountant: Accountant = Field("pld", description="`pld` is tighter; `rdp` is what most papers report.")
    sample_rate: float | None = Field(None, gt=0, le=1, description="`provider`: chance that a provider trains.")
    providers_per_round: float | None = Field(
        None, gt=0, description="`provider`: the divisor, a public guess of how many train at a site."
    )
    project: bool = Field(False, description="Return to the ball of radius `clip` after every local step.")
    batchnorm: Literal["freeze", "groupnorm"] | None = Field(
        None, description="What becomes of BatchNorm. Unset: trained statistics are frozen, untrained ones refused."
    )
    seeded: bool = Field(False, description="Draw noise and samples from `seed`. No guarantee holds then.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        needed = {"none": [], "client": ["clip"], "provider": ["clip", "sample_rate", "providers_per_round"]}[self.unit]
        if missing := [f"privacy.{key}" for key in needed if getattr(self, key) is None]:
            raise ValueError(f"{self.unit}-level privacy needs {' and '.join(missing)}")
        if self.on and self.epsilon is None and self.noise_multiplier is None:
            raise ValueError("set privacy.epsilon or privacy.noise_multiplier")
        for key in self.foreign_keys(self.unit):
            if getattr(self, key) != PrivacyConfig.model_fields[key].default:
                raise ValueError(
                    f"privacy.{key} does nothing with privacy.unit = {self.unit!r}; set the unit or drop it"
                )
        return self

    @property
    def on(self) -> bool:
        return self.unit != "none"

    @classmethod
    def foreign_keys(cls, unit: str) -> list[str]:
        """The keys that mean nothing for `unit`."""
        if unit == "none":
            return [key for key in cls.model_fields if key != "unit"]
        return ["sample_rate", "providers_per_round"] if unit == "client" else []


class EvaluateConfig(Settings):
    every: int = Field(1, ge=0, description="Rounds between evaluations. 0: only at the end.")
    central: bool = Field(True, description="Score the task's test split at the server.")
    sites: bool = Field(False, description="Have every site score its held-out data.")
    batch_size: int = Field(512, ge=1, le=10**9, description="Examples scored at once.")
    validation: float = Field(
        0.0, ge=0, lt=1, description="Share of the pooled training data that the server keeps for validation."
    )
    best: str | None = Field(None, description="The figure that picks the best model, such as `val_loss`.")
    snapshots: tuple[PositiveInt, ...] = Field((), description="Rounds whose model is kept.")


class SimulationConfig(Settings):
    engine: Literal["auto", "local", "ray"] = Field(
        "auto", description="`auto` takes Ray when another key here is set or there are GPUs to spare."
    )
    address: str | None = Field(None, description="A running Ray cluster, as `HOST:PORT`. Unset: this machine.")
    workers: int | None = Field(None, ge=1, description="Ray workers. Unset: as many as fit.")
    cpus_per_worker: float = Field(1.0, gt=0, description="A worker's share of the CPUs.")
    gpus_per_worker: float | None = Field(
        None, ge=0, description="0.25 puts four workers on a card. Unset: `train.gpus`, if there are cards."
    )


class SharedConfig(Settings):
    """The sections that the sites need too."""

    seed: int = Field(0, ge=0, description="Every random choice derives from it, except privacy's.")
    task: TaskConfig
    clients: ClientsConfig = ClientsConfig()
    train: TrainConfig = TrainConfig()
    uplink: LinkConfig = LinkConfig()
    downlink: LinkConfig = LinkConfig()
    privacy: PrivacyConfig = PrivacyConfig()


class Config(SharedConfig):
    """A whole experiment."""

    format: int = Field(CONFIG_FORMAT, ge=1, le=CONFIG_FORMAT, description="The version of this file's format.")
    rounds: int = Field(10, ge=1, le=10_000_000, description="Rounds to run.")
    start_from: Path | None = Field(None, description="A safetensors file or a run folder with the first weights.")
    import_path: Path | None = Field(
        None, description="Where `module:Class` names are looked for. Unset: beside the experiment file."
    )
    strategy: StrategyConfig = StrategyConfig()
    evaluate: EvaluateConfig = EvaluateConfig()
    simulation: SimulationConfig = SimulationConfig()


class Plan(SharedConfig):
    """What the server tells a site about a run. It holds no path, and a site trusts none of it."""

    run: Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
    weighting: Literal["examples", "uniform"]
    validation: float = Field(ge=0, lt=1)
    evaluation_batch_size: int = Field(ge=1)
