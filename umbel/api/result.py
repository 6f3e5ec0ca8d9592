"""The types of a run's result, and of the callback that follows its rounds."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from umbel.server.folder import RunFolder

# Called after each round with that round's line of metrics.jsonl, and the number of rounds planned.
OnRound = Callable[[dict[str, Any], int], None]


@dataclass(frozen=True)
class Result:
    """A run that has ended. It can stand for its folder, as in `umbel.evaluate(result)`."""

    folder: Path
    metrics: list[dict[str, Any]] = field(repr=False)  # the lines of metrics.jsonl
    best: dict[str, Any]  # `round`, `figure`, `value` and `lowest` of best.safetensors; empty if there is none
    guarantee: str  # the privacy guarantee, in words
    stopped: str  # why it ended before its last round; empty if it didn't

    def __fspath__(self) -> str:
        return str(self.folder)


def result_of(run: RunFolder) -> Result:
    status = run.status()
    return Result(run.path, run.metrics(), status["best"], "\n".join(status["guarantee"]), status["message"])
