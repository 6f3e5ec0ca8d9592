"""The types of a run's result, and of the callback that follows its rounds."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from umbel.server.folder import RunFolder

# Called after each round with that round's line of metrics.jsonl, and the number of rounds planned.
OnRound = Callable[[dict[str, Any], int], None]


@dataclass(frozen=True)
class Result:
    """What `simulate`, `resume` and `submit` return: a run's metrics, its folder and its trained model.

    Any function that takes a run's folder takes its result too, as in `umbel.evaluate(result)`.

    Attributes:
        folder: The run's folder.
        metrics: A dict for each round, as in metrics.jsonl.
        best: Which model best.safetensors holds: its `round`, the metric that chose it (`figure`), that metric's
            `value`, and whether the `lowest` value counts as best. Empty if the run kept no best model.
        guarantee: The privacy guarantee, in words.
        stopped: Why the run ended before its last round. Empty if the run played every round.
        unsound: The reasons why the run's settings lack a sound theory, if `simulation.allow_unsound` let the run
            through. Usually empty.

    Example:
        result = umbel.simulate("digits", overrides={"rounds": 2})
        print(result.folder, result.best["round"])
        model = result.model(best=True)
    """

    folder: Path
    metrics: list[dict[str, Any]] = field(repr=False)
    best: dict[str, Any]
    guarantee: str
    stopped: str
    unsound: list[str] = field(default_factory=list)

    def __fspath__(self) -> str:
        return str(self.folder)

    def model(self, *, best: bool = False, site: str | None = None, accept_changed_code: bool = False) -> nn.Module:
        """Return the trained model as a PyTorch module, on the CPU and in evaluation mode.

        Each call has the task build the model and loads the run's weights into it. LoRA adapters stay attached.

        Args:
            best: Take the best round's model instead of the last round's.
            site: Take the adapted or personal model of the simulated site with this name.
            accept_changed_code: Use the weights even if your task's code has changed since training in a way that may
                change the model's results. By default that raises a `UsageError`.
        """
        from umbel.api.models import load_trained

        return load_trained(self.folder, None, best, site, accept_changed_code).context.model.cpu().eval()


def result_of(run: RunFolder) -> Result:
    """Read the result of an ended run from the run's folder."""
    status = run.status()
    guarantee = "\n".join(status["guarantee"])
    return Result(run.path, run.metrics(), status["best"], guarantee, status["message"], status.get("unsound", []))
