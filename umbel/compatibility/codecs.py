"""Checks that each compression codec suits the task, the strategy and the direction in which it is used."""

from collections.abc import Iterator

from umbel.compatibility.choices import Choices
from umbel.compatibility.conflict import Conflict


def at_sites(choices: Choices, continuous_inputs: bool) -> Iterator[Conflict]:
    config = choices.config
    kind = config.round_kind
    for section, link, codec in choices.links:
        key = f"{section}.codec"
        chosen = f"{key} = {link.codec!r}"
        if codec.synthetic and not continuous_inputs:
            reason = f"{chosen} optimises synthetic inputs, and this task's inputs are not continuous."
            yield Conflict("synthetic-codec-needs-continuous-inputs", reason, {key: "lowrank"})
        if codec.keyed and not kind.exchanges_models:
            reason = f"{chosen} carries whole models between ends that each keep one, as in QuAFL."
            yield Conflict("model-codec-needs-quafl", reason, {key: "qsgd"})
        if kind.exchanges_models and ((codec.lossy and not codec.keyed) or codec.keeps_state):
            reason = f"{kind.title} sends whole models, and {chosen} is made for small updates."
            yield Conflict("quafl-with-update-codec", reason, {key: "lattice"})
        if codec.keyed and codec.feeds_back(link):
            reason = f"{chosen} carries whole models, so no error builds up to feed back."
            yield Conflict("model-codec-with-error-feedback", reason, {f"{section}.error_feedback": False})
    if choices.downlink.reads_data:
        reason = f"downlink.codec = {config.downlink.codec!r} needs training data, and the server has none."
        yield Conflict("downlink-codec-needs-data", reason, {"downlink.codec": "3sfc"})
    if config.downlink.train_from_residual:
        reason = "downlink.train_from_residual means nothing, since the server doesn't train."
        yield Conflict("downlink-trains-from-residual", reason, {"downlink.train_from_residual": False})
    if config.uplink.train_from_residual and not choices.uplink.feeds_back(config.uplink):
        yield Conflict(
            "no-residual-to-train-from",
            "uplink.train_from_residual needs a residual, and without error feedback on a lossy codec there is none.",
            {"uplink.train_from_residual": False},
        )


def with_site_only_weights(choices: Choices) -> Iterator[Conflict]:
    if fix := {f"{section}.codec": "lowrank" for section, _, codec in choices.links if codec.synthetic}:
        reason = "A synthetic codec needs the same model at both ends, and this run keeps weights at the site."
        yield Conflict("synthetic-codec-with-site-only-weights", reason, fix)
