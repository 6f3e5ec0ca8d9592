"""Checks of the settings for cross-device simulations: held-out users, sites on demand, and an imagined cohort."""

from collections.abc import Iterator
from operator import attrgetter

from umbel.common.config.schema import Config, SharedConfig
from umbel.compatibility.algorithms import FEDAVG
from umbel.compatibility.choices import Choices
from umbel.compatibility.conflict import Conflict
from umbel.queries.interface import query_of

_POOLED = "a partition of pooled data, such as clients.partition=natural"
_NO_USERS = {"clients.validation_users": None, "clients.test_users": None}
# These settings need pooled data, or a list of all the sites, or an answer from each.
_NEED_EVERY_SITE = (
    "clients.sites",
    "clients.holdout",
    "clients.selection",
    "evaluate.sites",
    "evaluate.validation",
    "strategy.only_site",
    "faults.share",
    "lora.ranks",
)


def simulation_keys(config: SharedConfig) -> list[str]:
    """Return the cross-device settings that a run has set. Only a simulation can follow them."""
    keys = ("privacy.noise_cohort", "privacy.population", "clients.validation_users", "clients.test_users")
    found = [key for key in keys if attrgetter(key)(config)]
    return [*found, "clients.partition"] if config.clients.on_demand else found


def at_server(config: Config, choices: Choices) -> Iterator[Conflict]:
    query = query_of(config)
    if config.clients.held_out and query and query.own_models:
        reason = "Held-out users are scored with the global model, and this query has none."
        yield Conflict("held-out-users-without-global-model", reason, _NO_USERS)
    if config.clients.on_demand:
        yield from _of_sites_on_demand(config, choices)


def for_cohort(config: Config) -> Iterator[Conflict]:
    """Yield the conflicts that depend on the number of sites, once that is known."""
    imagined = config.privacy.noise_cohort
    if imagined and config.clients.cohort > imagined:
        yield Conflict(
            "noise-cohort-below-cohort",
            f"The simulation would average {config.clients.cohort:,} updates and the imagined deployment only "
            f"{imagined:,}, so the simulation would do better than that deployment can.",
            {"clients.per_round": imagined},
        )


def with_personal_layers(config: SharedConfig) -> Iterator[Conflict]:
    """Yield the conflict of held-out users with an algorithm that keeps some layers at the sites."""
    if config.clients.held_out:
        reason = "The algorithm keeps layers at each site, and a held-out user never trains its own."
        yield Conflict("held-out-users-with-personal-layers", reason, _NO_USERS, FEDAVG)


def _of_sites_on_demand(config: Config, choices: Choices) -> Iterator[Conflict]:
    plain = Config(task=config.task)
    changed = (key for key in _NEED_EVERY_SITE if attrgetter(key)(config) != attrgetter(key)(plain))
    if defaults := {key: attrgetter(key)(plain) for key in changed}:
        reason = f"Sites on demand exist only while they are sampled, and {' and '.join(defaults)} would need them all."
        yield Conflict("on-demand-with-all-sites", reason, defaults, _POOLED)
    privacy = choices.privacy
    if config.secure_aggregation.enabled or privacy.noise_at_site or config.privacy.noise != "independent":
        reason = (
            "Secure aggregation and the sites' own or correlated noise keep a key, a ledger or a turn for every site. "
            "Sites on demand take only client-level privacy with independent noise."
        )
        yield Conflict("on-demand-with-records-of-sites", reason, _POOLED)
    if config.query:
        reason = "A user's query may ask of pooled data and of all the sites, and sites on demand only train."
        yield Conflict("on-demand-with-query", reason, {"query.name": None}, _POOLED)
    if config.round_kind.exchanges_models:
        reason = f"Under {config.round_kind.title} every site trains all the time, and not only when it is sampled."
        yield Conflict("on-demand-with-busy-sites", reason, {"strategy.name": "sync"}, _POOLED)
    elif config.round_kind.overlapping and not config.strategy.concurrency:
        reason = "Without strategy.concurrency every site would train at once."
        yield Conflict("on-demand-needs-concurrency", reason, {"strategy.concurrency": config.clients.cohort})
    algorithm = choices.algorithm
    if algorithm.personalises:
        reason = f"Only the sites can score {algorithm.name}'s own models, and sites on demand score nothing."
        yield Conflict("on-demand-with-personal-models", reason, FEDAVG, _POOLED)
    if algorithm.algorithm.coupled_state and config.strategy.weighting != "uniform":
        reason = f"{algorithm.name} needs the total weight of all the sites, and their sizes are not known."
        yield Conflict("on-demand-with-total-weight", reason, {"strategy.weighting": "uniform"})
