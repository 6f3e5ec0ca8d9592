"""Federated learning on Flower, PyTorch and Ray. The names here are the public API; each loads when first used."""

import importlib
from typing import TYPE_CHECKING, Any

from umbel.common.config.offline import stay_offline
from umbel.common.errors import RunError, StopEarly, UmbelError, UsageError, WireError
from umbel.common.platforms import require_supported_platform
from umbel.common.version import VERSION

if TYPE_CHECKING:
    from umbel.algorithms import Algorithm, ClientRound, LocalStep, Part, Phase, ServerRound
    from umbel.api.adaptation import adapt
    from umbel.api.backups import backup, restore
    from umbel.api.evaluation import evaluate
    from umbel.api.federation import demo, provision, serve, site, status, submit
    from umbel.api.models import export, predict
    from umbel.api.partitions import partition
    from umbel.api.project import init
    from umbel.api.records import audit, stop, withdraw
    from umbel.api.reporting import report
    from umbel.api.result import Result
    from umbel.api.runs import resume, simulate
    from umbel.api.statistics import stats
    from umbel.attacks import Attack, AttackEvaluation, AttackRound
    from umbel.common.codecs import Codec, LinearCodec, SyntheticShape
    from umbel.common.config.recipes import recipes
    from umbel.metrics.scores import classification_metrics
    from umbel.privacy.calculator import privacy
    from umbel.queries.interface import Query, QueryServer, QuerySite
    from umbel.simulation.observers import ObservedRound, Observer
    from umbel.strategies.aggregators import Aggregator
    from umbel.strategies.selection import Selection, SelectionRound
    from umbel.studies.command import study
    from umbel.studies.compare import compare
    from umbel.studies.sweep import sweep
    from umbel.tasks import Data, ScriptTask, TableTask, Task

__version__ = VERSION
__all__ = [
    "Aggregator",
    "Algorithm",
    "Attack",
    "AttackEvaluation",
    "AttackRound",
    "ClientRound",
    "Codec",
    "Data",
    "LinearCodec",
    "LocalStep",
    "ObservedRound",
    "Observer",
    "Part",
    "Phase",
    "Query",
    "QueryServer",
    "QuerySite",
    "Result",
    "RunError",
    "ScriptTask",
    "Selection",
    "SelectionRound",
    "ServerRound",
    "StopEarly",
    "SyntheticShape",
    "TableTask",
    "Task",
    "UmbelError",
    "UsageError",
    "WireError",
    "adapt",
    "audit",
    "backup",
    "classification_metrics",
    "compare",
    "demo",
    "evaluate",
    "export",
    "init",
    "partition",
    "predict",
    "privacy",
    "provision",
    "recipes",
    "report",
    "restore",
    "resume",
    "serve",
    "simulate",
    "site",
    "stats",
    "status",
    "stop",
    "study",
    "submit",
    "sweep",
    "withdraw",
]

_HOMES = {
    "algorithms": ("Algorithm", "ClientRound", "LocalStep", "Part", "Phase", "ServerRound"),
    "api.records": ("audit", "stop", "withdraw"),
    "api.reporting": ("report",),
    "studies.sweep": ("sweep",),
    "attacks": ("Attack", "AttackEvaluation", "AttackRound"),
    "queries.interface": ("Query", "QueryServer", "QuerySite"),
    "simulation.observers": ("ObservedRound", "Observer"),
    "strategies.selection": ("Selection", "SelectionRound"),
    "api.partitions": ("partition",),
    "studies.command": ("study",),
    "api.project": ("init",),
    "api.adaptation": ("adapt",),
    "api.backups": ("backup", "restore"),
    "api.federation": ("demo", "provision", "serve", "site", "status", "submit"),
    "privacy.calculator": ("privacy",),
    "api.result": ("Result",),
    "api.evaluation": ("evaluate",),
    "api.models": ("export", "predict"),
    "api.runs": ("resume", "simulate"),
    "common.codecs": ("Codec", "LinearCodec", "SyntheticShape"),
    "common.config.recipes": ("recipes",),
    "strategies.aggregators": ("Aggregator",),
    "tasks": ("Data", "ScriptTask", "TableTask", "Task"),
    "metrics.scores": ("classification_metrics",),
    "api.statistics": ("stats",),
    "studies.compare": ("compare",),
}

stay_offline()
# `umbel.privacy` is a released function, and also a package. Python binds a package's name only at its first import.
importlib.import_module("umbel.privacy")
del globals()["privacy"]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            require_supported_platform()
            return getattr(importlib.import_module(f"umbel.{module}"), name)
    raise AttributeError(f"module 'umbel' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
