"""Checks for settings that can't be used with the asynchronous strategies, FedBuff and QuAFL."""

from collections.abc import Iterator

from umbel.common.config.schema import Config
from umbel.compatibility.aggregation import PLAIN_MEAN, PLAIN_STEP, departures
from umbel.compatibility.choices import Choices
from umbel.compatibility.conflict import Conflict


def at_sites(choices: Choices) -> Iterator[Conflict]:
    config = choices.config
    kind = config.round_kind
    if kind.exchanges_models and choices.privacy.adds_noise:
        reason = f"Under {kind.title} a site sends its own model, which no clipping bounds and no noise covers."
        yield Conflict("quafl-with-privacy", reason, choices.instead_of_quafl)
    if kind.exchanges_models and not config.train.steps:
        reason = f"Under {kind.title} a site trains for up to a number of steps between contacts, not for epochs."
        yield Conflict("quafl-needs-steps", reason, {"train.steps": 10})
    if kind.exchanges_models and config.faults.share > 0:
        reason = f"A faulty site spoils its update, and under {kind.title} a site sends none."
        yield Conflict("quafl-with-faults", reason, choices.instead_of_quafl)
    if not kind.synchronous and choices.privacy.noise_at_server:
        yield Conflict(
            "client-privacy-needs-sync",
            f"Client-level privacy needs a secret random sample, and {kind.title} takes whichever sites are quickest.",
            {"strategy.name": "sync"},
            "privacy.unit=provider and that unit's keys",
        )


def at_server(config: Config, choices: Choices) -> Iterator[Conflict]:
    kind = config.round_kind
    if kind.exchanges_models and (fix := departures(config.strategy, PLAIN_MEAN | PLAIN_STEP)):
        keys = " and ".join(fix)
        reason = f"{kind.title}'s own rule keeps the mean of all the models, and {keys} would change that rule."
        # A QuAFL site reports no count of examples, so weighting by examples would do nothing.
        liftable = "strategy.weighting" not in fix and not choices.protects_sum
        yield Conflict("quafl-with-other-server-rule", reason, fix, choices.instead_of_quafl, liftable=liftable)
    if config.strategy.only_site is not None and (choices.protects_sum or not kind.synchronous):
        yield Conflict(
            "only-site-needs-plain-rounds",
            "A site trains alone only in synchronous rounds, in which the server may see and publish its update.",
            {"strategy.only_site": None},
            "a run without secure aggregation or client-level privacy, with strategy.name=sync",
        )
