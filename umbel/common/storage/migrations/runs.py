"""Upgrading a coordinator's checkpoint, and the origin.json that a study keeps beside each of its runs."""

from collections.abc import Mapping
from typing import Any

from umbel.common.config.overrides import apply_overrides, dotted
from umbel.common.storage.migrations.aggregators import upgrade_aggregator
from umbel.common.storage.migrations.experiments import upgrade_config
from umbel.common.storage.migrations.frames import upgrade_instruction
from umbel.common.storage.state import State


def upgrade_checkpoint(stored: State) -> State:
    """Return a checkpoint in format 2. A checkpoint has the same format number as the config stored in it."""
    if stored["config"].get("format", 1) != 1:
        return stored
    strategy = {"selection": {}, "taps": {}} | stored["strategy"]
    strategy.setdefault("algorithm", None)  # a run without this was FedAvg, which has no state
    if strategy["algorithm"]:
        strategy["algorithm"] = {"summed_weight": 0} | strategy["algorithm"]
    strategy["aggregator"] = upgrade_aggregator(strategy.get("aggregator"))
    if strategy["downlink"]:
        strategy["downlink"] = {"codec": {}} | strategy["downlink"]
    if "calls" in strategy:  # FedBuff's instructions that were in flight
        strategy["calls"] = [
            call | {"instruction": upgrade_instruction(call["instruction"])} for call in strategy["calls"]
        ]
    return {"code": {}} | stored | {"config": upgrade_config(stored["config"], begun=True), "strategy": strategy}


def upgrade_origin(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrade origin.json, the settings that a study asked of one run, to format 2 by adding all defaults."""
    if stored.get("format") != 1 or "settings" not in stored:
        return dict(stored)
    asked = apply_overrides({}, stored["settings"])
    task = asked.pop("task")  # its keys are as the user gave them, with no defaults
    settings = dotted(upgrade_config(asked, begun=False) | {"task": task})
    return {**stored, "format": 2, "settings": {"clients.split": "folds"} | settings}
