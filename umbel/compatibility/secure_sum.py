"""Checks for settings that conflict with secure aggregation or distributed noise. No simulation may skip them."""

from collections.abc import Iterator

from umbel.common.codecs import LinearCodec
from umbel.common.config.schema import ClientsConfig, Config
from umbel.compatibility.algorithms import FEDAVG
from umbel.compatibility.choices import Choices
from umbel.compatibility.conflict import Conflict, Fix
from umbel.privacy.secure_sum.scales import least_rotated_bits
from umbel.privacy.secure_sum.thresholds import LEAST_SITES, MAX_SITES, Thresholds


def at_sites(choices: Choices) -> Iterator[Conflict]:
    masked = choices.config.secure_aggregation.enabled
    turn_on = {"secure_aggregation.enabled": True}
    for section, link, codec in choices.links:
        is_uplink = section == "uplink"
        if isinstance(codec, LinearCodec) and codec.needs_secure_sum and not (masked and is_uplink):
            reason = f"{section}.codec = {link.codec!r} is made for updates in a secure sum."
            yield Conflict("codec-needs-masks", reason, {f"{section}.codec": "lowrank"}, turn_on if is_uplink else "")
    if masked:
        yield from _under_masks(choices)
    elif choices.privacy.shares_noise:
        reason = "With distributed noise only the sum is private, so the server must see no site's own update."
        yield Conflict("distributed-noise-needs-masks", reason, turn_on)
    if choices.privacy.shares_noise:
        yield from _with_distributed_noise(choices)


def at_server(config: Config) -> Iterator[Conflict]:
    if not config.secure_aggregation.enabled:
        return
    for key, plain in (("aggregate", "mean"), ("nearest_neighbor_mixing", None)):
        value = getattr(config.strategy, key)
        if (value or None) != plain:
            reason = f"strategy.{key} = {value!r} needs each update, and secure aggregation gives only a sum."
            yield Conflict("masks-need-mean", reason, {f"strategy.{key}": plain})


def for_cohort(config: Config, choices: Choices) -> Iterator[Conflict]:
    """Yield the conflicts of a secure sum that depend on the number of sites in a round."""
    if not config.secure_aggregation.enabled:
        return
    limits = Thresholds.of(config)
    if flaw := limits.flaw():
        if LEAST_SITES <= limits.sites <= MAX_SITES:
            yield Conflict("masks-threshold", f"{flaw.capitalize()}.", _nearest_threshold(limits))
        else:
            yield Conflict("masks-cohort-size", f"{flaw.capitalize()}.", _nearest_cohort(config.clients))
    bits = config.secure_aggregation.bits
    least_rotated = least_rotated_bits(limits.sites)
    least = least_rotated if choices.uplink.lossy else least_rotated + 4
    if bits and bits < least and not choices.privacy.shares_noise:  # which refuses any number of bits
        yield Conflict(
            "masks-too-few-bits",
            f"At {bits} bits, the rounding at {limits.sites} sites would drown their sum.",
            {"secure_aggregation.bits": least},
            {"uplink.codec": "rotation"} if bits >= least_rotated else "",
        )
    # Unset, the weighting is by examples unless there is privacy.
    by_examples = config.strategy.weighting == "examples" or not (
        config.strategy.weighting or choices.privacy.adds_noise
    )
    if choices.algorithm.algorithm.coupled_state and by_examples and limits.sites < config.clients.taking_part:
        yield Conflict(
            "masks-hide-total-weight",
            f"{choices.algorithm.name} needs the count of all sites' examples, which no secure sum over some sites "
            "gives.",
            {"strategy.weighting": "uniform"},
        )


def _under_masks(choices: Choices) -> Iterator[Conflict]:
    config = choices.config
    kind = config.round_kind
    if not kind.synchronous:
        reason = f"Masks cancel only among sites that start and end together, and under {kind.title} they don't."
        yield Conflict("masks-need-sync", reason, {"strategy.name": "sync"})
    if not isinstance(choices.uplink, LinearCodec) or choices.uplink.keeps_state:
        yield Conflict(
            "masks-need-linear-codec",
            f"uplink.codec = {config.uplink.codec!r} is not one linear map for all sites, so a secure sum of its "
            "messages would mean nothing.",
            {"uplink.codec": "shared-lowrank"},
            "random-k, rotation or a subclass of umbel.LinearCodec",
        )
    if choices.privacy.noise_at_server:
        reason = "Noise at the server needs each update in the clear, to clip it, and secure aggregation hides them."
        yield Conflict("masks-with-server-noise", reason, {"privacy.noise": "distributed"})
    if choices.attack and choices.attack.colludes:
        yield Conflict(
            "masks-with-collusion",
            f"With faults.kind = {config.faults.kind!r} sites need the honest updates, which secure aggregation hides.",
            {"faults.kind": "label-flip" if choices.privacy.shares_noise else "flipped"},
        )


def _with_distributed_noise(choices: Choices) -> Iterator[Conflict]:
    config = choices.config
    algorithm = choices.algorithm
    if algorithm.keeps_client_state or algorithm.updates_client or algorithm.reads_updates:
        yield Conflict(
            "distributed-noise-with-algorithm",
            f"{algorithm.name} builds on each site's own update, and with distributed noise only the sum is private.",
            FEDAVG,
            "privacy.unit=provider with privacy.noise=independent",
        )
    if choices.uplink.feeds_back(config.uplink):
        reason = "With distributed noise a site's own update isn't private, so no residual of it may be sent later."
        yield Conflict("distributed-noise-with-error-feedback", reason, {"uplink.error_feedback": False})
    if config.secure_aggregation.bits is not None:
        yield Conflict(
            "distributed-noise-with-bits",
            "With distributed noise the sum's width follows from the noise, and secure_aggregation.bits could wrap it.",
            {"secure_aggregation.bits": None},
        )
    if config.privacy.accountant != "rdp":
        reason = "The PLD accountant is not proven for the discrete Gaussian of distributed noise."
        yield Conflict("distributed-noise-needs-rdp", reason, {"privacy.accountant": "rdp"})
    if choices.attack and (choices.attack.spoils or choices.attack.colludes):
        yield Conflict(
            "distributed-noise-with-faults",
            f"faults.kind = {config.faults.kind!r} spoils an update, and with distributed noise a site makes none "
            "alone.",
            {"faults.kind": "label-flip"},
        )


def _nearest_threshold(limits: Thresholds) -> Fix:
    """Return the settings to suggest in place of an unsafe threshold for secure aggregation.

    They give the lowest safe threshold, and assume fewer colluding sites only if no threshold would be safe.
    """
    if limits.least_threshold() > limits.sites:
        return {"secure_aggregation.colluders": limits.sites - 2, "secure_aggregation.threshold": limits.sites}
    return {"secure_aggregation.threshold": limits.least_threshold()}


def _nearest_cohort(clients: ClientsConfig) -> Fix:
    """Return the change of settings to suggest when a round has too many sites for secure aggregation, or too few."""
    if clients.cohort > MAX_SITES:
        return {"clients.per_round": 100}
    if clients.taking_part >= LEAST_SITES:
        return {"clients.per_round": LEAST_SITES}
    if clients.sites:
        return f"at least {LEAST_SITES} names in clients.sites"
    if clients.per_round:
        return {"clients.count": LEAST_SITES, "clients.per_round": None}
    return {"clients.count": LEAST_SITES}
