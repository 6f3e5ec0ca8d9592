"""Which choices combine. Each part declares what it needs, and this is the one place that compares them."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Protocol, Self

from umbel.algorithms import ALGORITHMS
from umbel.algorithms.checked import CheckedAlgorithm
from umbel.common.codecs import CODECS, Codec, LinearCodec
from umbel.common.config.schema import Config, Plan, TrainConfig
from umbel.common.errors import UsageError
from umbel.common.model.layout import Layout
from umbel.privacy.base import Privacy
from umbel.privacy.secure_sum.scales import least_rotated_bits
from umbel.privacy.secure_sum.thresholds import LEAST_SITES, MAX_SITES, Thresholds
from umbel.privacy.units import privacy_of
from umbel.privacy.units.correlated import CorrelatedPrivacy, limits_of

# The keys of `[train]` that each of a script's own parts takes the place of.
_REPLACED_KEYS = {
    "build_optimizer": "optimizer momentum weight_decay",
    "build_scheduler": "schedule warmup_steps",
    "build_loader": "",
    "fit": (
        "optimizer momentum weight_decay steps accumulate workers warmup_steps keep_optimizer clip_grad_norm proximal "
        "precision gpus"
    ),
}


class AggregatorTraits(Protocol):
    """What an aggregator declares."""

    @property
    def linear(self) -> bool: ...

    @property
    def refactors(self) -> bool: ...

    @property
    def fewest_updates(self) -> int: ...


@dataclass(frozen=True)
class Choices:
    """The parts of a run that both ends build."""

    config: Config | Plan
    algorithm: CheckedAlgorithm
    privacy: Privacy
    uplink: Codec
    downlink: Codec

    @classmethod
    def of(cls, config: Config | Plan) -> Self:
        return cls(
            config,
            CheckedAlgorithm(ALGORITHMS.build(config.algorithm, section="algorithm"), config.seed),
            privacy_of(config),
            CODECS.build(config.uplink, section="uplink"),
            CODECS.build(config.downlink, section="downlink"),
        )


def check_sites(choices: Choices, *, continuous_inputs: bool, overridden_hooks: Collection[str]) -> None:
    """Refuse what is unsound at a site. Sites check this too, since they can't trust the server to.

    `overridden_hooks` names the methods of `ScriptTask` that the task writes.
    """
    _check_secure_sum(choices)
    _check_script(choices, overridden_hooks)
    _check_codecs(choices, continuous_inputs)
    _check_rounds(choices)
    _check_privacy(choices)
    _check_algorithm(choices)
    _refuse_if(
        choices.config.clients.stratify and choices.privacy.hides_part_of_site,
        "A share that keeps the classes' balance would make one private unit's place depend on the others.",
        "to unset clients.stratify",
    )
    if choices.privacy.noises_steps:
        _check_noised_steps(choices, overridden_hooks)


def check_server(config: Config, choices: Choices, aggregator: AggregatorTraits) -> None:
    """Refuse what is unsound at the server."""
    strategy = config.strategy
    kind = config.round_kind
    privacy = choices.privacy
    algorithm = choices.algorithm
    plain_step = {"optimizer": "sgd", "lr": 1.0, "momentum": 0}
    plain_mean = {"aggregate": "mean", "weighting": "uniform", "nearest_neighbor_mixing": 0}
    for key, value in (plain_mean | plain_step).items():
        _refuse_if(
            kind.exchanges_models and getattr(strategy, key) not in (value, None),
            f"{kind.title}'s own rule keeps the mean of all the models, and strategy.{key} would change that rule.",
            f"strategy.{key}={value}, or strategy.name=fedbuff",
        )
    for key, value in plain_step.items():
        _refuse_if(
            algorithm.algorithm.fixed_server_rule and getattr(strategy, key) not in (value, None),
            f"{algorithm.name} has a rule of its own for the server's step, and strategy.{key} would change it.",
            f"strategy.{key}={value}",
        )
    rule = f"strategy.aggregate = {strategy.aggregate!r}"
    if config.secure_aggregation.enabled:
        _check_secure_server(config, choices)
    _refuse_if(
        aggregator.refactors and (not config.lora.rank or config.lora.freeze_a),
        f"{rule} needs adapters of which both factors train. With a frozen A, or none, the mean is exact.",
        "strategy.aggregate=mean",
    )
    _refuse_if(
        aggregator.refactors and kind.overlapping,
        f"{rule} gives the factors a new basis in each round, and {kind.title}'s late updates are in an old one.",
        "strategy.aggregate=mean, or strategy.name=sync",
    )
    other_rules = {
        rule: ("strategy.aggregate=mean", not aggregator.linear),
        "strategy.nearest_neighbor_mixing": ("to unset that key", bool(strategy.nearest_neighbor_mixing)),
    }
    for other, (remedy, chosen) in other_rules.items():
        _refuse_if(
            chosen and privacy.noise_at_server,
            f"Client-level noise is sized for a sum, and one site can move {other} further than that.",
            f"{remedy}, or privacy.unit=provider",
        )
        _refuse_if(
            chosen and algorithm.reads_updates,
            f"{algorithm.name} rests on plain means of what the sites send, which would bypass {other}.",
            remedy,
        )
    _refuse_if(
        privacy.noise_at_server and strategy.quorum is not None,
        "strategy.quorum would reveal how many sites were sampled, which client-level privacy keeps secret.",
        "strategy.quorum= (unset)",
    )
    _refuse_if(
        privacy.adds_noise and strategy.weighting == "examples",
        "strategy.weighting = 'examples' uses counts of private data, and gives one unit more weight than its clip.",
        "strategy.weighting=uniform",
    )
    _refuse_if(
        strategy.only_site is not None
        and (privacy.noise_at_server or config.secure_aggregation.enabled or not kind.synchronous),
        "A site trains alone only in synchronous rounds, in which the server may see and publish its update.",
        "a run without secure aggregation or client-level privacy, with strategy.name=sync",
    )
    cohort = config.clients.cohort
    _refuse_if(
        (strategy.quorum or 1) > cohort,
        f"strategy.quorum = {strategy.quorum} can't be met by {cohort} sites a round.",
        f"strategy.quorum={cohort}",
    )
    _refuse_if(
        aggregator.fewest_updates > cohort,
        f"{rule} needs {aggregator.fewest_updates} updates with these settings, and a round has {cohort}.",
        "a lower strategy.faulty, or strategy.aggregate=median",
    )
    _refuse_if(
        (strategy.nearest_neighbor_mixing or 0) >= cohort,
        f"strategy.nearest_neighbor_mixing = {strategy.nearest_neighbor_mixing} leaves out all {cohort} updates.",
        f"strategy.nearest_neighbor_mixing={(cohort - 1) // 2}",
    )


def check_model(choices: Choices, layout: Layout) -> None:
    """Refuse what is unsound for a model with these tensors."""
    _refuse_if(
        bool(layout.site_only) and (choices.uplink.synthetic or choices.downlink.synthetic),
        "A synthetic codec needs the same model at both ends, and this run keeps weights at the site.",
        "uplink.codec=lowrank",
    )
    _refuse_if(
        bool(layout.site_only) and choices.privacy.hides_part_of_site,
        "Weights that stay at the site would carry one unit's data past the clipping and noise.",
        "privacy.unit=client",
    )


def _check_codecs(choices: Choices, continuous_inputs: bool) -> None:
    config = choices.config
    kind = config.round_kind
    for section in ("uplink", "downlink"):
        link = getattr(config, section)
        codec = getattr(choices, section)
        chosen = f"{section}.codec = {link.codec!r}"
        _refuse_if(
            codec.synthetic and not continuous_inputs,
            f"{chosen} optimises synthetic inputs, and this task's inputs are not continuous.",
            f"{section}.codec=lowrank",
        )
        _refuse_if(
            codec.keyed and not kind.exchanges_models,
            f"{chosen} carries whole models between ends that each keep one, as in QuAFL.",
            f"{section}.codec=qsgd",
        )
        _refuse_if(
            kind.exchanges_models and ((codec.lossy and not codec.keyed) or codec.keeps_state),
            f"{kind.title} sends whole models, and {chosen} is made for small updates.",
            f"{section}.codec=lattice",
        )
        _refuse_if(
            codec.keyed and codec.feeds_back(link),
            f"{chosen} carries whole models, so no error builds up to feed back.",
            f"{section}.error_feedback=false",
        )
    _refuse_if(
        choices.downlink.reads_data,
        f"downlink.codec = {config.downlink.codec!r} needs training data, and the server has none.",
        "downlink.codec=3sfc",
    )
    _refuse_if(
        bool(config.downlink.train_from_residual),
        "downlink.train_from_residual means nothing, since the server doesn't train.",
        "uplink.train_from_residual=true",
    )
    _refuse_if(
        bool(config.uplink.train_from_residual) and not choices.uplink.feeds_back(config.uplink),
        "uplink.train_from_residual needs a residual, and without error feedback on a lossy codec there is none.",
        "uplink.train_from_residual=false",
    )


def _check_secure_sum(choices: Choices) -> None:
    config = choices.config
    privacy = choices.privacy
    secure = config.secure_aggregation
    for section, summed in (("uplink", secure.enabled), ("downlink", False)):
        codec = getattr(choices, section)
        _refuse_if(
            isinstance(codec, LinearCodec) and codec.needs_secure_sum and not summed,
            f"{section}.codec = {getattr(config, section).codec!r} is made for updates in a secure sum.",
            f"{section}.codec=lowrank" + ", or secure_aggregation.enabled=true" * (section == "uplink"),
        )
    _refuse_if(
        privacy.shares_noise and not secure.enabled,
        "With distributed noise only the sum is private, so the server must see no site's own update.",
        "secure_aggregation.enabled=true",
    )
    if not secure.enabled:
        return
    _refuse_if(
        not config.round_kind.synchronous,
        f"Masks cancel only among sites that start and end together, and under {config.round_kind.title} they don't.",
        "strategy.name=sync",
    )
    _refuse_if(
        not isinstance(choices.uplink, LinearCodec) or choices.uplink.keeps_state,
        f"uplink.codec = {config.uplink.codec!r} is not one linear map for all sites, so a secure sum of its messages "
        "would mean nothing.",
        "uplink.codec=shared-lowrank, random-k or rotation, or a subclass of umbel.LinearCodec",
    )
    _refuse_if(
        privacy.noise_at_server,
        "Noise at the server needs each update in the clear, to clip it, and secure aggregation hides them.",
        "privacy.noise=distributed",
    )
    _refuse_if(
        config.faults.colluding,
        f"With faults.kind = {config.faults.kind!r} sites need the honest updates, which secure aggregation hides.",
        "faults.kind=flipped",
    )
    if privacy.shares_noise:
        _check_distributed_noise(choices)


def _check_distributed_noise(choices: Choices) -> None:
    config = choices.config
    algorithm = choices.algorithm
    _refuse_if(
        algorithm.keeps_client_state or algorithm.updates_client or algorithm.reads_updates,
        f"{algorithm.name} builds on each site's own update, and with distributed noise only the sum is private.",
        "algorithm.name=fedavg, or privacy.unit=provider with privacy.noise=independent",
    )
    _refuse_if(
        choices.uplink.feeds_back(config.uplink),
        "With distributed noise a site's own update isn't private, so no residual of it may be sent later.",
        "uplink.error_feedback=false",
    )
    _refuse_if(
        config.secure_aggregation.bits is not None,
        "With distributed noise the sum's width follows from the noise, and secure_aggregation.bits could wrap it.",
        "secure_aggregation.bits= (unset)",
    )
    _refuse_if(
        config.privacy.accountant != "rdp",
        "The PLD accountant is not proven for the discrete Gaussian of distributed noise.",
        "privacy.accountant=rdp",
    )
    _refuse_if(
        config.faults.share > 0 and not config.faults.flips_labels,
        f"faults.kind = {config.faults.kind!r} spoils an update, and with distributed noise a site makes none alone.",
        "faults.kind=label-flip",
    )


def _check_secure_server(config: Config, choices: Choices) -> None:
    strategy = config.strategy
    for key, plain in (("aggregate", "mean"), ("nearest_neighbor_mixing", None)):
        _refuse_if(
            (getattr(strategy, key) or None) != plain,
            f"strategy.{key} = {getattr(strategy, key)!r} needs each update, and secure aggregation gives only a sum.",
            f"strategy.{key}={plain or ' (unset)'}",
        )
    limits = Thresholds.of(config)
    flaw = limits.flaw()
    remedy = f"secure_aggregation.threshold={min(limits.sites, limits.least_threshold())}"
    if limits.least_threshold() > limits.sites:
        remedy = "fewer secure_aggregation.colluders"
    if not LEAST_SITES <= limits.sites <= MAX_SITES:
        remedy = "clients.count=3, with all in each round" if limits.sites < LEAST_SITES else "clients.per_round=100"
    _refuse_if(bool(flaw), f"{flaw.capitalize()}.", remedy)
    least = least_rotated_bits(limits.sites) + (0 if choices.uplink.lossy else 4)
    _refuse_if(
        (config.secure_aggregation.bits or least) < least,
        f"At {config.secure_aggregation.bits} bits, the rounding at {limits.sites} sites would drown their sum.",
        f"secure_aggregation.bits={least}" + ", or uplink.codec=rotation" * (not choices.uplink.lossy),
    )
    _refuse_if(
        choices.algorithm.algorithm.coupled_state
        and strategy.weighting == "examples"
        and limits.sites < config.clients.taking_part,
        f"{choices.algorithm.name} needs the count of all sites' examples, which no secure sum over some sites gives.",
        "strategy.weighting=uniform",
    )


def _check_rounds(choices: Choices) -> None:
    config = choices.config
    kind = config.round_kind
    _refuse_if(
        kind.exchanges_models and choices.privacy.adds_noise,
        f"Under {kind.title} a site sends its own model, which no clipping bounds and no noise covers.",
        "strategy.name=fedbuff with privacy.unit=provider",
    )
    _refuse_if(
        kind.exchanges_models and not config.train.steps,
        f"Under {kind.title} a site trains for up to a number of steps between contacts, not for epochs.",
        "train.steps=10",
    )
    _refuse_if(
        kind.exchanges_models and config.faults.share > 0,
        f"A faulty site spoils its update, and under {kind.title} a site sends none.",
        "strategy.name=fedbuff",
    )
    _refuse_if(
        not kind.synchronous and choices.privacy.noise_at_server,
        f"Client-level privacy needs a secret random sample, and {kind.title} takes whichever sites are quickest.",
        "privacy.unit=provider, or strategy.name=sync",
    )


def _check_privacy(choices: Choices) -> None:
    config = choices.config
    privacy = choices.privacy
    _refuse_if(
        privacy.adds_noise and choices.uplink.reads_data,
        f"uplink.codec = {config.uplink.codec!r} builds its message from raw data, past the clipping and noise.",
        "uplink.codec=3sfc",
    )
    _refuse_if(
        privacy.needs_providers and config.train.keep_optimizer,
        "train.keep_optimizer would carry one provider's gradients into another's update.",
        "train.keep_optimizer=false",
    )
    _refuse_if(
        privacy.noise_at_server and config.faults.colluding,
        f"With faults.kind = {config.faults.kind!r} one honest site moves the faulty ones' updates too, and "
        "client-level noise is sized for one update.",
        "faults.kind=flipped, or privacy.unit=provider",
    )
    if config.privacy.clip_quantile:
        _refuse_if(
            config.privacy.noise != "independent",
            f"privacy.clip_quantile adds a count to each release, which {config.privacy.noise} noise doesn't cover.",
            "privacy.clip_quantile= (unset), or privacy.noise=independent",
        )
        _refuse_if(
            config.privacy.project,
            "privacy.clip_quantile needs each norm from before any clipping, and privacy.project clips at every step.",
            "privacy.project=false",
        )
    if isinstance(privacy, CorrelatedPrivacy):
        separation = limits_of(config).separation
        _refuse_if(
            not 2 <= separation <= config.clients.taking_part // config.clients.cohort,
            "Correlated noise needs each site to rest between its turns, and there are too few sites for such a rota.",
            f"clients.per_round={max(1, config.clients.taking_part // max(2, separation))}, or privacy.noise=independent",
        )


def _check_noised_steps(choices: Choices, overridden_hooks: Collection[str]) -> None:
    train = choices.config.train
    algorithm = choices.algorithm
    _refuse_if(
        not train.steps,
        "Example-level privacy pays for a public number of steps, and an epoch's would tell the size of a site's data.",
        "train.steps=10",
    )
    for key, plain in (("accumulate", 1), ("workers", 0), ("gpus", 1)):
        _refuse_if(
            getattr(train, key) != plain,
            f"Example-level privacy draws and splits each step's sample by itself, so train.{key} would do nothing.",
            f"train.{key}={plain}",
        )
    _refuse_if(
        train.precision == "float16",
        "With float16 the loss scale follows the data, so one example could change another's gradient.",
        "train.precision=bfloat16",
    )
    for part in sorted({"build_loader", "fit"} & set(overridden_hooks)):
        _refuse_if(
            True,
            f"Example-level privacy must draw each batch and see each example's gradient, and the task writes {part}.",
            "Task.batch and Task.loss in its place, or privacy.unit=provider",
        )
    _refuse_if(
        algorithm.has_phases or algorithm.algorithm.repeats_batch,
        f"{algorithm.name} takes more gradients than the one for each step that example-level privacy pays for.",
        "algorithm.name=fedavg",
    )


def _check_algorithm(choices: Choices) -> None:
    config = choices.config
    kind = config.round_kind
    train = config.train
    checked = choices.algorithm
    name = checked.name
    algorithm = checked.algorithm
    _refuse_if(
        not kind.synchronous and checked.acts_at_server,
        f"{name}'s rule at the server needs updates from one model, and {kind.title} mixes older ones in.",
        "strategy.name=sync",
    )
    _refuse_if(
        kind.exchanges_models and checked.needs_rounds,
        f"{name} needs whole rounds at a site, and under {kind.title} a contact can come after any step.",
        "strategy.name=fedbuff",
    )
    _refuse_if(
        choices.privacy.noise_at_server and checked.reads_updates,
        f"{name}'s server takes more from the sites than their noised sum, which is all that client-level privacy "
        "covers.",
        "privacy.unit=provider" if all(part.from_steps for part in algorithm.uplink.values()) else "privacy.unit=none",
    )
    for key, part in algorithm.uplink.items() if "parts" not in choices.privacy.leaves_site else ():
        _refuse_if(
            not part.from_steps, f"{name}'s part {key!r} would leave a site without noise.", "algorithm.name=fedavg"
        )
        _refuse_if(
            not train.steps,
            f"With epochs, {name}'s part {key!r} would tell the size of a site's data.",
            "train.steps=10",
        )
    _refuse_if(
        algorithm.coupled_state and choices.uplink.feeds_back(config.uplink),
        f"{name}'s state already makes up for what a codec leaves out, and with error feedback too it diverges.",
        "uplink.error_feedback=false",
    )
    _refuse_if(
        algorithm.uses_distance and train.optimizer != "sgd",
        f"{name} needs to know how far a gradient moves a weight, and for {train.optimizer} there is no such number.",
        "train.optimizer=sgd",
    )
    _refuse_if(
        algorithm.uses_distance and train.keep_optimizer and bool(train.momentum),
        f"{name} needs to know how far a gradient moves a weight, and a kept velocity hides that.",
        "train.keep_optimizer=false",
    )
    _refuse_if(
        algorithm.has_proximal_term and train.proximal > 0,
        f"{name} has a proximal term of its own, and train.proximal would add a second.",
        "train.proximal=0",
    )


def _check_script(choices: Choices, overridden_hooks: Collection[str]) -> None:
    config = choices.config
    checked = choices.algorithm
    _refuse_if(
        "fit" in overridden_hooks and config.round_kind.exchanges_models,
        f"Under {config.round_kind.title} a contact can come after any step, and the task's fit has no steps.",
        "strategy.name=fedbuff",
    )
    for part in sorted(overridden_hooks):
        for key in _REPLACED_KEYS[part].split():
            default = TrainConfig.model_fields[key].default
            _refuse_if(
                getattr(config.train, key) != default,
                f"The task writes {part}, so train.{key} would do nothing.",
                f"train.{key}={str(default).lower()}" if default is not None else f"train.{key}= (unset)",
            )
    _refuse_if(
        "build_scheduler" in overridden_hooks and "build_optimizer" not in overridden_hooks,
        "The task writes build_scheduler, which needs an optimiser of the task's own.",
        "to write build_optimizer too, or train.schedule",
    )
    _refuse_if(
        "build_scheduler" in overridden_hooks and checked.has_phases,
        f"{checked.name} trains in phases, and the task's scheduler counts one line of steps.",
        "train.schedule in its place",
    )
    _refuse_if(
        checked.algorithm.uses_distance and ("build_optimizer" in overridden_hooks or "fit" in overridden_hooks),
        f"{checked.name} needs to know how far a gradient moves a weight, and the task's own optimiser hides that.",
        "train.optimizer=sgd in its place, or algorithm.name=fedavg",
    )
    _refuse_if(
        config.faults.flips_labels and ("build_loader" in overridden_hooks or "fit" in overridden_hooks),
        "faults.kind = 'label-flip' changes Umbel's batches, and the task makes its own.",
        "faults.kind=flipped",
    )
    if "fit" not in overridden_hooks:
        return
    _refuse_if(
        checked.changes_steps or checked.has_phases or checked.keeps_personal_model,
        f"{checked.name} changes the local steps, and the task's fit takes those by itself.",
        "build_optimizer and build_loader in place of fit, or algorithm.name=fedavg",
    )
    _refuse_if(
        config.privacy.project,
        "privacy.project acts after every local step, and the task's fit takes those by itself.",
        "privacy.project=false",
    )


def _refuse_if(unsound: bool, reason: str, remedy: str) -> None:
    if unsound:
        raise UsageError(f"{reason} The nearest sound choice is {remedy}.")
