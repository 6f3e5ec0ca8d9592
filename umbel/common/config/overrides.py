"""`--set key=value`: changes laid over an experiment before it is validated."""

import copy
import os
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from umbel.common.config.schema import Config, FaultsConfig, StrategyConfig
from umbel.common.config.settings import MAX_DEPTH
from umbel.common.errors import UsageError
from umbel.privacy.config import outdated_privacy_keys

# Setting one key of a pair replaces the other.
_ALTERNATIVES = [("train.epochs", "train.steps"), ("privacy.epsilon", "privacy.noise_multiplier")]


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Turn the `key=value` strings of `--set` into overrides.

    A value is read as TOML if possible, and otherwise as a string. An empty value gives None, which unsets the key.
    """
    overrides: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals or not key:
            raise UsageError(
                f"--set {assignment}: write it as key=value, such as --set train.lr=0.1.", code="bad-override"
            )
        try:
            overrides[key] = tomllib.loads(f"value = {text}")["value"] if text else None
        except (ValueError, RecursionError):
            overrides[key] = text
        if text and is_path_key(key.rpartition(".")[2]) and not isinstance(overrides[key], str):
            overrides[key] = text  # a folder named 2024_01 is no number
    return overrides


def parse_grid(assignments: Iterable[str]) -> dict[str, list[Any]]:
    """Turn the `key=a,b,c` strings of `--grid` into a list of values for each key.

    Values that hold commas themselves must be TOML, as in `task.hidden=[8,8],[16]`.
    """
    grid: dict[str, list[Any]] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals or not key or key in grid:
            raise UsageError(
                f"--grid {assignment}: give each key once, as in --grid train.lr=0.1,0.2.", code="bad-override"
            )
        try:
            grid[key] = tomllib.loads(f"values = [{text}]")["values"]
        except (ValueError, RecursionError):
            grid[key] = [parse_assignments([f"{key}={part}"])[key] for part in text.split(",")]
    return grid


def dotted(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten a nested table, putting each value under its dotted key as `--set` writes it."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= dotted(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def apply_overrides(table: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of an experiment's nested `table` with the dotted keys set, or unset where the value is None.

    Changing a choice, such as the codec, also drops the keys that belonged to the old choice. The order of the
    overrides makes no difference.
    """
    result = copy.deepcopy(dict(table))
    before = dotted(table)
    for key, value in overrides.items():
        section, name = _locate(result, key)
        if value is not None and value != before.get(key, _default(key)):
            for outdated in _outdated(key, value, section):
                section.pop(outdated, None)
        if key == "lora.rank" and value is None:
            section.clear()
    for pair in _ALTERNATIVES:
        for key, other in (pair, pair[::-1]):
            if overrides.get(key) is not None:
                section, name = _locate(result, other)
                section.pop(name, None)
    for key, value in overrides.items():
        section, name = _locate(result, key)
        if value is None:
            section.pop(name, None)
        elif isinstance(value, Mapping):
            section[name] = copy.deepcopy(value)  # a later override may set a key in this table
        else:
            section[name] = value
    if "query.name" in overrides and overrides["query.name"] is None:  # there is no default query to fall back on
        result.pop("query", None)
    return result


def is_path_key(key: str) -> bool:
    """Return whether a key's name, without its section, marks its value as a path."""
    return key in ("path", "start_from") or key.endswith("_path")


def anchor_paths(table: Mapping[str, Any], base: Path) -> dict[str, Any]:
    """Return a copy of `table` in which every path is absolute. Relative paths are counted from `base`."""
    result = {}
    for key, value in table.items():
        if isinstance(value, os.PathLike):  # under any key, since a plug-in may name its paths as it likes
            value = os.fsdecode(value)
        if isinstance(value, Mapping):
            value = anchor_paths(value, base)
        elif is_path_key(key) and isinstance(value, str | int):
            value = str((base / os.path.expanduser(str(value))).resolve())  # noqa: PTH111 (Path's raises at an unknown user)
        result[key] = value
    return result


def _locate(table: dict[str, Any], key: str) -> tuple[dict[str, Any], str]:
    """Return the table that holds a dotted key, and the key's last part. Missing tables are created on the way."""
    *parents, name = key.split(".")
    if len(parents) > MAX_DEPTH:
        raise UsageError(f"Can't set {key[:40]}...: no key has so many parts.", code="bad-override")
    for parent in parents:
        table = table.setdefault(parent, {})
        if not isinstance(table, dict):
            raise UsageError(f"Can't set {key}: {parent} is a value, not a section.", code="bad-override")
    return table, name


def _default(key: str) -> Any:
    section, _, name = key.partition(".")
    field = Config.model_fields.get(section)
    return getattr(field.default, name, None) if field else None


def _outdated(key: str, value: Any, section: Mapping[str, Any]) -> list[str]:
    """Return the keys of `section` that no longer apply once `key` is set to `value`, such as an old codec's keys."""
    match key:
        case "task.name":
            return [name for name in section if name != "path"]
        case "uplink.codec" | "downlink.codec" | "algorithm.name" | "query.name":
            return list(section)
        case "task.dataset":  # MNIST and Fashion-MNIST name their files alike, so a kept path would be misread
            return [
                "path",
                "split",
                "classes",
                "size",
                "channels",
                "window",
                "background",
                "test_share",
                "columns",
                "repository",
            ]
        case "lora.ranks":
            return ["rank"]
        case "task.kind":
            return ["target", "classes"] if value == "survival" else ["time", "event", "event_value", "classes"]
        case "task.model":
            return ["hidden"]
        case "strategy.name":
            return [*StrategyConfig.foreign_keys(value), *(["weighting"] if value == "quafl" else [])]
        case "strategy.aggregate":
            return [name for name in section if name not in StrategyConfig.model_fields]
        case "strategy.optimizer":
            return ["lr", "momentum", "beta2", "eps", "adam_bias_correction"]
        case "faults.kind":
            return ["deviations", *(name for name in section if name not in FaultsConfig.model_fields)]
        case "clients.selection":
            return ["selection_options"]
        case "train.optimizer":
            return ["momentum"]
        case "train.schedule":
            return ["power", "milestones", "gamma"]
        case "clients.partition":
            return ["alpha", "shards", "classes", "path", "options", *(["count"] if value == "natural" else [])]
        case "clients.count" if isinstance(value, int) and isinstance(section.get("per_round"), int):
            return ["per_round"] if section["per_round"] > value else []
        case "simulation.engine" if value == "fork":
            return ["address", "cpus_per_worker", "gpus_per_worker"]
    return outdated_privacy_keys(key, value)
