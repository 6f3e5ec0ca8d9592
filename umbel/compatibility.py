"""Which stages combine. Each stage declares what it needs, and this is the one place that compares them."""

from typing import Protocol

from umbel.common.codecs import Codec
from umbel.common.config.schema import Config, LinkConfig, SharedConfig, StrategyName
from umbel.common.errors import UsageError
from umbel.common.model.layout import Layout


class AggregatorTraits(Protocol):
    @property
    def linear(self) -> bool: ...

    @property
    def refactors(self) -> bool: ...


def check_pipeline(
    config: SharedConfig, *, strategy: StrategyName, uplink: Codec, downlink: Codec, continuous_inputs: bool
) -> None:
    """The rules about what a site does. Sites check them too, since they can't trust the server to."""
    links: list[tuple[str, LinkConfig, Codec]] = [
        ("uplink", config.uplink, uplink),
        ("downlink", config.downlink, downlink),
    ]
    for section, link, codec in links:
        _refuse_if(
            codec.synthetic and not continuous_inputs,
            f"{section}.codec = {link.codec!r} optimises synthetic inputs, and this task's inputs are not continuous.",
            f"{section}.codec=lowrank",
        )
        _refuse_if(
            codec.keyed and strategy != "quafl",
            f"{section}.codec = {link.codec!r} carries whole models between ends that each keep one, as in QuAFL.",
            f"{section}.codec=qsgd",
        )
        _refuse_if(
            strategy == "quafl" and codec.lossy and not codec.keyed,
            f"QuAFL sends whole models, and {section}.codec = {link.codec!r} is made for small updates.",
            f"{section}.codec=lattice",
        )
        _refuse_if(
            codec.keyed and codec.feeds_back(link),
            f"{section}.codec = {link.codec!r} carries whole models, so no error builds up to feed back.",
            f"{section}.error_feedback=false",
        )
    _refuse_if(
        strategy == "quafl" and config.privacy.on,
        "Under QuAFL a site sends its own model, which no clipping bounds and no noise covers.",
        "strategy.name=fedbuff with privacy.unit=provider",
    )
    _refuse_if(
        strategy == "quafl" and not config.train.steps,
        "Under QuAFL a site trains for up to a number of steps between contacts, not for epochs.",
        "train.steps=10",
    )
    _refuse_if(
        strategy == "quafl" and config.faults.share > 0,
        "A faulty site spoils its update, and under QuAFL a site sends none.",
        "strategy.name=fedbuff",
    )
    _refuse_if(
        strategy == "fedbuff" and config.privacy.unit == "client",
        "Client-level privacy needs a secret random sample, and FedBuff takes whichever sites are quickest.",
        "privacy.unit=provider, or strategy.name=sync",
    )
    _refuse_if(
        downlink.reads_data,
        f"downlink.codec = {config.downlink.codec!r} needs training data, and the server has none.",
        "downlink.codec=3sfc",
    )
    _refuse_if(
        bool(config.downlink.train_from_residual),
        "downlink.train_from_residual means nothing, since the server doesn't train.",
        "uplink.train_from_residual=true",
    )
    _refuse_if(
        bool(config.uplink.train_from_residual) and not uplink.feeds_back(config.uplink),
        "uplink.train_from_residual needs a residual, and without error feedback on a lossy codec there is none.",
        "uplink.train_from_residual=false",
    )
    _refuse_if(
        config.privacy.on and uplink.reads_data,
        f"uplink.codec = {config.uplink.codec!r} builds its message from raw data, past the clipping and noise.",
        "uplink.codec=3sfc",
    )
    _refuse_if(
        config.privacy.unit == "provider" and config.train.keep_optimizer,
        "train.keep_optimizer would carry one provider's gradients into another's update.",
        "train.keep_optimizer=false",
    )


def check_aggregation(config: Config, aggregator: AggregatorTraits) -> None:
    """The rules about what the server does."""
    strategy = config.strategy
    unit = config.privacy.unit
    own_rule = {"aggregate": "mean", "weighting": "uniform", "optimizer": "sgd", "lr": 1.0, "momentum": 0}
    for key, value in own_rule.items() if strategy.name == "quafl" else ():
        _refuse_if(
            getattr(strategy, key) not in (value, None),
            f"QuAFL's own rule keeps the mean of all the models, and strategy.{key} would change that rule.",
            f"strategy.{key}={value}, or strategy.name=fedbuff",
        )
    rule = f"strategy.aggregate = {strategy.aggregate!r}"
    _refuse_if(
        aggregator.refactors and (not config.lora.rank or config.lora.freeze_a),
        f"{rule} needs adapters of which both factors train. With a frozen A, or none, the mean is exact.",
        "strategy.aggregate=mean",
    )
    _refuse_if(
        aggregator.refactors and strategy.name == "fedbuff",
        f"{rule} gives the factors a new basis in each round, and FedBuff's late updates are in an old one.",
        "strategy.aggregate=mean, or strategy.name=sync",
    )
    _refuse_if(
        unit == "client" and not aggregator.linear,
        f"Client-level noise is sized for a sum, and one site can move strategy.aggregate = {strategy.aggregate!r} "
        "further than that.",
        "strategy.aggregate=mean, or privacy.unit=provider",
    )
    _refuse_if(
        unit == "client" and strategy.quorum is not None,
        "strategy.quorum would reveal how many sites were sampled, which client-level privacy keeps secret.",
        "strategy.quorum= (unset)",
    )
    _refuse_if(
        config.privacy.on and strategy.weighting == "examples",
        "strategy.weighting = 'examples' uses counts of private data, and gives one unit more weight than its clip.",
        "strategy.weighting=uniform",
    )
    _refuse_if(
        (strategy.quorum or 1) > config.clients.cohort,
        f"strategy.quorum = {strategy.quorum} can't be met by {config.clients.cohort} sites a round.",
        f"strategy.quorum={config.clients.cohort}",
    )


def check_model(config: SharedConfig, layout: Layout, *, uplink: Codec, downlink: Codec) -> None:
    """The rules that depend on the model's tensors."""
    _refuse_if(
        bool(layout.site_only) and (uplink.synthetic or downlink.synthetic),
        "A synthetic codec needs the same model at both ends, and this task keeps weights at the site.",
        "uplink.codec=lowrank",
    )
    _refuse_if(
        bool(layout.site_only) and config.privacy.unit == "provider",
        "Weights that stay at the site would carry one provider's data into another's update.",
        "privacy.unit=client",
    )


def _refuse_if(unsound: bool, reason: str, remedy: str) -> None:
    if unsound:
        raise UsageError(f"{reason} The nearest sound choice is {remedy}.")
