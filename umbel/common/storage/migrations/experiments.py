"""Upgrading a run's stored config.toml, and the plan that its sites were sent."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic_core import to_json

Table = dict[str, Any]

# Format 1 left these keys out while they had these values. The empty name is the top level.
_LEFT_OUT: Mapping[str, Mapping[str, Any]] = {
    "": {"site_data": None, "from_data": []},
    "clients": {"seed": None, "classes": 2, "path": None, "options": {}, "bins": None, "stratify": False},
    "train": {"accumulate": 1, "workers": 0},
    "strategy": {"nearest_neighbor_mixing": None, "adam_bias_correction": True, "only_site": None},
    "privacy": {"noise": "independent", "clip_quantile": None, "separation": None, "participations": None},
    "evaluate": {"patience": None},
    "faults": {"deviations": None},
}
# Format 1 left these sections out whole while they had these values.
_SECTIONS_LEFT_OUT: Mapping[str, Mapping[str, Any]] = {
    "algorithm": {"name": "fedavg"},
    "secure_aggregation": {"enabled": False, "threshold": None, "colluders": None, "adversary": "lying", "bits": None},
    "warm_start": {"steps": 0, "lr": 1e-3, "batch_size": 8},
}
_NOT_IN_A_PLAN = ("from_data", "warm_start", "strategy", "evaluate")
# Format 2 has other defaults for these, so a run of format 1 needs them written out.
_FORMER_SPLIT = {"split": "by-seed"}
_FORMER_IMAGE_READING = {"subfolders": "plain", "other_classes": "skip"}
_FORMER_WEIGHT_DECAY = {"decay_intercept": True}
# An adaptation that began without these keys took the best model on validation data, and the global one in a tie.
# Each method was trained only once.
_FORMER_CHOICE = {"prefer": "global", "significance": 1.0, "match_alone": False}
_TABULAR_KEYS = {"kind", "incomplete", "model", "hidden", "test_share"}
# A subclass of the image task has a name of its own, so the task is known by the keys that it always stores.
_IMAGE_KEYS = {"dataset", "split", "model", "hidden", "augment"}
_EMNIST_SPLITS = ("balanced", "byclass", "bymerge", "digits", "letters", "mnist")  # the values of its key `split`


def upgrade_config(stored: Mapping[str, Any], *, begun: bool) -> Table:
    """Return a stored config in format 2.

    A run that has `begun` gets format 1's defaults written out, so that it goes on as it started. Any other run gets
    the new defaults.
    """
    if stored.get("format", 1) != 1:
        return dict(stored)
    return _with_former_defaults(stored, skipped=(), begun=begun) | {"format": 2}


def upgrade_plan(stored: Mapping[str, Any]) -> Table:
    """Upgrade the stored settings that a run sent its sites to format 2. Those of format 1 have no `format` key."""
    if "format" in stored:
        return dict(stored)
    return _with_former_defaults(stored, skipped=_NOT_IN_A_PLAN, begun=True) | {"format": 2}


def upgrade_flat_settings(stored: Mapping[str, Any]) -> Table:
    """Upgrade settings of format 1, stored under keys such as `train.lr`, by filling in the omitted defaults."""
    defaults = {key: value for key, value in _dotted_defaults() if value not in (None, {})}
    return defaults | dict(stored)


def upgrade_adaptation(stored: Mapping[str, Any]) -> Table:
    """Return the `[adapt]` settings of an adaptation that has begun, with the rule by which sites choose a model."""
    return dict(stored) if "significance" in stored else _FORMER_CHOICE | dict(stored)


def adaptation_as_first_sent(settings: Mapping[str, Any]) -> Table:
    """Undo `upgrade_adaptation`, so that a request keeps its bytes. Stored answers are filed under their hash."""
    if _FORMER_CHOICE.items() <= settings.items():
        return {key: value for key, value in settings.items() if key not in _FORMER_CHOICE}
    return dict(settings)


def plan_in_format_1(plan: Mapping[str, Any]) -> bytes:
    """Serialise the settings that a run sends its sites to exactly the bytes that storage format 1 gave them.

    An old run needs this to resume: its privacy ledgers name each request by a hash that covers these bytes, and its
    folder holds no copy of them.
    """
    table = copy.deepcopy(dict(plan))
    del table["format"], table["site_keys"], table["clients"]["split"], table["clients"]["folds_path"]
    _drop_equal(table, {"query": None, "conventions": None, "external": None})
    _drop_equal(table["clients"], {"sites": None, "validation_users": None, "test_users": None})
    _drop_equal(table["privacy"], {"noise_cohort": None, "population": None})
    _drop_equal(table["lora"], {"alternate": None, "ranks": None})
    for name, defaults in _LEFT_OUT.items():
        if name not in _NOT_IN_A_PLAN:
            _drop_equal(table[name] if name else table, defaults)
    _drop_equal(table, _SECTIONS_LEFT_OUT)
    if _is_image_task(table["task"]):
        _drop_equal(table["task"], {"columns": {}, **_FORMER_IMAGE_READING})
    if _decays_a_table_model(table):
        _drop_equal(table["task"], _FORMER_WEIGHT_DECAY)
    return to_json(table)


def _with_former_defaults(stored: Mapping[str, Any], *, skipped: tuple[str, ...], begun: bool) -> Table:
    table = copy.deepcopy(dict(stored))
    for name, defaults in {**_LEFT_OUT, **_SECTIONS_LEFT_OUT}.items():
        if name not in skipped:
            _fill(table, name, {key: value for key, value in defaults.items() if key not in skipped})
    if _is_image_task(table.get("task")):
        _fill(table, "task", {"columns": {}})
        _fill(table, "task", _FORMER_IMAGE_READING if begun else {"subfolders": "patients", "other_classes": "refuse"})
    if begun:
        _fill(table, "clients", _FORMER_SPLIT)
        if _decays_a_table_model(table):
            _fill(table, "task", _FORMER_WEIGHT_DECAY)
    return table


def _decays_a_table_model(table: Table) -> bool:
    task, train = table.get("task"), table.get("train")
    return (
        isinstance(task, dict)
        and task.keys() >= _TABULAR_KEYS
        and isinstance(train, dict)
        and bool(train.get("weight_decay"))
    )


def _is_image_task(task: Any) -> bool:
    return isinstance(task, dict) and task.keys() >= _IMAGE_KEYS and task["split"] in _EMNIST_SPLITS


def _fill(table: Table, name: str, defaults: Mapping[str, Any]) -> None:
    section = table.setdefault(name, {}) if name else table
    if isinstance(section, dict):  # the schema tells of any other value in words
        for key, value in defaults.items():
            if value is not None:
                section.setdefault(key, copy.deepcopy(value))


def _drop_equal(section: Table, defaults: Mapping[str, Any]) -> None:
    for key, value in defaults.items():
        if key in section and section[key] == value:
            del section[key]


def _dotted_defaults() -> Iterator[tuple[str, Any]]:
    for name, defaults in {**_LEFT_OUT, **_SECTIONS_LEFT_OUT}.items():
        for key, value in defaults.items():
            yield f"{name}.{key}" if name else key, value
