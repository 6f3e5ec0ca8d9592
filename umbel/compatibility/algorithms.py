"""Checks that the federated algorithm can be used with the run's strategy, privacy, compression and local training."""

from collections.abc import Collection, Iterator

from umbel.compatibility.choices import Choices
from umbel.compatibility.conflict import Conflict

FEDAVG = {"algorithm.name": "fedavg"}


def at_sites(choices: Choices, overridden_hooks: Collection[str]) -> Iterator[Conflict]:
    config = choices.config
    kind = config.round_kind
    train = config.train
    checked = choices.algorithm
    name = checked.name
    algorithm = checked.algorithm
    if kind.exchanges_models and checked.needs_rounds:
        reason = f"{name} needs whole rounds at a site, and under {kind.title} a contact can come after any step."
        yield Conflict("algorithm-needs-whole-rounds", reason, choices.instead_of_quafl)
    elif not kind.synchronous and checked.acts_at_server:
        yield Conflict(
            "server-rule-with-stale-updates",
            f"{name}'s rule at the server needs updates from one model, and {kind.title} mixes older ones in.",
            {"strategy.name": "sync"},
            liftable=not choices.protects_sum,
        )
    yield from _under_privacy(choices, overridden_hooks)
    if algorithm.coupled_state and choices.uplink.feeds_back(config.uplink):
        yield Conflict(
            "coupled-state-with-error-feedback",
            f"{name}'s state already makes up for what a codec leaves out, and with error feedback too it diverges.",
            {"uplink.error_feedback": False},
            liftable=not choices.privacy.shares_noise,
        )
    needs_distance = f"{name} needs to know how far a gradient moves a weight"
    if algorithm.uses_distance and train.optimizer != "sgd":
        reason = f"{needs_distance}, and for {train.optimizer} there is no such number."
        yield Conflict("distance-needs-sgd", reason, {"train.optimizer": "sgd"}, liftable=True)
    if algorithm.uses_distance and train.keep_optimizer and train.momentum:
        reason = f"{needs_distance}, and a kept velocity hides that."
        yield Conflict("distance-with-kept-momentum", reason, {"train.keep_optimizer": False}, liftable=True)
    if algorithm.has_proximal_term and train.proximal > 0:
        reason = f"{name} has a proximal term of its own, and train.proximal would add a second."
        yield Conflict("second-proximal-term", reason, {"train.proximal": 0}, liftable=True)


def _under_privacy(choices: Choices, overridden_hooks: Collection[str]) -> Iterator[Conflict]:
    """Yield a conflict for each way in which the algorithm would reveal site data without the privacy noise."""
    name = choices.algorithm.name
    parts = choices.algorithm.algorithm.uplink
    if choices.privacy.noise_at_server and choices.algorithm.reads_updates:
        suits_providers = all(part.from_steps for part in parts.values())
        yield Conflict(
            "client-privacy-with-reading-algorithm",
            f"{name}'s server takes more from the sites than their noised sum, which is all that client-level privacy "
            "covers.",
            FEDAVG,
            "privacy.unit=provider and that unit's keys" if suits_providers else {"privacy.unit": "none"},
        )
    if "parts" in choices.privacy.leaves_site:
        return
    for key, part in parts.items():
        if not part.from_steps:
            yield Conflict("part-without-noise", f"{name}'s part {key!r} would leave a site without noise.", FEDAVG)
        elif not choices.config.train.steps:
            reason = f"With epochs, {name}'s part {key!r} would tell the size of a site's data."
            # A task's own `fit` ignores train.steps.
            yield Conflict("part-tells-size", reason, FEDAVG if "fit" in overridden_hooks else {"train.steps": 10})
