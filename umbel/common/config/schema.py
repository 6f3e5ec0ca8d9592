"""The experiment file's schema. docs/configuration.md is made from it."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import ConfigDict, Field, PositiveInt, ValidationInfo, field_validator, model_validator

from umbel.common.config.given import name_of
from umbel.common.config.rounds import ROUND_KINDS, RoundKind
from umbel.common.config.settings import Settings
from umbel.privacy.config import PrivacyConfig, SecureAggregationConfig

CONFIG_FORMAT = 2
PLAN_FORMAT = 2
CONVENTIONS = 2
DEVICE_PATTERN = r"^(auto|cpu|cuda(:\d+)?)$"
StrategyName = Literal["sync", "fedbuff", "quafl"]
Method = Literal["fine-tune", "freeze-base", "ewc", "distil"]
BuiltInPartition = Literal["iid", "dirichlet", "shards", "natural", "classes", "quantity", "file", "on-demand"]
_MOST_LISTED_SITES = 1_000_000  # more must come on demand
PerSite = float | tuple[float, ...]


class OpenSection(Settings):
    """A section that names a plug-in. The keys that it doesn't know are that plug-in's."""

    model_config = ConfigDict(extra="allow")

    @field_validator("*", mode="before")
    @classmethod
    def _class_to_name(cls, value: Any) -> Any:
        return name_of(value) if isinstance(value, type) else value

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class TaskConfig(OpenSection):
    """The task's name. The section's other keys are that task's own."""

    name: str = Field(
        description="`image`, `tabular`, `text`, `causal-lm`, `segmentation`, `docvqa`, `synthetic`, or "
        "`package.module:MyTask`."
    )


class AlgorithmConfig(OpenSection):
    """The algorithm's name. The section's other keys are that algorithm's own."""

    name: str = Field("fedavg", description="A [built-in algorithm](algorithms.md), or `package.module:MyAlgorithm`.")


class QueryConfig(OpenSection):
    """The `[query]` section, which names a user's own computation that the sites run in place of training.

    The section's other keys are that computation's settings.
    """

    name: str = Field(description="A subclass of [`umbel.Query`](own-query.md), as `package.module:MyQuery`.")


class ClientsConfig(Settings):
    """The `[clients]` section: which sites take part, and how a simulation partitions one data set among them."""

    count: int = Field(10, ge=1, le=10**9, description="Number of sites. 1 is the pooled baseline.")
    per_round: int | None = Field(
        None, ge=1, description="Sites asked in a round; with `fedbuff`, updates in a step. Unset: all."
    )
    sites: tuple[str, ...] | None = Field(
        None, min_length=1, description="The names of the only sites that take part. Unset: all `count` of them."
    )
    validation_users: int | None = Field(
        None, ge=1, description="Simulated sites, out of `count`, that [only validate](cross-device.md) the model."
    )
    test_users: int | None = Field(None, ge=1, description="Simulated sites, out of `count`, that only test it.")
    partition: BuiltInPartition | str = Field(
        "iid",
        description="How pooled data is [dealt to simulated sites](partitions.md): `iid`, `dirichlet`, `shards`, "
        "`classes`, `quantity`, `natural`, `file`, or `package.module:my_function`. With `on-demand` the task gives "
        "[each site's own data](cross-device.md).",
    )
    seed: int | None = Field(None, ge=0, description="Of the partition and the held-out shares. Unset: `seed`.")
    alpha: float = Field(1.0, gt=0, description="`dirichlet`, `quantity`: lower makes the sites more unlike.")
    classes: int = Field(2, ge=1, description="`classes`: how many each site has.")
    path: Path | None = Field(None, description="`file`: a partition that `umbel partition` has saved.")
    options: dict[str, Any] = Field({}, description="Keyword arguments for your function or Flower partitioner.")
    bins: int | None = Field(
        None, ge=2, le=10_000, description="Classes that numeric labels are cut into. Unset: 10 if they are continuous."
    )
    shards: int = Field(2, ge=1, description="`shards`: runs of label-sorted data for each site.")
    holdout: float = Field(0.0, ge=0, lt=1, description="Share of a site's data kept for its validation and test.")
    stratify: bool = Field(
        False, description="In a simulation, held-out shares keep the balance of any classes. A study turns it on."
    )
    split: Literal["folds", "by-seed"] = Field(
        "folds",
        description="How patients are [split for testing](tables.md#the-test-split). `by-seed` is how a run that was "
        "stored in format 1 goes on, and real sites take it for no other run.",
    )
    folds_path: Path | None = Field(
        None, description="A real site's secret deal of its patients. The site writes this into its own model folders."
    )

    @field_validator("partition", mode="before")
    @classmethod
    def _known_partition(cls, value: Any) -> Any:
        name = name_of(value) if callable(value) else value
        if not isinstance(name, str) or not (name in get_args(BuiltInPartition) or ":" in name):
            raise ValueError(f"{value!r} is unknown; take {', '.join(get_args(BuiltInPartition))} or module:function")
        return name

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.options and not self.has_own_partition:
            raise ValueError("options does nothing unless clients.partition names a function or a class; drop it")
        for key, owner in (("classes", "classes"), ("path", "file")):
            if getattr(self, key) != ClientsConfig.model_fields[key].default and self.partition != owner:
                raise ValueError(f"{key} does nothing unless clients.partition = {owner!r}; set that or drop it")
        counted_later = self.partition == "natural" and "count" not in self.model_fields_set
        if self.count > _MOST_LISTED_SITES and not self.on_demand:
            raise ValueError(f"clients.count may be over {_MOST_LISTED_SITES:,} only with partition = 'on-demand'")
        if self.held_out and self.sites:
            raise ValueError("validation_users and test_users are drawn from all the sites; drop them or clients.sites")
        if self.held_out and not counted_later and self.held_out + (self.per_round or 1) > self.count:
            raise ValueError(
                f"validation_users and test_users take {self.held_out:,} of the {self.count:,} sites of clients.count, "
                "which leaves too few for a round; raise the count, or lower them or clients.per_round"
            )
        if self.sites and len(set(self.sites)) < len(self.sites):
            raise ValueError("clients.sites names a site twice; name each one once")
        if self.sites and self.cohort > len(self.sites):
            raise ValueError(f"clients.per_round ({self.per_round}) is above the number of clients.sites; lower it")
        if self.cohort > self.taking_part and not counted_later:
            raise ValueError(f"clients.per_round ({self.per_round}) is above clients.count ({self.count}); lower it")
        return self

    @property
    def taking_part(self) -> int:
        """The number of sites that train, which is less than `count` if `sites` names some or users are held out."""
        # Until a natural partition's sites have been counted, `count` may be below the number that is held out.
        return len(self.sites) if self.sites else max(1, self.count - self.held_out)

    @property
    def held_out(self) -> int:
        """The number of simulated sites that never train, and on which the model is validated and tested."""
        return (self.validation_users or 0) + (self.test_users or 0)

    @property
    def on_demand(self) -> bool:
        """Whether the task gives a simulated site's data when the site is sampled, so that there is no pooled data."""
        return self.partition == "on-demand"

    @property
    def cohort(self) -> int:
        """The number of sites that are asked in a round."""
        return self.per_round or self.taking_part

    @property
    def has_own_partition(self) -> bool:
        return ":" in self.partition


class ServerClientsConfig(ClientsConfig):
    """The server's form of the `[clients]` section, which adds the rule that picks each round's sites."""

    selection: str = Field(
        "uniform",
        description="[How a round's sites are picked](selection.md): `uniform`, `power-of-choice`, or "
        "`package.module:MySelection`.",
    )
    selection_options: dict[str, Any] = Field({}, description="The selection rule's own keys, such as `candidates`.")

    @model_validator(mode="before")
    @classmethod
    def _point_to_options(cls, given: Any) -> Any:
        has_rule = isinstance(given, dict) and given.get("selection", "uniform") != "uniform"
        if has_rule and (unknown := [key for key in given if key not in cls.model_fields]):
            key = unknown[0]
            raise ValueError(f"{key} is unknown; if it is the selection rule's, set clients.selection_options.{key}")
        return given

    @field_validator("selection", mode="before")
    @classmethod
    def _class_to_name(cls, value: Any) -> Any:
        return name_of(value) if isinstance(value, type) else value


class TrainConfig(Settings):
    """Local training at a site."""

    optimizer: Literal["sgd", "adamw"] = Field("sgd", description="The sites' optimiser.")
    lr: float = Field(0.05, ge=0, le=1e6, description="Local learning rate.")
    momentum: float | None = Field(None, ge=0, lt=1, description="Unset: 0 for SGD, and 0.9 as AdamW's beta1.")
    weight_decay: float = Field(0.0, ge=0, description="L2 penalty for SGD, decoupled decay for AdamW.")
    batch_size: int = Field(64, ge=1, le=10**9, description="Examples in a batch.")
    accumulate: int = Field(1, ge=1, le=10**6, description="Batches whose gradients make one step.")
    workers: int = Field(0, ge=0, le=64, description="Processes that load a site's batches ahead of its steps.")
    epochs: int | None = Field(None, ge=1, le=10**6, description="Passes over the site's data in a round. Unset: 1.")
    steps: int | None = Field(None, ge=1, le=10**9, description="Steps in a round, in place of `epochs`.")
    schedule: Literal["constant", "cosine", "polynomial", "step", "exponential"] = Field(
        "constant", description="How the rate falls over the rounds."
    )
    schedule_rounds: int | None = Field(None, ge=1, description="Rounds that the schedule spans. Unset: `rounds`.")
    power: float = Field(1.0, gt=0, description="`polynomial`: the exponent.")
    milestones: tuple[PositiveInt, ...] = Field((), description="`step`: the rate drops after each of these rounds.")
    gamma: float = Field(0.1, gt=0, le=1, description="`step`: the factor of each drop. `exponential`: of each round.")
    warmup_steps: int = Field(0, ge=0, description="Steps of linear warm-up, counted across rounds.")
    keep_optimizer: bool = Field(False, description="Carry the optimiser's state and the loss scale across rounds.")
    clip_grad_norm: float | None = Field(None, gt=0, description="Largest norm of a step's gradient.")
    proximal: float = Field(0.0, ge=0, description="FedProx's mu: adds mu/2 times the squared distance moved.")
    precision: Literal["full", "bfloat16", "float16"] = Field(
        "full", description="Mixed precision. `full` is PyTorch's default, which lets a GPU convolve in TF32."
    )
    device: str = Field("auto", pattern=DEVICE_PATTERN, description="`auto`, `cpu`, `cuda` or `cuda:N`.")
    gpus: int = Field(1, ge=1, description="GPUs that [share each batch](gpus.md) of one site.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.epochs and self.steps:
            raise ValueError("set train.epochs or train.steps, not both")
        if self.schedule == "step" and not self.milestones:
            raise ValueError("the step schedule needs train.milestones, such as [50, 75]")
        if self.schedule == "exponential" and "gamma" not in self.model_fields_set:
            raise ValueError("the exponential schedule needs train.gamma, such as 0.99")
        return self

    def steps_for(self, examples: int) -> int:
        """Return the steps in a round at a site of this size."""
        return self.steps or (self.epochs or 1) * -(-examples // (self.batch_size * self.accumulate))


class LoraConfig(Settings):
    """Low-rank adapters."""

    rank: int | None = Field(
        None, ge=1, le=1024, description="The adapters' rank. Unset: the largest of `ranks`, or no adapters."
    )
    ranks: tuple[Annotated[int, Field(ge=1, le=1024)], ...] | None = Field(
        None,
        min_length=1,
        description="Sites' own ranks. Simulated sites get these in turn, and a real one sets `lora_rank`.",
    )
    alpha: float | None = Field(
        None, gt=0, description="An adapter's output is scaled by `alpha / rank`. Unset: `rank`."
    )
    dropout: float = Field(0.0, ge=0, lt=1, description="On an adapter's input.")
    targets: tuple[str, ...] | None = Field(
        None, min_length=1, description="Layers to adapt, by the ends of their names. Unset: the task's choice, or all."
    )
    train: tuple[str, ...] | None = Field(
        None,
        description="Modules that train whole, named alike. Unset: the task's choice. New layers do too, unless `[]`.",
    )
    dora: bool = Field(False, description="Learn each output's magnitude apart from its direction (Liu et al. 2024).")
    freeze_a: bool = Field(False, description="Train and send only B, so that the plain mean is exact.")
    alternate: bool | None = Field(
        None, description="Train and send B in odd rounds and A in even ones, so that the plain mean is exact."
    )
    adapters: int = Field(
        1, ge=1, le=64, description="Adapters for each layer, mixed by weights that stay at the site."
    )

    @model_validator(mode="before")
    @classmethod
    def _largest_rank(cls, given: Any) -> Any:
        if not isinstance(given, dict) or given.get("rank") is not None:
            return given
        ranks = given.get("ranks")
        is_usable = isinstance(ranks, list | tuple) and ranks and all(type(each) is int for each in ranks)
        return given | {"rank": max(ranks)} if is_usable else given  # type: ignore[arg-type]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.ranks and max(self.ranks) > (self.rank or 0):
            raise ValueError(f"a site's rank can't be above the server's; set lora.rank={max(self.ranks)}")
        if self.ranks and (self.dora or self.freeze_a or self.alternate or self.adapters > 1):
            raise ValueError("lora.ranks needs plain adapters; drop it, or drop dora, freeze_a, alternate and adapters")
        if self.dora and self.adapters > 1:
            raise ValueError("DoRA's magnitudes would depend on each site's mixing weights; set lora.adapters=1")
        if self.alternate and self.freeze_a:
            raise ValueError("lora.alternate trains A in every other round, and lora.freeze_a in none; drop one")
        if not self.rank and (given := self.model_dump(exclude_defaults=True)):
            raise ValueError(f"lora.{next(iter(given))} does nothing without lora.rank; set the rank or drop it")
        return self

    def at_rank(self, rank: int) -> Self:
        """Return the settings of adapters that hold only the first `rank` components of these, at the same scale."""
        assert self.rank
        alpha = self.alpha and self.alpha * rank / self.rank
        return self.model_copy(update={"rank": rank, "ranks": (rank,), "alpha": alpha})


class StrategyConfig(OpenSection):
    """How the server runs rounds and combines updates."""

    name: StrategyName = Field("sync", description="How rounds are run.")
    aggregate: str = Field(
        "mean", description="`mean`, `lora-svd`, a [robust rule](robustness.md), or `package.module:MyAggregator`."
    )
    nearest_neighbor_mixing: int | None = Field(
        None,
        ge=0,
        description="Before the rule, replace each update by the mean of all but this many furthest from it.",
    )
    weighting: Literal["examples", "uniform"] | None = Field(
        None, description="Weights of the mean. Unset: `examples`, as the task weighs them, or `uniform` under privacy."
    )
    optimizer: Literal["sgd", "nesterov", "adagrad", "adam", "yogi"] = Field(
        "sgd", description="The server's optimiser."
    )
    lr: float = Field(1.0, gt=0, le=1e6, description="The server's rate. Adagrad, Adam and Yogi want about 0.01.")
    momentum: float | None = Field(None, ge=0, lt=1, description="Unset: 0 for SGD, and 0.9 for Nesterov and as beta1.")
    beta2: float = Field(0.99, ge=0, lt=1, description="Adam's and Yogi's second decay.")
    eps: float = Field(1e-3, gt=0, description="What Adagrad, Adam and Yogi add to the root.")
    adam_bias_correction: bool = Field(True, description="`adam`: off, it is FedAdam as Reddi et al. (2021) give it.")
    deadline: float | None = Field(None, gt=0, description="Seconds to wait for a site's reply. Unset: no limit.")
    quorum: int | None = Field(
        None, ge=0, description="Fewest good updates that make a round. Unset: 1, or 0 with `speed.dropout`."
    )
    join_timeout: float = Field(600.0, gt=0, description="Seconds to wait for real sites to connect.")
    only_site: str | None = Field(None, description="Train this site alone, as `umbel compare` does. Unset: all.")
    concurrency: int | None = Field(None, ge=1, description="`fedbuff`: sites that train at once. Unset: all.")
    max_staleness: int | None = Field(
        None, ge=0, description="`fedbuff`: an update that is more rounds old is dropped. Unset: none is."
    )
    interval: float = Field(5.0, gt=0, description="`quafl`: least seconds from one round's contacts to the next's.")
    server_averaging: bool = Field(True, description="`quafl`: off, the server takes the plain mean of the sites.")
    site_averaging: bool = Field(True, description="`quafl`: off, a site takes the server's model.")
    damping: bool = Field(False, description="`quafl`: scale each site's progress down to the slowest site's pace.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key in self.foreign_keys(self.name):
            if getattr(self, key) != StrategyConfig.model_fields[key].default:
                raise ValueError(f"strategy.{key} does nothing with strategy.name = {self.name!r}; drop it")
        if not self.adam_bias_correction and self.optimizer != "adam":
            raise ValueError("adam_bias_correction does nothing unless strategy.optimizer = 'adam'; drop it")
        if self.momentum and self.optimizer == "adagrad":
            raise ValueError("Adagrad has no momentum; drop strategy.momentum, or take adam")
        return self

    @classmethod
    def foreign_keys(cls, name: str) -> list[str]:
        """Return the `[strategy]` keys that belong only to strategies other than `name`, and so don't apply to it."""
        return [key for owner, kind in ROUND_KINDS.items() if owner != name for key in kind.own_keys]


class LinkConfig(OpenSection):
    """The `[uplink]` or `[downlink]` section: how messages to or from the server are compressed."""

    codec: str = Field("none", description="A codec's name, or `package.module:MyCodec`.")
    error_feedback: bool | None = Field(None, description="Send later what a message lacked. Unset: the codec's way.")
    train_from_residual: Annotated[float, Field(ge=0, le=1)] | bool = Field(
        False, description="Uplink: train from the global weights plus this share of the residual. `true` is 1."
    )


class WarmStartConfig(Settings):
    """Training at the server before round 1, on examples that the task generates. It costs no privacy."""

    steps: int = Field(0, ge=0, le=10**6, description="Steps of AdamW, each on new examples. 0: no warm start.")
    lr: float = Field(1e-3, gt=0, le=1e6, description="Its learning rate.")
    batch_size: int = Field(8, ge=1, le=10**4, description="Examples in a step.")


class EvaluateConfig(Settings):
    """When and where the model is scored."""

    every: int = Field(1, ge=0, description="Rounds between evaluations. 0: only at the end.")
    central: bool = Field(True, description="Score the task's test split at the server.")
    sites: bool = Field(
        False, description="Have every site score its held-out data. Personalised algorithms do so unasked."
    )
    batch_size: int = Field(512, ge=1, le=10**9, description="Examples scored at once.")
    validation: float = Field(
        0.0, ge=0, lt=1, description="Share of the pooled training data that the server keeps for validation."
    )
    cohort: int | None = Field(
        None, ge=1, description="The most validation users, and test users, that an evaluation scores. Unset: 500."
    )
    percentiles: tuple[Annotated[int, Field(ge=0, le=100)], ...] | None = Field(
        None, description="Of each metric over those users. Unset: 10, 50 and 90."
    )
    best: str | None = Field(None, description="The metric that picks the best model, such as `val_loss`.")
    patience: int | None = Field(
        None, ge=1, description="End the run once the best round lies so many rounds back. Unset: play every round."
    )
    snapshots: tuple[PositiveInt, ...] = Field((), description="Rounds whose model is kept.")


class AdaptConfig(Settings):
    """Adapting the finished model to each site."""

    methods: tuple[Method, ...] = Field(get_args(Method), description="What `umbel adapt` tries.")
    prefer: Literal["alone", "global", Method] | None = Field(
        None, description="The model that a site keeps unless another is clearly better. Unset: the first of `methods`."
    )
    significance: float = Field(
        0.1,
        gt=0,
        le=1,
        description="The level of the test that another model must pass, shared among them. At 1 any lead is enough.",
    )
    epochs: int = Field(5, ge=1, le=10_000, description="Of each method. The best on validation data is kept.")
    lr: float | None = Field(None, gt=0, le=1e6, description="The methods' rate. Unset: a fifth of `train.lr`.")
    alone_epochs: int = Field(20, ge=1, le=10_000, description="Of training alone, which is at `train.lr`.")
    match_alone: bool = Field(
        True, description="Where training alone leads, also give the first of `methods` as many epochs at that rate."
    )
    ewc_lambda: float = Field(100.0, ge=0, description="`ewc`: the weight of the penalty.")
    fisher_examples: int = Field(200, ge=1, description="`ewc`: examples behind the Fisher diagonal.")
    distil_alpha: float = Field(0.95, ge=0, le=1, description="`distil`: the weight of the global model's scores.")
    temperature: float = Field(6.0, gt=0, description="`distil`: it softens both models' scores.")
    deadline: float | None = Field(None, gt=0, description="Seconds to wait for the sites. Unset: no limit.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.prefer not in (None, "alone", "global", *self.methods):
            raise ValueError(f"prefer = {self.prefer!r} is not among adapt.methods; add it there, or prefer another")
        return self


class FaultsConfig(OpenSection):
    """Simulated sites that send bad updates. The section's other keys are the attack's own."""

    share: float = Field(
        0.0, ge=0, le=1, description="Share of the simulated sites, picked by the seed, that are faulty."
    )
    kind: str = Field(
        "flipped", description="A [built-in attack](robustness.md#faulty-sites), or `package.module:MyAttack`."
    )
    scale: float = Field(
        10.0,
        gt=0,
        le=1e12,
        description="`scaled`, `flipped`, `random`, `ipm`: how many times too long the updates are.",
    )
    deviations: float | None = Field(None, gt=0, le=1e6, description="`alie`: the paper's z. Unset: by its rule.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.deviations and self.kind != "alie" and ":" not in self.kind:
            raise ValueError("deviations does nothing unless faults.kind = 'alie'; drop it")
        return self


class TrackingConfig(Settings):
    """The `[tracking]` section: logging a run's metrics to Weights & Biases or TensorBoard."""

    wandb: str | None = Field(None, min_length=1, description="A Weights & Biases project to log to. Unset: none.")
    wandb_entity: str | None = Field(None, description="Its team. Unset: your default.")
    upload_model: bool = Field(False, description="Upload the last model there too.")
    tensorboard: bool = Field(False, description="Write events into the run's `tensorboard/`.")


class ObserverConfig(OpenSection):
    """Names an observer, a user's class that watches a simulated run. The table's other keys are its settings."""

    name: str


class SimulationConfig(Settings):
    """The `[simulation]` section: the worker processes that run simulated sites, and options that real runs lack."""

    engine: Literal["auto", "local", "fork", "spawn", "ray"] = Field(
        "auto", description="`auto` takes Ray when a key for its workers is set. docs/speed.md has the whole rule."
    )
    address: str | None = Field(None, description="A running Ray cluster, as `HOST:PORT`. Unset: this machine.")
    workers: int | None = Field(None, ge=1, description="Of `fork`, `spawn` or `ray`. Unset: as many as fit.")
    cpus_per_worker: float = Field(1.0, gt=0, description="A Ray worker's share of the CPUs.")
    gpus_per_worker: float | None = Field(
        None, ge=0, description="0.25 puts four workers on a GPU. Unset: `train.gpus`, if there are GPUs."
    )
    observers: tuple[ObserverConfig, ...] = Field(
        (), description="[Observers](observers.md), each as `package.module:MyObserver` or as a table with a `name`."
    )
    allow_unsound: bool = Field(
        False, description="Run a combination that is refused only for its theory. Every output then says so."
    )

    @field_validator("observers", mode="before")
    @classmethod
    def _names_to_tables(cls, value: Any) -> Any:
        if not isinstance(value, list | tuple):
            return value
        return [{"name": each} if isinstance(each, str | type) else each for each in value]

    @property
    def asks_for_workers(self) -> bool:
        """Whether any setting for worker processes, such as their number or their GPUs, differs from its default."""
        return bool(self.model_dump(exclude_defaults=True, exclude={"engine", "observers", "allow_unsound"}))

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.engine in ("fork", "spawn") and (self.address or self.gpus_per_worker or self.cpus_per_worker != 1):
            raise ValueError("such a worker has one core of this machine; set only simulation.workers, or take ray")
        return self


class SpeedConfig(Settings):
    """Simulated sites' speeds. A key that takes a list has a value for each site."""

    step_time: PerSite | None = Field(None, description="Mean seconds for a local step, or a list. Unset: 1.")
    distribution: Literal["fixed", "exponential"] = Field("fixed", description="Of a step's time.")
    slow_share: float = Field(0.0, ge=0, le=1, description="Share of the sites, picked by the seed, that are slow.")
    slow_factor: float = Field(4.0, ge=1, le=1e9, description="How many times longer a slow site's step takes.")
    uplink_mbps: PerSite | None = Field(None, description="A site's megabits a second, or a list. Unset: no limit.")
    downlink_mbps: PerSite | None = Field(None, description="The same, towards the site.")
    latency: PerSite = Field(0.0, description="Seconds added to each message, or a list.")
    dropout: PerSite = Field(0.0, description="Chance that a site misses an instruction to train, or a list.")
    dropout_delay: float = Field(60.0, gt=0, le=1e9, description="Seconds until the server learns of a dropout.")

    @field_validator("step_time", "uplink_mbps", "downlink_mbps", "latency", "dropout", mode="before")
    @classmethod
    def _in_range(cls, value: Any, info: ValidationInfo) -> Any:
        low, high = {"latency": (0, 1e9), "dropout": (0, 1)}.get(info.field_name or "", (1e-6, 1e9))
        values = [] if value is None else value if isinstance(value, list | tuple) else [value]
        if any(type(each) not in (int, float) or not low <= each <= high for each in values):
            raise ValueError(f"give a number from {low:g} to {high:g}, or a list with one for each site")
        return value

    @property
    def drops(self) -> bool:
        return any(self.dropout) if isinstance(self.dropout, tuple) else self.dropout > 0


class SharedConfig(Settings):
    """The part of an experiment's settings that both the server and the sites need."""

    seed: int = Field(0, ge=0, description="Every random choice derives from it, except privacy's.")
    site_data: str | None = Field(
        None, min_length=1, description="The `[data.NAME]` that real sites read. Unset: the `[task]` of their files."
    )
    conventions: int | None = Field(
        None,
        ge=1,
        le=CONVENTIONS,
        description="Which [conventions](formats.md#conventions) the run trains by. A new run gets the newest.",
    )
    task: TaskConfig
    clients: ClientsConfig = ClientsConfig()
    train: TrainConfig = TrainConfig()
    lora: LoraConfig = LoraConfig()
    uplink: LinkConfig = LinkConfig()
    downlink: LinkConfig = LinkConfig()
    privacy: PrivacyConfig = PrivacyConfig()
    faults: FaultsConfig = FaultsConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    query: QueryConfig | None = None
    secure_aggregation: SecureAggregationConfig = SecureAggregationConfig()
    site_keys: tuple[str, ...] = Field(
        (), description="The task's keys that the experiment sets, and so each real site must set. Umbel fills it in."
    )


class Config(SharedConfig):
    """A whole experiment."""

    format: int = Field(CONFIG_FORMAT, ge=1, le=CONFIG_FORMAT, description="The version of this file's format.")
    rounds: int = Field(10, ge=1, le=10_000_000, description="Rounds to run.")
    time_limit: float | None = Field(None, gt=0, description="End after the round that takes `clock` to these seconds.")
    start_from: Path | None = Field(None, description="A safetensors file or a run folder with the first weights.")
    import_path: Path | None = Field(
        None, description="Where `module:Class` names are looked for. Unset: beside the experiment file."
    )
    from_data: tuple[str, ...] = Field(
        (), description="Under privacy, the keys whose values came from the data. Umbel fills it in."
    )
    clients: ServerClientsConfig = ServerClientsConfig()
    warm_start: WarmStartConfig = WarmStartConfig()
    strategy: StrategyConfig = StrategyConfig()
    evaluate: EvaluateConfig = EvaluateConfig()
    adapt: AdaptConfig = AdaptConfig()
    tracking: TrackingConfig = TrackingConfig()
    simulation: SimulationConfig = SimulationConfig()
    speed: SpeedConfig = SpeedConfig()

    @field_validator("format")
    @classmethod
    def _in_newest_format(cls, _: int) -> int:
        """Replace an experiment file's format number with the newest, since a new run always takes today's defaults."""
        return CONFIG_FORMAT

    @property
    def round_kind(self) -> RoundKind:
        return ROUND_KINDS[self.strategy.name]

    @model_validator(mode="after")
    def _check(self) -> Self:
        evaluate = self.evaluate
        validates = evaluate.validation or self.clients.validation_users or (evaluate.sites and self.clients.holdout)
        if evaluate.patience and not (validates or evaluate.best):
            raise ValueError("evaluate.patience would stop on the test data; set evaluate.validation=0.1")
        if evaluate.patience and not evaluate.every:
            raise ValueError("evaluate.patience needs evaluations along the way; set evaluate.every=1")
        return self

    @property
    def timed(self) -> bool:
        """Whether a simulation keeps simulated time, as it does if training is asynchronous or `[speed]` is set."""
        return not self.round_kind.synchronous or self.speed.table() != SpeedConfig().table()

    @property
    def sites_at_once(self) -> int:
        """The most sites that train at the same time."""
        overlapping = self.round_kind.overlapping
        return (self.strategy.concurrency or self.clients.taking_part) if overlapping else self.clients.cohort


class Plan(SharedConfig):
    """The settings of a run that the server sends each site. They hold no file path, and a site distrusts them."""

    run: Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
    strategy: StrategyName
    weighting: Literal["examples", "uniform"]
    validation: float = Field(ge=0, lt=1)
    evaluation_batch_size: int = Field(ge=1)
    external: bool | None = None  # whether the sites only score, on all their data, a model that others have trained
    format: int = Field(PLAN_FORMAT, ge=PLAN_FORMAT, le=PLAN_FORMAT)

    @property
    def round_kind(self) -> RoundKind:
        return ROUND_KINDS[self.strategy]
