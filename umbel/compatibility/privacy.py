"""Checks for settings that would break a differential-privacy guarantee. Not even a simulation may skip them."""

from collections.abc import Collection, Iterator

from umbel.common.config.schema import Config
from umbel.compatibility.algorithms import FEDAVG
from umbel.compatibility.choices import Choices
from umbel.compatibility.conflict import Conflict, Fix
from umbel.privacy.units.correlated import CorrelatedPrivacy, limits_of


def at_sites(choices: Choices, overridden_hooks: Collection[str]) -> Iterator[Conflict]:
    config = choices.config
    privacy = choices.privacy
    if privacy.adds_noise and choices.uplink.reads_data:
        yield Conflict(
            "codec-reads-private-data",
            f"uplink.codec = {config.uplink.codec!r} builds its message from raw data, past the clipping and noise.",
            {"uplink.codec": "3sfc"},
        )
    if privacy.needs_providers and config.train.keep_optimizer:
        reason = "train.keep_optimizer would carry one provider's gradients into another's update."
        yield Conflict("provider-privacy-with-kept-optimizer", reason, {"train.keep_optimizer": False})
    if privacy.noise_at_server and choices.attack and choices.attack.colludes:
        yield Conflict(
            "client-privacy-with-collusion",
            f"With faults.kind = {config.faults.kind!r} one honest site moves the faulty ones' updates too, and "
            "client-level noise is sized for one update.",
            {"faults.kind": "flipped"},
            "privacy.unit=provider and that unit's keys",
        )
    if config.privacy.clip_quantile and config.privacy.noise != "independent":
        yield Conflict(
            "adaptive-clip-needs-independent-noise",
            f"privacy.clip_quantile adds a count to each release, which {config.privacy.noise} noise doesn't cover.",
            {"privacy.clip_quantile": None},
            {"privacy.noise": "independent"},
        )
    if config.privacy.clip_quantile and config.privacy.project:
        yield Conflict(
            "adaptive-clip-with-projection",
            "privacy.clip_quantile needs each norm from before any clipping, and privacy.project clips at every step.",
            {"privacy.project": False},
        )
    if config.clients.stratify and privacy.hides_part_of_site:
        reason = "A share that keeps the classes' balance would make one private unit's place depend on the others."
        yield Conflict("privacy-with-stratified-split", reason, {"clients.stratify": False})
    if isinstance(privacy, CorrelatedPrivacy) and not config.secure_aggregation.enabled:  # masks refuse this noise
        yield from _with_correlated_noise(choices)
    if privacy.noises_steps:
        yield from _with_noised_steps(choices, overridden_hooks)


def at_server(config: Config, choices: Choices) -> Iterator[Conflict]:
    if choices.privacy.noise_at_server and config.strategy.quorum is not None:
        reason = "strategy.quorum would reveal how many sites were sampled, which client-level privacy keeps secret."
        yield Conflict("client-privacy-with-quorum", reason, {"strategy.quorum": None})
    if choices.privacy.adds_noise and config.strategy.weighting == "examples":
        yield Conflict(
            "privacy-with-example-weights",
            "strategy.weighting = 'examples' uses counts of private data, and gives one unit more weight than its "
            "clip.",
            {"strategy.weighting": "uniform"},
        )


def with_site_only_weights(choices: Choices) -> Iterator[Conflict]:
    if not choices.privacy.hides_part_of_site:
        return
    fix: Fix = "a task whose site_only returns nothing"
    if choices.algorithm.personalises:
        fix = FEDAVG
    elif choices.config.lora.adapters > 1:
        fix = {"lora.adapters": 1}
    reason = "Weights that stay at the site would carry one unit's data past the clipping and noise."
    yield Conflict("privacy-with-site-only-weights", reason, fix, {"privacy.unit": "client"})


def _with_correlated_noise(choices: Choices) -> Iterator[Conflict]:
    clients = choices.config.clients
    sites = clients.taking_part
    separation = limits_of(choices.config).separation
    if 2 <= separation <= sites // clients.cohort:
        return
    remedies: list[Fix] = [{"privacy.noise": "independent"}]
    if separation > sites > 1:
        remedies.insert(0, {"clients.per_round": 1, "privacy.separation": sites})
    elif sites > 1:
        remedies.insert(0, {"clients.per_round": sites // max(2, separation)})
    reason = "Correlated noise needs each site to rest between its turns, and there are too few sites for such a rota."
    yield Conflict("correlated-noise-needs-more-sites", reason, *remedies)


def _with_noised_steps(choices: Choices, overridden_hooks: Collection[str]) -> Iterator[Conflict]:
    """Yield the conflicts of example-level privacy, which samples, clips and noises every local step."""
    train = choices.config.train
    algorithm = choices.algorithm
    if not train.steps:
        yield Conflict(
            "example-privacy-needs-steps",
            "Example-level privacy pays for a public number of steps, and an epoch's would tell the size of a site's "
            "data.",
            {"train.steps": 10},
        )
    for key, plain in (("accumulate", 1), ("workers", 0), ("gpus", 1)):
        if getattr(train, key) != plain:
            yield Conflict(
                "example-privacy-replaces-key",
                f"Example-level privacy draws and splits each step's sample by itself, so train.{key} would do "
                "nothing.",
                {f"train.{key}": plain},
            )
    if train.precision == "float16":
        reason = "With float16 the loss scale follows the data, so one example could change another's gradient."
        yield Conflict("example-privacy-with-float16", reason, {"train.precision": "bfloat16"})
    for hook in sorted({"build_loader", "fit"} & set(overridden_hooks)):
        yield Conflict(
            "example-privacy-with-own-batches",
            f"Example-level privacy must draw each batch and see each example's gradient, and the task writes {hook}.",
            f"Task.batch and Task.loss in place of {hook}",
            "privacy.unit=provider and that unit's keys",
        )
    if algorithm.has_phases or algorithm.algorithm.repeats_batch:
        yield Conflict(
            "example-privacy-with-extra-gradients",
            f"{algorithm.name} takes more gradients than the one for each step that example-level privacy pays for.",
            FEDAVG,
        )
