"""The rules for how the server combines updates: the aggregator, mixing, the server's optimiser and the quorum."""

from collections.abc import Iterator, Mapping
from typing import Any

from umbel.algorithms.checked import CheckedAlgorithm
from umbel.algorithms.declarations import overrides
from umbel.common.config.schema import Config, StrategyConfig
from umbel.compatibility.choices import Choices
from umbel.compatibility.conflict import Conflict
from umbel.strategies.aggregators import Aggregator

# The values of `[strategy]` at which the server takes the unweighted mean, and at which it applies the result as it is.
PLAIN_MEAN = {"aggregate": "mean", "weighting": "uniform", "nearest_neighbor_mixing": 0}
PLAIN_STEP = {"optimizer": "sgd", "lr": 1.0, "momentum": 0}


def departures(strategy: StrategyConfig, wanted: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `[strategy]` settings that are set but differ from `wanted`, by dotted key, with the wanted values."""
    return {f"strategy.{key}": value for key, value in wanted.items() if getattr(strategy, key) not in (value, None)}


def at_server(config: Config, choices: Choices, aggregator: Aggregator) -> Iterator[Conflict]:
    strategy = config.strategy
    kind = config.round_kind
    algorithm = choices.algorithm
    rule = f"strategy.aggregate = {strategy.aggregate!r}"
    mean = {"strategy.aggregate": "mean"}
    if algorithm.algorithm.fixed_server_rule and (fix := departures(strategy, PLAIN_STEP)):
        keys = " and ".join(fix)
        reason = f"{algorithm.name} has a rule of its own for the server's step, and {keys} would change it."
        yield Conflict("server-optimizer-with-fixed-rule", reason, fix, liftable=True)
    if aggregator.refactors and (not config.lora.rank or config.lora.freeze_a or config.lora.alternate):
        reason = f"{rule} needs adapters whose two factors train together. With one at a time, the mean is exact."
        yield Conflict("refactoring-needs-both-factors", reason, mean)
    if aggregator.refactors and kind.overlapping:
        yield Conflict(
            "refactoring-with-stale-updates",
            f"{rule} gives the factors a new basis in each round, and {kind.title}'s late updates are in an old one.",
            mean,
            {"strategy.name": "sync"},
            liftable=not choices.protects_sum,
        )
    nonlinear: list[tuple[str, Mapping[str, Any]]] = []
    if not aggregator.linear:
        nonlinear.append((rule, mean))
    if strategy.nearest_neighbor_mixing:
        nonlinear.append(("strategy.nearest_neighbor_mixing", {"strategy.nearest_neighbor_mixing": None}))
    for chosen, remedy in nonlinear:
        if choices.privacy.noise_at_server:
            reason = f"Client-level noise is sized for a sum, and one site can move {chosen} further than that."
            yield Conflict("client-privacy-needs-mean", reason, remedy, "privacy.unit=provider and that unit's keys")
        if algorithm.reads_updates:
            reason = f"{algorithm.name} rests on plain means of what the sites send, which would bypass {chosen}."
            liftable = not choices.protects_sum and not _may_ignore_aggregator(algorithm)
            yield Conflict("algorithm-bypasses-aggregator", reason, remedy, liftable=liftable)


def for_cohort(config: Config, choices: Choices, aggregator: Aggregator) -> Iterator[Conflict]:
    """Yield a conflict for each setting that needs more updates than a round has."""
    strategy = config.strategy
    cohort = config.clients.cohort
    if (strategy.quorum or 1) > cohort and not choices.privacy.noise_at_server:  # which refuses any quorum
        reason = f"strategy.quorum = {strategy.quorum} can't be met by {cohort} sites a round."
        yield Conflict("quorum-above-cohort", reason, {"strategy.quorum": cohort})
    if aggregator.fewest_updates > cohort:
        yield Conflict(
            "aggregator-needs-more-updates",
            f"strategy.aggregate = {strategy.aggregate!r} needs {aggregator.fewest_updates} updates with these "
            f"settings, and a round has {cohort}.",
            {"strategy.aggregate": "median"},
            "a lower strategy.faulty",
        )
    if (strategy.nearest_neighbor_mixing or 0) >= cohort:
        yield Conflict(
            "mixing-leaves-no-update",
            f"strategy.nearest_neighbor_mixing = {strategy.nearest_neighbor_mixing} leaves out all {cohort} updates.",
            {"strategy.nearest_neighbor_mixing": (cohort - 1) // 2},
        )


def _may_ignore_aggregator(checked: CheckedAlgorithm) -> bool:
    """Return whether the algorithm may build the server's whole step from means of its own, as FedNova does.

    The aggregator would then do nothing. An algorithm with coupled state, such as SCAFFOLD, takes its means for that
    state, and steps along the aggregator's result.
    """
    algorithm = checked.algorithm
    return checked.updates_server and overrides(algorithm, "server_receive") and not algorithm.coupled_state
