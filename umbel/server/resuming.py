"""Which settings may change when a run is resumed. Changing any other would make it another experiment."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from umbel.common.config.overrides import anchor_paths, apply_overrides, dotted, is_path_key
from umbel.common.config.schema import Config
from umbel.common.config.settings import parse
from umbel.common.errors import UsageError
from umbel.experiment import Experiment, resolve
from umbel.server.folder import RunFolder

_MAY_CHANGE = (
    "rounds",
    "time_limit",
    "from_data",
    "simulation.",
    "adapt.",
    "tracking.",
    "strategy.deadline",
    "strategy.quorum",
    "strategy.join_timeout",
    "train.device",
    "train.gpus",
    "train.workers",
    "task.download",
    "evaluate.best",
    "evaluate.every",
    "evaluate.patience",
    "evaluate.central",
    "evaluate.sites",
    "evaluate.batch_size",
    "evaluate.snapshots",
)


def stored_experiment(run: RunFolder, overrides: Mapping[str, Any] | None) -> Experiment:
    """Return the run's stored experiment, with `overrides` applied."""
    table = anchor_paths(apply_overrides(run.config().table(), overrides or {}), Path.cwd())
    return resolve(Experiment(run.path.name, parse(Config, table)))


def resumed_experiment(run: RunFolder, overrides: Mapping[str, Any] | None) -> Experiment:
    """Return the run's experiment with `overrides` applied, refusing any that would change what has been run."""
    experiment = stored_experiment(run, overrides)
    require_same_experiment(run.config().table(), experiment.config)
    checkpoint = run.checkpoint()
    if checkpoint and experiment.config.rounds < checkpoint["round"]:
        problem = f"rounds = {experiment.config.rounds}, but the run is past round {checkpoint['round']}. Raise it."
        raise UsageError(problem, code="rounds-already-run")
    return experiment


def require_same_experiment(table: Mapping[str, Any], config: Config) -> None:
    """Raise `UsageError` if `config` differs from the run's stored settings in a key that a resume may not change."""
    before = dotted(parse(Config, table).table())
    after = dotted(config.table())
    for key in sorted(before.keys() | after.keys()):
        may_change = key.startswith(_MAY_CHANGE) or is_path_key(key.rpartition(".")[2])
        if before.get(key) != after.get(key) and not may_change:
            raise UsageError(
                f"{key} can't change within a run: it was {before.get(key)!r} and is now {after.get(key)!r}. "
                "Start a new run. If this one has a model, --set start_from=FOLDER takes its weights.",
                code="setting-changed",
            )
