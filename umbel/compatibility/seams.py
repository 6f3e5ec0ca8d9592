"""Checks that a run's settings can be used with its plug-ins: a query, a site selection rule or update observers."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from umbel.common.config.schema import Config, SharedConfig, StrategyConfig
from umbel.compatibility.choices import Choices
from umbel.compatibility.conflict import Conflict
from umbel.queries.interface import query_of
from umbel.strategies.selection import selection_of

_UNIFORM = {"clients.selection": "uniform"}


def at_sites(choices: Choices) -> Iterator[Conflict]:
    """Yield the conflicts between a user-defined federated query and the settings that are meant for training.

    A query replaces training. It can't be used with differential privacy or asynchronous rounds, and an algorithm, a
    codec or an attack would do nothing.
    """
    config = choices.config
    if not config.query:
        return
    if choices.privacy.adds_noise:
        reason = "Nothing bounds what one unit adds to the answer of a user's query, so no noise can cover it."
        yield Conflict("query-with-privacy", reason, {"query.name": None}, {"privacy.unit": "none"})
    if not config.round_kind.synchronous:
        reason = f"A query's answers add up within one round, and {config.round_kind.title} has no such rounds."
        yield Conflict("query-needs-sync", reason, {"strategy.name": "sync"})
    plain = SharedConfig(task=config.task)
    keys = ("algorithm.name", "uplink.codec", "downlink.codec", "faults.share")
    if idle := _changed(config, plain, keys):
        reason = f"A query takes the place of the updates, so {' and '.join(idle)} would do nothing."
        yield Conflict("query-with-update-settings", reason, idle)


def at_server(config: Config, choices: Choices) -> Iterator[Conflict]:
    """Yield the conflicts of the run's query, site selection rule or update observers that the server checks for."""
    yield from _of_selection(config, choices)
    if config.simulation.observers and (config.query or config.secure_aggregation.enabled):
        reason = "An observer needs each site's update, and the server gets none under a query or secure aggregation."
        yield Conflict("observer-without-updates", reason, {"simulation.observers": None})
    if (query := query_of(config)) is None:
        return
    plain = Config(task=config.task, strategy=StrategyConfig())
    keys = ("aggregate", "nearest_neighbor_mixing", "optimizer", "lr", "momentum")
    if idle := _changed(config, plain, tuple(f"strategy.{key}" for key in keys)):
        reason = f"A query's own finish takes the server's step, so {' and '.join(idle)} would do nothing."
        yield Conflict("query-with-server-settings", reason, idle)
    if query.own_models and (idle := _changed(config, plain, ("start_from", "warm_start.steps"))):
        reason = f"The query has no global model, so the weights of {' and '.join(idle)} would reach no site."
        yield Conflict("own-models-with-first-weights", reason, idle)


def _of_selection(config: Config, choices: Choices) -> Iterator[Conflict]:
    """Yield the conflicts of any selection rule but `uniform` with the strategy, privacy and secure aggregation."""
    rule = selection_of(config)
    name = config.clients.selection
    if name == "uniform":
        return
    if not config.round_kind.synchronous:
        reason = (
            f"clients.selection picks a synchronous round's sites, and {config.round_kind.title} has no such rounds."
        )
        yield Conflict("selection-needs-sync", reason, _UNIFORM, {"strategy.name": "sync"})
    if choices.privacy.noise_at_server:
        reason = f"Client-level privacy rests on its own way of sampling the sites, which {name!r} would replace."
        yield Conflict("selection-with-client-privacy", reason, _UNIFORM)
    elif rule.asks_sites and (choices.privacy.adds_noise or config.secure_aggregation.enabled):
        reason = f"{name!r} asks each site for its own size or loss, which no noise covers and no mask would hide."
        yield Conflict("selection-asks-protected-sites", reason, _UNIFORM)


def _changed(config: SharedConfig, plain: SharedConfig, keys: tuple[str, ...]) -> dict[str, Any]:
    """Return the dotted `keys` whose values in `config` differ from the defaults in `plain`, each with its default."""
    return {key: attrgetter(key)(plain) for key in keys if attrgetter(key)(config) != attrgetter(key)(plain)}
