"""Which settings can be used together. This is the one place that refuses an unsound combination.

Each component declares what it needs. A file for each subject compares those declarations, and yields a `Conflict`
for every rule that they break. The checks here raise one `UnsoundCombination` with all the conflicts.

To add a rule, yield a `Conflict` with a new code, and give that code an example in tests/test_compatibility.py.
"""

from collections.abc import Collection, Iterable, Iterator

from umbel.common.config.catalog import import_from
from umbel.common.config.schema import Config, Plan
from umbel.common.model.layout import Layout
from umbel.compatibility import (
    aggregation,
    algorithms,
    codecs,
    cross_device,
    gpus,
    hooks,
    lora,
    privacy,
    rounds,
    seams,
    secure_sum,
    solvers,
)
from umbel.compatibility.choices import Choices
from umbel.compatibility.conflict import Conflict, UnsoundCombination
from umbel.strategies.aggregators import AGGREGATORS, Aggregator

__all__ = [
    "Choices",
    "Conflict",
    "UnsoundCombination",
    "check_experiment",
    "check_model",
    "check_server",
    "check_sites",
    "check_solver",
    "hides_site_models",
    "require_no_simulation_keys",
    "unsound_reasons",
]


def check_experiment(
    config: Config,
    choices: Choices,
    aggregator: Aggregator,
    *,
    continuous_inputs: bool,
    overridden_hooks: Collection[str],
) -> None:
    """Raise one `UnsoundCombination` that lists every conflict between settings, the sites' and the server's alike."""
    conflicts = [*_at_sites(choices, continuous_inputs, overridden_hooks), *_at_server(config, choices, aggregator)]
    _refuse(conflicts, allow_unsound=config.simulation.allow_unsound)


def check_sites(
    choices: Choices, *, continuous_inputs: bool, overridden_hooks: Collection[str], allow_unsound: bool = False
) -> None:
    """Raise `UnsoundCombination` if the settings that a site trains with can't be used together.

    Each site runs this check itself, as it can't trust the server to.

    Args:
        choices: The run's components.
        continuous_inputs: Whether the task's inputs are real numbers, as a synthetic codec needs.
        overridden_hooks: The training hooks that the task overrides, such as "fit".
        allow_unsound: Ignore the conflicts that only lack a theory to back them. Only a simulated site may set this.
    """
    _refuse(_at_sites(choices, continuous_inputs, overridden_hooks), allow_unsound=allow_unsound)


def check_server(config: Config, choices: Choices, aggregator: Aggregator) -> None:
    """Refuse the combinations that involve `[strategy]` or the number of sites, which only the server knows."""
    _refuse(_at_server(config, choices, aggregator), allow_unsound=config.simulation.allow_unsound)


def check_solver(config: Config | Plan, title: str) -> None:
    """Refuse the settings that can't be used with the solver that has this title, such as privacy or a codec."""
    _refuse(solvers.conflicts(config, title))


def check_model(choices: Choices, layout: Layout, *, personal_layers: bool = False) -> None:
    """Refuse the codecs and privacy units that can't work with a model that keeps some of its weights at the site.

    `personal_layers` says whether the algorithm keeps some there, without which the global model can't be scored.
    """
    if layout.site_only:
        of_users = cross_device.with_personal_layers(choices.config) if personal_layers else ()
        _refuse([*codecs.with_site_only_weights(choices), *privacy.with_site_only_weights(choices), *of_users])


def unsound_reasons(config: Config) -> list[Conflict]:
    """Return the settings conflicts that a run ignores under `simulation.allow_unsound`, to mark its outputs."""
    if not config.simulation.allow_unsound:
        return []
    import_from(config.import_path)
    choices = Choices.of(config)
    aggregator = AGGREGATORS.build(config.strategy, section="strategy")
    at_sites = _at_sites(choices, continuous_inputs=True, overridden_hooks=())  # no liftable rule reads the task
    return [conflict for conflict in (*at_sites, *_at_server(config, choices, aggregator)) if conflict.liftable]


def require_no_simulation_keys(config: Config) -> None:
    """Raise `UnsoundCombination` if the config of a run on real sites has settings that are only for simulations."""
    keys = [f"simulation.{key}" for key in ("allow_unsound", "observers") if getattr(config.simulation, key)]
    if keys := keys + cross_device.simulation_keys(config):
        reason = f"Only a simulation can follow {' and '.join(keys)} as set, and this run is over real sites."
        raise UnsoundCombination([Conflict("only-in-simulations", reason, dict.fromkeys(keys))])


def hides_site_models(config: Config) -> bool:
    """Return whether the experiment keeps the server from getting a model that one site has trained alone."""
    return config.secure_aggregation.enabled or config.privacy.on or not config.round_kind.synchronous


def _at_sites(choices: Choices, continuous_inputs: bool, overridden_hooks: Collection[str]) -> Iterator[Conflict]:
    yield from seams.at_sites(choices)
    yield from secure_sum.at_sites(choices)
    yield from hooks.at_sites(choices, overridden_hooks)
    yield from codecs.at_sites(choices, continuous_inputs)
    yield from rounds.at_sites(choices)
    yield from gpus.at_sites(choices)
    yield from lora.at_sites(choices)
    yield from privacy.at_sites(choices, overridden_hooks)
    yield from algorithms.at_sites(choices, overridden_hooks)


def _at_server(config: Config, choices: Choices, aggregator: Aggregator) -> Iterator[Conflict]:
    yield from seams.at_server(config, choices)
    yield from rounds.at_server(config, choices)
    yield from secure_sum.at_server(config)
    yield from privacy.at_server(config, choices)
    yield from lora.at_server(config)
    yield from cross_device.at_server(config, choices)
    yield from aggregation.at_server(config, choices, aggregator)
    # A natural partition's sites are counted once the data has been read, and the config is then checked again.
    if config.clients.partition != "natural" or "count" in config.clients.model_fields_set:
        yield from cross_device.for_cohort(config)
        yield from secure_sum.for_cohort(config, choices)
        yield from aggregation.for_cohort(config, choices, aggregator)


def _refuse(conflicts: Iterable[Conflict], *, allow_unsound: bool = False) -> None:
    if standing := [conflict for conflict in conflicts if not (allow_unsound and conflict.liftable)]:
        raise UnsoundCombination(standing)
