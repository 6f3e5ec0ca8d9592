"""What a site decides for itself: its own file, and the policy in it."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from umbel.common.config.overrides import anchor_paths
from umbel.common.config.schema import DEVICE_PATTERN, Config
from umbel.common.config.settings import Settings, parse, read_toml
from umbel.common.storage.files import safe_name
from umbel.common.storage.migrations.sites import upgrade_site_file
from umbel.privacy.config import Unit
from umbel.privacy.ledger import Void
from umbel.tasks import TASKS

SITE_FORMAT = 2
IDENTITY_NAME = "identity.key"
Figure = Literal["examples", "loss", "cosine", "evaluation", "adaptation", "statistics"]
_STRICT_KEYS = (
    "reply_seconds",
    "load_seconds",
    "max_providers",
    "max_examples",
    "max_steps",
    "max_batch_size",
    "max_releases",
)


class Policy(Settings):
    """The `[policy]` of a site.toml: which runs the site joins, and what may leave it. No server can override it."""

    unit: Unit | None = Field(
        None, description="The weakest privacy that is accepted. Until it is set, the site joins no new run."
    )
    epsilon: float | None = Field(
        None,
        gt=0,
        description="The total over all runs, which a strict unit needs. At `client` it needs `secure_aggregation`.",
    )
    delta: float = Field(1e-5, gt=0, lt=1, description="The delta at which the total is held.")
    min_noise_multiplier: float = Field(0.0, ge=0, description="The least noise that is accepted.")
    figures: tuple[Figure, ...] | None = Field(
        None,
        description="What else may leave. Unset: all; for `client` the first three; if strict or with a total, none.",
    )
    approval: bool | None = Field(
        None, description="Join a study only after `umbel site --approve`. Unset: on unless the site adds the noise."
    )
    stored_runs_only: bool = Field(False, description="Finish the runs that the site holds, and join no new one.")
    share_own_model: bool = Field(
        False, description="Let a model that this site trains alone, as in `umbel compare`, be scored at other sites."
    )
    min_cell_size: int = Field(
        5, ge=1, description="The fewest patients behind a statistic, a category or a score that leaves."
    )
    max_coefficients_per_patient: float = Field(
        0.33, gt=0, description="The site declines an exact regression with more coefficients for each of its patients."
    )
    clear_histograms: bool = Field(
        False, description="Send the histograms of [trees](trees.md#at-real-sites) outside a secure sum with a roster."
    )
    max_tree_depth: int = Field(4, ge=0, description="The most `task.trees.depth` that is accepted. 0 refuses trees.")
    max_tree_rounds: int = Field(500, ge=1, description="The most rounds of histograms that one run of trees may take.")
    holdout: float | None = Field(None, ge=0, lt=1, description="The only `clients.holdout` that is accepted.")
    reply_seconds: float | None = Field(
        None, gt=0, le=1e6, description="Strict: the work on the data for an update always takes this long."
    )
    load_seconds: float | None = Field(
        None, gt=0, le=1e6, description="Strict: the same for loading the data. Unset: `reply_seconds`."
    )
    max_providers: int | None = Field(
        None, ge=1, le=10**9, description="A public bound on the site's providers. Each plan is then timed first."
    )
    max_examples: int | None = Field(None, ge=1, le=10**9, description="The same for its examples.")
    max_steps: int | None = Field(None, ge=1, description="Strict: the most `train.steps` that are accepted.")
    max_batch_size: int | None = Field(None, ge=1, description="Strict: the same for `train.batch_size`.")
    max_releases: int | None = Field(None, ge=1, description="Strict: the most updates over all runs.")
    secure_aggregation: bool = Field(False, description="Send no update in the clear. It needs `roster_path`.")
    roster_path: Path | None = Field(None, description="The `roster.toml` with the only peers that this site takes.")
    min_peers: int | None = Field(None, ge=1, description="The fewest other sites in any sum that this one is in.")
    revealed_peers: tuple[str, ...] = Field(
        (), description="Peers whose operators agree that studies with and without them may reveal their sums."
    )
    colluders: int | None = Field(
        None, ge=0, description="Peers that may be on the server's side. Unset: under a third of the roster, or one."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.stored_runs_only:  # a stored run goes on under the policy that it began with
            self._require_whole()
        if self.epsilon and not (self.strict or (self.demands_privacy and self.secure_aggregation)):
            raise ValueError(
                "a site can hold a total epsilon only for noise that it adds itself; set unit = 'provider' or "
                "'example', or unit = 'client' with secure_aggregation = true"
            )
        if self.min_peers and not self.secure_aggregation:
            raise ValueError("min_peers does nothing while a server can ask for clear updates; set secure_aggregation")
        if self.min_noise_multiplier and not self.demands_privacy:
            raise ValueError("min_noise_multiplier needs a unit; set unit = 'client' or 'provider'")
        for key in _STRICT_KEYS:
            if getattr(self, key) and not self.strict:
                raise ValueError(f"{key} is for a strict site; set unit = 'provider' or 'example'")
        if self.max_providers and self.unit == "example":
            raise ValueError("max_providers doesn't bound the work on examples; set max_examples")
        if (self.max_units or self.load_seconds) and not self.reply_seconds:
            raise ValueError("max_providers, max_examples and load_seconds do nothing without reply_seconds; set it")
        return self

    def _require_whole(self) -> None:
        """Reject a policy that sets half of a protection, such as secure aggregation without a roster of site keys."""
        if self.strict and self.epsilon is None:
            raise ValueError(
                f"unit = {self.unit!r} alone lets a coordinator ask for next to no noise; set epsilon, such as 8.0"
            )
        if self.secure_aggregation and not self.roster_path:
            raise ValueError("without a roster a coordinator can invent the peers of a secure sum; set roster_path")
        if self.roster_path and not self.secure_aggregation:
            raise ValueError(
                "roster_path alone lets a coordinator ask for clear updates; set secure_aggregation = true"
            )

    @property
    def least_unit(self) -> Unit:
        """The weakest unit of differential privacy that the site accepts in a run, or "none" if it demands none."""
        return self.unit or "none"

    @property
    def demands_privacy(self) -> bool:
        return self.least_unit != "none"

    @property
    def needs_approval(self) -> bool:
        """Whether each study waits for the operator. It does by default wherever updates leave without noise."""
        pays_for_updates = self.strict or self.epsilon is not None
        return (self.unit is not None and not pays_for_updates) if self.approval is None else self.approval

    @property
    def why_closed(self) -> str:
        """Why the site joins no new run, or "" if it does."""
        if self.unit is None:
            return "policy.unit: this site joins no new run until its operator has chosen a policy in its site.toml"
        if self.stored_runs_only:
            return (
                "policy.unit: this site only finishes the runs that it holds. To join a new one, its operator chooses "
                "a policy, and sets format = 2 in a site.toml that has format = 1 or else drops stored_runs_only"
            )
        return ""

    @property
    def strict(self) -> bool:
        """Whether the site demands provider- or example-level privacy, for which it adds and accounts the noise."""
        return self.unit in ("provider", "example")

    @property
    def demands_providers(self) -> bool:
        return self.unit == "provider"

    @property
    def max_units(self) -> int | None:
        """A public upper bound on the site's providers or examples. `max_examples` bounds the providers too."""
        return self.max_providers or self.max_examples

    @property
    def bounds_time(self) -> bool:
        """Whether the policy hides data-dependent timing: it fixes the reply time, and caps the data that must fit."""
        return bool(self.reply_seconds and self.max_units)

    def seconds(self, limit: Void) -> float | None:
        """Return the fixed time that the policy sets for loading data or for a reply, or None if it sets none.

        `limit` is `LOAD_OVERRUN` for loading, which takes the reply's time unless it has its own.
        """
        return (self.load_seconds if limit is Void.LOAD_OVERRUN else None) or self.reply_seconds

    def warnings(self) -> list[str]:
        """Return the ways in which a policy that sounds strict promises less than it seems to."""
        found = {
            f"Without policy.reply_seconds and policy.max_{self.unit}s, the timing of this site's replies can show "
            f"which {self.unit}s it holds and samples. Without the first, its ledger takes no credit for "
            "sampling.": not self.bounds_time,
            "policy.figures lists evaluation, which voids the guarantee for anyone with a record in the test split.": (
                self.allows("evaluation")
            ),
            "policy.figures lists adaptation, but its scores come from the training data without noise, so they stay "
            "at this site.": "adaptation" in (self.figures or ()),
        }
        warnings = [warning for warning, applies in found.items() if applies and self.strict]
        if self.epsilon and not self.strict and self.figures:
            warnings.append("What policy.figures lists leaves without noise, and policy.epsilon doesn't cover it.")
        return warnings

    def allows(self, figure: Figure) -> bool:
        """Return whether the policy lets the site send this kind of statistic, such as its loss or example count."""
        if self.strict and figure != "evaluation":
            return False
        if self.figures is not None:
            return figure in self.figures
        if self.epsilon:  # no figure is charged to the total
            return False
        return not self.demands_privacy or figure in ("examples", "loss", "cosine")


# For sites that all belong to the experiment's author, and so have nothing to keep from the coordinator.
TRIAL_POLICY = Policy(unit="none", approval=False, min_cell_size=1, share_own_model=True, clear_histograms=True)


class Allowed(Settings):
    """What the server's plan may make this site import or load."""

    tasks: tuple[str, ...] = Field(("image",), description="Task names, and `module:Class` names.")
    codecs: tuple[str, ...] = Field((), description="`module:Class` names. Built-in codecs are always allowed.")
    algorithms: tuple[str, ...] = Field((), description="`module:Class` names. Built-in algorithms are always allowed.")
    queries: tuple[str, ...] = Field((), description="`module:Class` names of users' own queries.")
    attacks: tuple[str, ...] = Field((), description="With `pooled`: `module:Class` names of simulated attacks.")
    unsound: bool = Field(
        False, description="With `pooled`: take a plan that only theory rules out. A simulation sets it."
    )
    partitions: tuple[str, ...] = Field((), description="With `pooled`: `module:function` names of partitions.")
    pretrained: tuple[str, ...] = Field((), description="Names or folders of pretrained models.")


class Connection(Settings):
    """How the site reaches the coordinator."""

    address: str = Field(description="The coordinator's Fleet API, as `HOST:PORT`.")
    transport: Literal["grpc", "https"] = Field(
        "grpc", description="What the coordinator speaks. `grpc` needs Flower 1.39, and `https` a later one."
    )
    ca_path: Path | None = Field(None, description="The federation's CA certificate.")
    key_path: Path | None = Field(None, description="This site's private key.")


class RuntimeSettings(Settings):
    """The settings of a process that runs one or more sites: state folder, device, data, allowed code and policy."""

    state_path: Path = Field(description="The folder for residuals, stored replies and the privacy ledger.")
    device: str | None = Field(None, pattern=DEVICE_PATTERN, description="Unset: the experiment's `train.device`.")
    lora_rank: int | None = Field(
        None, ge=1, le=1024, description="The site's own rank in a run with `lora.ranks`. Unset: the run's `lora.rank`."
    )
    task: dict[str, Any] = Field(
        {}, description="`path` and the task's other site keys. Any further key is one that the experiment must match."
    )
    data: dict[str, dict[str, Any]] = Field(
        {}, description="Further data sets by name. Each has the keys of `task`, and `task` for the one that reads it."
    )
    pooled: bool = Field(False, description="The data is every site's, and this one takes its share. For trials.")
    partition_path: Path | None = Field(None, description="With `pooled`: the file of a saved partition.")
    import_path: Path | None = Field(None, description="A folder with the site's own modules.")
    provisioned_identity_path: Path | None = Field(
        None, description="The identity key that `umbel provision` made. Unset: `identity.key`, beside this file."
    )
    allow: Allowed = Allowed()
    policy: Policy = Policy()

    @model_validator(mode="after")
    def _check_data(self) -> Self:
        for name, keys in self.data.items():
            if "task" in keys and keys["task"] not in self.allow.tasks:
                raise ValueError(f"data.{name}.task is {keys['task']!r}; list it in allow.tasks")
        return self

    def with_data(self, name: str) -> Self:
        """Return a copy in which `task` has the keys of the site's `[data.NAME]` section with this name."""
        keys = dict(self.data[name])
        reader = keys.pop("task", None)
        tasks = tuple(task for task in self.allow.tasks if reader in (None, task))
        return self.model_copy(update={"task": keys, "allow": self.allow.model_copy(update={"tasks": tasks})})

    def ledger_path(self, site: str) -> Path:
        """Return the privacy ledger's file. A real site has one whatever its name, and simulated sites one each."""
        return self.state_path / (f"ledger-{safe_name(site)}.jsonl" if self.pooled else "ledger.jsonl")


class SiteSettings(RuntimeSettings):
    """The contents of a real site's `site.toml`."""

    format: int = Field(SITE_FORMAT, ge=SITE_FORMAT, le=SITE_FORMAT, description="The version of this file's format.")
    name: str = Field(min_length=1, max_length=100, description="The name that the site's key is registered under.")
    witness_path: Path | None = Field(
        None,
        description="A copy of the ledger's head, outside the state folder. Unset: `site.witness`, beside this file.",
    )
    prune_after_days: float | None = Field(
        None, gt=0, description="Delete a run's state once it has been idle for so long. Unset: keep it."
    )
    connection: Connection | None = None


def pooled_settings(config: Config, state: Path) -> RuntimeSettings:
    """Return the settings of a simulation's sites, which allow all the code that the experiment names."""
    task = TASKS.build(config.task, section="task")
    allow = Allowed(
        tasks=(config.task.name,),
        algorithms=(config.algorithm.name,),
        queries=(config.query.name,) if config.query else (),
        attacks=(config.faults.kind,),
        unsound=config.simulation.allow_unsound,
        partitions=(config.clients.partition,) if config.clients.has_own_partition else (),
        codecs=(config.uplink.codec, config.downlink.codec),
        pretrained=tuple(filter(None, (getattr(task, key) for key in task.pretrained_keys))),
    )
    own = {key: value for key, value in config.task.options.items() if key in task.own_keys()}
    return RuntimeSettings(
        state_path=state,
        task=own,
        pooled=True,
        import_path=config.import_path,
        partition_path=config.clients.path,
        allow=allow,
        policy=TRIAL_POLICY,
    )


def read_site_file(path: Path) -> SiteSettings:
    """Read and check a site.toml of any format. Its relative paths count from the file's folder."""
    defaults = {
        "state_path": "state",
        "witness_path": f"{path.stem}.witness",
        "provisioned_identity_path": IDENTITY_NAME,
    }
    return parse(SiteSettings, anchor_paths(defaults | upgrade_site_file(read_toml(path)), path.parent))
